// Shows a model's versions side by side, so that a canary can be compared with the stable version.

import { byId, el, setChildren, setEnabled, setKeyedChildren, setState } from "./dom.js";
import * as format from "./format.js";

/** Of the versions that are only on disk, the highest few are shown. */
const SHOWN_ON_DISK = 3;

/** Return the version that gets the requests that no canary gets. */
export const stableVersion = ({ traffic, version }) => Object.keys(traffic).sort((a, b) => a - b)[0] ?? version;

/** `serve` gives a version all of the traffic. It is `null` without the admin key. */
export function showVersions(model, serve) {
  const loaded = new Map(model.versions.map((each) => [each.version, each]));
  const others = model.on_disk.filter((each) => !loaded.has(each)).slice(-SHOWN_ON_DISK);
  const numbers = [...loaded.keys(), ...others].sort((a, b) => a - b);
  byId("versions-section").hidden = numbers.length < 2;

  const create = (number) => {
    const button = serve && el("button", { type: "button" }, `Serve version ${number}`);
    if (button) button.onclick = () => serve(number);
    const head = el(
      "div",
      { class: "section-head" },
      el("h3", {}, `Version ${number}`),
      el("span", { class: "state" }),
    );
    return el("li", { class: "card version" }, head, el("dl"), button);
  };
  const keyOf = (number) => JSON.stringify([model.name, number, Boolean(serve)]);
  setKeyedChildren(byId("versions"), numbers, keyOf, create, (card, number) => {
    const [version, share] = [loaded.get(number), shareOf(model, number)];
    const tone = version ? (version.ready ? "good" : "bad") : "";
    setState(card.querySelector(".state"), tone, version ? roleOf(model, version) : "on disk");
    const rows = version ? figures(model, version, share) : [];
    setChildren(
      card.querySelector("dl"),
      rows.flatMap(([name, value]) => [el("dt", {}, name), el("dd", {}, value)]),
    );
    const button = card.querySelector("button");
    if (button) setEnabled(button, share !== 100);
  });
}

function shareOf({ traffic, version }, number) {
  return Object.keys(traffic).length ? (traffic[number] ?? 0) : number === version ? 100 : 0;
}

function roleOf(model, { version, ready }) {
  if (!ready) return "not ready";
  if (version === model.shadow?.version) return "shadow";
  if (Object.keys(model.traffic).length < 2) return "serving";
  return version === stableVersion(model) ? "stable" : "canary";
}

function figures({ shadow, versions }, { version, outcomes, mean_s, p95_s, signature }, share) {
  const total = Object.values(outcomes).reduce((sum, count) => sum + count, 0) - outcomes.cancelled;
  const failed = total - outcomes.ok;
  const differs = versions.some((each) => each.signature && each.signature !== signature);
  return [
    ["Traffic", `${+share.toFixed(4)}%`],
    ["Requests", total.toLocaleString("en")],
    ["Failed", total ? `${failed.toLocaleString("en")} (${format.percent(failed / total)})` : "–"],
    ["Mean latency", mean_s === null ? "–" : format.seconds(mean_s)],
    ["p95 latency", p95_s === null ? "–" : format.seconds(p95_s)],
    version === shadow?.version && ["Disagreed", `${shadow.disagreed} of ${shadow.compared}`],
    differs && ["Signature", el("code", {}, signature)],
  ].filter(Boolean);
}
