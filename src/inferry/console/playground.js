// The card in which a model is tried: its methods, the form, the result, and the code snippets.

import { fetchMethods, HttpError, StreamError } from "./api.js";
import { Call } from "./call.js";
import { byId, el, setState, setText } from "./dom.js";
import { Form } from "./form.js";
import * as format from "./format.js";
import { write } from "./json.js";
import { Result } from "./results.js";
import * as snippets from "./snippets.js";

const COPIED_MS = 1500;
const ABSENCES = {
  loading: "The model is loading. Its form appears when it is ready.",
  ready: "This version is not ready.",
  stopped: "The model’s workers are stopped.",
  draining: "The model is finishing its last requests.",
  unloaded: "The model is not loaded.",
};

export class Playground {
  /** Forms are kept by model and method, so that typed values survive a switch of model or a new version. */
  #forms = new Map();
  /** This is `{ model, version, methods, method }` once the methods have been fetched. */
  #target = null;
  #asked = "";
  #needsKey = false;
  #result = null;
  #running = null;

  constructor() {
    const request = byId("request");
    request.onsubmit = (event) => {
      event.preventDefault();
      this.#run();
    };
    request.onkeydown = (event) => {
      if (event.key !== "Enter" || !(event.ctrlKey || event.metaKey)) return;
      event.preventDefault();
      this.#run();
    };
    request.oninput = byId("languages").onchange = () => this.#showCode();
    byId("methods").onchange = ({ target }) => this.#choose(this.#target.methods[target.value]);
    byId("stop").onclick = () => this.#running?.abort();
    byId("reset").onclick = () => {
      this.#forms.delete(this.#formKey);
      this.#choose(this.#target.method);
    };
    byId("copy").onclick = copyCode;
  }

  /** Update the card after each poll. The form changes only if the model's signature has changed. */
  async show(state, model, version) {
    this.#needsKey = state.needs_key;
    if (!model.versions.some((each) => each.version === version && each.ready)) {
      this.#asked = "";
      // An open form stays open, since its own request may have crashed the worker.
      const isOpen = model.name === this.#target?.model && version === this.#target.version;
      if (!isOpen) this.#close(ABSENCES[model.state] ?? "");
      return;
    }
    const asked = JSON.stringify([
      state.instance,
      model.name,
      version,
      model.signatures,
      model.workers.map(({ id }) => id),
    ]);
    if (asked === this.#asked) return;
    this.#asked = asked;
    if (model.name !== this.#target?.model) this.#close("Loading…");
    let methods;
    try {
      methods = await fetchMethods(model.name, version);
    } catch (error) {
      if (asked !== this.#asked) return;
      this.#asked = ""; // The next poll tries again.
      if (!this.#target) this.#close(`The model’s signature could not be read: ${error.message}`);
      return;
    }
    if (asked === this.#asked) this.#open(model.name, version, methods);
  }

  #close(why) {
    this.#clearResult();
    this.#target = null;
    byId("playground").hidden = true;
    byId("no-playground").hidden = !why;
    setText(byId("no-playground"), why);
  }

  #open(model, version, methods) {
    const old = this.#target;
    if (old && write(old.methods) === write(methods)) {
      old.version = version;
      this.#showCode();
      return;
    }
    const method = methods.find(({ name }) => name === old?.method.name) ?? methods[0];
    this.#target = { model, version, methods };
    const radio = (each, value) => el("input", { type: "radio", name: "method", value, checked: each === method });
    byId("methods").replaceChildren(...methods.map((each, index) => el("label", {}, radio(each, index), each.name)));
    byId("methods").hidden = methods.length === 1;
    byId("playground").hidden = false;
    byId("no-playground").hidden = true;
    this.#choose(method);
  }

  get #formKey() {
    return write([this.#target.model, this.#target.method]);
  }

  #choose(method) {
    this.#target.method = method;
    const key = this.#formKey;
    if (!this.#forms.has(key)) this.#forms.set(key, new Form(method));
    this.#target.form = this.#forms.get(key);
    byId("fields").replaceChildren(this.#target.form.node);
    byId("signature").textContent = byId("signature").title = method.summary;
    this.#clearResult();
    this.#showCode();
  }

  #call({ complain }) {
    const values = this.#target.form.read({ complain });
    return values && new Call(this.#target, values);
  }

  #showCode() {
    const call = this.#call({ complain: false });
    const language = byId("languages").querySelector(":checked").value;
    setText(byId("code"), call ? snippets[language](call, this.#needsKey) : "# Complete the request to see its code.");
    byId("copy").disabled = !call;
  }

  #clearResult() {
    this.#running?.abort();
    this.#setRunning(null);
    this.#result?.release();
    this.#result = null;
    setState(byId("outcome"), "", "");
    byId("result").replaceChildren(el("p", { class: "placeholder" }, "Run the model to see its answer."));
  }

  #setRunning(running) {
    this.#running = running;
    if (!running && document.activeElement === byId("stop")) byId("run").focus();
    byId("stop").hidden = !running;
    byId("result").setAttribute("aria-busy", Boolean(running));
  }

  async #run() {
    const call = this.#call({ complain: true });
    if (!call) return;
    const [running, result] = [new AbortController(), new Result(call)];
    this.#running?.abort();
    this.#setRunning(running);
    setState(byId("outcome"), "busy", "Running");
    // The last result stays until the next arrives, so that a fast model does not make the page flicker.
    const present = () => {
      if (this.#result === result) return;
      this.#result?.release();
      this.#result = result;
      byId("result").replaceChildren(result.node);
    };
    const show = (outputs) => {
      if (call.isStream) setState(byId("outcome"), "busy", "Streaming");
      present();
      result.add(outputs);
    };
    const { error, ...timing } = await perform(call, running.signal, show);
    if (this.#running !== running) return; // Another run, or another model, has taken its place.
    present();
    this.#setRunning(null);
    const report = (tone, status) => setState(byId("outcome"), tone, `${status} · ${describe(call, timing)}`);
    if (running.signal.aborted) {
      report("", "Stopped");
    } else if (error) {
      report("bad", error.status ?? "Failed");
      result.node.append(failure(error));
    } else {
      report("good", "200");
      if (!result.node.hasChildNodes())
        result.node.append(el("p", { class: "placeholder" }, "The model gave no output."));
    }
  }
}

/** Make the call and return `{ error, chunks, first, total }`, with the times in seconds. */
async function perform(call, signal, show) {
  let [started, chunks, first, error] = [performance.now(), 0];
  const elapsed = () => (performance.now() - started) / 1000;
  try {
    const send = await call.prepare();
    started = performance.now();
    for await (const outputs of call.read(await send(signal))) {
      signal.throwIfAborted();
      chunks += 1;
      first ??= elapsed();
      show(outputs);
    }
  } catch (caught) {
    error = caught;
  }
  return { error, chunks, first, total: elapsed() };
}

function describe(call, { chunks, first, total }) {
  if (!call.isStream || !chunks) return format.seconds(first ?? total);
  return `${format.seconds(total)} · ${format.plural(chunks, "chunk")}, first in ${format.seconds(first)}`;
}

function failure(error) {
  let title = "The call did not complete";
  if (error instanceof HttpError) title = `Error ${error.status}`;
  if (error instanceof StreamError) title = "The stream failed";
  return el("div", { class: "failure", role: "alert" }, el("strong", {}, title), el("pre", {}, error.message));
}

async function copyCode() {
  try {
    await navigator.clipboard.writeText(byId("code").textContent);
  } catch {
    // The clipboard API is unavailable over plain HTTP, except on localhost.
    getSelection().selectAllChildren(byId("code"));
    if (!document.execCommand("copy")) return;
  }
  setText(byId("copy"), "Copied");
  setTimeout(() => setText(byId("copy"), "Copy"), COPIED_MS);
}
