// The list of models. The server searches it and sends one page, so the browser never draws all of them.

import { byId, el, setKeyedChildren, setState, setText, toneOf } from "./dom.js";
import * as format from "./format.js";
import { hrefOf } from "./location.js";

const PAGE_SIZE = 100;

export class ModelList {
  #limit = PAGE_SIZE;
  #refresh;
  #chosen = "";

  constructor(refresh) {
    const search = byId("search");
    this.#refresh = refresh;
    search.oninput = () => {
      this.#limit = PAGE_SIZE;
      refresh();
    };
    byId("more").onclick = async () => {
      const shown = byId("models").children.length;
      this.#limit += 4 * PAGE_SIZE;
      await refresh();
      byId("models").children[shown]?.firstChild.focus();
    };
    byId("skip").onclick = () => byId("name").focus();
    search.closest("nav").onkeydown = (event) => this.#onKey(event);
    addEventListener("keydown", (event) => {
      if (event.key !== "/" || event.ctrlKey || event.metaKey || event.target.closest("input, textarea, select"))
        return;
      event.preventDefault();
      search.focus();
    });
  }

  get query() {
    return { search: byId("search").value, limit: this.#limit };
  }

  show({ models, match_count, model_count }, chosen) {
    const create = ({ name }) =>
      el("li", {}, el("a", { href: hrefOf(name) }, el("span", { class: "state" }), el("span", { class: "muted" })));
    setKeyedChildren(
      byId("models"),
      models,
      ({ name }) => name,
      create,
      (item, { name, state, rate }) => {
        const link = item.firstChild;
        const traffic = rate > 0 ? `${format.count(Math.max(1, Math.round(rate)))}/s` : "";
        link.setAttribute("aria-current", name === chosen ? "page" : "false");
        setState(link.firstChild, toneOf(state), name);
        setText(link.lastChild, state === "ready" ? traffic : state);
      },
    );
    if (chosen !== this.#chosen)
      byId("models").querySelector("[aria-current=page]")?.scrollIntoView({ block: "nearest", inline: "nearest" });
    this.#chosen = chosen;
    const total = format.plural(model_count, "model");
    setText(byId("list-count"), models.length === model_count ? total : `${models.length} of ${total}`);
    byId("more").hidden = models.length === match_count;
  }

  /** The arrow keys move through the search box and the models. Enter in the search box opens the first match. */
  async #onKey(event) {
    const stops = [byId("search"), ...byId("models").querySelectorAll("a")];
    const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (step) {
      event.preventDefault();
      stops[stops.indexOf(event.target) + step]?.focus();
    } else if (event.key === "Enter" && event.target === byId("search")) {
      await this.#refresh();
      byId("models").querySelector("a")?.click();
    }
  }
}
