// Which classes a run's best or last evaluation took for which: a matrix, and a list of the commonest mistakes.

const FEW_CLASSES = 20;
const LISTED_MISTAKES = 15;
const CELL = {largest: 40, withCount: 20, withName: 10};
const NAME = {widest: 200, gap: 6, font: `11px ${getComputedStyle(document.body).fontFamily}`};

const ruler = Object.assign(html("canvas").getContext("2d"), {font: NAME.font});
const widthOf = (text) => ruler.measureText(text).width;

// Cuts out the middle until it is at most `width` wide, since long names often begin alike.
function shorten(name, width) {
  const characters = [...name];
  let short = name;
  for (let half = Math.min(40, characters.length >> 1); half > 0 && widthOf(short) > width; --half)
    short = [...characters.slice(0, half), "…", ...characters.slice(-half)].join("");
  return short;
}

// The classes of the commonest mistakes, so that those which are taken for each other are neighbours.
function mostConfused({labels, mistakes}) {
  const classes = new Set();
  for (const index of [...mistakes.flatMap((cell) => cell.slice(0, 2)), ...labels.keys()]) {
    if (classes.size < FEW_CLASSES) classes.add(index);
  }
  return [...classes];
}

function listMistakes({labels, totals, mistakes}) {
  if (mistakes.length === 0) return html("p", {class: "muted"}, "No mistakes.");
  const breakAfterUnderscores = (text) => text.split(/(?<=_)/).flatMap((part) => [part, html("wbr")]);
  const name = (index) => html("td", {class: "class"}, breakAfterUnderscores(labels[index]));
  return table(
    ["True class", "Taken for", "Times", "Of the class"],
    mistakes
      .slice(0, LISTED_MISTAKES)
      .map(([actual, predicted, count]) =>
        html(
          "tr",
          {},
          name(actual),
          name(predicted),
          html("td", {}, formatCount(count)),
          html("td", {}, formatShare(count / totals[actual], 2)),
        ),
      ),
  );
}

class ConfusionPanel {
  constructor(view) {
    this.runs = view.runs.filter((run) => run.confusion);
    const options = (texts) => texts.map((text, value) => html("option", {value}, text));
    this.runChoice = html("select", {"aria-label": "Run"}, options(this.runs.map((run) => run.label)));
    this.runChoice.hidden = view.runs.length === 1;
    this.runChoice.value = Math.max(0, this.runs.indexOf(view.winner));
    this.extentChoice = html(
      "select",
      {"aria-label": "Classes"},
      options([`The ${FEW_CLASSES} most confused`, "All classes"]),
    );
    for (const choice of [this.runChoice, this.extentChoice])
      choice.addEventListener("change", () => this.draw());
    this.matrix = svg("svg", {class: "matrix", role: "img", "aria-label": "Confusion matrix"});
    this.matrix.addEventListener("pointermove", (event) => this.point(event));
    this.matrix.addEventListener("pointerleave", () => (byId("tooltip").hidden = true));
    this.summary = html("p", {class: "muted"});
    this.frame = html("div", {}, this.matrix);
    this.list = html("div");
    this.content = html("div", {class: "confusion"}, this.frame, this.list);
    const controls = html("div", {class: "controls"}, this.runChoice, this.extentChoice);
    this.card = card("Confused classes", "in evaluation", controls, this.summary, this.content);
    this.card.classList.add("wide");
  }

  draw() {
    this.confusion = this.runs[this.runChoice.value].confusion;
    const {labels, totals, right, mistakes} = this.confusion;
    const sum = (counts) => counts.reduce((a, b) => a + b, 0);
    const hasMany = labels.length > FEW_CLASSES;
    const showsAll = !hasMany || this.extentChoice.value === "1";
    const wrong = sum(totals) - sum(right);
    const isCut = wrong > sum(mistakes.map((cell) => cell[2]));
    this.extentChoice.hidden = !hasMany;
    this.content.classList.toggle("stacked", hasMany && showsAll);
    this.summary.textContent =
      `${formatCount(wrong)} of ${counted(sum(totals), "answer")} in ${formatCount(labels.length)} classes ` +
      `are wrong, with the ${this.confusion.is_best ? "best" : "last"} model. ` +
      "A row is a true class, and a column what it was taken for. Shades are shares of the row." +
      (isCut ? ` Only the ${formatCount(mistakes.length)} commonest kinds of mistake are drawn.` : "");
    this.list.replaceChildren(listMistakes(this.confusion));
    this.classes = showsAll ? [...labels.keys()] : mostConfused(this.confusion);
    this.placeCells();
    this.matrix.replaceChildren(...this.paintNames(), ...this.paintCells());
  }

  // Names are left out where the cells would be too small for them.
  placeCells() {
    const count = this.classes.length;
    const width = Math.max(100, this.frame.clientWidth);
    const longest = extentOf(this.classes.map((index) => widthOf(this.confusion.labels[index])))[1];
    const forNames = Math.ceil(Math.min(longest, NAME.widest, 0.35 * width)) + NAME.gap;
    this.margin = (width - forNames) / count >= CELL.withName ? forNames : 0;
    this.cell = Math.min(CELL.largest, (width - this.margin) / count);
    const side = this.margin + count * this.cell;
    fill(this.matrix, {width: side, height: side}, []);
  }

  paintNames() {
    if (this.margin === 0) return [];
    return this.classes.flatMap((index, place) => {
      const name = this.confusion.labels[index];
      const middle = this.margin + (place + 0.5) * this.cell + 4;
      const edge = this.margin - NAME.gap;
      const text = (attributes) => svg("text", attributes, svg("title", {}, name), shorten(name, edge));
      return [
        text({x: edge, y: middle, "text-anchor": "end"}),
        text({transform: `translate(${middle} ${edge}) rotate(-90)`}),
      ];
    });
  }

  // Cells of like colour share a path. The square root lets a rare mistake show beside a common one.
  paintCells() {
    const {totals, right, mistakes} = this.confusion;
    const places = new Map(this.classes.map((index, place) => [index, place]));
    const size = Math.max(2, this.cell >= CELL.withName ? this.cell - 1 : this.cell);
    const shades = new Map();
    const counts = [];
    this.counts = new Map();
    for (const [actual, predicted, count] of [...right.map((count, i) => [i, i, count]), ...mistakes]) {
      if (count === 0 || !places.has(actual) || !places.has(predicted)) continue;
      this.counts.set(`${actual} ${predicted}`, count);
      const [x, y] = [predicted, actual].map((index) => this.margin + places.get(index) * this.cell);
      const depth = Math.ceil(4 + 16 * Math.sqrt(count / totals[actual]));
      const shade = actual === predicted ? -depth : depth;
      shades.set(shade, `${shades.get(shade) ?? ""}M${x},${y}h${size}v${size}h${-size}z`);
      if (this.cell < CELL.withCount) continue;
      const style = {class: depth > 14 ? "count on-colour" : "count", "text-anchor": "middle"};
      counts.push(svg("text", {...style, x: x + size / 2, y: y + size / 2 + 4}, formatShort(count, 2)));
    }
    const side = this.classes.length * this.cell;
    return [
      svg("rect", {class: "ground", x: this.margin, y: this.margin, width: side, height: side}),
      ...[...shades].map(([shade, d]) => svg("path", {d, style: `fill: ${colourOfShade(shade)}`})),
      ...counts,
    ];
  }

  point(event) {
    const box = this.matrix.getBoundingClientRect();
    const [x, y] = [event.clientX - box.left, event.clientY - box.top];
    const [predicted, actual] = [x, y].map((at) => this.classes[Math.floor((at - this.margin) / this.cell)]);
    if (actual === undefined || predicted === undefined) return showTooltip([], box, x, y);
    const {labels, totals} = this.confusion;
    const count = this.counts.get(`${actual} ${predicted}`) ?? 0;
    const outcome = actual === predicted ? "answered rightly" : `taken for ${labels[predicted]}`;
    const share = `${formatCount(count)} of ${formatCount(totals[actual])}`;
    showTooltip([tooltipEntry(html("span", {}, labels[actual]), share, [outcome])], box, x, y);
  }
}
