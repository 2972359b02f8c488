// The conversation view of a model that takes `messages`.

import { Call, describeTiming, failureView } from "./call.js";
import { copyOf, el, followEnd, onPress, onSubmit, setEnabled, setState } from "./dom.js";
import { optionsForm } from "./form.js";

const isMessages = (field) => field.name === "messages" && field.kind === "json";

/** Return the method that needs only messages and answers with text, preferring one that streams. */
export function chatMethod(methods) {
  const fitting = methods.filter(({ signature: { inputs, outputs, streamed } }) => {
    const messages = inputs.find(isMessages);
    const needsNoOther = inputs.every((each) => each === messages || each.optional || each.name === messages?.replaces);
    return messages && needsNoOther && !streamed && outputs[0]?.kind === "text";
  });
  return fitting.find(({ signature }) => signature.method === "generate") ?? fitting[0];
}

export class Chat {
  #part = copyOf("chat-template");
  node = this.#part();
  #target;
  #options;
  /** Options that are sent as null unless the user gives a value. */
  #unlimited;
  #messages = [];
  #running = null;

  constructor({ signature }) {
    // As on OpenAI's route, an answer with no limit goes on to its end.
    const isLimit = ({ name, nullable }) => name === "max_tokens" && nullable;
    const options = (signature.options ?? []).map((each) => (isLimit(each) ? { ...each, default: null } : each));
    this.#unlimited = options.filter(isLimit).map(({ name }) => [name, null]);
    this.#options = optionsForm(options);
    this.#part("chat-options").append(this.#options.node);
    onSubmit(this.#part("composer"), () => this.#send());
    this.#part("message").onkeydown = (event) => {
      if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
      event.preventDefault();
      this.#send();
    };
    onPress(this.#part("chat-stop"), () => this.close());
    this.#part("new-chat").onclick = () => {
      this.close();
      this.#setRunning(null);
      this.#messages = [];
      for (const id of ["turns", "chat-error"]) this.#part(id).replaceChildren();
      setState(this.#part("chat-outcome"), "", "");
      this.#part("message").focus();
    };
  }

  update(target) {
    this.#target = target;
  }

  close() {
    this.#running?.abort();
  }

  #setRunning(running) {
    this.#running = running;
    setEnabled(this.#part("chat-stop"), Boolean(running));
    setEnabled(this.#part("send"), !running);
    this.#part("turns").setAttribute("aria-busy", Boolean(running));
  }

  #addTurn(role, text) {
    const label = el("span", { class: "caption" }, role === "user" ? "You" : this.#target.model);
    const turn = el("li", { class: role }, label, el("p", {}, text));
    this.#part("turns").append(turn);
    this.#part("turns").scrollTop = this.#part("turns").scrollHeight;
    return turn;
  }

  #callWith(question) {
    const values = this.#options.read({ complain: false });
    if (!values) {
      this.#part("chat-options").open = true;
      this.#options.read({ complain: true });
      return null;
    }
    const system = this.#part("system").value.trim();
    const value = [...(system ? [{ role: "system", content: system }] : []), ...this.#messages, question];
    const field = this.#target.method.signature.inputs.find(isMessages);
    const options = [...new Map([...this.#unlimited, ...values.options])];
    return new Call(this.#target, { inputs: [{ field, value }], options });
  }

  async #send() {
    const input = this.#part("message");
    const question = { role: "user", content: input.value };
    const call = !this.#running && input.value.trim() && this.#callWith(question);
    if (!call) return;
    const running = new AbortController();
    const turns = [this.#addTurn("user", question.content), this.#addTurn("assistant", "")];
    const answer = turns[1].lastChild;
    input.value = "";
    this.#setRunning(running);
    this.#part("chat-error").replaceChildren();
    setState(this.#part("chat-outcome"), "busy", "Answering");
    const { error, ...timing } = await call.perform(running.signal, (outputs) => {
      followEnd(this.#part("turns"));
      answer.append(outputs.find(({ field }) => field === call.signature.outputs[0])?.rows[0] ?? "");
    });
    if (this.#running !== running) return; // A new chat has begun.
    this.#setRunning(null);
    const hasFailed = error && !running.signal.aborted;
    const [tone, status] = hasFailed ? ["bad", "Failed"] : error ? ["", "Stopped"] : ["good", "Done"];
    setState(this.#part("chat-outcome"), tone, `${status} · ${describeTiming(call, timing)}`);
    if (hasFailed) this.#part("chat-error").append(failureView(error));
    if (error && !answer.textContent) {
      // Many templates refuse two messages in a row from the user, so an unanswered one goes back to be sent again.
      turns.forEach((turn) => turn.remove());
      input.value = [question.content, input.value].filter(Boolean).join("\n");
    } else {
      if (error) turns[1].firstChild.append(` · ${status}`);
      this.#messages.push(question, { role: "assistant", content: answer.textContent });
    }
  }
}
