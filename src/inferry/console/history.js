// Turns the server's counters into one point per second for each model.

export const KEPT_S = 300;
/** After a longer gap between polls, as in a hidden tab, an average would be misleading. */
const LONGEST_STEP_S = 5;
const HISTOGRAMS = ["total", "queue", "model", "batch"];

const sum = (values) => values.reduce((total, value) => total + value, 0);

export class History {
  #points = new Map();
  #last = null;

  /** Return a model's points. Each has `time`, in seconds on the page's clock. A point with only `time` is a gap. */
  of(name) {
    return this.#points.get(name) ?? [];
  }

  add(state, time) {
    const last = this.#last;
    const step = last?.instance === state.instance ? state.time - last.time : Infinity;
    const before = new Map(last?.models.map((model) => [model.name, model]));
    const extended = (model) => {
      const point = step > 0 && step <= LONGEST_STEP_S ? measure(model, before.get(model.name), step) : {};
      return [...this.of(model.name).filter((each) => each.time >= time - KEPT_S), { time, ...point }];
    };
    this.#points = new Map(state.models.map((model) => [model.name, extended(model)]));
    this.#last = state;
  }
}

function measure(model, before, step) {
  const gains = model.versions.map((now) =>
    gain(
      now,
      before?.versions.find(({ version }) => version === now.version),
    ),
  );
  const outcomes = (...names) => sum(gains.flatMap((each) => names.map((name) => each.outcomes[name])));
  const [total, queue, compute, batch] = HISTOGRAMS.map((name) => merge(gains.map((each) => each[name])));
  return {
    answered: outcomes("ok") / step,
    failed: outcomes("invalid", "refused", "timeout", "error") / step,
    p50: percentile(total, 0.5),
    p95: percentile(total, 0.95),
    p99: percentile(total, 0.99),
    inQueue: mean(queue),
    inModel: mean(compute),
    batch: mean(batch),
    queued: sum(model.versions.map((version) => version.queued)),
    streams: sum(model.versions.map((version) => version.streams)),
    memory: sum(model.workers.map((worker) => worker.memory_bytes)),
  };
}

/** Return the increase in a version's counters since `before`. A new or reloaded version counts from zero. */
function gain(now, before) {
  if (!before) return now;
  const outcomes = Object.entries(now.outcomes).map(([name, count]) => [name, count - before.outcomes[name]]);
  const histograms = HISTOGRAMS.map((name) => {
    const counts = now[name].counts.map((count, index) => count - before[name].counts[index]);
    return [name, { bounds: now[name].bounds, counts, sum: now[name].sum - before[name].sum }];
  });
  const wasReset =
    outcomes.some(([, count]) => count < 0) || histograms.some(([, { counts }]) => Math.min(...counts) < 0);
  return wasReset ? now : { outcomes: Object.fromEntries(outcomes), ...Object.fromEntries(histograms) };
}

function merge(histograms) {
  const counts = histograms[0]?.counts.map((_, index) => sum(histograms.map((each) => each.counts[index]))) ?? [];
  return { bounds: histograms[0]?.bounds, counts, count: sum(counts), sum: sum(histograms.map((each) => each.sum)) };
}

const mean = (histogram) => (histogram.count ? histogram.sum / histogram.count : null);

/** Estimate a percentile as Prometheus does: linearly within its bucket, and never above the last bound. */
function percentile(histogram, share) {
  const { bounds, counts, count } = histogram;
  if (count <= 1) return mean(histogram); // A single request's time is known exactly.
  let rank = share * count;
  for (const [index, bound] of bounds.entries()) {
    const lower = bounds[index - 1] ?? 0;
    if (rank <= counts[index]) return lower + ((bound - lower) * rank) / counts[index];
    rank -= counts[index];
  }
  return bounds.at(-1);
}
