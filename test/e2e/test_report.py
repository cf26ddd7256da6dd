"""dstrain report: the data on the page, and what a browser makes of it."""

import json
import os
import re
import shutil
import subprocess
from html.parser import HTMLParser

import numpy as np
import pytest
from harness import FP16, TINY_GPT

MARKUP = "</script><!--<script><u id=planted>&amp;\"'{{runs}}"
SPIKE = 12_345


def write_run(folder, losses, tail="", **files):
    """`files` are its JSON files, by the first part of their names."""
    folder.mkdir(parents=True)
    lines = (
        {"step": step, "loss": loss, "grad_norm": 1, "lr": 1e-3, "loss_scale": 1, "skipped": loss is None}
        | {"samples": 8 * step, "tokens": 80 * step, "step_ms": 10 + 20 * (step % 2), "comm_bytes": 0}
        for step, loss in enumerate(losses, 1)
    )
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines) + tail)
    for name, content in files.items():
        (folder / ("config.resolved.json" if name == "config" else f"{name}.json")).write_text(
            json.dumps(content)
        )
    return folder


def report(dstrain, *folders):
    """The run of the command, and the page's data by run."""
    run = dstrain.run("report", *folders, "-o", "page.html")
    assert run.status == 0, run.stderr
    data = re.search(r'id="data"[^>]*>(.*?)</script>', (dstrain.folder / "page.html").read_text()).group(1)
    return run, {entry["name"]: entry for entry in json.loads(data)}


def assert_close(shown, expected):
    """The page keeps six digits, and has null where a value is missing."""
    np.testing.assert_allclose(np.array(shown, float), np.array(expected, float), rtol=1e-5)


@pytest.fixture(scope="module")
def long_losses():
    losses = list(np.random.default_rng(0).uniform(1, 2, 20_001).round(3))
    losses[SPIKE - 1] = 90
    losses[15_000] = None
    return losses


@pytest.fixture(scope="module")
def page(shared_dstrain, long_losses):
    """Of a real run with experts, and runs in every state."""
    job = {"model.name": "moe-gpt-tiny", "data.eval": "synthetic", "train.eval_every": 3}
    job |= {"debug.overflow_steps": [2], "wall_clock_breakdown": True, "train.output_dir": "real"}
    real = shared_dstrain.train(job, FP16, base=TINY_GPT)
    folder = shared_dstrain.folder
    config = json.loads((real.folder / "config.resolved.json").read_text())
    config["train"]["seed"] = 7
    write_run(folder / "a" / "run", long_losses, tail='{"step": 20002, "lo', config=config)
    evaluation = json.dumps({"step": 3, "eval": {"count": 1, MARKUP: 1, "__proto__": 2}}) + "\n"
    write_run(
        folder / os.fsdecode(b'<u id=planted>"\xff'),
        [3, None, None],
        tail=evaluation,
        config={MARKUP: MARKUP, "constructor": 1, "model": {"name": MARKUP}, "comet": {"api_key": "secret"}},
        summary={"status": "diverged", "steps": 3, "diagnosis": MARKUP, "device_name": MARKUP},
    )
    damage = '\0\0\0\n{"step": 1, "loss": 9}\n' + "[" * 100_000 + "\n\r\n"
    write_run(
        folder / "b" / "run", [3, 2], tail=damage, config=[], summary={"status": "interrupted", "steps": 1}
    )
    write_run(folder / "empty", [])
    return real, *report(shared_dstrain, "real", "a/run", *folder.glob("<u*"), "b/run/", "empty", "./real")


def test_the_page_has_a_runs_own_numbers(page):
    real, _, runs = page
    columns = runs["real"]["steps"]["columns"]
    for field in ("loss", "lr", "loss_scale", "grad_norm", "comm_bytes", "aux_loss", "dropped_fraction"):
        assert_close(columns[field]["mean"], real.series(field))
    assert columns["skipped"]["mean"] == [0, 1, 0, 0, 0, 0]
    assert_close(columns["forward_ms"]["mean"], [None, *real.series("forward_ms")[1:]])
    shares = np.transpose(runs["real"]["experts"]["layers"], (2, 0, 1))
    assert_close(shares, real.series("expert_load"))
    evaluations = runs["real"]["evaluations"]
    assert evaluations["step"] == [3, 6]
    assert evaluations["columns"]["loss"]["mean"][1] == pytest.approx(real.summary["eval"]["loss"], 1e-5)


def test_a_long_run_is_thinned_and_keeps_every_extreme(page, long_losses):
    steps = page[2]["a/run"]["steps"]
    assert 2048 < len(steps["step"]) <= 4096
    assert steps["first"] == [1, *(step + 1 for step in steps["step"][:-1])]
    buckets = np.split(np.array(long_losses, float), steps["step"][:-1])
    loss = steps["columns"]["loss"]
    for name, statistic in (("mean", np.nanmean), ("min", np.nanmin), ("max", np.nanmax)):
        assert_close(loss[name], [*map(statistic, buckets)])
    assert loss["peak"][np.argmax(loss["max"])] == SPIKE
    # 16 samples take 40 ms. The mean of the two steps' rates would be 533.
    assert steps["columns"]["samples_per_s"]["mean"][1] == pytest.approx(400)


def test_damage_is_named_and_the_rest_is_shown(page):
    _, command, runs = page
    assert list(runs) == ["real", "a/run", '<u id=planted>"\ufffd', "b/run", "empty"]
    assert "a/run: metrics.jsonl ends in half a line" in command.stderr
    assert "left out: 3, from line 3 on" in command.stderr
    assert "config.resolved.json is not a JSON object" in command.stderr
    assert runs["b/run"]["steps"]["columns"]["loss"]["mean"] == [3, 2]
    assert runs["b/run"]["summary"] == {}  # It has been resumed since.
    assert "secret" not in json.dumps(runs)


class Document(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.elements, self.texts, self.in_code = [], [], False
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))
        self.in_code = tag in ("script", "style")

    def handle_data(self, data):
        if not self.in_code:
            self.texts.append(data)


# Works every control, and then zooms in on the spike and points at it.
USER = """<script>
addEventListener("error", (event) => document.body.append(`FAILED ${event.message}`));
const change = (control, value, type) => control.dispatchEvent(new Event(type), control.value = value);
change(byId("smoothing"), 0.9, "input");
for (const axis of ["seconds", "tokens", "samples", "step"]) change(byId("axis"), axis, "change");
for (const control of document.querySelectorAll("figure button, #legend input")) control.click();
for (const control of document.querySelectorAll("#legend input")) control.click();
const plot = document.querySelector(".plot");
plot.setPointerCapture = () => {};
const pointAt = (type, share) => {
  const {left, top, width} = plot.getBoundingClientRect();
  const clientX = left + MARGIN.left + share * (width - MARGIN.left - MARGIN.right);
  plot.dispatchEvent(new PointerEvent(type, {clientX, clientY: top + 50}));
};
pointAt("pointerdown", (SPIKE + 4 - 300) / 20001);
pointAt("pointermove", (SPIKE + 4 + 300) / 20001);
pointAt("pointerup", 0);
pointAt("pointermove", 0.5);
</script>""".replace("SPIKE", str(SPIKE))


needs_browser = pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")


def browse(folder, user):
    """The page in `folder`, after the script `user` has run on it."""
    (folder / "used.html").write_text((folder / "page.html").read_text() + user)
    browser = [
        "chromium",
        "--headless",
        "--no-sandbox",
        "--disable-gpu",
        f"--user-data-dir={folder / 'browser'}",
    ]
    offline = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
    command = [*browser, *offline, "--window-size=1200,900", "--dump-dom", (folder / "used.html").as_uri()]
    return Document(subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout)


@needs_browser
def test_a_browser_draws_it_all_and_names_stay_text(page, shared_dstrain):
    document = browse(shared_dstrain.folder, USER)
    text = "|".join(document.texts)

    assert "FAILED" not in text
    assert [tag for tag, _ in document.elements if tag in ("u", "script")] == ["script"] * 3
    assert text.count(MARKUP) >= 6  # A key, its value, a model, a device, a score and a diagnosis.
    for _, attributes in document.elements:
        assert attributes.get("src", attributes.get("href", "data:")).startswith("data:")
        assert not re.search("NaN|Infinity|undefined", " ".join(filter(None, attributes.values())))
    assert not re.search(r"undefined|Infinity|\[object", text)
    assert "null" not in text[: text.index("|Config|")]

    titles = (
        "Loss",
        "Learning rate",
        "Loss scale",
        "Gradient norm",
        "Samples per second",
        "Peak host memory",
    )
    for title in (*titles, "Traffic", "Where a step goes", "Expert load", "perplexity", "__proto__"):
        assert f"|{title} |" in text
    statuses = [word for word in document.texts if word in ("complete", "diverged", "unfinished")]
    assert statuses == ["complete", "unfinished", "diverged", "unfinished", "unfinished"]
    assert "|train.seed|42|7|not set|" in text
    assert "to 90 (step 12,345)" in text


CLASSES = [MARKUP, "=1+1", *(f"a class with a very long name, number {i}" for i in range(998))]
# Points at the second cell of the first row, and then draws every class.
READER = """<script>
addEventListener("error", (event) => document.body.append(`FAILED ${event.message}`));
const ground = document.querySelector(".matrix .ground").getBoundingClientRect();
const place = {clientX: ground.left + ground.width * 1.5 / 20, clientY: ground.top + ground.height / 40};
document.querySelector(".matrix").dispatchEvent(new PointerEvent("pointermove", place));
const extent = document.querySelector("[aria-label=Classes]");
extent.dispatchEvent(new Event("change"), extent.value = 1);
</script>"""


def write_sweep(folder):
    """Three finished classifiers and an unfinished one. Two differ only in their folders."""
    cells = [[i, i, 10] for i in range(1000)] + [[0, 1, 30], [1, 0, 5], [999, 2, 7]]
    runs = [("a", 1e-3, 1, [50, 70, 60]), ("b", 3e-5, 1, [80, 91.5, 85]), ("c", 3e-5, 2, [1, 2, 3])]
    for name, lr, seed, scores in [*runs, ("going", 3e-5, 2, [40, 45, 42])]:
        config = {
            "optimizer": {"params": {"lr": lr}},
            "scheduler": {"params": {"warmup_max_lr": lr}},
            "train": {"seed": seed, "output_dir": name, "best_metric": "accuracy"},
        }
        lines = [{"step": step, "eval": {"count": 1, "accuracy": s}} for step, s in enumerate(scores, 1)]
        best = max(lines, key=lambda line: line["eval"]["accuracy"]) | {"metric": "accuracy"}
        summary = {"status": "complete", "steps": 3, "eval": lines[-1]["eval"], "best": best}
        confusion = {"labels": CLASSES, "cells": {"b": cells, "c": [[0, 1000, 1]]}.get(name, [])}
        files = {} if name == "going" else {"summary": summary, "confusion": confusion}
        metrics = write_run(folder / name, [3, 2, 1], config=config, **files) / "metrics.jsonl"
        steps = metrics.read_text().splitlines()
        metrics.write_text("".join(f"{s}\n{json.dumps(e)}\n" for s, e in zip(steps, lines, strict=True)))


@needs_browser
def test_runs_go_by_their_settings_with_their_best_score_and_their_confused_classes(dstrain):
    write_sweep(dstrain.folder)
    command, runs = report(dstrain, "a", "b", "c", "going")
    assert "c/confusion.json: cells[0][1] is 1000" in command.stderr
    assert runs["b"]["confusion"]["mistakes"] == [[0, 1, 30], [999, 2, 7], [1, 0, 5]]
    document = browse(dstrain.folder, READER)
    text = "|".join(document.texts)
    assert "FAILED" not in text
    assert [tag for tag, _ in document.elements if tag in ("u", "script")] == ["script"] * 3
    for row in (
        "|lr 1e-3, seed 1|a|complete|accuracy| |70|at step 2|",
        "|lr 3e-5, seed 1|b|complete|accuracy| |91.5|at step 2, best of all|",
        "|c: lr 3e-5, seed 2|c|complete|accuracy| |3|at step 3|",
        "|going: lr 3e-5, seed 2|going|unfinished|accuracy| |45|at step 2|",
        "|42 of 10,042 answers in 1,000 classes are wrong, with the last model.",
        f"|{MARKUP}|=1+1|30|75%|{CLASSES[999]}|{CLASSES[2]}|7|41%|",
        f"|{MARKUP}|30 of 40|taken for =1+1|",
    ):
        assert row in text


def test_what_is_no_run_or_no_page_is_refused(dstrain):
    run = write_run(dstrain.folder / "runs" / "one", [1])
    before = (run / "metrics.jsonl").read_text()
    dstrain.run("report", "runs", "-o", "page.html").assert_error(2, "runs/*")
    (dstrain.folder / "runs" / "refused").mkdir()
    dstrain.run("report", "runs/refused", "-o", "page.html").assert_error(2, "has no metrics.jsonl")
    (dstrain.folder / "runs" / "slurm.out").touch()
    beside = dstrain.run("report", run, "runs/refused", "runs/slurm.out", "-o", "both.html")
    assert "runs/slurm.out is left out" in beside.stderr
    assert (beside.status, "runs/refused is left out" in beside.stderr) == (0, True)
    dstrain.run("report", run, "-o", run / "metrics.jsonl").assert_error(2, "is not an HTML file")
    assert (run / "metrics.jsonl").read_text() == before
    (run / "metrics.jsonl").write_text(before + "x" * 2**21)
    dstrain.run("report", run, "-o", "page.html").assert_error(2, "metrics.jsonl:2", "1.0 MiB")
    assert not (dstrain.folder / "page.html").exists()
