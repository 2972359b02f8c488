// Writes a call as a code snippet. The API key appears only as the name of its environment variable.

import { isTensor } from "./form.js";
import { write } from "./json.js";

const WIDTH = 100;
const LONGEST_ARGUMENT = 8000;
const SHORTEST_PRODUCT = 8;
const KEYWORDS = new Set(
  `False None True and as assert async await break class continue def del elif else except finally for from global if
  import in is lambda nonlocal not or pass raise return try while with yield __debug__`.split(/\s+/),
);

const absolute = (path) => new URL(path, document.baseURI).href;

const quote = (word) => (/^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", `'\\''`)}'`);

export function curl(call, needsKey) {
  const command = (...rest) => {
    const key = needsKey ? ['-H "Authorization: Bearer $INFERRY_API_KEY"'] : [];
    return [`curl ${call.isStream ? "-N " : ""}${quote(absolute(call.path))}`, ...key, ...rest].join(" \\\n  ");
  };
  if (call.files.length && fitsForm(call)) return command(...formArguments(call));
  if (!call.files.length) {
    const body = write(call.body);
    if (body.length <= LONGEST_ARGUMENT) return command(`-d ${quote(body)}`);
    const program = `import json; print(json.dumps(${literal(call.body)}))`;
    if (program.length <= LONGEST_ARGUMENT) return `python3 -c ${quote(program)} |\n${command("-d @-")}`;
  }
  return `${command("-d @- <<EOF")}\n${hereDocument(call)}\nEOF`;
}

/** A multipart form cannot name a method or outputs, and has no null. */
function fitsForm({ isUsual, outputs, inputs, options }) {
  const values = [...inputs.map(({ value }) => value), ...options.map(([, value]) => value)];
  const namesArePlain = inputs.every(({ field }) => /^\w+$/.test(field.name));
  return (
    isUsual &&
    !outputs.length &&
    !values.includes(null) &&
    namesArePlain &&
    !inputs.some(({ pieces }) => pieces?.length > 1)
  );
}

function formArguments({ inputs, options }) {
  const part = (name, value, isJson) => {
    if (value instanceof File) {
      // curl reads a comma or a semicolon in a bare file name as its own syntax.
      const path = /^\w[\w.-]*$/.test(value.name) ? value.name : `"./${value.name.replace(/["\\]/g, "\\$&")}"`;
      return `-F ${quote(`${name}=@${path}`)}`;
    }
    return `--form-string ${quote(`${name}=${typeof value === "string" && !isJson ? value : write(value)}`)}`;
  };
  return [
    ...inputs.map(({ field, value }) => part(field.name, value, field.kind === "json")),
    ...options.map(([name, value]) => part(name, value, false)),
  ];
}

/** `write` emits no line breaks, so a line break can mark a file's position while the rest is escaped. */
function hereDocument(call) {
  const reads = [];
  const marked = write(call.body, (value) => {
    if (!(value instanceof File)) return undefined;
    reads.push(`$(base64 < ${quote(value.name)} | tr -d '\\n')`);
    return '{"b64": "\n"}';
  });
  return marked.replace(/[\\$`\n]/g, (found) => (found === "\n" ? reads.shift() : `\\${found}`));
}

export function python(call, needsKey) {
  const standard = [needsKey && "import os", call.files.length > 0 && "from pathlib import Path"].filter(Boolean);
  const key = needsKey ? ', api_key=os.environ["INFERRY_API_KEY"]' : "";
  return [
    ...(standard.length ? [...standard, ""] : []),
    "import inferry",
    "",
    `with inferry.Client(${literal(absolute(".").replace(/\/$/, ""))}${key}) as client:`,
    `    model = client.model(${literal(call.model)}${call.pinned && `, version=${literal(call.pinned)}`})`,
    ...statements(call),
  ].join("\n");
}

function statements(call) {
  const { signature, inputs, options, outputs, parameters } = call;
  // A bare None would mean no input, where a table needs one missing cell.
  const pair = ({ field, value }) => [
    field.name,
    value === null && field.kind !== "json" && !isTensor(field) ? [null] : value,
  ];
  const isKeyword = ([name]) => /^[A-Za-z_]\w*$/.test(name) && !KEYWORDS.has(name);
  const keyword = ([name, value]) =>
    isKeyword([name]) ? `${name}=${literal(value)}` : `**${literal({ [name]: value })}`;
  const [only, ...others] = signature.outputs;
  const isText = only?.kind === "text" && !others.length;
  const printChunk = `        print(${isText ? `chunk[${literal(only.name)}][0], end="", flush=True` : "chunk"})`;

  if (signature.streamed && call.name === "stream") {
    const [{ pieces }, ...rest] = inputs;
    return [
      invoke("for chunk in model.stream", [literal(pieces), ...[...rest.map(pair), ...options].map(keyword)], ":"),
      printChunk,
    ];
  }
  const pairs = [...inputs.map(pair), ...options];
  if (call.isUsual && !outputs.length && pairs.every(isKeyword) && !(signature.open_options && options.length)) {
    if (call.isStream) return [invoke("for chunk in model.generate", pairs.map(keyword), ":"), printChunk];
    return [invoke("outputs = model.predict", pairs.map(keyword), ""), "    print(outputs)"];
  }
  const named =
    call.isStream && call.isUsual && !signature.open_options ? [["method", call.name], ...options] : parameters;
  const general = [
    literal(Object.fromEntries(inputs.map(pair))),
    named.length > 0 && `parameters=${literal(Object.fromEntries(named))}`,
    outputs.length > 0 && `outputs=${literal(outputs)}`,
  ];
  return [invoke("for response in model.infer", general.filter(Boolean), ":"), "        print(response.outputs)"];
}

function invoke(start, parts, end) {
  const line = `    ${start}(${parts.join(", ")})${end}`;
  return line.length <= WIDTH
    ? line
    : `    ${start}(\n${parts.map((part) => `        ${part},\n`).join("")}    )${end}`;
}

/** Python reads JSON's strings and numbers as they are. A long list of one value becomes `[value] * count`. */
function literal(value) {
  return write(value, (item) => {
    if (item === null) return "None";
    if (typeof item === "boolean") return item ? "True" : "False";
    if (item instanceof File) return `Path(${write(item.name)}).read_bytes()`;
    if (!Array.isArray(item) || item.length < 2) return undefined;
    const [first] = item;
    const isLong = item.length >= SHORTEST_PRODUCT || Array.isArray(first);
    const repeats =
      isLong && item.every((each) => each === first || (!Array.isArray(each) && write(each) === write(first)));
    return repeats ? `[${literal(first)}] * ${item.length}` : undefined;
  });
}
