// The page of one model: its state, and the sections below that.

import { loadModel } from "./api.js";
import { makeCharts } from "./charts.js";
import { showErrors, showWorkers } from "./diagnosis.js";
import { byId, el, setChildren, setState, setText, toneOf } from "./dom.js";
import { hrefOf, readHash } from "./location.js";
import { Operations } from "./operations.js";
import { showVersions } from "./versions.js";
import { Workbench } from "./workbench.js";

/** The forms and answers of this many models are kept. */
const KEPT_WORKBENCHES = 50;

export class ModelPage {
  #drawCharts = makeCharts();
  #operations;
  /** The least recently shown comes first. */
  #workbenches = new Map();

  constructor(refresh) {
    this.#operations = new Operations(refresh);
    byId("version").onchange = ({ target }) => {
      location.href = hrefOf(readHash().model, ...(target.value ? [target.value] : []));
    };
    byId("load").onclick = async ({ target }) => {
      target.disabled = true;
      setText(byId("load-refusal"), "");
      await loadModel(readHash().model).catch((error) => setText(byId("load-refusal"), error.message));
      target.disabled = false;
      byId("name").focus();
      refresh();
    };
  }

  /** The old model's controls must not be used while the address already names another. */
  leave(nextName) {
    byId("model").inert = nextName !== byId("name").textContent;
    setText(byId("load-refusal"), "");
  }

  /** Drop every form and answer, since the next key may be somebody else's. */
  forget() {
    this.#workbenches.forEach((workbench) => workbench.close());
    this.#workbenches.clear();
    byId("workbench").replaceChildren();
  }

  /** `asked` is the version in the address. Without one, requests and snippets name no version. */
  show(state, asked) {
    const { model } = state;
    const pinned = model.versions.some((each) => each.version === asked) ? asked : "";
    const hasServed = model.versions.some(({ ready, outcomes }) => ready || outcomes.ok + outcomes.error > 0);
    byId("model").inert = false;
    showTitle(model, pinned);
    byId("trouble").hidden = !model.error;
    setText(byId("trouble-title"), troubleWith(model, hasServed));
    setText(byId("trouble-text"), model.error);
    byId("on-demand").hidden = !model.loads_on_demand || state.is_admin;
    this.#operations.show(state);
    this.#workbenchOf(model.name).show(state, pinned);
    showVersions(model, state.is_admin ? (version) => this.#operations.serve(version) : null);
    byId("activity").hidden = !hasServed;
    byId("errors-section").hidden = !hasServed && !model.failures.length;
    this.#drawCharts(model.series);
    showErrors(model);
    showWorkers(model);
  }

  #workbenchOf(name) {
    const workbench = this.#workbenches.get(name) ?? new Workbench();
    this.#workbenches.delete(name);
    this.#workbenches.set(name, workbench);
    for (const [oldName, old] of [...this.#workbenches].slice(0, -KEPT_WORKBENCHES)) {
      old.close();
      this.#workbenches.delete(oldName);
    }
    if (!workbench.node.isConnected) byId("workbench").replaceChildren(workbench.node);
    return workbench;
  }
}

function showTitle(model, pinned) {
  setText(byId("name"), model.name);
  setState(byId("state"), toneOf(model.state), model.state);
  setText(byId("runtime"), model.runtime);
  const usual = Object.keys(model.traffic).length > 1 ? "split" : model.version;
  const option = (each) => el("option", { value: each.version }, each.version + (each.ready ? "" : " (not ready)"));
  setChildren(byId("version"), [el("option", { value: "" }, `Default (${usual})`), ...model.versions.map(option)]);
  if (byId("version").value !== pinned) byId("version").value = pinned;
  byId("version-choice").hidden = !model.versions.length;
}

function troubleWith({ state, version }, hasServed) {
  if (state === "ready") return `The last change failed or was undone, so version ${version} serves`;
  return state === "failed" && !hasServed ? "The model failed to load" : "The model is not ready";
}
