// All content from the server or a model reaches the page through these functions, and only as text.

export const byId = (id) => document.getElementById(id);

/** Create an element. An attribute or a child that is `false`, `null` or `undefined` is left out. */
export function el(tag, attributes = {}, ...children) {
  const isGiven = (value) => value !== false && value != null;
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (isGiven(value)) element.setAttribute(name, value === true ? "" : value);
  }
  element.append(...children.flat().filter(isGiven));
  return element;
}

/** Set the text only if it differs. Rewriting it would drop a selection and make a screen reader repeat it. */
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

/** Replace the children only if they differ. The children must hold no state of their own. */
export function setChildren(element, children) {
  const old = element.children;
  const isSame = old.length === children.length && children.every((child, index) => child.isEqualNode(old[index]));
  if (!isSame) element.replaceChildren(...children);
}

/** Show a coloured dot with a label. `tone` is `good`, `busy`, `bad` or empty. */
export function setState(element, tone, text) {
  element.dataset.tone = tone;
  setText(element, text);
}
