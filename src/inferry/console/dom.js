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

export const toneOf = (state) => ({ ready: "good", loading: "busy", draining: "busy", failed: "bad" })[state] ?? "";

/** Copy a template. The result finds an element of the copy by its id, or with no id gives the copy itself. */
export function copyOf(template) {
  const root = document.importNode(byId(template).content.firstElementChild, true);
  return (id) => (id ? root.querySelector(`#${id}`) : root);
}

/** Show a child for each item. A child whose key stays is kept and updated, with its focus and any selected text. */
export function setKeyedChildren(element, items, keyOf, create, update = () => {}) {
  const keys = items.map((item) => keyOf(item));
  const wanted = new Set(keys);
  [...element.children].forEach((child) => wanted.has(child.dataset.key) || child.remove());
  items.forEach((item, index) => {
    let child = element.children[index];
    if (child?.dataset.key !== keys[index]) {
      child = element.insertBefore(create(item), child ?? null);
      child.dataset.key = keys[index];
    }
    update(child, item);
  });
  [...element.children].slice(items.length).forEach((child) => child.remove());
}

/** A button that is turned off in this way keeps its place and the focus, so a late press of it does nothing. */
export const setEnabled = (button, enabled) => button.setAttribute("aria-disabled", !enabled);

export const isEnabled = (button) => button.getAttribute("aria-disabled") !== "true";

export function onPress(button, action) {
  button.onclick = () => {
    if (isEnabled(button)) action();
  };
}

export function onSubmit(form, action) {
  form.onsubmit = (event) => {
    event.preventDefault();
    action();
  };
}

/** Pass on each file that is chosen with the input or dropped on the area. */
export function acceptFiles(area, input, take) {
  input.onchange = () => {
    if (input.files[0]) take(input.files[0]);
    input.value = ""; // Otherwise, choosing the same file again after editing it would go unnoticed.
  };
  area.ondragover = (event) => {
    event.preventDefault();
    area.classList.add("over");
  };
  area.ondragleave = () => area.classList.remove("over");
  area.ondrop = (event) => {
    event.preventDefault();
    area.classList.remove("over");
    if (event.dataTransfer.files[0]) take(event.dataTransfer.files[0]);
  };
}

/** Ask a question in a dialog, and resolve to whether the user has agreed. */
export function confirm(question, detail) {
  const dialog = byId("confirm");
  setText(byId("confirm-title"), question);
  setText(byId("confirm-text"), detail);
  byId("confirm-yes").onclick = () => dialog.close("yes");
  byId("confirm-no").onclick = () => dialog.close();
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => (dialog.onclose = () => resolve(dialog.returnValue === "yes")));
}

const following = new WeakSet();

/** Scroll to the end unless the user has scrolled up. Measure once per frame, or a fast stream would stall. */
export function followEnd(log) {
  if (following.has(log)) return;
  following.add(log);
  const wasAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 8;
  requestAnimationFrame(() => {
    following.delete(log);
    if (wasAtEnd) log.scrollTop = log.scrollHeight;
  });
}
