// Polls the server, and decides what the page shows.

import { fetchState, HttpError, isReady, key } from "./api.js";
import * as documents from "./documents.js";
import { byId, setState, setText } from "./dom.js";
import { askForKey, offerKeys, watchKeyForms } from "./keys.js";
import { ModelList } from "./list.js";
import { hrefOf, readHash } from "./location.js";
import { ModelPage } from "./model.js";

const POLL_MS = 1000;
const VIEWS = ["waiting", "login", "empty", "document", "workspace"];

const list = new ModelList(poll);
const page = new ModelPage(poll);
let hasState = false;
/** Polls are numbered, so that a poll that a later one has overtaken does not update the page. */
let polls = 0;
let timer;

function showView(name) {
  for (const view of VIEWS) byId(view).hidden = view !== name;
}

function showConnection(tone, words, outage = "") {
  setState(byId("connection"), tone, words);
  byId("outage").hidden = !outage;
  setText(byId("outage"), outage);
}

function render(state) {
  setText(byId("release"), state.version);
  showConnection(state.ready ? "good" : "busy", state.ready ? "Ready" : "Not ready");
  offerKeys(state);
  documents.link(state);
  if (documents.show(readHash().path)) return showView("document");
  showView(state.model_count ? "workspace" : "empty");
  if (!state.model_count) return;
  if (!readHash().model) history.replaceState(null, "", hrefOf(state.model.name));
  const { model: name, version } = readHash();
  document.title = `${name} · Inferry`;
  byId("home").href = byId("document-back").href = location.href;
  list.show(state, name);
  byId("model").hidden = !state.model;
  byId("unknown").hidden = Boolean(state.model);
  setText(byId("unknown-name"), state.model ? "" : name);
  if (state.model) page.show(state, version);
}

function renderLocked(ready) {
  hasState = false;
  page.forget();
  showConnection(ready ? "good" : "busy", `${ready ? "Ready" : "Not ready"} · locked`);
  const wasAsking = !byId("login").hidden;
  showView("login");
  askForKey(wasAsking);
}

function renderOutage(error) {
  const why =
    error instanceof HttpError
      ? `The server answers ${error.status}: ${error.message}.`
      : "The server does not answer.";
  showConnection("bad", "Disconnected", `${why} Trying again${hasState ? "; this is its last known state" : ""}.`);
}

async function poll() {
  clearTimeout(timer);
  const turn = ++polls;
  const answer = await fetchState({ model: readHash().model, ...list.query }).catch((error) => error);
  const ready = answer.status === 401 && (await isReady());
  if (turn !== polls) return;
  if (!document.hidden) timer = setTimeout(poll, POLL_MS);
  if (answer.status === 401) return renderLocked(ready);
  if (answer instanceof Error) return renderOutage(answer);
  hasState = true;
  render(answer);
}

watchKeyForms(poll);
byId("forget").hidden = !key.get();
addEventListener("hashchange", () => {
  page.leave(readHash().model);
  poll();
});
document.addEventListener("visibilitychange", () => document.hidden || poll());
// A file that is dropped beside its target must not replace the page.
for (const type of ["dragover", "drop"]) {
  addEventListener(type, (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
}
poll();
