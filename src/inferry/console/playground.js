// The view of one method: its form, its answer, and the same call as code.

import { Call, describeTiming, failureView } from "./call.js";
import { copyOf, el, onPress, onSubmit, setEnabled, setState, setText } from "./dom.js";
import { Form } from "./form.js";
import { Result } from "./results.js";
import * as snippets from "./snippets.js";

const COPIED_MS = 1500;

export class Playground {
  #part = copyOf("playground-template");
  node = this.#part();
  #placeholder = this.#part("answer").firstChild;
  #target;
  #form;
  /** The answer that is shown, and the outcome of the last run. Each has the `Call` that it belongs to. */
  #result = null;
  #outcome = null;
  #running = null;

  constructor(method, earlier) {
    const request = this.#part("request");
    onSubmit(request, () => this.#run());
    request.onkeydown = (event) => {
      if (event.key !== "Enter" || !(event.ctrlKey || event.metaKey)) return;
      event.preventDefault();
      this.#run();
    };
    request.oninput = this.#part("languages").onchange = () => this.#refresh();
    onPress(this.#part("stop"), () => this.#running?.abort());
    this.#part("reset").onclick = () => {
      this.#reset(method);
      this.#refresh();
    };
    this.#part("copy").onclick = () => copyCode(this.#part("code"), this.#part("copy"));
    this.#reset(method);
    if (earlier) this.#form.copyFrom(earlier.#form);
  }

  update(target) {
    this.#target = target;
    this.#refresh();
  }

  close() {
    this.#running?.abort();
    this.#setRunning(null);
    this.#result?.release();
  }

  #reset(method) {
    this.close();
    this.#result = this.#outcome = null;
    this.#form = new Form(method);
    this.#part("fields").replaceChildren(this.#form.node);
    this.#part("answer").replaceChildren(this.#placeholder);
    this.#part("error").replaceChildren();
  }

  #call({ complain }) {
    const values = this.#form.read({ complain });
    return values && new Call(this.#target, values);
  }

  /** Bring the code and the marks of an old answer into line with the form. */
  #refresh() {
    const call = this.#call({ complain: false });
    const language = this.#part("languages").querySelector(":checked").value;
    const code = call ? snippets[language](call, this.#target.needsKey) : "# Complete the request to see its code.";
    setText(this.#part("code"), code);
    this.#part("copy").disabled = !call;

    const [result, outcome] = [this.#result, this.#outcome];
    const isCurrent = (old) => call?.hasSameInput(old) && old.hasCurrentModel(this.#target);
    const isOutcomeCurrent = !outcome || this.#running || isCurrent(outcome.call);
    if (isOutcomeCurrent) setState(this.#part("outcome"), outcome?.tone ?? "", outcome?.text ?? "");
    else setState(this.#part("outcome"), "", "Out of date");
    this.#part("error").classList.toggle("stale", !isOutcomeCurrent);
    const isStale = Boolean(result) && (result.call !== outcome.call || !isCurrent(result.call));
    if (isStale)
      setText(this.#part("stale"), `Out of date: this answer is from ${sourceOf(result.call, this.#target)}.`);
    // While a run is under way, its own status says enough, and a note that came and went would make the page jump.
    if (!this.#running || !isStale) this.#part("stale").hidden = !isStale;
    this.#part("answer").classList.toggle("stale", isStale);
  }

  #setRunning(running) {
    this.#running = running;
    setEnabled(this.#part("stop"), Boolean(running));
    this.#part("result").setAttribute("aria-busy", Boolean(running));
  }

  #report(call, tone, text) {
    this.#outcome = { call, tone, text };
    this.#refresh();
  }

  /** The last answer stays until the next arrives, so that a fast model does not make the page flicker. */
  #present(result) {
    if (this.#result === result) return;
    this.#result?.release();
    this.#result = result;
    this.#part("answer").replaceChildren(result.node);
    this.#report(result.call, "busy", result.call.isStream ? "Streaming" : "Running");
  }

  async #run() {
    const call = this.#call({ complain: true });
    if (!call) return;
    const [running, result] = [new AbortController(), new Result(call)];
    this.#running?.abort();
    this.#setRunning(running);
    this.#part("error").replaceChildren();
    this.#report(call, "busy", "Running");
    const { error, ...timing } = await call.perform(running.signal, (outputs) => {
      this.#present(result);
      result.add(outputs);
    });
    if (this.#running !== running) return; // Another run has taken its place.
    if (!error) this.#present(result);
    this.#setRunning(null);
    const report = (tone, status) => this.#report(call, tone, `${status} · ${describeTiming(call, timing)}`);
    if (running.signal.aborted) {
      report("", "Stopped");
    } else if (error) {
      this.#placeholder.remove();
      report("bad", error.status ?? "Failed");
      const isCurrent = this.#call({ complain: false })?.hasSameInput(call);
      const field = error.status === 400 && isCurrent && this.#form.showRefusal(error.message);
      this.#part("error").replaceChildren(failureView(error, field));
    } else {
      report("good", "200");
      if (!result.node.hasChildNodes())
        result.node.append(el("p", { class: "placeholder" }, "The model gave no output."));
    }
  }
}

function sourceOf(call, target) {
  if (call.hasCurrentModel(target)) return "an earlier request";
  return `version ${call.version}${call.version in target.loads ? ", before it was reloaded" : ""}`;
}

async function copyCode(code, button) {
  try {
    await navigator.clipboard.writeText(code.textContent);
  } catch {
    // The clipboard API is unavailable over plain HTTP, except on localhost.
    getSelection().selectAllChildren(code);
    if (!document.execCommand("copy")) return;
  }
  setText(button, "Copied");
  setTimeout(() => setText(button, "Copy"), COPIED_MS);
}
