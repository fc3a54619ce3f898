// A model's Markdown as elements. markdown-it only parses, so no HTML is ever written or read.
//
// No character of a reply may vanish, unless it is plainly markup. So HTML, entities, links,
// images and link definitions stay as they were typed, which also keeps other hosts out of reach.

import { codeBlock } from "./code.js";
import { make } from "./dom.js";
import MarkdownIt from "./vendor/markdown-it.esm.min.mjs";

const WORD = String.raw`\p{Script=Latin}\p{Script=Greek}\d`;

// What CommonMark takes for markup, and a programmer or a mathematician does not.
const NOT_MARKUP = new RegExp(
  [
    String.raw`(?<=[${WORD})\]])\*+(?=[${WORD}(\[]|-\d)`, // x**2, (a+b)*c
    String.raw`(?<=/)\*+(?=[/.])|(?<=/)\*(?!\*)|\*\*(?=/\*)|(?<![${WORD}*])\*(?=\.\w|/)`, // **/*.py
    String.raw`__+`, // __init__
    String.raw`\\[^*_|#~\x60\n]`, // \(x\), \\server
  ].join("|"),
  "uy",
);

const parser = new MarkdownIt({ html: false });
parser.disable(["link", "image", "autolink", "reference", "entity", "lheading"]);
parser.inline.ruler.before("escape", "not_markup", (state, isLookingAhead) => {
  NOT_MARKUP.lastIndex = state.pos;
  const [text] = NOT_MARKUP.exec(state.src) ?? [];
  if (!text) return false;
  if (!isLookingAhead) state.pending += text;
  state.pos += text.length;
  return true;
});

export function markdown(text) {
  const root = make("div");
  build(parse(text), root);
  return [...root.childNodes];
}

/** A table drops the cells that its header lacks, so a row with too many is mended and read again. */
function parse(text) {
  const tokens = parser.parse(text, {});
  const lines = text.split(/\r\n?|\n/);
  let columns = 0;
  let isMended = false;
  for (const { type, map } of tokens) {
    if (type === "table_open") columns = 0;
    if (type === "th_open") columns++;
    if (type === "tr_open" && columns && borders(lines[map[0]]).length >= columns) {
      lines[map[0]] = mendRow(lines[map[0]], columns);
      isMended = true;
    }
  }
  return isMended ? parser.parse(lines.join("\n"), {}) : tokens;
}

/** The places of the pipes that stand between two cells. */
function borders(row) {
  const first = row.search(/[^\s>]/);
  const last = row.trimEnd().length - 1;
  const pipes = [...row.matchAll(/(?<!\\)\|/g)].map(({ index }) => index);
  return pipes.filter((index) => first < index && index < last);
}

/** Escape the pipes that are too many: first those in code, then those without spaces around. */
function mendRow(row, columns) {
  const isInCode = (at) => row.slice(0, at).split("`").length % 2 === 0;
  const doubt = (at) => (isInCode(at) ? 2 : row.slice(at - 1, at + 2) === " | " ? 0 : 1);
  const surest = borders(row).sort((a, b) => doubt(a) - doubt(b));
  const extra = new Set(surest.slice(columns - 1));
  return row.replace(/\|/g, (pipe, at) => (extra.has(at) ? "\\|" : pipe));
}

function build(tokens, root) {
  const open = [root];
  for (const token of tokens) {
    if (token.hidden) continue; // These are the paragraphs of a tight list.
    const parent = open.at(-1);
    if (token.type === "inline") build(token.children, parent);
    else if (token.nesting === 0) parent.append(leaf(token));
    else if (token.nesting < 0) open.pop();
    else open.push(container(token, parent));
  }
}

function container(token, parent) {
  const element = make(token.tag, {
    value: token.type === "list_item_open" && (token.info || null),
    "data-align": token.attrGet("style")?.replace("text-align:", ""),
  });
  const isTable = token.tag === "table";
  parent.append(isTable ? make("div", { class: "table", tabindex: 0 }, element) : element);
  return element;
}

function leaf({ type, tag, content, info }) {
  switch (type) {
    case "fence":
    case "code_block":
      return codeBlock(content.replace(/\n$/, ""), info.trim());
    case "code_inline":
      return make("code", {}, content);
    case "softbreak":
    case "hardbreak":
    case "hr":
      return make(tag);
    default:
      return content;
  }
}
