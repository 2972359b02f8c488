// Builds the form of one method from its signature. The server omits default values from a signature.

import * as controls from "./controls.js";
import { el, setText } from "./dom.js";
import { plural } from "./format.js";
import { parse, write } from "./json.js";
import { readRefusal } from "./refusals.js";

const MOST_CELLS = 16;
const FILE_KINDS = ["image", "audio", "video", "bytes"];
const BOUNDS = { minimum: "at least", exclusiveMinimum: "above", maximum: "at most", exclusiveMaximum: "below" };

let lastId = 0;

export const isTensor = (field) => [undefined, "tensor", "features"].includes(field.kind);

function typeOf(field) {
  if (isTensor(field)) return (field.datatype ?? "tensor") + (field.shape ? write(field.shape) : "");
  if (field.kind === "scalar") return field.datatype ?? "any";
  if (field.kind === "json") return field.holds ? `${field.holds}s` : (resolved(field.schema).title ?? "json");
  return field.schema?.format ?? field.kind;
}

/** Return a schema with its reference followed. `root` is the schema that holds the definitions. */
function resolved(schema = {}, root = schema) {
  return schema.$ref ? root.$defs[schema.$ref.split("/").pop()] : schema;
}

export function isRequiredRecord({ kind, optional, schema }) {
  return kind === "json" && !optional && "properties" in resolved(schema ?? {});
}

/** Describe the keys of a record, such as a pydantic model, since its sample shows only the required ones. */
function keysOf({ schema }) {
  const { properties = {}, required = [] } = resolved(schema);
  const typeName = (part) => {
    const { anyOf, title, format, type, enum: values } = resolved(part, schema);
    if (anyOf) return anyOf.map(typeName).join(" or ");
    return values?.map((value) => write(value)).join(" or ") ?? format ?? (type === "object" && title ? title : type);
  };
  const keys = Object.entries(properties).map(([name, part]) => {
    const bounds = Object.entries(BOUNDS).flatMap(([key, words]) => (key in part ? [`${words} ${part[key]}`] : []));
    const notes = [typeName(part), ...bounds, !required.includes(name) && "optional", part.description];
    return `${name} (${notes.filter(Boolean).join(", ")})`;
  });
  return keys.length ? `Keys: ${keys.join("; ")}.` : "";
}

/** Return a form that has only options. */
export const optionsForm = (options = []) => new Form({ signature: { inputs: [], options }, sample: {} });

export class Form {
  #entries;
  #inputEntries;

  constructor({ signature, sample, is_guess }) {
    const samples = new Map(Object.entries(sample));
    const inputs = [
      ...(signature.streamed ? [streamedEntry(signature.streamed, samples)] : []),
      ...inputEntries(signature, samples),
      ...(signature.open_inputs ? [openInputsEntry(signature)] : []),
    ];
    const options = [
      ...(signature.options ?? []).map(optionEntry),
      ...(signature.open_options ? [openOptionsEntry()] : []),
    ];
    [this.#entries, this.#inputEntries] = [[...inputs, ...options], inputs];
    const group = (entries) =>
      entries.length > 0 &&
      el(
        "div",
        { class: "fields" },
        entries.map((entry) => entry.node),
      );
    this.node = el(
      "div",
      { class: "form" },
      signature.description && el("p", { class: "muted description" }, signature.description),
      group(inputs),
      is_guess && el("p", { class: "hint" }, "The model does not declare its input fully, so this sample is a guess."),
      options.length > 0 && el("h3", { class: "caption" }, "Options"),
      group(options),
    );
  }

  /**
   * Return `{ inputs, options }`, or `null` if a field is invalid. With `complain`, show each error by its field.
   * An input is `{ field, value }`, with one row's value or a whole tensor. An option is `[name, value]`.
   */
  read({ complain }) {
    const values = { inputs: [], options: [] };
    const wrong = this.#entries.filter((entry) => !entry.addTo(values, complain));
    if (complain) wrong[0]?.input.focus();
    const replaced = values.inputs.map(({ field }) => field.replaces);
    values.inputs = values.inputs.filter(({ field }) => !replaced.includes(field.name));
    return wrong.length ? null : values;
  }

  /** Take over what was typed into another form's fields of the same name and type. */
  copyFrom(other) {
    for (const { name, type, input } of other.#entries) {
      const own = this.#entries.find((each) => each.name === name && each.type === type)?.input;
      if (own?.type === input.type && /^text/.test(input.type)) own.value = input.value;
    }
  }

  /** Show the server's message at the field that it concerns. Return that field's name, if it can be told. */
  showRefusal(message) {
    const { name, text } = readRefusal(
      message,
      this.#entries.map((each) => each.name),
    );
    const soleInput = this.#inputEntries.length === 1 ? this.#inputEntries[0] : undefined;
    const found = this.#entries.find((each) => each.name === name) ?? soleInput;
    found?.refuse(text);
    return found?.name;
  }
}

/** Wrap a control with its label. `add` stores the control's value in the form's values. */
function entry({ name, type, hint, placeholder, examples }, control, add) {
  const { input } = control;
  const id = (input.id = `field-${++lastId}`);
  const mistake = el("p", { class: "mistake", id: `${id}-mistake` });
  input.setAttribute("aria-describedby", `${id}-type ${id}-hint ${id}-mistake`);
  if (placeholder) input.setAttribute("placeholder", placeholder);
  if (examples) input.setAttribute("list", `${id}-examples`);
  const node = el(
    "div",
    { class: input.matches("textarea, [type=file]") ? "field wide" : "field" },
    el("div", { class: "name" }, el("label", { for: id }, name), el("span", { id: `${id}-type`, class: "type" }, type)),
    control.node ?? input,
    examples &&
      el(
        "datalist",
        { id: `${id}-examples` },
        examples.map((value) => el("option", { value })),
      ),
    hint && el("p", { class: "hint", id: `${id}-hint` }, hint),
    mistake,
  );

  /** The server's message stays until the field is edited or the form is sent again. */
  let refusal = "";
  node.addEventListener("input", () => (refusal = ""));

  function report(message) {
    setText(mistake, message);
    input.setAttribute("aria-invalid", Boolean(message));
  }

  function refuse(message) {
    report((refusal = message));
    input.focus();
  }

  function addTo(values, complain) {
    if (complain) refusal = "";
    try {
      add(values, control.read());
      report(refusal);
      return true;
    } catch (error) {
      if (!(error instanceof controls.Mistake)) throw error;
      if (complain) report(error.message);
      return false;
    }
  }

  return { name, type, node, input, addTo, refuse };
}

function required(value) {
  if (value === undefined) throw new controls.Mistake("This needs a value.");
  return value;
}

function inputEntries({ inputs, features }, samples) {
  const isWideTable =
    inputs.length > MOST_CELLS && inputs.every((field) => field.nullable && !FILE_KINDS.includes(field.kind));
  if (isWideTable) return [columnsEntry(inputs, features, samples)];
  const isAlone = inputs.length === 1;
  return inputs.map((field) =>
    field.kind === "features" ? featuresEntry(field) : inputEntry(field, samples.get(field.name), isAlone),
  );
}

function inputEntry(field, sample, isAlone) {
  const isTooLarge = isTensor(field) && !field.optional && sample === undefined;
  const blank = () => {
    if (isTooLarge) return ones(field);
    if (field.kind === "text") return "";
    return field.nullable ? null : required(undefined);
  };
  const about = {
    name: field.name,
    type: typeOf(field),
    hint: [field.description, keysOf(field)].filter(Boolean).join(" "),
    placeholder: isTooLarge
      ? "All ones, unless you paste a tensor as JSON"
      : field.optional
        ? "optional"
        : field.nullable && "missing",
    examples: field.kind !== "json" && field.schema?.examples,
  };
  return entry(about, inputControl(field, sample, isAlone), ({ inputs }, value) => {
    if (value !== undefined) inputs.push({ field, value });
    else if (!field.optional) inputs.push({ field, value: blank() });
  });
}

function inputControl(field, sample, isAlone) {
  const none = field.optional || field.nullable ? [null] : [];
  const choices = resolved(field.schema).enum;
  if (isTensor(field)) return controls.json(sample);
  if (FILE_KINDS.includes(field.kind)) return controls.file(sample, field.kind);
  if (choices) return controls.choice(sample, [...none, ...choices]);
  if (field.kind === "json") return controls.json(sample);
  if (field.datatype === "BYTES") {
    return controls.text(sample, { multiline: field.kind === "text" && (isAlone || !field.nullable) });
  }
  if (field.datatype === "BOOL")
    return none.length ? controls.choice(sample, [null, true, false]) : controls.checkbox(sample);
  return field.datatype ? controls.number(sample) : controls.anyScalar(sample);
}

/** Return a sample tensor. All rows share one array, so even a tensor the size of an image is cheap. */
function ones({ datatype = "FP64", shape }) {
  const one = { BYTES: "hello", BOOL: true }[datatype] ?? parse(datatype.includes("INT") ? "1" : "1.0");
  return shape.reduceRight((value, size) => Array(Math.abs(size)).fill(value), one);
}

function featuresEntry(field) {
  const width = field.shape[1];
  const about = {
    name: field.name,
    type: width === -1 ? "numbers" : plural(width, "number"),
    hint: "One row of features.",
  };
  return entry(about, controls.row(ones(field)[0], width), ({ inputs }, cells) => {
    inputs.push({ field, value: [required(cells)] });
  });
}

function columnsEntry(columns, features, samples) {
  const names = columns.map((column) => column.name);
  const hint = `In the model’s order: ${names.slice(0, 3).join(", ")} … ${names.at(-1)}.`;
  const control = controls.row(
    names.map((name) => samples.get(name) ?? null),
    names.length,
  );
  return entry({ name: "Row", type: plural(names.length, "column"), hint }, control, ({ inputs }, cells) => {
    required(cells);
    if (features) inputs.push({ field: features, value: [cells] });
    else inputs.push(...columns.map((field, index) => ({ field, value: cells[index] })));
  });
}

/** A streamed input is a list of chunks. Only text can have several, since a JSON body cannot delimit other kinds. */
function streamedEntry(field, samples) {
  const isText = field.kind === "text";
  const hint = [field.description, isText ? "Each line is one piece of the stream." : "It is sent as one piece."];
  const about = { name: field.name, type: `stream of ${typeOf(field)}`, hint: hint.join(" ").trim() };
  const sample = samples.has(field.name) ? samples.get(field.name) : ones(field);
  return entry(about, inputControl(field, sample, true), ({ inputs }, value) => {
    required(value);
    inputs.push({ field, value, pieces: isText ? value.split("\n") : [value] });
  });
}

function openInputsEntry(signature) {
  const about = { name: "Columns", type: "json", hint: "One row of a table, with a key for each column." };
  const control = controls.json(parse(signature.inputs.length ? "{}" : '{"column": 1.0}'), { objectOnly: true });
  return entry(about, control, ({ inputs }, row = {}) => {
    inputs.push(...Object.entries(row).map(([name, value]) => ({ field: { name, kind: "scalar" }, value })));
  });
}

/** An option is sent only if it differs from its default, which keeps the code snippets short. */
function optionEntry(option) {
  const usual = option.default ?? null;
  const isBytes = option.type === "bytes"; // The default arrives as base64, but the value is sent as text.
  const blank = isBytes || usual === null ? usual : option.type === "str" ? "" : option.nullable ? null : usual;
  const placeholder = blank === usual ? String(isBytes ? "default" : (usual ?? "none")) : blank === null && "none";
  const about = { name: option.name, type: option.type, hint: option.description, placeholder };
  const control = optionControl(option, isBytes ? null : usual);
  return entry(about, control, ({ options }, value = control.input.matches("select") ? null : blank) => {
    if (write(value) !== write(usual)) options.push([option.name, value]);
  });
}

function optionControl({ type, choices, nullable }, value) {
  if (choices) return controls.choice(value, [...new Set(nullable ? [null, ...choices] : choices)]);
  if (type === "bool") return nullable ? controls.choice(value, [null, true, false]) : controls.checkbox(value);
  if (type === "int" || type === "float") return controls.number(value);
  return controls.text(value, { multiline: /\n|.{40}/.test(value) });
}

function openOptionsEntry() {
  const about = { name: "Parameters", type: "json", placeholder: '{"name": "value"}' };
  return entry(about, controls.json(undefined, { objectOnly: true }), ({ options }, given = {}) => {
    options.push(...Object.entries(given));
  });
}
