// The view that scores a file: its rows with their predictions, the distribution of those, and its bad rows.

import { scoreFile } from "./api.js";
import { failureView } from "./call.js";
import { acceptFiles, copyOf, el, onPress, onSubmit, setEnabled, setState, setText } from "./dom.js";
import { Urls } from "./files.js";
import { isRequiredRecord, optionsForm } from "./form.js";
import * as format from "./format.js";
import { isNumber, write } from "./json.js";
import { barRow } from "./results.js";

const CELL_KINDS = ["scalar", "text", "category", "features"];
/** Without this mark, Excel reads a CSV file in the system's old encoding. */
const BYTE_ORDER_MARK = "\uFEFF";

export function takesTables({ method, inputs, tabular, open_inputs, open_tensors }) {
  const hasColumns = inputs.length > 0 || (open_inputs && !open_tensors);
  const isColumns = (field) => CELL_KINDS.includes(field.kind) || isRequiredRecord(field);
  return method === "predict" && (tabular || (hasColumns && inputs.every(isColumns)));
}

export class Scoring {
  #part = copyOf("scoring-template");
  node = this.#part();
  #urls = new Urls();
  #target;
  #file = null;
  #running = null;
  #options;
  /** This is the target that the shown report comes from. */
  #scoredBy = null;

  constructor({ signature }) {
    this.#options = optionsForm(signature.options);
    this.#part("model-options").append(this.#options.node);
    this.#part("model-options").onchange = () => this.#score();
    onPress(this.#part("file-stop"), () => this.#running.abort());
    acceptFiles(this.#part("file-drop"), this.#part("file"), (file) => {
      this.#file = file;
      setText(this.#part("file-name"), `${file.name} · ${format.bytes(file.size)}`);
      this.#score();
    });
    this.#part("dialect").onchange = () => this.#score();
    onSubmit(this.#part("dialect"), () => this.#score());
  }

  update(target) {
    this.#target = target;
    this.#markIfStale();
  }

  close() {
    this.#running?.abort();
    this.#urls.release();
  }

  #markIfStale() {
    const note = this.#part("report").querySelector(".stale-note");
    if (!note) return;
    const { version, loads } = this.#scoredBy;
    note.hidden = version === this.#target.version && loads[version] === this.#target.loads[version];
  }

  async #score() {
    const [file, target, values] = [this.#file, this.#target, this.#options.read({ complain: true })];
    if (!file) return;
    this.close();
    const [running, { model, version }] = [(this.#running = new AbortController()), target];
    const query = new URLSearchParams([...new FormData(this.#part("dialect"))].filter(([, value]) => value));
    this.#part("download").hidden = true;
    this.#part("report").replaceChildren();
    setEnabled(this.#part("file-stop"), Boolean(values));
    if (!values) return setState(this.#part("file-outcome"), "bad", "An option is not valid");
    query.set("options", write(Object.fromEntries(values.options)));
    setState(this.#part("file-outcome"), "busy", "Scoring");
    const report = await scoreFile(model, version, file, query, running.signal).catch((error) => error);
    if (running !== this.#running) return;
    setEnabled(this.#part("file-stop"), false);
    if (running.signal.aborted) return setState(this.#part("file-outcome"), "", "Stopped");
    if (report instanceof Error) {
      setState(this.#part("file-outcome"), "bad", "The file was not scored");
      this.#part("report").append(failureView(report));
      return;
    }
    const { row_count, bad_count } = report;
    const scored = `Version ${version} scored ${(row_count - bad_count).toLocaleString("en")}`;
    setState(this.#part("file-outcome"), bad_count ? "bad" : "good", `${scored} of ${format.plural(row_count, "row")}`);
    const href = this.#urls.lend(new Blob([BYTE_ORDER_MARK, report.csv], { type: "text/csv" }));
    const download = `${file.name.replace(/\.\w+$/, "")}-scored.csv`;
    Object.assign(this.#part("download"), { href, download, hidden: false });
    this.#scoredBy = target;
    this.#part("report").append(...reportViews(report).filter(Boolean));
    this.#markIfStale();
  }
}

function reportViews(report) {
  const { notes, distributions, bad_rows, bad_count, rows, row_count } = report;
  const part = (shown, count) => (shown.length < count ? `The first ${shown.length}. The download has them all.` : "");
  const badRow = ({ line, cause }) => el("tr", {}, el("td", {}, String(line)), el("td", { class: "wrap" }, cause));
  return [
    el("p", { class: "stale-note" }, "Out of date: the model has changed since. Choose the file again."),
    ...notes.map((note) => el("p", { class: "hint" }, note)),
    distributions.length > 0 && el("div", { class: "distributions" }, distributions.map(distributionView)),
    bad_count > 0 &&
      tableView(
        format.plural(bad_count, "bad row"),
        part(bad_rows, bad_count),
        ["Line", "Cause"],
        bad_rows.map(badRow),
      ),
    rowsView(report, part(rows, row_count)),
  ];
}

/** The predictions come first, so that a wide file does not push them out of sight. */
function rowsView({ columns, input_count, rows }, note) {
  const outputCount = columns.length - input_count;
  const outputsFirst = (cells) => [...cells.slice(input_count), ...cells.slice(0, input_count)];
  const cell = (value, index) => {
    const text = isNumber(value) ? format.score(value) : String(value ?? "");
    return el("td", { class: index < outputCount && "predicted", title: text.length > 30 && text }, text);
  };
  const row = ({ line, cells, cause }) => {
    const shown = outputsFirst(cells).map(cell);
    if (cause && outputCount)
      shown.splice(0, outputCount, el("td", { colspan: outputCount, title: cause }, "not scored"));
    return el("tr", { class: cause && "bad" }, el("td", { class: "muted" }, String(line)), shown);
  };
  return tableView("Rows", note, ["Line", ...outputsFirst(columns)], rows.map(row));
}

function tableView(title, note, headings, rows) {
  const head = el(
    "tr",
    {},
    headings.map((each) => el("th", {}, each)),
  );
  const table = el("table", {}, el("thead", {}, head), el("tbody", {}, rows));
  return el(
    "section",
    {},
    el("div", { class: "section-head" }, el("h3", {}, title), el("span", { class: "muted" }, note)),
    el("div", { class: "card table", tabindex: 0, role: "group", "aria-label": title }, table),
  );
}

function distributionView({ title, counts, labels, edges }) {
  const names = labels ?? format.ranges(edges.map(Number));
  const bar = (count, index) => barRow(names[index], count / Math.max(...counts), count.toLocaleString("en"));
  return el("section", {}, el("h3", {}, title), el("ol", { class: "bars counts" }, counts.map(bar)));
}
