// The live charts. Their legends give the same figures as text.

import { byId, el, setText } from "./dom.js";
import * as format from "./format.js";

const HEIGHT = 116;
const SHORTEST_SPAN_S = 30;

/** Each series is `[its name on the server, label, colour]`. The y axis always reaches at least `least`. */
const CHARTS = [
  {
    title: "Requests",
    note: "a second",
    unit: format.count,
    least: 2,
    series: [
      ["answered", "answered", "blue"],
      ["failed", "failed", "red"],
    ],
  },
  {
    title: "Latency",
    note: "estimated from buckets",
    unit: format.seconds,
    least: 0.001,
    series: [
      ["p50", "p50", "blue"],
      ["p95", "p95", "violet"],
      ["p99", "p99", "amber"],
    ],
  },
  {
    title: "Where the time goes",
    note: "mean, stacked",
    unit: format.seconds,
    least: 0.001,
    stacked: true,
    series: [
      ["in_model", "model", "blue"],
      ["in_queue", "queue", "amber"],
    ],
  },
  {
    title: "Batch size",
    note: "rows a call of the model",
    unit: format.count,
    least: 2,
    series: [["batch", "mean", "blue"]],
  },
  {
    title: "Queue depth",
    note: "each second",
    unit: format.count,
    least: 2,
    series: [
      ["queued", "waiting", "amber"],
      ["streams", "open streams", "violet"],
    ],
  },
  {
    title: "Memory",
    note: "resident",
    unit: format.bytes,
    least: 1e6,
    isContinuous: true,
    series: [["memory", "all workers", "blue"]],
  },
];

/** The colour is read at each redraw, so that the charts follow a switch between the light and dark themes. */
const colour =
  (name, alpha = "") =>
  () =>
    getComputedStyle(document.body).getPropertyValue(`--${name}`).trim() + alpha;

export function makeCharts() {
  const charts = CHARTS.map((spec) => new Chart(spec));
  byId("charts").append(...charts.map((chart) => chart.node));
  return (series) => {
    const points = toPoints(series);
    charts.forEach((chart) => chart.draw(points));
  };
}

/** Return an object for each second, starting shortly before the first request. `time` counts up to 0, which is now. */
function toPoints(series) {
  const count = series.answered.length;
  const first = series.answered.findIndex((rate, index) => rate + series.failed[index] > 0);
  const start = Math.max(0, Math.min(first < 0 ? count : first - 2, count - 1 - SHORTEST_SPAN_S));
  const point = (index) => Object.fromEntries(Object.entries(series).map(([name, values]) => [name, values[index]]));
  return [...series.answered.keys()].slice(start).map((index) => ({ time: index + 1 - count, ...point(index) }));
}

class Chart {
  #spec;
  #plot;
  #figures;
  #points = [];
  #idle = el("p", { class: "idle" }, "No answers in the last 5 minutes");

  constructor(spec) {
    this.#spec = spec;
    this.#figures = spec.series.map(([key]) => el("dd", { "data-series": key }));
    const legend = spec.series.map(([, label, hue], index) =>
      el("div", { class: hue }, el("dt", {}, label), this.#figures[index]),
    );
    const area = el("div", { class: "plot", "aria-hidden": "true" }, this.#idle);
    const head = el(
      "div",
      { class: "section-head" },
      el("h3", {}, spec.title),
      el("span", { class: "muted" }, spec.note),
    );
    this.node = el("div", { class: "card chart" }, head, el("dl", {}, legend), area);
    this.#plot = new uPlot(this.#options(), [[], ...spec.series.map(() => [])], area);
    new ResizeObserver(
      () => area.clientWidth && this.#plot.setSize({ width: area.clientWidth, height: HEIGHT }),
    ).observe(area);
    matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => this.#plot.redraw());
  }

  draw(points) {
    this.#points = points;
    const columns = this.#spec.series.map(([key]) => points.map((point) => point[key] ?? null));
    if (this.#spec.stacked)
      columns[1] = columns[1].map((value, index) => (value === null ? null : value + columns[0][index]));
    // A second line that lies along the axis, as the line of failures usually does, would only hide the first.
    const drawn = columns.map((column, index) =>
      index === 0 || column.some(Boolean) ? column : column.map(() => null),
    );
    this.#idle.hidden = points.length < 2 || columns[0].some((value) => value !== null);
    this.#plot.setData([points.map(({ time }) => time), ...drawn]);
    this.#showFigures();
  }

  /** Show the values under the pointer, or else the latest values, which are faded if they are stale. */
  #showFigures() {
    const pointed = this.#points[this.#plot?.cursor.idx];
    this.#spec.series.forEach(([key], index) => {
      const point = pointed ?? this.#points.findLast((each) => each[key] != null);
      setText(this.#figures[index], point?.[key] == null ? "–" : this.#spec.unit(point[key]));
      this.#figures[index].classList.toggle("muted", !pointed && point !== this.#points.at(-1));
    });
  }

  #options() {
    const { series, stacked, unit, least, isContinuous } = this.#spec;
    const font = `11px ${getComputedStyle(document.body).fontFamily}`;
    const axis = { font, stroke: colour("muted"), ticks: { show: false }, gap: 6 };
    const line = ([, , hue], index) => ({
      stroke: colour(hue),
      width: 1.5,
      spanGaps: isContinuous,
      fill: stacked ? colour(hue, "45") : index === 0 ? colour(hue, "18") : undefined,
      points: { show: false, filter: lonePoints, size: 5, fill: colour(hue) },
    });
    return {
      width: 300,
      height: HEIGHT,
      padding: [8, 14, 0, 0],
      legend: { show: false },
      cursor: { y: false, drag: { x: false, y: false }, points: { size: 6 }, sync: { key: "activity" } },
      hooks: { setCursor: [() => this.#showFigures()] },
      scales: {
        x: { time: false, range: (plot) => [Math.min(plot.data[0][0] ?? 0, -SHORTEST_SPAN_S), 0] },
        y: { range: (_plot, _min, max) => [0, roundUp(Math.max(max ?? 0, least))] },
      },
      axes: [
        {
          ...axis,
          size: 22,
          space: 56,
          incrs: [10, 15, 30, 60, 120, 300],
          grid: { show: false },
          values: (_, ticks) => ticks.map(ago),
        },
        {
          ...axis,
          size: 52,
          grid: { stroke: colour("line"), width: 1 },
          splits: (_plot, _axis, _min, max) => [0, max / 2, max],
          values: (_, ticks) => ticks.map((tick) => (tick ? unit(tick) : "0")),
        },
      ],
      series: [{}, ...series.map(line)],
      bands: stacked ? [{ series: [2, 1] }] : [],
    };
  }
}

/** Return the points with a gap on each side, which a line does not show. One click on Run makes such a point. */
function lonePoints(plot, series) {
  const values = plot.data[series];
  const lone = [...values.keys()].filter(
    (at) => values[at] !== null && values[at - 1] == null && values[at + 1] == null,
  );
  return lone.length ? lone : null;
}

/** Round up to a number whose half is also a round number. */
function roundUp(value) {
  const magnitude = 10 ** Math.floor(Math.log10(value));
  return magnitude * [1, 2, 3, 4, 6, 8, 10].find((step) => step * magnitude >= value * 0.9999);
}

function ago(time) {
  if (time === 0) return "now";
  return time % 60 ? `−${-time} s` : `−${-time / 60} min`;
}
