// The parts of the page that are tables and bars.

const isNumber = (value) => typeof value === "number";
const textOf = (value) => (typeof value === "string" ? value : "");
const statusOf = (run) => textOf(run.summary.status) || "unfinished";

function table(headings, rows) {
  return html(
    "table",
    {},
    html(
      "thead",
      {},
      html(
        "tr",
        {},
        headings.map((heading) => html("th", {scope: "col"}, heading)),
      ),
    ),
    html("tbody", {}, rows),
  );
}

function describeProgress(run) {
  const done = run.steps.step.at(-1) ?? 0;
  const planned = Number(run.config["train.max_steps"]);
  const steps = planned > done ? `${formatCount(done)} of ${formatCount(planned)}` : formatCount(done);
  return [steps, run.summary.stopped_early === true && html("div", {class: "muted"}, "stopped early")];
}

// The mean of the last fiftieth of the run, since one step's is noisy.
function describeLoss(run) {
  const points = pointsOf(run.steps, "loss", "step");
  if (run.steps.step.length === 0) return "";
  if ((points.at(-1)?.mean ?? null) === null) return "not finite";
  return formatNumber(merge(points.slice(-Math.ceil(points.length / 50))).mean);
}

function describeBest(run, winner) {
  if (!run.best) return "";
  return [
    html("span", {class: "muted"}, run.best.metric),
    " ",
    html("b", {class: run === winner ? "winner" : ""}, formatNumber(run.best.score)),
    html("div", {class: "muted"}, `at step ${formatCount(run.best.step)}`, run === winner && ", best of all"),
  ];
}

function describeScores(run) {
  return Object.entries(run.evaluations.columns).map(([name, {mean}]) =>
    html(
      "div",
      {},
      html("span", {class: "muted"}, name),
      " ",
      mean.at(-1) === null ? "not finite" : formatNumber(mean.at(-1)),
    ),
  );
}

function describeSpeed({summary, steps}) {
  const {samples, seconds} = steps;
  const speed = isNumber(summary.samples_per_s) ? summary.samples_per_s : samples.at(-1) / seconds.at(-1);
  return Number.isFinite(speed) ? formatNumber(speed) : "";
}

function describeDevices({summary}) {
  const name = textOf(summary.device_name) || textOf(summary.device);
  return name && isNumber(summary.ranks) ? `${summary.ranks} × ${name}` : name;
}

function notesOf(run) {
  const status = statusOf(run);
  const written = new Date(run.written * 1000).toLocaleString(undefined, {
    dateStyle: "medium",
    timeStyle: "short",
  });
  const notes = [
    textOf(run.summary.diagnosis),
    status === "unfinished" &&
      `No summary yet, so it was still running or had been killed. It last wrote at ${written}.`,
    ...run.notes,
  ].filter(Boolean);
  return (
    notes.length > 0 &&
    html(
      "p",
      {class: status === "diverged" ? "note diverged" : "note"},
      html("b", {}, run.name),
      ": ",
      notes.join("\n"),
    )
  );
}

function overview({runs, winner}) {
  const columns = [
    [
      "Status",
      (run) =>
        html(
          "span",
          {class: `status ${["complete", "diverged"].find((known) => known === statusOf(run)) ?? ""}`},
          statusOf(run),
        ),
    ],
    ["Best score", (run) => describeBest(run, winner)],
    ["Model", (run) => run.config["model.name"] ?? ""],
    ["Parameters", (run) => (isNumber(run.summary.parameters) ? formatShort(run.summary.parameters, 3) : "")],
    ["Ranks", describeDevices],
    ["Steps", describeProgress],
    ["Skipped", (run) => formatCount(totalOf(run.steps, "skipped"))],
    ["Last loss", describeLoss],
    ["Last evaluation", describeScores],
    ["Samples/s", describeSpeed],
    ["Training time", (run) => formatDuration(run.steps.seconds.at(-1) ?? 0)],
  ].filter(([, cell]) => runs.some((run) => cell(run).length !== 0));
  const folderOf = (run) => run.label !== run.name && html("div", {class: "muted folder"}, run.name);
  const rows = runs.map((run) =>
    html(
      "tr",
      {},
      html("th", {scope: "row"}, runLabel(run), folderOf(run)),
      columns.map(([, cell]) => html("td", {}, cell(run))),
    ),
  );
  return [
    html("div", {class: "card scroll"}, table(["Run", ...columns.map(([heading]) => heading)], rows)),
    ...runs.map(notesOf).filter(Boolean),
  ];
}

// A bar for each run that has any `parts`, which are {value, colour, name}. Null if no run has.
function barChart(view, {title, remark, unit, partsOf, key}) {
  const sumOf = (run) => partsOf(run).reduce((sum, {value}) => sum + (isNumber(value) ? value : 0), 0);
  if (!view.runs.some((run) => sumOf(run) > 0)) return null;
  const bars = html("div");
  const draw = () => {
    const runs = view.shown().filter((run) => sumOf(run) > 0);
    const longest = extentOf(runs.map(sumOf))[1];
    const segment = ({value, colour}) =>
      html("span", {style: `width: ${(100 * value) / longest}%; background: ${colour}`});
    const breakdown = (run) =>
      partsOf(run)
        .map(({name, value}) => `${name} ${formatNumber(value, 3)}`)
        .join(" · ");
    bars.replaceChildren(
      ...runs.map((run) =>
        html(
          "div",
          {class: "bar-row"},
          runLabel(run),
          html("b", {}, unit.value(sumOf(run))),
          html("div", {class: "bar"}, partsOf(run).map(segment)),
          key && html("span", {class: "muted wide"}, breakdown(run)),
        ),
      ),
    );
  };
  return {card: card(title, remark, null, bars, key), draw};
}

function memoryChart(view, title, field) {
  return barChart(view, {
    title,
    remark: "of the largest rank",
    unit: UNITS.bytes,
    partsOf: (run) => [{value: run.summary[field], colour: run.colour}],
  });
}

function phaseChart(view) {
  const phases = ["forward", "backward", "reduce", "update"].map((name, i) => ({
    name,
    colour: `color-mix(in srgb, var(--text) ${[80, 55, 35, 20][i]}%, var(--card))`,
  }));
  return barChart(view, {
    title: "Where a step goes",
    remark: "mean, on rank 0",
    unit: UNITS.ms,
    partsOf: (run) => phases.map((phase) => ({...phase, value: meanOf(run.steps, `${phase.name}_ms`) ?? 0})),
    key: html(
      "p",
      {class: "key muted"},
      phases.map(({name, colour}) => html("span", {}, html("i", {style: `background: ${colour}`}), name)),
    ),
  });
}

// Keys that only say what a run writes come last.
const byInterest = (a, b) => isOutputKey(a) - isOutputKey(b) || a.localeCompare(b);

function configTable(runs, keys) {
  const rows = keys.map((key) =>
    html(
      "tr",
      {},
      html("th", {scope: "row"}, key),
      runs.map((run) => {
        const value = configValue(run, key);
        return html(
          "td",
          {class: value === configValue(runs[0], key) ? "" : "differs"},
          value || html("span", {class: "muted"}, value === null ? "not set" : "empty"),
        );
      }),
    ),
  );
  return html(
    "div",
    {class: "card scroll config"},
    table(["Key", ...runs.map((run) => (runs.length > 1 ? runLabel(run) : "Value"))], rows),
  );
}

// The keys on which the runs that are shown differ, and folded away, those that they share.
function configPanel(view) {
  const content = html("div", {class: "wide"});
  const draw = () => {
    const runs = view.shown().filter((run) => Object.keys(run.config).length > 0);
    const keys = [...new Set(runs.flatMap((run) => Object.keys(run.config)))].sort(byInterest);
    const isShared = (key) => runs.every((run) => run.config[key] === runs[0].config[key]);
    const [shared, different] = [keys.filter(isShared), keys.filter((key) => !isShared(key))];
    const folded = html(
      "details",
      {},
      html("summary", {}, `${counted(shared.length, "key")}${runs.length > 1 ? " in common" : ""}`),
      configTable(runs.slice(0, 1), shared),
    );
    folded.open = content.querySelector("details")?.open ?? false;
    const remark =
      runs.length === 0
        ? "No config to show."
        : different.length === 0
          ? "The configs are the same."
          : "Values that are not the first run's are marked.";
    content.replaceChildren(
      ...[
        runs.length !== 1 && html("p", {class: "muted"}, remark),
        different.length > 0 && configTable(runs, different),
        shared.length > 0 && folded,
      ].filter(Boolean),
    );
  };
  return {card: content, draw};
}
