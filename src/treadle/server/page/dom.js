// Strings enter the document only as text nodes.

export const byId = (id) => document.getElementById(id);

export function element(tag, className = "", ...children) {
  const node = Object.assign(document.createElement(tag), { className });
  node.append(...children);
  return node;
}

/** Show a message in its box, or hide the box if there is none. */
export function announce(box, message = "") {
  if (box.textContent !== message) box.textContent = message; // a screen reader repeats each change
  box.hidden = !message;
}

export const number = (value, digits = 0) =>
  value.toLocaleString("en-US", { maximumFractionDigits: digits });
