// Holds the page's state, answers the user, and has everything drawn again after each change.
//
//   chat.js       one conversation, and its requests     messages.js   draws its turns
//   storage.js    keeps chats in the browser             markdown.js   draws an answer, with code.js
//   server.js     talks to the API                       chat_list.js  draws the stored chats
//   settings.js   the dialog of settings                 swarm.js      draws the swarm

import { Chat } from "./chat.js";
import { drawChatList } from "./chat_list.js";
import { byId, copy, make, update } from "./dom.js";
import { drawMessages } from "./messages.js";
import { fetchState, hasKey, setKey } from "./server.js";
import { editSettings } from "./settings.js";
import * as storage from "./storage.js";
import { drawSwarm } from "./swarm.js";
import { line, plural } from "./words.js";

const POLL_MS = 1000;
const COPIED_MS = 1500;

const chats = new Map(); // It has those that are stored, and those that were begun in this tab.
let chat; // This one is shown.
let state = null; // This is the server's last answer to `GET /swarm`,
let trouble = null; // and this is the error that has come since, if any.
let frame = 0;
let polls = 0;

const isLocked = () => trouble?.code === "invalid_api_key";
const card = () => (state?.model.id === chat.record.model ? state.model : null);
const canReason = () => card()?.capabilities?.includes("thinking") ?? true; // until it is known
const storedChats = () =>
  [...chats.values()]
    .filter(({ isStored }) => isStored)
    .sort((a, b) => b.record.changed_at - a.record.changed_at);

// Drawing.

/** Tokens can come faster than frames, and drawing each would lock the page. */
function drawSoon() {
  frame ||= requestAnimationFrame(draw);
}

function draw() {
  cancelAnimationFrame(frame);
  frame = 0;
  const stored = storedChats();
  drawChatList(stored, storage.storedIds().filter((id) => !chats.has(id)), chat);
  drawModels();
  drawComposer();
  drawAlerts();
  drawMessages(chat);
  drawSwarm(state, trouble);
  document.title = chat.isStored ? `${chat.title} · Lumabri` : "Lumabri";
}

function drawModels() {
  const served = state?.models ?? [];
  const chosen = chat.record.model;
  const options = served.map((name) => make("option", { value: name }, name));
  if (chosen && !served.includes(chosen)) {
    options.push(make("option", { value: chosen }, state ? `${chosen} (not served)` : chosen));
  }
  update(byId("model"), options);
  if (byId("model").value !== chosen) byId("model").value = chosen;
  const { quant, context_length } = card() ?? {};
  update(byId("model-facts"), line(quant, context_length && `${plural(context_length, "token")} of context`));
}

function drawComposer() {
  const [shown, other] = (isLocked() ? ["unlock", "ask"] : ["ask", "unlock"]).map(byId);
  if (shown.hidden) {
    [shown.hidden, other.hidden] = [false, true];
    shown.elements[0].focus();
  }
  if (byId("prompt").value !== chat.record.draft) byId("prompt").value = chat.record.draft;
  update(byId("send"), chat.running ? "Stop" : "Send");
  // A screen reader hears this, where the log would give it a reply token by token.
  update(byId("announcement"), chat.running ? "The model is replying." : chat.turns.at(-1)?.answer);
}

function drawAlerts() {
  const alert = (...children) => make("p", { class: "error" }, ...children);
  const retry = make("button", { "data-action": "retry" }, "Try again");
  const alerts = [];
  if (isLocked()) {
    const request = make("p", {}, "This server needs its API key.");
    alerts.push(hasKey() ? alert("The server does not know that key. Check it, and enter it again.") : request);
  } else if (chat.failure) {
    alerts.push(alert(make("span", {}, chat.failure.message), chat.canTryAgain && retry));
  } else if (trouble) {
    alerts.push(alert(trouble.message));
  }
  if (!chat.hasRoom) {
    alerts.push(alert("This chat is not saved, since the browser's storage is full or blocked. Delete other chats, or allow it."));
  }
  update(byId("alerts"), alerts);
}

// Chats. The address names the one that is shown, so reloading and Back both work.

function loadChat(id) {
  const record = storage.load(id);
  const known = chats.get(id);
  if (known?.running) return;
  if (record) chats.set(id, Object.assign(known ?? new Chat(id, record, drawSoon), { record, isStored: true }));
  else chats.delete(id);
}

function showAddressedChat() {
  chat = chats.get(location.hash.slice(1)) ?? beginChat();
  history.replaceState(null, "", `#${chat.id}`);
  draw();
}

function beginChat() {
  const begun = Chat.begin(chat ?? storedChats()[0], drawSoon);
  // It takes no model that has gone since. An empty name is filled in by the next poll.
  if (!state?.models.includes(begun.record.model)) begun.record.model = state?.model.id ?? "";
  chats.set(begun.id, begun);
  return begun;
}

function deleteChat(id) {
  if (!confirm(`Delete “${chats.get(id)?.title ?? "Unreadable chat"}”? It cannot be brought back.`)) return;
  chats.get(id)?.abandon();
  chats.delete(id);
  storage.remove(id);
  for (const other of storedChats()) if (!other.hasRoom) other.save();
  showAddressedChat();
  byId("new-chat").focus();
}

function change(fields) {
  Object.assign(chat.record, fields);
  if (chat.isStored) chat.save();
  drawSoon();
}

// The server.

async function refresh() {
  const poll = ++polls;
  const wanted = chat.record.model;
  const answer = await fetchState(state?.models.includes(wanted) ? wanted : "").catch((error) => error);
  if (poll !== polls) return; // A later poll has overtaken this one.
  if (answer instanceof Error) {
    trouble = answer;
    if (trouble.code === "model_not_found") state = null;
  } else {
    [state, trouble] = [answer, null];
    chat.record.model ||= state.model.id;
  }
  drawSoon();
}

async function keepRefreshing() {
  if (!document.hidden && !isLocked()) await refresh();
  setTimeout(keepRefreshing, POLL_MS);
}

// The user.

async function copyBy(button, text) {
  await copy(text);
  button.animate([{ "--copied": "' ✓'" }, { "--copied": "' ✓'" }], COPIED_MS);
}

const ACTIONS = {
  "copy-code": (button) => copyBy(button, button.closest("figure").querySelector("pre").textContent),
  "copy-answer": (button) => copyBy(button, chat.turns[button.closest("article").dataset.turn].answer),
  retry() {
    if (!chat.running) chat.retry(canReason());
    byId("prompt").focus();
  },
};

function send() {
  if (chat.running || !chat.record.draft.trim()) return;
  chat.send(canReason());
  draw();
}

document.querySelector("main").onclick = ({ target }) => ACTIONS[target.dataset.action]?.(target);

byId("send").onclick = (event) => {
  event.preventDefault();
  if (event.detail > 1) return; // The second click of a double click would undo the first.
  if (chat.running) chat.stop();
  else send();
};

byId("prompt").oninput = ({ target }) => change({ draft: target.value });

byId("prompt").onkeydown = (event) => {
  if (event.isComposing) return;
  if (event.key === "Escape") chat.stop();
  if (event.key === "Enter" && !event.shiftKey) {
    event.preventDefault();
    send();
  }
};

byId("unlock").onsubmit = (event) => {
  event.preventDefault();
  setKey(byId("key").value);
  byId("key").value = "";
  refresh();
};

byId("model").onchange = ({ target }) => {
  change({ model: target.value });
  refresh();
};

byId("show-settings").onclick = () =>
  editSettings(chat.record, canReason(), (settings) => {
    change(settings);
    chat.save();
  });

byId("chats").onclick = (event) => {
  const { target } = event;
  if (target.dataset.delete) return deleteChat(target.dataset.delete);
  const link = target.closest("a");
  if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  history.pushState(null, "", link.href);
  showAddressedChat();
  byId("chats").togglePopover(false);
  byId("prompt").focus();
};

addEventListener("popstate", showAddressedChat);

addEventListener("pagehide", () => {
  for (const each of chats.values()) if (each.running) each.save();
});

// A page that the browser had put aside has missed what other tabs stored.
addEventListener("pageshow", ({ persisted }) => persisted && location.reload());

storage.watch((id) => {
  loadChat(id);
  showAddressedChat();
});

storage.storedIds().forEach(loadChat);
showAddressedChat();
keepRefreshing();
