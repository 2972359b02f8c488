// The widgets of a form. Each is `{ input, node, read }`. The label points at `input`, and `node` is the element to
// show if it differs. `read` returns the value, returns `undefined` if the widget is blank, or throws a `Mistake`.

import { acceptFiles, el } from "./dom.js";
import { fromBase64, Urls } from "./files.js";
import * as format from "./format.js";
import { imageView } from "./images.js";
import { isNumber, isObject, parse, pretty, write } from "./json.js";

export class Mistake extends Error {}

const CODE = { class: "mono", spellcheck: "false", autocapitalize: "off", autocomplete: "off" };
const SAMPLE_NAMES = { image: "A grey square", audio: "A moment of silence", video: "One grey frame" };

function attempt(text) {
  try {
    return parse(text);
  } catch {
    return undefined;
  }
}

/** Parse a number, including forms that JSON does not allow, such as `.5`, `+2` and `3.`. */
function toNumber(text) {
  const exact = attempt(text);
  if (isNumber(exact)) return exact;
  if (Number.isFinite(Number(text))) return Number(text);
  throw new Mistake(`“${text}” is not a number.`);
}

function typedIn(input, text, convert) {
  input.value = text;
  return { input, read: () => (input.value.trim() ? convert(input.value.trim()) : undefined) };
}

export function text(value, { multiline }) {
  const input = multiline ? el("textarea", { rows: 3 }) : el("input", { autocomplete: "off" });
  input.value = value ?? "";
  return { input, read: () => input.value || undefined };
}

export const number = (value) => typedIn(el("input", CODE), String(value ?? ""), toNumber);

/** Make a widget for a cell whose type the model does not declare. */
export const anyScalar = (value) => typedIn(el("input", CODE), String(value ?? ""), (typed) => attempt(typed) ?? typed);

export function checkbox(value) {
  const input = el("input", { type: "checkbox", checked: value === true });
  return { input, read: () => input.checked };
}

export function choice(value, choices) {
  const option = (each) => el("option", { selected: write(each) === write(value ?? null) }, String(each ?? "(none)"));
  const input = el("select", {}, choices.map(option));
  return { input, read: () => choices[input.selectedIndex] ?? undefined };
}

export function json(value, { objectOnly = false } = {}) {
  return typedIn(el("textarea", { ...CODE, rows: 3 }), value === undefined ? "" : pretty(value), (typed) => {
    const parsed = attempt(typed);
    if (parsed === undefined) throw new Mistake("This is not valid JSON.");
    if (objectOnly && !isObject(parsed)) throw new Mistake("Expected a JSON object.");
    return parsed;
  });
}

/** Make a widget for a table row, typed as JSON items or pasted as numbers. A `width` of -1 allows any width. */
export function row(values, width) {
  return typedIn(el("textarea", { ...CODE, rows: 4 }), write(values).slice(1, -1), (typed) => {
    const bare = typed.replace(/^\[+|[\],\s]+$/g, "");
    const cells =
      attempt(`[${bare}]`) ??
      bare
        .trim()
        .split(/\s*[,;\t]\s*|\s+/)
        .map((cell) => (cell ? toNumber(cell) : null));
    if (width !== -1 && cells.length !== width) {
      throw new Mistake(`Expected ${format.plural(width, "value")}, got ${cells.length}.`);
    }
    return cells;
  });
}

/** Make a file picker. Until a `File` is chosen, its value is the sample: base64 for media, or text for bytes. */
export function file(sample, kind) {
  const input = el("input", { type: "file", class: "unseen", accept: kind !== "bytes" && `${kind}/*` });
  const [preview, caption, urls] = [el("div", { class: "preview" }), el("span"), new Urls()];
  const remove = el("button", { type: "button", class: "link" }, "Remove");
  const prompt = el("label", {}, input, el("span", { class: "link" }, "Choose a file"), " or drop one here");
  const node = el("div", { class: "drop" }, preview, el("div", {}, el("p", {}, caption, " ", remove), prompt));
  let chosen;

  function show(blob) {
    if (kind === "image") return preview.append(imageView(blob, "Preview", urls));
    const player = el(kind, { src: urls.lend(blob), controls: true });
    player.onerror = () => player.remove(); // The server reads more formats than a browser does.
    preview.append(player);
  }

  function choose(next) {
    chosen = next;
    urls.release();
    preview.replaceChildren();
    remove.hidden = !chosen;
    if (chosen) caption.textContent = `${chosen.name} · ${format.bytes(chosen.size)}`;
    else caption.textContent = sample ? `${SAMPLE_NAMES[kind] ?? write(sample)}, as a sample` : "No file";
    if (kind !== "bytes" && (chosen || sample)) show(chosen ?? fromBase64(sample));
    node.dispatchEvent(new Event("input", { bubbles: true }));
  }

  acceptFiles(node, input, choose);
  remove.onclick = () => {
    choose(undefined);
    input.focus();
  };
  choose(undefined);
  return { input, node, read: () => chosen ?? sample };
}
