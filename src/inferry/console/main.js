// Polls the server, and decides what the page shows.

import { fetchState, HttpError, key, loadModel } from "./api.js";
import { makeCharts } from "./charts.js";
import { byId, setState, setText } from "./dom.js";
import { History } from "./history.js";
import { hashOf, readHash, showList, showModel } from "./models.js";
import { Playground } from "./playground.js";

const POLL_MS = 1000;

const past = new History();
const playground = new Playground();
const drawCharts = makeCharts();
let state = null;
/** Polls are numbered, so that a poll that a later one has overtaken does not update the page. */
let polls = 0;
let timer;

function showView(name) {
  for (const view of ["waiting", "login", "empty", "workspace"]) byId(view).hidden = view !== name;
}

function render() {
  showView(state.models.length ? "workspace" : "empty");
  if (!state.models.length) return;
  if (!readHash()[0]) {
    const first = state.models.find((model) => model.state === "ready") ?? state.models[0];
    history.replaceState(null, "", hashOf(first.name));
  }
  const [name, asked] = readHash();
  const model = state.models.find((each) => each.name === name);
  document.title = `${name} · Inferry`;
  showList(state.models, model, past);
  byId("model").hidden = !model;
  byId("unknown").hidden = Boolean(model);
  setText(byId("unknown-name"), model ? "" : name);
  if (!model) return;
  const version = model.versions.some((each) => each.version === asked) ? asked : model.version;
  showModel(model, version);
  playground.show(state, model, version);
  drawCharts(past.of(name));
}

function showConnection(tone, words, outage = "") {
  setState(byId("connection"), tone, words);
  byId("outage").hidden = !outage;
  setText(byId("outage"), outage);
  byId("forget").hidden = !key.get();
}

function askForKey() {
  setText(byId("refusal"), key.get() ? "The server refused that key." : "");
  key.forget();
  state = null;
  showConnection("", "Locked");
  showView("login");
  byId("key").focus();
}

async function poll() {
  clearTimeout(timer);
  const turn = ++polls;
  const answer = await fetchState().catch((error) => error);
  if (turn !== polls) return;
  if (answer.status === 401) {
    askForKey();
    return;
  }
  if (!document.hidden) timer = setTimeout(poll, POLL_MS);
  if (answer instanceof Error) {
    const why =
      answer instanceof HttpError
        ? `The server answers ${answer.status}: ${answer.message}.`
        : "The server does not answer.";
    showConnection("bad", "Disconnected", `${why} Trying again${state ? "; this is its last known state" : ""}.`);
    return;
  }
  state = answer;
  past.add(state, Date.now() / 1000);
  setText(byId("release"), state.version);
  showConnection(state.ready ? "good" : "busy", state.ready ? "Ready" : "Not ready");
  render();
}

byId("login").onsubmit = (event) => {
  event.preventDefault();
  key.set(byId("key").value.trim());
  byId("key").value = "";
  poll();
};
byId("forget").onclick = () => {
  key.forget();
  location.reload();
};
byId("load").onclick = async ({ target }) => {
  target.disabled = true;
  setText(byId("load-refusal"), "");
  await loadModel(readHash()[0]).catch((error) => setText(byId("load-refusal"), error.message));
  target.disabled = false;
  poll();
};
byId("version").onchange = ({ target }) => {
  location.hash = hashOf(readHash()[0], target.value);
};
addEventListener("hashchange", () => {
  setText(byId("load-refusal"), "");
  if (state) render();
});
document.addEventListener("visibilitychange", () => document.hidden || poll());
poll();
