// Labels runs by the settings in which they differ.

const MOST_KEYS_IN_LABEL = 4;

// The keys that people vary, in the order in which they head a label, and their short names.
const LEADING_KEYS = new Map([
  ["model.pretrained", "weights"],
  ["model.name", "model"],
  ["model.task", "task"],
  ["data.train", "data"],
  ["optimizer.type", "optimizer"],
  ["optimizer.params.lr", "lr"],
  ["train_batch_size", "batch"],
  ["train.epochs", "epochs"],
  ["model.lora.r", "LoRA r"],
  ["train.diloco.workers", "DiLoCo workers"],
  ["data_types.param_dtype", "precision"],
  ["zero_optimization.stage", "stage"],
  ["train.resolved_for_ranks", "ranks"],
  ["train.seed", "seed"],
]);

const isOutputKey = (key) =>
  /^(tensorboard|csv_monitor|flops_profiler|comms_logger|wall_clock|steps_per_print|train\.output_dir)/.test(
    key,
  );

// These usually follow from others, so they are named only where nothing else tells two runs apart.
const isDerivedKey = (key) =>
  /^model\.(layers|hidden|heads|ffn|max_positions)$|^data\.(tokenizer|cache_dir)$/.test(key) ||
  /^(fp16|bf16)\.enabled$|\.dtype$|^communication_data_type$/.test(key) ||
  /micro_batch|accumulation_steps$|\.max_steps$|_num_steps$|_max_lr$/.test(key);

const configValue = (run, key) => (Object.hasOwn(run.config, key) ? run.config[key] : null);

// The keys that tell the runs apart, and as far as there is room, the others on which all take a side.
function keysForLabels(runs) {
  const valuesOf = (key) => runs.map((run) => configValue(run, key));
  const countKinds = (keys) =>
    new Set(runs.map((run) => JSON.stringify(keys.map((key) => configValue(run, key))))).size;
  const leading = [...LEADING_KEYS.keys()];
  const rank = (key) => (LEADING_KEYS.has(key) ? leading.indexOf(key) : leading.length + isDerivedKey(key));
  const differing = [...new Set(runs.flatMap((run) => Object.keys(run.config)))]
    .filter((key) => !isOutputKey(key) && countKinds([key]) > 1)
    .sort((a, b) => rank(a) - rank(b) || a.localeCompare(b));
  const needed = [];
  for (const key of differing) if (countKinds([...needed, key]) > countKinds(needed)) needed.push(key);
  const telling = differing.filter(
    (key) =>
      !needed.includes(key) && !isDerivedKey(key) && (LEADING_KEYS.has(key) || !valuesOf(key).includes(null)),
  );
  const chosen = [...needed, ...telling].slice(0, MOST_KEYS_IN_LABEL);
  return differing.filter((key) => chosen.includes(key));
}

// The last `count` parts of each text, for the least count that keeps unlike texts unlike.
function shortestEnds(texts, separator) {
  for (let count = 1; ; ++count) {
    const ends = texts.map((text) => text.split(separator).slice(-count).join(separator));
    if (new Set(ends).size === new Set(texts).size) return ends;
  }
}

// What each of the runs has for `key`, as its label says it.
function describeSetting(runs, key, name) {
  const values = runs.map((run) => configValue(run, key));
  const short = shortestEnds(
    values.map((value) => (value ?? "none").replace(/\/$/, "")),
    "/",
  );
  const asRate = (text) => (name === "lr" && Number(text) > 0 ? formatRate(Number(text), 6) : text);
  return short.map((text) => `${name} ${asRate(text)}`);
}

// A label for each run. One that no setting sets apart goes by its folder's name too.
function labelsOf(runs) {
  const configured = runs.filter((run) => Object.keys(run.config).length > 0);
  const keys = keysForLabels(configured);
  const names = shortestEnds(keys, ".").map((end, i) =>
    end === "enabled" || end === "type" || end === "device" ? keys[i].split(".").slice(-2).join(".") : end,
  );
  const settings = keys.map((key, i) => describeSetting(configured, key, LEADING_KEYS.get(key) ?? names[i]));
  const labels = runs.map((run) =>
    configured.includes(run) ? settings.map((texts) => texts[configured.indexOf(run)]).join(", ") : "",
  );
  return labels.map((label, i) => {
    if (!label) return runs[i].name;
    return labels.indexOf(label) === labels.lastIndexOf(label) ? label : `${runs[i].name}: ${label}`;
  });
}
