// The card in which one model is tried. It has a view for each method, and one for a chat or a file if they fit.
// A view has `node`, `update(target)` and `close()`. It keeps its input and its answer while it is out of the page.

import { fetchMethods } from "./api.js";
import { Chat, chatMethod } from "./chat.js";
import { copyOf, el, setText } from "./dom.js";
import { write } from "./json.js";
import { Playground } from "./playground.js";
import { Scoring, takesTables } from "./scoring.js";

const ABSENCES = {
  loading: "The model is loading. Its form appears when it is ready.",
  ready: "This version is not ready.",
  stopped: "The model’s workers are stopped.",
  draining: "The model is finishing its last requests.",
  unloaded: "The model is not loaded.",
};

/** Return when each version that may answer was loaded. An answer from any other load is out of date. */
function loadsOf({ versions, version, traffic }, pinned) {
  const mayAnswer = (each) => (pinned ? each.version === pinned : each.version === version || each.version in traffic);
  return Object.fromEntries(versions.filter(mayAnswer).map((each) => [each.version, each.loaded_at]));
}

export class Workbench {
  #part = copyOf("workbench-template");
  node = this.#part();
  /** By label and method, so that a view outlasts any new version that has the same signature. */
  #views = new Map();
  /** By label, the view that was shown last. A view for a changed signature starts from its input. */
  #lastViews = new Map();
  #choices = [];
  #chosenLabel = "";
  /** This is `{ model, version, pinned, loads, methods, needsKey }` once the methods have been fetched. */
  #target = null;
  #fetchedFor = "";

  constructor() {
    this.#part("methods").onchange = ({ target }) => this.#choose(this.#choices[target.value]);
  }

  /** Update the card after each poll. The methods are fetched again only if they may have changed. */
  async show({ model, instance, needs_key }, pinned) {
    const version = pinned || model.version;
    if (!model.versions.some((each) => each.version === version && each.ready)) {
      this.#fetchedFor = "";
      // An open form stays open, since its own request may have crashed the worker.
      if (version !== this.#target?.version) this.#showAbsence(ABSENCES[model.state] ?? "");
      return;
    }
    const loads = loadsOf(model, pinned);
    const workers = model.workers.map(({ id }) => id);
    const identity = JSON.stringify([instance, version, pinned, loads, model.signatures, workers]);
    if (identity === this.#fetchedFor) return;
    this.#fetchedFor = identity;
    const methods = await fetchMethods(model.name, version).catch((error) => error);
    if (identity !== this.#fetchedFor) return;
    if (methods instanceof Error) {
      this.#fetchedFor = ""; // The next poll tries again.
      if (!this.#target) this.#showAbsence(`The model’s signature could not be read: ${methods.message}`);
      return;
    }
    this.#open({ model: model.name, version, pinned, loads, methods, needsKey: needs_key });
  }

  close() {
    this.#views.forEach((view) => view.close());
  }

  #showAbsence(why) {
    this.#target = null;
    this.#part("playground").hidden = true;
    this.#part("no-playground").hidden = !why;
    setText(this.#part("no-playground"), why);
  }

  #open(target) {
    const [main] = target.methods;
    const chat = chatMethod(target.methods);
    const choices = [
      chat && { label: "Chat", method: chat, View: Chat },
      ...target.methods.map((method) => ({ label: method.name, method, View: Playground })),
      takesTables(main.signature) && { label: "Score a file", method: main, View: Scoring },
    ].filter(Boolean);
    const chosen = choices.find(({ label }) => label === this.#chosenLabel) ?? choices[0];
    const labelsOf = (list) => String(list.map(({ label }) => label));
    if (labelsOf(choices) !== labelsOf(this.#choices)) {
      const radio = (each, value) => el("input", { type: "radio", name: "view", value, checked: each === chosen });
      const labels = choices.map((each, index) => el("label", {}, radio(each, index), each.label));
      this.#part("methods").replaceChildren(...labels);
    }
    [this.#target, this.#choices] = [target, choices];
    this.#part("methods").hidden = choices.length === 1;
    this.#part("playground").hidden = false;
    this.#part("no-playground").hidden = true;
    this.#choose(chosen);
  }

  #choose({ label, method, View }) {
    const key = write([label, method]);
    if (!this.#views.has(key)) this.#views.set(key, new View(method, this.#lastViews.get(label)));
    const view = this.#views.get(key);
    this.#lastViews.set(label, view);
    this.#chosenLabel = label;
    view.update({ ...this.#target, method });
    if (!this.#part("view").contains(view.node)) this.#part("view").replaceChildren(view.node);
    this.#part("signature").textContent = this.#part("signature").title = method.summary;
  }
}
