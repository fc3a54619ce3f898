// Chats in the browser's localStorage, each under a key of its own, so that tabs do not collide.
//
// Format 1 is the JSON of:
//   { format: 1, changed_at (in ms), model, system, sampling: {the API's parameters}, draft,
//     turns: [{ prompt, answer, reasoning, model, ending, notices: [text], summary }] }
// `ending` is a finish_reason, "stopped" or "broken". `summary` has a few figures from the API's
// object `lumabri`, or is null. `draft` is text that the model has not seen.

export const FORMAT = 1;

const PREFIX = "lumabri.chat.";

/** A browser that blocks all cookies throws when a storage is so much as named. This is null then. */
export function openStorage(name) {
  try {
    return window[name];
  } catch {
    return null;
  }
}

const store = openStorage("localStorage");

export const storedIds = () =>
  Object.keys(store ?? {})
    .filter((key) => key.startsWith(PREFIX))
    .map((key) => key.slice(PREFIX.length));

/** The chat, or null if it is gone, damaged, or in the format of a later Lumabri. */
export function load(id) {
  try {
    const chat = JSON.parse(store.getItem(PREFIX + id));
    return isChat(chat) ? chat : null;
  } catch {
    return null;
  }
}

/** Whether there was room for it. */
export function save(id, chat) {
  try {
    store.setItem(PREFIX + id, JSON.stringify(chat));
    return true;
  } catch {
    return false;
  }
}

export function remove(id) {
  store?.removeItem(PREFIX + id);
}

/** Call `listener` with the id of any chat that another tab changes or removes. */
export function watch(listener) {
  addEventListener("storage", ({ key }) => {
    if (key?.startsWith(PREFIX)) listener(key.slice(PREFIX.length));
  });
}

function isChat({ format, changed_at, model, system, sampling, draft, turns }) {
  const areTexts = (...values) => values.every((value) => typeof value === "string");
  return (
    format === FORMAT &&
    Number.isFinite(changed_at) &&
    sampling instanceof Object &&
    areTexts(model, system, draft) &&
    turns.every((turn) => areTexts(turn.prompt, turn.answer, turn.reasoning, ...turn.notices))
  );
}
