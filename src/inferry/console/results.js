// Shows a model's outputs. The kind of a value is inferred from its structure, since many models declare none.

import { el, followEnd } from "./dom.js";
import { fromBase64, looksLikeImage, Urls } from "./files.js";
import * as format from "./format.js";
import { imageView } from "./images.js";
import { isNumber, isObject, pretty, write } from "./json.js";

const MOST_BARS = 6;
const MOST_ROWS = 8;
const MOST_ITEMS = 24;
const MOST_LINES = 200;

const isConcept = (value) => isObject(value) && typeof value.name === "string" && isNumber(value.value);
const isRegion = (value) =>
  isObject(value) &&
  value.box?.length === 4 &&
  isListOf(isNumber, value.box) &&
  Array.isArray(value.concepts) &&
  value.concepts.every(isConcept);
const isBase64 = (text) => typeof text === "string" && text.length % 4 === 0 && /^[A-Za-z0-9+/]*={0,2}$/.test(text);
const isFile = (value) => isObject(value) && Object.keys(value).length === 1 && isBase64(value.b64);
const isListOf = (test, value) => Array.isArray(value) && value.length > 0 && value.every(test);

export class Result {
  node = el("div", { class: "outputs" });
  call;
  #outputs = new Map();

  constructor(call) {
    this.call = call;
  }

  /** Add a whole response, or the next chunk of a stream. */
  add(outputs) {
    for (const { field, rows } of outputs) {
      if (!this.#outputs.has(field.name)) {
        const body = el("div");
        this.#outputs.set(field.name, { body, urls: new Urls() });
        this.node.append(el("div", { class: "output" }, el("h3", {}, field.name), body));
      }
      const { body, urls } = this.#outputs.get(field.name);
      urls.release();
      const views = this.#views(field, rows, urls);
      if (views) body.replaceChildren(...views);
      else if (this.call.isStream) extend(body, rows[0]);
      else body.replaceChildren(...plain(field, rows));
    }
  }

  release() {
    this.#outputs.forEach(({ urls }) => urls.release());
  }

  /** Return a visual view of each row, or `null` unless every row has one. */
  #views(field, rows, urls) {
    const isUnbatched = field.labels?.length === rows.length && rows.every(isNumber);
    const shown = isUnbatched ? [rows] : rows.slice(0, MOST_ROWS);
    const views = shown.map((value) => this.#view(field, value, urls));
    if (!views.length || views.includes(null)) return null;
    if (shown.length === 1) return views;
    return views.flatMap((view, index) => [el("p", { class: "hint" }, `Row ${index + 1} of ${rows.length}`), view]);
  }

  #view(field, value, urls) {
    const list = Array.isArray(value) ? value : [value];
    if (isListOf(isConcept, list)) return bars(list);
    if (isListOf(isRegion, list)) return regions(list, this.#picture(list.length, urls));
    if (isFile(value)) return download(field, value.b64, urls, this.call.model);
    // A booster's file keeps no labels, so its classes are shown by number.
    if (isListOf(isNumber, value) && (field.labels || field.name === "predict_proba")) {
      return bars(value.map((score, index) => ({ name: field.labels?.[index] ?? String(index), value: score })));
    }
    return null;
  }

  #picture(count, urls) {
    const image = this.call.inputs.find(({ field }) => field.kind === "image")?.value;
    const alt = `The input, with ${format.plural(count, "region")}`;
    return image ? imageView(image instanceof File ? image : fromBase64(image), alt, urls, this.call.model) : null;
  }
}

const block = (kind, ...children) => el("pre", { class: `block ${kind}`, tabindex: 0 }, ...children);

function plain(field, rows) {
  const value = rows.length === 1 ? rows[0] : rows;
  const isBrief =
    isNumber(value) || typeof value === "boolean" || (field.holds === "label" && typeof value === "string");
  if (isBrief) return [el("p", { class: "figure" }, String(value))];
  if (typeof value === "string") return [block("prose", value)];
  const [abridged, view] = [pretty(value, MOST_ITEMS), block("mono")];
  view.textContent = abridged;
  if (!/… \d+ more/.test(abridged)) return [view];
  const more = el("button", { type: "button", class: "link" }, "Show all");
  more.onclick = () => {
    view.textContent = pretty(value);
    view.focus();
    more.remove();
  };
  return [view, more];
}

/** Append a chunk. Text chunks are joined, and any other chunk gets its own line. */
function extend(body, value) {
  const isText = typeof value === "string";
  if (!body.firstChild?.matches("pre")) body.replaceChildren(block(isText ? "prose" : "mono"));
  const log = body.firstChild;
  followEnd(log);
  log.append(isText ? value : `${pretty(value, MOST_ITEMS)}\n`);
  if (!isText && log.childNodes.length > MOST_LINES) {
    log.firstChild.remove();
    log.firstChild.data = "…\n";
  }
}

/** Return one row of a bar chart. `length` is between 0 and 1, and `figure` is the text after the bar. */
export function barRow(label, length, figure, figureAttributes = {}) {
  const fill = el("span");
  fill.style.width = `${length * 100}%`;
  return el(
    "li",
    {},
    el("span", { class: "label", title: label }, label),
    el("span", { class: "track", "aria-hidden": "true" }, fill),
    el("span", { class: "score", ...figureAttributes }, figure),
  );
}

function bars(concepts, most = MOST_BARS) {
  const sorted = concepts.toSorted((a, b) => b.value - a.value);
  const [low, high] = [Math.min(0, sorted.at(-1).value), Math.max(1, sorted[0].value)];
  const areShares = low === 0 && high === 1;
  const bar = ({ name, value }) => {
    const score = areShares ? format.percent(+value) : format.score(value);
    return barRow(name, (value - low) / (high - low), score, { title: write(value) });
  };
  const list = el("ol", { class: "bars", tabindex: -1 }, sorted.slice(0, most).map(bar));
  if (sorted.length <= most) return list;
  const more = el("button", { type: "button", class: "link" }, `Show all ${sorted.length}`);
  more.onclick = () => {
    list.replaceChildren(...sorted.map(bar));
    list.focus();
    more.remove();
  };
  return el("div", {}, list, more);
}

function regions(found, picture) {
  const boxes = found.map(({ box: [left, top, right, bottom], concepts }, index) => {
    const [best] = concepts.toSorted((a, b) => b.value - a.value);
    const box = el("div", { class: "box" }, el("span", {}, `${index + 1} ${best?.name ?? ""}`.trim()));
    box.style.inset = [top, 1 - right, 1 - bottom, left].map((side) => `${side * 100}%`).join(" ");
    return box;
  });
  const scores = found.flatMap(({ concepts }, index) =>
    concepts.length ? [el("p", { class: "hint" }, `Region ${index + 1}`), bars(concepts, Infinity)] : [],
  );
  const list = el("div", { class: "region-scores", tabindex: 0, role: "group", "aria-label": "Scores" }, scores);
  return el("div", {}, el("div", { class: "regions" }, picture, boxes), scores.length > 0 && list);
}

function download(field, base64, urls, model) {
  const blob = fromBase64(base64);
  const src = urls.lend(blob);
  const isImage = field.kind === "image" || looksLikeImage(base64);
  const isPlayable = field.kind === "audio" || field.kind === "video";
  const media = isImage
    ? imageView(blob, field.name, urls, model)
    : isPlayable && el(field.kind, { src, controls: true });
  return el(
    "div",
    { class: "file" },
    media,
    el("a", { href: src, download: field.name }, `Save (${format.bytes(blob.size)})`),
  );
}
