// Charts along the x axis that all share. `view` has that axis, its range, the smoothing and the runs shown.

const AXES = {step: UNITS.count, samples: UNITS.count, tokens: UNITS.count, seconds: UNITS.seconds};
const MARGIN = {left: 62, right: 16, top: 8, bottom: 24};
const TICK_DIGITS = 7;
const MARK_HEIGHT = 7;

function runLabel(run) {
  const stroke = svg("line", {
    x2: 18,
    y1: 5,
    y2: 5,
    stroke: run.colour,
    "stroke-width": 3,
    "stroke-dasharray": run.dashes,
  });
  return html(
    "span",
    {class: "run", title: `${run.label}\n${run.path}`},
    svg("svg", {width: 18, height: 10}, stroke),
    html("span", {class: "name"}, run.label),
  );
}

function card(title, remark, control, ...content) {
  const heading = html("h3", {}, title, " ", html("span", {class: "muted"}, remark));
  return html("figure", {class: "card"}, html("figcaption", {}, heading, control), ...content);
}

// Beside the point at `x` and `y` of the chart in `box`, or where there is no room, under the chart.
function showTooltip(content, box, x, y) {
  const tooltip = byId("tooltip");
  tooltip.replaceChildren(...content);
  tooltip.hidden = content.length === 0;
  tooltip.style.left = "0";
  const {width, height} = tooltip.getBoundingClientRect();
  const fits = (left) => left >= 0 && left + width < document.documentElement.clientWidth;
  const left = [box.left + x + 16, box.left + x - 16 - width].find(fits);
  const top = left === undefined ? box.bottom : box.top + y + 16;
  tooltip.style.left = `${left ?? 8}px`;
  tooltip.style.top = `${Math.max(8, Math.min(top, innerHeight - height - 8))}px`;
}

function tooltipEntry(label, value, details) {
  return html(
    "div",
    {class: "entry"},
    label,
    html("b", {}, value),
    html("span", {class: "muted"}, details.filter(Boolean).join(" · ")),
  );
}

const describeSteps = (first, last) =>
  first === last ? `step ${formatCount(last)}` : `steps ${formatCount(first)} to ${formatCount(last)}`;

// The frame of a chart: its x axis, and what the pointer and the keys do.
// A subclass has `paint` and `describe`.
class Plot {
  constructor(view, label, height) {
    Object.assign(this, {view, height, bottom: height - MARGIN.bottom});
    this.element = svg("svg", {class: "plot", height, tabindex: 0, role: "img", "aria-label": label});
    this.overlay = svg("g");
    const on = (type, handler) => this.element.addEventListener(type, handler);
    const place = (event) => {
      const box = this.element.getBoundingClientRect();
      return [event.clientX - box.left, event.clientY - box.top];
    };
    on("pointerdown", (event) => {
      if (event.button !== 0) return;
      this.element.setPointerCapture(event.pointerId);
      this.point(...place(event));
      this.dragStart = this.cursor;
    });
    on("pointermove", (event) => this.point(...place(event)));
    on("pointerup", () => this.endDrag());
    // A finger leaves as soon as it is lifted, and should still get its answer.
    on("pointerleave", (event) => event.pointerType === "touch" || this.leave());
    on("pointercancel", () => this.leave());
    on("blur", () => this.leave());
    on("dblclick", () => view.zoomTo(null));
    on("keydown", (event) => {
      const direction = {ArrowLeft: -1, ArrowRight: 1}[event.key];
      if (direction) this.point((this.cursor ?? MARGIN.left) + 4 * direction, MARGIN.top);
    });
  }

  pixelOf(x) {
    return MARGIN.left + this.xScale.share(x) * this.width;
  }

  xAt(pixel) {
    const [low, high] = this.view.range;
    return low + ((pixel - MARGIN.left) / this.width) * (high - low);
  }

  draw() {
    this.width = Math.max(50, this.element.getBoundingClientRect().width - MARGIN.left - MARGIN.right);
    const unit = AXES[this.view.axis];
    this.xScale = linearScale(this.view.range, unit, Math.max(3, this.width / 56));
    const labels = this.xScale.ticks.map((tick) =>
      svg(
        "text",
        {x: this.pixelOf(tick), y: this.bottom + 17, "text-anchor": "middle"},
        unit.tick(tick, TICK_DIGITS),
      ),
    );
    const {behind, within} = this.paint();
    // An inner svg clips, and with this view box keeps the outer one's coordinates.
    const box = {x: MARGIN.left - 4, y: 0, width: this.width + 12, height: this.bottom + 1};
    const clipped = svg("svg", {...box, viewBox: Object.values(box).join(" ")}, within);
    this.overlay.replaceChildren();
    this.element.replaceChildren(...labels, ...behind, clipped, this.overlay);
  }

  yLabel(text, y) {
    return svg("text", {x: MARGIN.left - 8, y: y + 4, "text-anchor": "end"}, text);
  }

  point(pixel, y) {
    const x = (this.cursor = Math.max(MARGIN.left, Math.min(MARGIN.left + this.width, pixel)));
    const {entries, shapes} = this.describe(x, y);
    const start = this.dragStart ?? x;
    this.overlay.replaceChildren(
      svg("rect", {
        class: "selection",
        x: Math.min(x, start),
        width: Math.abs(x - start),
        y: MARGIN.top,
        height: this.bottom - MARGIN.top,
      }),
      svg("line", {class: "cursor", x1: x, x2: x, y1: MARGIN.top, y2: this.bottom}),
      ...shapes,
    );
    showTooltip(entries, this.element.getBoundingClientRect(), x, y);
  }

  endDrag() {
    const ends = [this.dragStart ?? this.cursor, this.cursor];
    this.dragStart = null;
    if (!(Math.abs(ends[0] - ends[1]) > 8)) return;
    this.leave();
    this.view.zoomTo(extentOf(ends.map((pixel) => this.xAt(pixel))));
  }

  leave() {
    this.dragStart = null;
    this.overlay.replaceChildren();
    byId("tooltip").hidden = true;
  }
}

// One column of each run. A line follows the means, and a band around it reaches the extremes.
//   table, column   which one
//   marks           {column, text}: a column of flags to show as ticks along the top
//   noisy, dots     whether smoothing applies, and whether each point gets a dot
//   fromZero, log   the y axis. Left out, `log` depends on how widely the values range
class LineChart extends Plot {
  constructor(view, options) {
    super(view, options.title, options.wide ? 320 : 220);
    this.options = {table: "steps", unit: UNITS.number, ...options};
    this.log = options.log ?? this.rangesWidely();
    const toggle = html(
      "button",
      {type: "button", "aria-pressed": this.log, title: "Logarithmic axis"},
      "log",
    );
    toggle.addEventListener("click", () => {
      toggle.setAttribute("aria-pressed", (this.log = !this.log));
      this.draw();
    });
    this.card = card(options.title, options.remark, toggle, this.element);
    this.card.classList.toggle("wide", Boolean(options.wide));
  }

  rangesWidely() {
    const {table, column} = this.options;
    const points = this.view.runs
      .flatMap((run) => pointsOf(run[table], column, "step"))
      .filter((point) => point.mean !== null);
    const highs = points.map((point) => point.max).sort((a, b) => a - b);
    return points.every((point) => point.min > 0) && highs.at(-1) > 30 * highs[highs.length >> 1];
  }

  seriesOf(run) {
    const {table, column, marks, noisy} = this.options;
    const {axis, range, smoothing} = this.view;
    const prepare = (name) => thin(pointsOf(run[table], name, axis), range, this.width / 1.5);
    return {
      run,
      points: smooth(prepare(column), noisy ? smoothing : 0),
      flags: marks ? prepare(marks.column) : [],
    };
  }

  chooseYScale() {
    const {unit, fromZero} = this.options;
    const [low, high] = this.view.range;
    const all = this.series.flatMap(({points}) => points).filter((point) => point.mean !== null);
    const inside = all.filter(({x}) => x >= low && x <= high);
    const values = (inside.length > 1 ? inside : all).flatMap((point) => [point.min, point.max]);
    const positive = values.filter((value) => value > 0);
    const count = (this.bottom - this.top) / 24;
    if (this.log && positive.length > 0) return logScale(extentOf(positive), unit, count);
    if (values.length === 0) return {ticks: []};
    return linearScale(padded(extentOf(fromZero ? [0, ...values] : values)), unit, count);
  }

  heightOf(value) {
    return this.bottom - this.yScale.share(value) * (this.bottom - this.top);
  }

  paint() {
    this.series = this.view.shown().map((run) => this.seriesOf(run));
    const marked = this.series.filter(({flags}) => flags.some(onesIn));
    const markRows = Math.min(marked.length, 4);
    this.top = MARGIN.top + markRows * (MARK_HEIGHT + 2);
    this.yScale = this.chooseYScale();
    const behind = this.yScale.ticks.flatMap((tick) => {
      const y = this.heightOf(tick);
      return [
        svg("line", {class: "gridline", x1: MARGIN.left, x2: MARGIN.left + this.width, y1: y, y2: y}),
        this.yLabel(this.options.unit.tick(tick, TICK_DIGITS), y),
      ];
    });
    if (!this.yScale.share) {
      behind.push(
        svg(
          "text",
          {x: MARGIN.left + this.width / 2, y: this.bottom / 2, "text-anchor": "middle"},
          "No values here",
        ),
      );
    }
    if (marked.length > 0) behind.push(this.yLabel(this.options.marks.label, MARGIN.top + 1));
    const curves = this.series.map((series) => this.curveOf(series));
    return {
      behind,
      within: [
        ...curves.map(({band}) => band),
        ...curves.map(({line}) => line),
        ...marked.map((series, row) => this.marksOf(series, row % markRows)),
      ],
    };
  }

  curveOf({run, points}) {
    const stretches = [[]];
    for (const point of points) point.mean === null ? stretches.push([]) : stretches.at(-1).push(point);
    const along = (stretch, field) =>
      stretch.map((point) => `${this.pixelOf(point.x).toFixed(1)},${this.heightOf(point[field]).toFixed(1)}`);
    const path = (corners) =>
      stretches
        .filter((stretch) => stretch.length > 0)
        .map((stretch) => `M${corners(stretch).join(" ")}`)
        .join("");
    const dotted = stretches
      .filter(({length}) => length === 1 || (this.options.dots && length < this.width / 12))
      .flat();
    const isBest = ({first, last, mean}) =>
      this.options.table === "evaluations" &&
      run.best?.metric === this.options.column &&
      mean !== null &&
      first <= run.best.step &&
      run.best.step <= last;
    const style = `color: ${run.colour}`;
    const spreads = points.some(
      (point) => point.mean !== null && (point.min !== point.y || point.max !== point.y),
    );
    return {
      band:
        spreads &&
        svg("path", {
          class: "band",
          style,
          d: path((stretch) => [...along(stretch, "max"), ...along(stretch, "min").reverse()]),
        }),
      line: svg(
        "g",
        {style},
        svg("path", {
          class: "line",
          "stroke-dasharray": run.dashes,
          d: path((stretch) => along(stretch, "y")),
        }),
        dotted.map((point) => this.dotOf(run, point, 3.5)),
        points.filter(isBest).map((point) => fill(this.dotOf(run, point, 7), {class: "best"}, [])),
      ),
    };
  }

  dotOf(run, point, r) {
    return svg("circle", {
      class: "dot",
      style: `color: ${run.colour}`,
      cx: this.pixelOf(point.x),
      cy: this.heightOf(point.y),
      r,
    });
  }

  marksOf({run, flags}, row) {
    const y = MARGIN.top - 3 + row * (MARK_HEIGHT + 2);
    const d = flags
      .filter(onesIn)
      .map(({x}) => `M${this.pixelOf(x).toFixed(1)},${y}v${MARK_HEIGHT}`)
      .join("");
    return svg("path", {class: "mark", style: `color: ${run.colour}`, d});
  }

  // Height counts a little, so that a spike one pixel wide is easy to point at.
  distanceTo(point, pixel, y) {
    const across = Math.abs(this.pixelOf(point.x) - pixel);
    const [top, bottom] = point.mean === null ? [0, 0] : [this.heightOf(point.max), this.heightOf(point.min)];
    return across + 0.04 * Math.max(0, top - y, y - bottom);
  }

  // Of each run, the point nearest to the pointer, unless the run is over by then.
  describe(pixel, y) {
    const {unit, marks, dots} = this.options;
    const found = {entries: [], shapes: []};
    for (const {run, points, flags} of this.series) {
      if (points.length === 0 || (!dots && pixel > this.pixelOf(points.at(-1).x) + 12)) continue;
      const distances = points.map((point) => this.distanceTo(point, pixel, y));
      const index = distances.indexOf(extentOf(distances)[0]);
      const point = points[index];
      const flagged = marks ? onesIn(flags[index]) : 0;
      found.entries.push(
        tooltipEntry(runLabel(run), point.mean === null ? "no finite value" : unit.value(point.mean), [
          describeSteps(point.first, point.last),
          point.min < point.max &&
            `from ${unit.value(point.min)} to ${unit.value(point.max)} (step ${formatCount(point.peak)})`,
          flagged > 0 && (point.rows > 1 ? `${formatCount(flagged)} ${marks.text}` : marks.text),
        ]),
      );
      if (point.mean !== null) found.shapes.push(this.dotOf(run, point, 4));
    }
    return found;
  }
}

// From -20, for an idle expert, to 20.
const colourOfShade = (shade) =>
  `color-mix(in srgb, var(${shade < 0 ? "--cold" : "--hot"}) ${5 * Math.abs(shade)}%, var(--grid))`;

// A row for each expert of one layer of one run, coloured by how far its share is from an even one.
class ExpertMap extends Plot {
  constructor(view, run) {
    super(view, `Expert load of ${run.label}`, 200);
    this.run = run;
    this.choice = html(
      "select",
      {"aria-label": "Layer"},
      run.experts.layers.map((_, index) => html("option", {value: index}, this.nameOfLayer(index))),
    );
    this.choice.addEventListener("change", () => this.draw());
    const key = html(
      "p",
      {class: "key muted"},
      "idle",
      html("i", {class: "ramp"}),
      "twice an even share, or more",
    );
    this.card = card(["Expert load ", runLabel(run)], "", this.choice, this.element, key);
  }

  // As in the tensors' names, where layers count from 0.
  nameOfLayer(index) {
    const every = Number(this.run.config["model.moe.every"]);
    return every > 0 ? `layer ${(index + 1) * every - 1}` : `expert layer ${index}`;
  }

  draw() {
    this.card.hidden = !this.run.shown;
    super.draw();
  }

  paint() {
    const ends = this.run.experts[this.view.axis];
    this.layer = this.run.experts.layers[this.choice.value];
    this.edges = [0, ...ends].map((x) => Math.round(this.pixelOf(x)));
    this.rowHeight = (this.bottom - MARGIN.top) / this.layer.length;
    // Cells of like colour share a path, since a layer may have a hundred experts.
    const shades = new Map();
    this.layer.forEach((shares, expert) =>
      shares.forEach((share, i) => {
        if (share === null) return;
        const shade = Math.round(20 * Math.min(1, share * this.layer.length - 1));
        const height = this.rowHeight > 8 ? this.rowHeight - 1 : this.rowHeight;
        const [left, right] = this.edges.slice(i, i + 2);
        const cell = `M${left},${MARGIN.top + expert * this.rowHeight}H${right}v${height}H${left}z`;
        shades.set(shade, (shades.get(shade) ?? "") + cell);
      }),
    );
    const stride = Math.ceil(16 / this.rowHeight);
    return {
      behind: multiplesWithin(stride, 0, this.layer.length - 1).map((expert) =>
        this.yLabel(`expert ${expert}`, MARGIN.top + (expert + 0.5) * this.rowHeight),
      ),
      within: [...shades].map(([shade, d]) => svg("path", {d, style: `fill: ${colourOfShade(shade)}`})),
    };
  }

  describe(pixel, y) {
    const index = this.edges.findIndex((edge, i) => i > 0 && edge >= pixel) - 1;
    const expert = Math.floor((y - MARGIN.top) / this.rowHeight);
    const share = this.layer[expert]?.[index] ?? null;
    if (share === null) return {entries: [], shapes: []};
    const {first, step} = this.run.experts;
    const details = [
      describeSteps(first[index], step[index]),
      `${formatNumber(share * this.layer.length, 3)} times an even share`,
    ];
    return {
      entries: [tooltipEntry(html("span", {}, `expert ${expert}`), UNITS.share.value(share), details)],
      shapes: [],
    };
  }
}
