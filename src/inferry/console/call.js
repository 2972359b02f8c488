// One call of a model: the HTTP request that it makes, and the outputs in its response.

import { events, request } from "./api.js";
import { toBase64 } from "./files.js";
import { isTensor } from "./form.js";
import { isObject, parse, write } from "./json.js";

export class Call {
  /** `methods` lists all of the model's methods. `inputs` and `options` come from the form of `method`. */
  constructor({ model, version, methods, method }, { inputs, options }) {
    Object.assign(this, { model, version, inputs, options, name: method.name, signature: method.signature });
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
    if (isSole || only?.field.kind === "features") return columns[0];
    const instance = (row) =>
      Object.fromEntries(this.inputs.map(({ field }, index) => [field.name, columns[index][row]]));
    return only ? columns[0].map((_, row) => instance(row)) : [{}];
  }

  get path() {
    const model = `models/${encodeURIComponent(this.model)}/versions/${encodeURIComponent(this.version)}`;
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

  /** Read the files and return a function that sends the request, so that the timing excludes the reading. */
  async prepare() {
    const encode = async (file) => [file, `{"b64": "${await toBase64(file)}"}`];
    const encoded = new Map(await Promise.all(this.files.map(encode)));
    const body = write(this.body, (value) => encoded.get(value));
    return (signal) => request(this.path, { method: "POST", body, signal });
  }

  /** Yield the outputs of each chunk, or of the single response, as a list of `{ field, rows }`. */
  async *read(response) {
    if (this.isStream) {
      for await (const chunk of events(response)) yield this.#fromKeys(chunk);
    } else {
      const answer = parse(await response.text());
      yield this.#instances ? this.#fromPredictions(answer.predictions) : this.#fromKeys(answer);
    }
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
