// Draws the list of stored chats, newest first.

import { byId, make, update } from "./dom.js";

/** `unreadableIds` are listed too, so that they can be deleted and are not lost in silence. */
export function drawChatList(chats, unreadableIds, current) {
  const items = chats.map((chat) => {
    const attributes = { href: `#${chat.id}`, "aria-current": chat === current && "page" };
    const link = make("a", attributes, chat.running && make("i", { class: "dot" }), chat.title);
    return item(chat.id, link);
  });
  const title = "It is damaged, or a later version of Lumabri wrote it.";
  const unreadable = unreadableIds.map((id) => item(id, make("span", { title }, "Unreadable chat")));
  update(byId("chat-list"), items, unreadable);
}

function item(id, label) {
  const attributes = { class: "quiet", "data-delete": id, "aria-label": `Delete ${label.textContent}` };
  return make("li", {}, label, make("button", attributes, "×"));
}
