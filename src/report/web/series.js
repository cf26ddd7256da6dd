// From a run's buckets to the points and scales of a chart.

// A point for each bucket of a table's column. Its `mean` is null where no value was finite.
function pointsOf(table, name, axis) {
  if (!Object.hasOwn(table.columns, name)) return [];
  const {mean, min = mean, max = mean, peak = table.first} = table.columns[name];
  return mean.map((value, i) => ({
    x: table[axis][i],
    first: table.first[i],
    last: table.step[i],
    rows: table.rows[i],
    mean: value,
    min: min[i],
    max: max[i],
    peak: peak[i],
  }));
}

function merge(points) {
  const merged = {
    ...points.at(-1),
    first: points[0].first,
    rows: 0,
    mean: null,
    min: Infinity,
    max: -Infinity,
  };
  let sum = 0;
  let weight = 0;
  for (const point of points) {
    merged.rows += point.rows;
    if (point.mean === null) continue;
    sum += point.mean * point.rows;
    weight += point.rows;
    merged.min = Math.min(merged.min, point.min);
    if (point.max > merged.max) Object.assign(merged, {max: point.max, peak: point.peak});
  }
  if (weight > 0) merged.mean = Math.min(merged.max, Math.max(merged.min, sum / weight));
  return merged;
}

// The points from `low` to `high`, with a neighbour on each side, merged until about `most` would
// span the range.
function thin(points, [low, high], most) {
  const shown = points.filter(
    (_, i) => (points[i + 1]?.x ?? points[i].x) >= low && (points[i - 1]?.x ?? points[i].x) <= high,
  );
  if (shown.length < 2) return shown;
  const covered = Math.min(1, (shown.at(-1).x - shown[0].x) / (high - low)) || 1;
  const size = Math.max(1, Math.round(shown.length / Math.max(20, most * covered)));
  const merged = [];
  for (let i = 0; i < shown.length; i += size) merged.push(merge(shown.slice(i, i + size)));
  return merged;
}

// Gives each point the `y` of its line: a moving average, corrected for its start.
function smooth(points, memory) {
  let sum = 0;
  let weight = 0;
  for (const point of points) {
    if (point.mean === null) continue;
    sum = sum * memory + point.mean;
    weight = weight * memory + 1;
    point.y = sum / weight;
  }
  return points;
}

// For a column of zeros and ones.
const onesIn = (point) => Math.round(point.mean * point.rows);
const totalOf = (table, name) => pointsOf(table, name, "step").reduce((sum, point) => sum + onesIn(point), 0);

function meanOf(table, name) {
  const points = pointsOf(table, name, "step");
  return points.length > 0 ? merge(points).mean : null;
}

const isLowerBetter = (metric) => metric === "loss" || metric === "perplexity";

// A run's best evaluation, as {metric, score, step}, or null. A run that has no summary of it has a curve.
function bestOf({summary, config, evaluations}) {
  const {metric: chosen, step, eval: scores} = summary.best ?? {};
  if (Number.isFinite(scores?.[chosen]) && Number.isFinite(step))
    return {metric: chosen, score: scores[chosen], step};
  const metric = [config["train.best_metric"], "f1", "accuracy", "loss"].find((name) =>
    Object.hasOwn(evaluations.columns, name),
  );
  const sign = isLowerBetter(metric) ? -1 : 1;
  const candidates = pointsOf(evaluations, metric, "step")
    .filter((point) => point.mean !== null)
    .map(({min, max, peak, last}) => ({metric, score: sign > 0 ? max : min, step: sign > 0 ? peak : last}));
  return candidates.sort((a, b) => sign * (b.score - a.score))[0] ?? null;
}

// The run with the best score, if there are several and all were scored alike.
function winnerOf(runs) {
  const scored = runs.filter((run) => run.best);
  const test = ({best, config}) => {
    const share = Number(config["data.eval_fraction"]);
    const heldOut = share > 0 && [share, config["data.train"]];
    return JSON.stringify([best.metric, config["model.task"], heldOut || config["data.eval"]]);
  };
  if (scored.length < 2 || new Set(scored.map(test)).size > 1) return null;
  const sign = isLowerBetter(scored[0].best.metric) ? -1 : 1;
  return scored.sort((a, b) => sign * (b.best.score - a.best.score))[0];
}

function extentOf(values) {
  return values.reduce(
    ([low, high], value) => [Math.min(low, value), Math.max(high, value)],
    [Infinity, -Infinity],
  );
}

function multiplesWithin(stride, low, high) {
  const first = Math.ceil(low / stride - 1e-9);
  const length = Math.min(100, Math.floor(high / stride + 1e-9) - first + 1);
  return Array.from({length}, (_, i) => (first + i) * stride + 0);
}

// A scale has `share`, which says how far along the axis a value lies, and about `count` ticks.
function linearScale([low, high], unit, count) {
  return {
    share: (value) => (value - low) / (high - low),
    ticks: multiplesWithin(unit.stride((high - low) / count), low, high),
  };
}

function padded([low, high]) {
  const margin = high - low > Math.abs(high) * 1e-5 ? (high - low) * 0.06 : Math.abs(high) * 0.2 || 1;
  return [low >= 0 ? Math.max(0, low - margin) : low - margin, high + margin];
}

function logScale([least, most], unit, count) {
  const base = unit.base ?? 10;
  const log = (value) => Math.log(value) / Math.log(base);
  const margin = (log(most) - log(least)) * 0.06 || 1 / Math.log2(base) + 0.1;
  const [low, high] = [log(least) - margin, log(most) + margin];
  const within = (value) => log(value) >= low && log(value) <= high;
  const powers = multiplesWithin(Math.ceil((high - low) / count), low, high).map((power) => base ** power);
  const finer =
    base === 2 || high - low > 3
      ? powers
      : multiplesWithin(1, low - 1, high)
          .flatMap((power) => [1, 2, 5].map((factor) => factor * 10 ** power))
          .filter(within);
  const enough = base === 2 ? 2 : 3;
  return {
    share: (value) => (value > 0 ? (log(value) - low) / (high - low) : 0),
    ticks:
      [powers, finer].find((ticks) => ticks.length >= enough) ??
      linearScale([base ** low, base ** high], unit, count).ticks.filter(within),
  };
}
