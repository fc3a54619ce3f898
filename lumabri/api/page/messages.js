// Draws the turns of a chat, and keeps the newest in view unless the reader has scrolled away.

import { byId, make, update } from "./dom.js";
import { markdown } from "./markdown.js";
import { line, number, plural, sentence, size } from "./words.js";

const ENDINGS = { stopped: "Stopped", broken: "Incomplete", length: "Cut off at the length limit" };
const NEAR_END_PX = 60;

const log = byId("log");
const finishedAnswers = new WeakMap(); // Parsing only the growing answer keeps a long chat quick.
let shownChat = null;
let shownRun = null;

export function drawMessages(chat) {
  const hasBegun = chat !== shownChat || (chat.running && chat.running !== shownRun);
  const isFollowing = log.scrollHeight - log.scrollTop - log.clientHeight < NEAR_END_PX;
  if (chat !== shownChat) log.replaceChildren();
  [shownChat, shownRun] = [chat, chat.running];

  const { turns, record } = chat;
  update(
    log,
    record.system && make("p", { class: "system" }, make("b", {}, "System "), record.system),
    turns.flatMap((turn, index) => [
      make("article", { class: "user", "aria-label": "You" }, turn.prompt),
      reply(chat, turn, index, index === turns.length - 1),
    ]),
    !turns.length && welcome(),
  );
  if (hasBegun || isFollowing) log.scrollTop = log.scrollHeight;
}

function welcome() {
  const logo = make("img", { src: "page/icon.svg", alt: "" });
  return make("div", { class: "welcome" }, logo, make("p", {}, "Ask something to begin."));
}

function reply(chat, turn, index, isLast) {
  const isRunning = isLast && chat.running;
  const reasoning = make("div", { class: "reasoning" }, turn.reasoning);
  return make(
    "article",
    { class: "reply", "aria-label": "Model", "data-turn": index },
    make(
      "details",
      { hidden: !turn.reasoning && "", open: isRunning ? "" : null },
      make("summary", {}, "Reasoning"),
      reasoning,
    ),
    answer(turn),
    notices(turn).map((text) => make("p", { class: "notice" }, text)),
    isRunning ? progress(chat.running) : footer(turn, isLast, turn.model !== chat.record.model),
  );
}

function answer(turn) {
  const element = finishedAnswers.get(turn) ?? make("div", { class: "answer" }, markdown(turn.answer));
  if (turn.ending) finishedAnswers.set(turn, element);
  return element.cloneNode(true);
}

function notices({ notices, summary }) {
  const dropped = summary?.dropped;
  const full = `The context is full, so the model did not see the oldest ${plural(dropped ?? 0, "message")}.`;
  return [...notices.map(sentence), ...(dropped ? [full] : [])];
}

function progress({ turn, progress }) {
  const busy = (...children) => make("div", { class: "progress" }, ...children);
  if (turn.answer || turn.reasoning) return busy(make("i", { class: "dot" }), "Writing");
  if (!progress) return busy(make("i", { class: "dot" }), "Waiting for the server");
  const { processed, total, bytes_fetched } = progress;
  return busy(
    make("progress", { value: processed, max: total, "aria-label": "Reading the prompt" }),
    line(
      `Reading the prompt: ${number(processed)} of ${plural(total, "token")}`,
      bytes_fetched && `${size(bytes_fetched)} of weights fetched`,
    ),
  );
}

function footer({ summary, ending, model }, isLast, namesModel) {
  const button = (action, label) => make("button", { class: "quiet", "data-action": action }, label);
  const facts = line(
    ENDINGS[ending],
    namesModel && model,
    summary?.decode_tok_s && `${summary.decode_tok_s.toFixed(1)} tokens/s`,
  );
  return make(
    "footer",
    {},
    button("copy-answer", "Copy"),
    isLast && button("retry", "Retry"),
    summary && checks(summary),
    make("small", { title: summary && `Seed ${summary.seed}` }, facts),
  );
}

/** It says "Checked" only if every result from a peer was. */
function checks({ rows_checked, rows_unchecked }) {
  const badge = (kind, label, title) => make("span", { class: `badge ${kind}`, title }, label);
  const title = `${plural(rows_checked, "row")} from peers computed again, and ${number(rows_unchecked)} not`;
  if (rows_unchecked) return badge("", rows_checked ? "Sampled, the rest on trust" : "Taken on trust", title);
  return rows_checked ? badge("good", "Checked", title) : badge("", "Computed here", null);
}
