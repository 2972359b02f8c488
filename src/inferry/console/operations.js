// The controls that change a model, for whoever has the admin key. A change that takes anything out of service asks
// first. The controls stay in place when they cannot be used, so that a poll never moves one under the pointer.

import { manage } from "./api.js";
import { byId, confirm, el, isEnabled, onPress, onSubmit, setChildren, setEnabled, setState } from "./dom.js";
import * as format from "./format.js";
import { stableVersion } from "./versions.js";

const DEFAULT_SHARE = 10;

const activeWorkers = ({ workers, version }) =>
  workers.filter((each) => each.version === version && !["draining", "stopped", "standby"].includes(each.state));

export class Operations {
  #refresh;
  #model = null;
  #isOnDemand = false;
  /** The names of the models that have a change under way. */
  #changing = new Set();
  /** By input, what its value was last filled in from. A value that the user has typed stays until that changes. */
  #filledFrom = new Map();

  constructor(refresh) {
    this.#refresh = refresh;
    onPress(byId("op-load"), () => {
      const { on_disk } = this.#model;
      const effect = on_disk.length > 1 && `This serves version ${on_disk.at(-1)}, the highest on disk.`;
      this.#change("Load", "load", {}, effect);
    });
    onPress(byId("op-reload"), () =>
      this.#change(
        "Reload",
        "reload",
        {},
        "New workers load the files that are on disk now, and replace the old ones.",
      ),
    );
    onPress(byId("op-rollback"), () => {
      const { traffic, version } = this.#model;
      const effect = Object.keys(traffic).length
        ? `The split ends, and version ${stableVersion(this.#model)} gets all of the traffic.`
        : `An earlier version replaces version ${version}.`;
      this.#change("Roll back", "rollback", {}, effect);
    });
    onPress(byId("op-unload"), () => {
      const effect = this.#isOnDemand
        ? "Its workers stop, and the next request has to load it again."
        : "Its workers stop, and requests fail until it is loaded again.";
      this.#change("Unload", "unload", {}, effect);
    });
    this.#onSubmit("op-scale", () => {
      const [count, now] = [byId("op-workers").valueAsNumber, activeWorkers(this.#model).length];
      const effect = count < now && `${now - count} of its ${now} workers will stop.`;
      this.#change("Scale", "scale", { count }, effect);
    });
    this.#onSubmit("op-split", () => {
      const [canary, share] = [byId("op-canary").value, byId("op-share").valueAsNumber];
      const [stable, rest] = [stableVersion(this.#model), +(100 - share).toFixed(8)];
      const dropped = Object.keys(this.#model.traffic).filter((each) => each !== canary && each !== stable);
      const effect =
        `Version ${canary} gets ${share}% of the traffic, and version ${stable} gets ${rest}%.` +
        dropped.map((each) => ` Version ${each} stops.`).join("");
      this.#change("Split the traffic of", "traffic", { shares: { [stable]: rest, [canary]: share } }, effect);
    });
  }

  show({ model, is_admin, is_on_demand }) {
    if (model.name !== this.#model?.name) setState(byId("op-outcome"), "", "");
    [this.#model, this.#isOnDemand] = [model, is_on_demand];
    byId("operations").hidden = !is_admin;
    const [isFree, isLoaded] = [!this.#changing.has(model.name), model.versions.length > 0];
    const stable = stableVersion(model);
    // The server takes the lowest version of a split for the stable one, so a canary must be higher.
    const canaries = model.on_disk.filter((each) => +each > +stable).reverse();
    const hasEarlier = Object.keys(model.traffic).length > 0 || model.on_disk.some((each) => +each < +stable);
    setEnabled(byId("op-load"), isFree && model.state !== "ready");
    setEnabled(byId("op-reload"), isFree && isLoaded);
    setEnabled(byId("op-rollback"), isFree && isLoaded && hasEarlier);
    setEnabled(byId("op-unload"), isFree && model.state !== "unloaded");
    setEnabled(byId("op-scale").querySelector("button"), isFree && isLoaded);
    setEnabled(byId("op-split").querySelector("button"), isFree && isLoaded && canaries.length > 0);
    const options = canaries.map((each) => el("option", { value: each }, `version ${each}`));
    setChildren(byId("op-canary"), options.length ? options : [el("option", { value: "" }, "no newer version")]);
    byId("op-canary").disabled = byId("op-share").disabled = !canaries.length;
    const canary = canaries.find((each) => each in model.traffic) ?? canaries[0] ?? "";
    this.#fill("op-canary", canary);
    this.#fill("op-share", model.traffic[canary] ?? DEFAULT_SHARE);
    this.#fill("op-workers", activeWorkers(model).length || 1);
  }

  serve(version) {
    const isSole = this.#model.version === version && Object.keys(this.#model.traffic).length < 2;
    if (isSole || this.#changing.has(this.#model.name)) return;
    const effect = this.#model.versions.length > 0 && "It gets all of the traffic, and the other versions stop.";
    this.#change(`Serve version ${version} of`, "load", { version }, effect);
  }

  #onSubmit(id, action) {
    onSubmit(byId(id), () => isEnabled(byId(id).querySelector("button")) && action());
  }

  #fill(id, value) {
    const source = JSON.stringify([this.#model.name, value]);
    if (this.#filledFrom.get(id) !== source) byId(id).value = value;
    this.#filledFrom.set(id, source);
  }

  /** `verb` comes before the model's name. If there is an `effect` to warn of, the user is asked first. */
  async #change(verb, operation, fields, effect) {
    const { name } = this.#model;
    const title = `${verb} ${name}`;
    if (effect && !(await confirm(`${title}?`, effect))) return;
    const report = (tone, text) => name === this.#model.name && setState(byId("op-outcome"), tone, `${title}: ${text}`);
    this.#changing.add(name);
    report("busy", "under way");
    this.#refresh();
    const error = await manage(name, operation, fields).then(
      () => null,
      (caught) => caught,
    );
    this.#changing.delete(name);
    await this.#refresh();
    report(error ? "bad" : "good", error ? `failed. ${format.sentence(error.message)}` : "done");
  }
}
