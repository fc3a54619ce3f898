// A block of code: its caption, a button that copies it, and highlight.js's colours.

import { make } from "./dom.js";
import hljs from "./vendor/highlight.min.js";

const MAX_HIGHLIGHTED_CHARS = 20_000; // Longer code is plain, since colouring it would stall the page.
const MAX_REMEMBERED = 100;

const ENTITIES = { "&amp;": "&", "&lt;": "<", "&gt;": ">", "&quot;": '"', "&#x27;": "'" };

// A reply is drawn again for every frame in which it grows, and its earlier blocks do not change.
const remembered = new Map();

/** `caption` is all that follows the opening fence. Its first word may name a language. */
export function codeBlock(text, caption) {
  const key = `${caption}\n${text}`;
  if (remembered.size > MAX_REMEMBERED) remembered.clear();
  if (!remembered.has(key)) remembered.set(key, highlight(text, caption.split(/\s/)[0]));
  const button = make("button", { class: "quiet", "data-action": "copy-code" }, "Copy code");
  return make(
    "figure",
    {},
    make("figcaption", {}, make("span", {}, caption), button),
    make("pre", { tabindex: 0 }, remembered.get(key).cloneNode(true)),
  );
}

/** highlight.js writes only spans and escaped text, which are read here without an HTML parser. */
function highlight(text, language) {
  if (!hljs.getLanguage(language) || text.length > MAX_HIGHLIGHTED_CHARS) return make("code", {}, text);
  const open = [make("code")];
  const html = hljs.highlight(text, { language }).value;
  for (const [, classes, escaped] of html.matchAll(/<span class="([^"]*)">|<\/span>|([^<]+)/g)) {
    if (escaped) open.at(-1).append(escaped.replace(/&[^;]+;/g, (entity) => ENTITIES[entity]));
    else if (classes === undefined) open.pop();
    else open.push(open.at(-1).appendChild(make("span", { class: classes })));
  }
  return open[0];
}
