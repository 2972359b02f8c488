// Whatever the server or a model says reaches the page through here, and only ever as text.

export const byId = (id) => document.getElementById(id);

/** An element. An attribute or a child that is `false`, `null` or `undefined` is left out. */
export function el(tag, attributes = {}, ...children) {
  const isGiven = (value) => value !== false && value != null;
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (isGiven(value)) element.setAttribute(name, value === true ? "" : value);
  }
  element.append(...children.flat().filter(isGiven));
  return element;
}

/** Writing the same text again would drop a selection, and make a screen reader repeat itself. */
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

/** The same care, for children that hold no state of their own. */
export function setChildren(element, children) {
  const old = element.children;
  const isSame = old.length === children.length && children.every((child, index) => child.isEqualNode(old[index]));
  if (!isSame) element.replaceChildren(...children);
}

/** A coloured dot with its words. `tone` is `good`, `busy`, `bad` or empty. */
export function setState(element, tone, text) {
  element.dataset.tone = tone;
  setText(element, text);
}
