// One call of a model: the HTTP request that it makes, and the outputs in its response.

import { events, HttpError, request, StreamError } from "./api.js";
import { el } from "./dom.js";
import { toBase64 } from "./files.js";
import { isTensor } from "./form.js";
import * as format from "./format.js";
import { isObject, parse, write } from "./json.js";

export class Call {
  /**
   * `methods` are those of `version`, and `inputs` and `options` come from the form of `method`. The request names a
   * version only if the user has `pinned` one, so that its code keeps working after a new version is deployed.
   */
  constructor({ model, version, pinned, loads, methods, method }, { inputs, options }) {
    Object.assign(this, {
      model,
      version,
      pinned,
      loads,
      inputs,
      options,
      name: method.name,
      signature: method.signature,
    });
    this.isStream = this.signature.method !== "predict";
    const first = (kind) => methods.find((each) => each.signature.method === kind);
    /** Whether the route selects this method by default, so that the request need not name it. */
    this.isUsual = method === (this.isStream ? (first("generate") ?? first("stream")) : methods[0]);
    const { outputs, open_outputs } = this.signature;
    const asksForAll = !this.isStream && !open_outputs && outputs.some((field) => field.optional);
    this.outputs = asksForAll ? outputs.map((field) => field.name) : [];
    this.files = inputs.map(({ value }) => value).filter((value) => value instanceof File);
  }

  get parameters() {
    return this.isUsual ? this.options : [["method", this.name], ...this.options];
  }

  /** Return the rows, or `null` if the inputs share none, as a Triton model's may not. Such calls use `/generate`. */
  get #instances() {
    const columns = this.inputs.map(({ field, value }) => (isTensor(field) ? value : [value]));
    if (this.isStream || !columns.every((rows) => Array.isArray(rows) && rows.length === columns[0].length))
      return null;
    const [only] = this.inputs;
    const { inputs, open_inputs } = this.signature;
    const isSole = this.inputs.length === 1 && inputs.length === 1 && !open_inputs && only.field.kind !== "json";
    if (isSole || only?.field.kind === "features" || only?.field.is_whole_row) return columns[0];
    const instance = (row) =>
      Object.fromEntries(this.inputs.map(({ field }, index) => [field.name, columns[index][row]]));
    return only ? columns[0].map((_, row) => instance(row)) : [{}];
  }

  get path() {
    const version = this.pinned && `/versions/${encodeURIComponent(this.pinned)}`;
    const model = `models/${encodeURIComponent(this.model)}${version}`;
    return this.#instances ? `v1/${model}:predict` : `v2/${model}/${this.isStream ? "generate_stream" : "generate"}`;
  }

  /** Return the request body, in which each file is still a `File`. */
  get body() {
    const instances = this.#instances;
    if (!instances) {
      const keys = this.inputs.map(({ field, value, pieces }) => [field.name, pieces?.length > 1 ? pieces : value]);
      return Object.fromEntries([...keys, ...this.parameters]);
    }
    return {
      instances,
      ...(this.parameters.length > 0 && { parameters: Object.fromEntries(this.parameters) }),
      ...(this.outputs.length > 0 && { outputs: this.outputs }),
    };
  }

  /** Return whether the version that has answered may still do so, and has not been loaded again since. */
  hasCurrentModel({ loads }) {
    return loads[this.version] === this.loads[this.version];
  }

  hasSameInput(other) {
    const identity = ({ body }) => write(body, (each) => (each instanceof File ? "0" : undefined));
    return identity(this) === identity(other) && this.files.every((file, index) => file === other.files[index]);
  }

  /**
   * Make the call, and pass the outputs of each chunk, or of the single response, to `show` as `{ field, rows }`.
   * Return `{ error, chunks, first, total }`. The times are in seconds, and exclude the reading of files.
   * From the first output on, `version` is the version that has answered.
   */
  async perform(signal, show) {
    const outcome = { chunks: 0 };
    let started = performance.now();
    const elapsed = () => (performance.now() - started) / 1000;
    try {
      const encode = async (file) => [file, `{"b64": "${await toBase64(file)}"}`];
      const encoded = new Map(await Promise.all(this.files.map(encode)));
      const body = write(this.body, (value) => encoded.get(value));
      started = performance.now();
      const response = await request(this.path, { method: "POST", body, signal });
      for await (const answer of this.isStream ? events(response) : [parse(await response.text())]) {
        signal.throwIfAborted();
        outcome.chunks += 1;
        outcome.first ??= elapsed();
        this.version = response.headers.get("inferry-model-version") ?? answer.model_version ?? this.version;
        show(this.#instances ? this.#fromPredictions(answer.predictions) : this.#fromKeys(answer));
      }
    } catch (error) {
      outcome.error = error;
    }
    return { ...outcome, total: elapsed() };
  }

  #field(name) {
    return this.signature.outputs.find((field) => field.name === name) ?? { name };
  }

  #fromKeys({ model_name, model_version, ...outputs }) {
    return Object.entries(outputs).map(([name, value]) => ({ field: this.#field(name), rows: [value] }));
  }

  #fromPredictions(rows) {
    const { outputs, open_outputs } = this.signature;
    const [first] = rows;
    const couldBeNamed = isObject(first) && !("b64" in first) && rows.every(isObject);
    if (!couldBeNamed || (outputs.length === 1 && !open_outputs))
      return [{ field: outputs[0] ?? { name: "output" }, rows }];
    return Object.keys(first).map((name) => ({ field: this.#field(name), rows: rows.map((row) => row[name]) }));
  }
}

export function describeTiming(call, { chunks, first, total }) {
  const stream = () =>
    `${format.seconds(total)} · ${format.plural(chunks, "chunk")}, first in ${format.seconds(first)}`;
  return (
    (call.isStream && chunks ? stream() : format.seconds(first ?? total)) + (chunks ? ` · version ${call.version}` : "")
  );
}

const TITLES = { 400: "The request was refused", 413: "The request is too large", 500: "The model failed" };

/** `field` is the name of the field at which the form already shows the message, if there is one. */
export function failureView(error, field) {
  let title = "The call did not complete";
  if (error instanceof HttpError) title = TITLES[error.status] ?? `Error ${error.status}`;
  if (error instanceof StreamError) title = "The stream failed";
  const detail = field ? el("p", {}, `See the message at “${field}”.`) : el("pre", {}, error.message);
  return el("div", { class: "failure", role: "alert" }, el("strong", {}, title), detail);
}
