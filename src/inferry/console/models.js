// Shows the list of models, and the state and workers of the selected model.

import { byId, el, setChildren, setState, setText } from "./dom.js";
import * as format from "./format.js";

const TONES = { ready: "good", loading: "busy", draining: "busy", failed: "bad" };
const toneOf = (state) => TONES[state] ?? "";

export const hashOf = (...parts) => `#${parts.map(encodeURIComponent).join("/")}`;

/** Return `[model, version]`, either of which may be absent. */
export function readHash() {
  try {
    return location.hash.slice(1).split("/").map(decodeURIComponent);
  } catch {
    return [];
  }
}

/** The links are kept from one poll to the next, since one of them may have the focus. */
export function showList(models, chosen, history) {
  const list = byId("models");
  const hashes = models.map(({ name }) => hashOf(name));
  const links = () => [...list.querySelectorAll("a")];
  if (String(links().map((link) => link.getAttribute("href"))) !== String(hashes)) {
    const parts = (name) => [el("span", { class: "state" }, name), el("span", { class: "muted" })];
    list.replaceChildren(...models.map(({ name }) => el("li", {}, el("a", { href: hashOf(name) }, parts(name)))));
  }
  links().forEach((link, index) => {
    const model = models[index];
    const { answered = 0, failed = 0 } = history.of(model.name).at(-1) ?? {};
    const rate = answered + failed > 0 ? `${format.count(Math.max(1, Math.round(answered + failed)))}/s` : "";
    link.setAttribute("aria-current", model === chosen ? "page" : "false");
    setState(link.firstChild, toneOf(model.state), model.name);
    setText(link.lastChild, model.state === "ready" ? rate : model.state);
  });
}

export function showModel(model, version) {
  setText(byId("name"), model.name);
  setState(byId("state"), toneOf(model.state), model.state);
  setText(byId("runtime"), model.runtime);

  const option = (each) => el("option", { value: each.version }, each.version + (each.ready ? "" : " (not ready)"));
  setChildren(byId("version"), model.versions.map(option));
  if (byId("version").value !== version) byId("version").value = version;
  byId("version-choice").hidden = !model.versions.length;

  byId("trouble").hidden = !model.error;
  const hasServed = model.versions.some(({ ready, outcomes }) => ready || outcomes.ok + outcomes.error > 0);
  setText(byId("trouble-title"), troubleWith(model, hasServed));
  setText(byId("trouble-text"), model.error);

  byId("on-demand").hidden = !model.loads_on_demand;
  byId("activity").hidden = !hasServed;
  byId("staff").hidden = !model.workers.length;
  setChildren(byId("workers"), model.workers.flatMap(workerRows));
}

function troubleWith({ state, version }, hasServed) {
  if (state === "ready") return `The last load failed, so version ${version} still serves`;
  return state === "failed" && !hasServed ? "The model failed to load" : "The model is not ready";
}

function workerRows(worker) {
  const state = el("span", { class: "state", "data-tone": toneOf(worker.state) }, worker.state);
  const memory = worker.memory_bytes ? format.bytes(worker.memory_bytes) : "–";
  const cells = [worker.id, state, memory, worker.restarts, worker.requests, worker.version, worker.pid || "–"];
  const row = el(
    "tr",
    {},
    cells.map((cell) => el("td", {}, cell)),
  );
  if (!worker.error) return [row];
  return [row, el("tr", { class: "cause" }, el("td", { colspan: cells.length, class: "mistake" }, worker.error))];
}
