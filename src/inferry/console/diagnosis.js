// Shows a model's recent errors, its workers, and whether it runs on the fast path.

import { byId, el, setChildren, setKeyedChildren, setState, setText, toneOf } from "./dom.js";
import * as format from "./format.js";

const OUTCOMES = { invalid: "Bad request", refused: "Refused", timeout: "Timeout", error: "Model error" };

export function showErrors({ failures }) {
  const areHidden = failures.some(({ message }) => message === null);
  setText(byId("errors-note"), areHidden ? "Messages may quote requests, so only the admin key shows them" : "");
  const items = failures.length ? failures : [null];
  setKeyedChildren(byId("errors"), items, JSON.stringify, (each) =>
    each ? failureItem(each) : el("li", { class: "muted" }, "No request has failed."),
  );
}

function failureItem({ time, id, version, outcome, message }) {
  const date = new Date(time * 1000);
  return el(
    "li",
    {},
    el(
      "p",
      { class: "error-head" },
      el("strong", { class: "state", "data-tone": outcome === "invalid" ? "" : "bad" }, OUTCOMES[outcome]),
      el("time", { class: "muted", datetime: date.toISOString() }, date.toLocaleString()),
      el("span", { class: "muted" }, `version ${version}`),
      el("span", { class: "muted" }, "request ", el("code", {}, id)),
    ),
    message && el("pre", {}, message),
  );
}

export function showWorkers({ workers, execution }) {
  byId("workers-section").hidden = !workers.length;
  setChildren(byId("workers"), workers.flatMap(workerRows));
  byId("execution").hidden = !execution;
  if (!execution) return;
  setState(byId("fast-path"), execution.fast_path === "off" ? "" : "good", `Fast path: ${execution.fast_path}.`);
  setText(byId("execution-text"), format.sentence(execution.summary));
}

function workerRows(worker) {
  const state = el("span", { class: "state", "data-tone": toneOf(worker.state) }, worker.state);
  const memory = worker.memory_bytes ? format.bytes(worker.memory_bytes) + (worker.shared ? " (shared)" : "") : "–";
  const cells = [worker.id, state, memory, worker.restarts, worker.requests, worker.version, worker.pid || "–"];
  const row = el(
    "tr",
    {},
    cells.map((cell) => el("td", {}, cell)),
  );
  if (!worker.error) return [row];
  return [row, el("tr", { class: "cause" }, el("td", { colspan: cells.length, class: "mistake" }, worker.error))];
}
