// Making and updating elements. A string always becomes a text node, and is never parsed as HTML.

export const byId = (id) => document.getElementById(id);

/** An attribute or a child that is false, null or undefined is left out. */
export function make(tag, attributes = {}, ...children) {
  const isGiven = (value) => value !== false && value !== null && value !== undefined;
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (isGiven(value)) element.setAttribute(name, value);
  }
  for (const child of children.flat()) if (isGiven(child)) element.append(child);
  return element;
}

/**
 * Give `parent` children that look like these, and keep every node that can be kept, so that the
 * selection, the focus and scrolling all survive. Listeners therefore belong on `parent`.
 */
export function update(parent, ...children) {
  updateChildren(parent, make("div", {}, ...children));
}

function updateChildren(parent, model) {
  const shown = [...parent.childNodes];
  const wanted = [...model.childNodes];
  wanted.forEach((node, index) => {
    const old = shown[index];
    if (!old) parent.append(node);
    else if (old.nodeName !== node.nodeName) old.replaceWith(node);
    else if (old instanceof Text) updateText(old, node.data);
    else if (!old.isEqualNode(node)) updateElement(old, node);
  });
  for (const extra of shown.slice(wanted.length)) extra.remove();
}

function updateText(node, text) {
  let same = 0;
  while (same < text.length && node.data[same] === text[same]) same++;
  node.replaceData(same, node.length - same, text.slice(same));
}

function updateElement(element, model) {
  for (const name of new Set([...element.getAttributeNames(), ...model.getAttributeNames()])) {
    if (name === "open") continue; // The reader decides whether details are open.
    if (model.hasAttribute(name)) element.setAttribute(name, model.getAttribute(name));
    else element.removeAttribute(name);
  }
  updateChildren(element, model);
}

/** Browsers keep `navigator.clipboard` from a page that came over plain HTTP, as at home. */
export async function copy(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text);
  const focused = document.activeElement;
  const field = make("textarea", { class: "unseen", readonly: "" }, text);
  document.body.append(field);
  field.select();
  document.execCommand("copy");
  field.remove();
  focused.focus();
}
