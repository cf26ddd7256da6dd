// What the page shows, and its controls.

const COLOURS = 8;
const DASHES = ["none", "6 3", "2 2", "9 2 2 2"];

class View {
  constructor(runs) {
    const labels = labelsOf(runs);
    this.runs = runs.map((run, i) => ({
      ...run,
      label: labels[i],
      best: bestOf(run),
      shown: true,
      colour: `var(--run${i % COLOURS})`,
      dashes: DASHES[Math.floor(i / COLOURS) % DASHES.length],
    }));
    this.winner = winnerOf(this.runs);
    this.panels = [];
    this.zoom = null;
  }

  shown() {
    return this.runs.filter((run) => run.shown);
  }

  // Whether a column has a value in any run, at a point that passes `test`.
  has(column, test = () => true) {
    const passes = (point) => point.mean !== null && test(point);
    return this.runs.some((run) => pointsOf(run.steps, column, "step").some(passes));
  }

  zoomTo(range) {
    const narrowest = this.axis === "seconds" ? 1e-3 : 2;
    if (range && range[1] - range[0] < narrowest) return;
    this.zoom = range;
    this.draw();
  }

  draw() {
    this.axis = byId("axis").value;
    this.smoothing = Number(byId("smoothing").value);
    const ends = this.shown().map((run) => run.steps[this.axis].at(-1) ?? 0);
    this.range = this.zoom ?? [0, Math.max(0, ...ends) || 1];
    byId("unzoom").hidden = !this.zoom;
    byId("hint").hidden = Boolean(this.zoom);
    for (const panel of this.panels) panel.draw();
  }
}

// In the lists of panels below, one that would be empty or say nothing is false.

const lineChart = (view, column, title, options) =>
  view.has(column) && new LineChart(view, {column, title, ...options});

function trainingPanels(view) {
  const notFinite = {column: "loss_not_finite", label: "NaN", text: "not finite"};
  const skipped = {column: "skipped", label: "skipped", text: "skipped"};
  const scales = view.has("skipped", onesIn) || view.has("loss_scale", ({mean}) => mean !== 1);
  return [
    new LineChart(view, {column: "loss", title: "Loss", wide: true, noisy: true, marks: notFinite}),
    lineChart(view, "lr", "Learning rate", {unit: UNITS.rate, fromZero: true, log: false}),
    lineChart(view, "grad_norm", "Gradient norm", {remark: "before clipping", noisy: true}),
    scales && lineChart(view, "loss_scale", "Loss scale", {unit: UNITS.scale, log: true, marks: skipped}),
  ];
}

function evaluationPanels(view) {
  const scores = new Set(view.runs.flatMap((run) => Object.keys(run.evaluations.columns)));
  const chartOf = (column) => {
    const remark = view.runs.some((run) => run.best?.metric === column) && "a ring marks the best";
    return new LineChart(view, {table: "evaluations", column, title: column, remark, dots: true});
  };
  return [...[...scores].map(chartOf), view.runs.some((run) => run.confusion) && new ConfusionPanel(view)];
}

function speedPanels(view) {
  const hasTokens = view.runs.some(({steps}) => steps.tokens.at(-1) > steps.samples.at(-1));
  const speed = {noisy: true, fromZero: true};
  return [
    lineChart(view, "samples_per_s", "Samples per second", speed),
    hasTokens && lineChart(view, "tokens_per_s", "Tokens per second", {...speed, remark: "without padding"}),
    lineChart(view, "step_ms", "Step time", {...speed, remark: "in ms", unit: UNITS.ms}),
    phaseChart(view),
  ];
}

function resourcePanels(view) {
  const traffic = {remark: "sent by rank 0 in a step", unit: UNITS.bytes, fromZero: true};
  const noTraffic = html("p", {class: "muted"}, "Nothing was sent between ranks.");
  return [
    memoryChart(view, "Peak GPU memory", "peak_device_bytes"),
    memoryChart(view, "Peak host memory", "peak_host_bytes"),
    view.has("comm_bytes", ({max}) => max > 0)
      ? lineChart(view, "comm_bytes", "Traffic", traffic)
      : {card: card("Traffic", "", null, noTraffic), draw() {}},
  ];
}

function expertPanels(view) {
  return [
    lineChart(view, "imbalance", "Busiest expert", {remark: "times an even share", noisy: true}),
    lineChart(view, "dropped_fraction", "Dropped tokens", {unit: UNITS.share, noisy: true, fromZero: true}),
    lineChart(view, "aux_loss", "Balance loss", {noisy: true}),
    ...view.runs.map((run) => run.experts.layers.length > 0 && new ExpertMap(view, run)),
  ];
}

const SECTIONS = [
  ["Training", trainingPanels],
  ["Evaluation", evaluationPanels],
  ["Speed", speedPanels],
  ["Memory and traffic", resourcePanels],
  ["Experts", expertPanels],
  ["Config", (view) => [configPanel(view)]],
];

function legendOf(view) {
  return html(
    "div",
    {id: "legend"},
    view.runs.map((run) => {
      const box = html("input", {type: "checkbox", checked: ""});
      box.addEventListener("change", () => {
        run.shown = box.checked;
        view.draw();
      });
      return html("label", {}, box, runLabel(run));
    }),
  );
}

function connectControls(view) {
  const theme = document.documentElement.classList;
  const prefersDark = matchMedia("(prefers-color-scheme: dark)");
  theme.toggle("dark", prefersDark.matches);
  prefersDark.addEventListener("change", () => theme.toggle("dark", prefersDark.matches));
  byId("theme").addEventListener("click", () => theme.toggle("dark"));
  byId("axis").addEventListener("change", () => view.zoomTo(null));
  byId("unzoom").addEventListener("click", () => view.zoomTo(null));
  byId("smoothing").addEventListener("input", () => view.draw());
  addEventListener("scroll", () => {
    byId("tooltip").hidden = true;
  });
  let drawnWidth = byId("panels").clientWidth;
  new ResizeObserver(() => {
    if (drawnWidth === byId("panels").clientWidth) return;
    drawnWidth = byId("panels").clientWidth;
    view.draw();
  }).observe(byId("panels"));
}

function main() {
  const view = new View(JSON.parse(byId("data").textContent));
  const title = view.runs.length === 1 ? view.runs[0].name : counted(view.runs.length, "run");
  byId("title").textContent = title;
  document.title = `${title} · dstrain report`;
  byId("runs").append(...overview(view));
  if (view.runs.length > 1) document.querySelector("nav").append(legendOf(view));
  for (const [heading, panelsOf] of SECTIONS) {
    const panels = panelsOf(view).filter(Boolean);
    if (panels.length === 0) continue;
    byId("panels").append(
      html("h2", {}, heading),
      html(
        "div",
        {class: "grid"},
        panels.map((panel) => panel.card),
      ),
    );
    view.panels.push(...panels);
  }
  connectControls(view);
  view.draw();
}

main();
