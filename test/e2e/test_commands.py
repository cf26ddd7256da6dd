"""The commands, what they print and write, and how they refuse."""

import json
import os
import pty
import re
import shlex
import shutil
import subprocess
import termios

import pytest
from harness import FP16, TINY, assert_identical, layout, write_repeated_question

EVALUATED = {"data.eval": "synthetic", "train.output_dir": "out"}


@pytest.mark.parametrize("whose", ["DeepSpeed's", "ours"])
def test_the_main_job_trains_on_eight_ranks(dstrain, repo, real_data, squad, whose):
    theirs = real_data.parent / "configs" / "deepspeedai__DeepSpeedExamples__deepspeed_bsz24_config.json"
    config = repo / "configs" / "deepspeed_bsz24_config.json" if whose == "ours" else theirs
    job = {"model.name": "bert-tiny", "data.max_examples": 120}
    run = dstrain.train(job, base=squad, arguments=["--config", config], ranks=8)
    assert run.summary["status"] == "complete"
    assert run.summary["ranks"] == 8
    assert (
        run.summary["eval"]["count"] == len(json.loads((run.folder / "predictions.json").read_text())) == 120
    )
    assert max(run.series("lr")) == pytest.approx(3e-5)
    assert run.series("loss_scale")[0] == 2**16
    losses = [line["loss"] for line in run.lines if line.get("skipped") is False]
    assert len(losses) >= 8
    assert sum(losses[-3:]) < sum(losses[:3])


def test_the_quick_start_learns(dstrain, repo):
    run = dstrain.train(base={}, arguments=["--config", repo / "configs" / "quickstart.json"], ranks=2)
    assert run.summary["eval"]["f1"] > 90
    assert re.search(r"^step +20/200  loss \S+  lr \S+  \S+ samples/s  \S+ left$", run.stdout, re.MULTILINE)
    assert "\r" not in run.stdout
    assert run.stdout.count("ranks 0-1: ") == 1


@pytest.mark.parametrize("ranks", [None, 2])
def test_a_terminal_gets_a_line_that_is_redrawn(dstrain, ranks):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 120))
    command = dstrain.command_line([], TINY | FP16 | {"train.max_steps": 50}, ranks)
    with subprocess.Popen(command, cwd=dstrain.folder, env=dstrain.environment, stdout=theirs) as process:
        assert process.wait(timeout=300) == 0
    shown = os.read(ours, 1 << 16).decode()
    os.close(ours)
    os.close(theirs)
    assert re.search(r"\r\x1b\[Kstep +2/50  loss \S+  lr \S+  scale 1024  \S+ samples/s  \S+ left\r", shown)


def test_a_run_writes_its_metrics_summary_and_a_config_that_repeats_it(dstrain):
    run = dstrain.train(EVALUATED, FP16, layout(2), {"train.eval_every": 10}, ranks=2)
    fields = "step loss grad_norm lr loss_scale skipped samples tokens step_ms comm_bytes"
    assert list(run.lines[0]) == fields.split()
    assert run.series("step") == list(range(1, 21))
    assert [line["step"] for line in run.lines if "eval" in line] == [10, 20]
    assert run.lines[-1]["eval"] == run.summary["eval"]
    expected = {
        "status": "complete",
        "steps": 20,
        "skipped_steps": 0,
        "device": "cpu",
        "ranks": 2,
        "peak_device_bytes": 0,
    }
    assert run.summary.items() >= expected.items()
    assert run.summary["parameters"] == sum(weight.size for weight in run.weights.values())
    assert (
        min(run.summary[key] for key in ("samples_per_s", "tokens_per_s", "first_step_s", "peak_host_bytes"))
        > 0
    )
    # Evaluating along the way changes nothing either.
    again = dstrain.train(
        {"train.eval_every": 0}, base={}, arguments=["--config", "out/config.resolved.json"], ranks=2
    )
    assert_identical(again, run)


def test_results_are_replaced_only_on_request(dstrain):
    first = dstrain.train(EVALUATED)
    (first.folder / "notes.txt").write_text("mine")
    metrics = (first.folder / "metrics.jsonl").read_text()
    assert "this run is complete" in dstrain.train(EVALUATED, ranks=2).stdout
    dstrain.attempt(EVALUATED, {"optimizer.params.lr": 0.5}).assert_error(
        2, "optimizer.params.lr", "train.resume=overwrite"
    )
    dstrain.attempt(EVALUATED, {"model.pretrained": "out/model", "train.resume": "overwrite"}).assert_error(
        2, "would replace"
    )
    (first.folder / "summary.json").unlink()
    shutil.rmtree(first.folder / "checkpoints")
    dstrain.attempt(EVALUATED).assert_error(2, "out/model is trained", "dstrain eval")
    assert (first.folder / "metrics.jsonl").read_text() == metrics
    assert dstrain.train(EVALUATED, {"train.max_steps": 2, "train.resume": "overwrite"}).series("step") == [
        1,
        2,
    ]
    assert (first.folder / "notes.txt").read_text() == "mine"
    assert "this run is complete" in dstrain.run("train", "--config", "out/config.resolved.json").stdout


def test_changed_data_is_another_run(dstrain):
    job = write_repeated_question(dstrain.folder / "data", 3) | {
        "train.output_dir": "out",
        "train.max_steps": 1,
    }
    dstrain.train(job)
    job["data.train"].write_text(job["data.train"].read_text().replace("who sat", "who saw"))
    dstrain.attempt(job).assert_error(2, "data.train", "has changed")


def test_eval_finds_the_run_whatever_it_is_asked_to_score(dstrain):
    assert dstrain.run(settings=TINY).status == 0
    asked = {"data.eval": "synthetic", "data.max_answer_length": 5, "train.eval_batch_size": 10**6}
    assert json.loads(dstrain.run("eval", settings=TINY | asked).stdout)["count"] == 200


def test_eval_repeats_the_runs_score_on_any_number_of_ranks_and_changes_nothing(dstrain):
    settings = TINY | EVALUATED | {"train.max_steps": 60}
    dstrain.run("eval", settings=settings).assert_error(2, "nothing to evaluate")
    run = dstrain.train(settings)
    files = {path: path.stat().st_mtime_ns for path in run.folder.rglob("*")}
    assert 0 < run.summary["eval"]["f1"] < 100
    assert json.loads(dstrain.run("eval", settings=settings, ranks=5).stdout) == run.summary["eval"]
    elsewhere = {"data.eval": "synthetic"}
    assert json.loads(dstrain.run("eval", "--checkpoint", "out").stdout) == run.summary["eval"]
    (dstrain.folder / "copy").mkdir()
    copy = shutil.copytree(run.folder / "model", dstrain.folder / "copy" / "model")
    assert (
        json.loads(dstrain.run("eval", "--checkpoint", copy, settings=elsewhere).stdout)
        == run.summary["eval"]
    )
    assert {path: path.stat().st_mtime_ns for path in run.folder.rglob("*")} == files


def test_eval_scores_the_published_predictions(dstrain, real_data, squad):
    predictions = real_data / "squad" / "predictions" / "dev-v1.1.bert-ensemble.json"
    score = json.loads(dstrain.run("eval", "--predictions", predictions, settings=squad).stdout)
    assert score == pytest.approx({"count": 10570, "exact_match": 86.206, "f1": 92.196}, abs=5e-4)


def test_squad_2_trains_and_may_answer_nothing(dstrain, real_data, squad):
    data = real_data / "squad" / "dev-v2.0.slice.json"
    job = {
        "data.train": data,
        "data.eval": data,
        "data.max_examples": 100,
        "data.max_length": 64,
        "train.max_steps": 30,
    }
    run = dstrain.train({"data.tokenizer": squad["data.tokenizer"]}, job)
    assert "" in json.loads((run.folder / "predictions.json").read_text()).values()
    assert run.summary["eval"]["exact_match"] > 30


def test_a_required_cache_names_the_command_that_prepares_it(dstrain):
    job = write_repeated_question(dstrain.folder / "my data", 30) | {"data.require_cache": True}
    assert dstrain.attempt(job, {"data.require_cache": False}, arguments=["check", "--inputs"]).status == 0
    refusal = dstrain.attempt(job, ranks=2)
    refusal.assert_error(2, "dstrain prepare")
    command = shlex.split(re.search(r"dstrain (prepare .*require_cache=true)", refusal.stderr)[1])
    assert dstrain.run(*command).status == 0
    assert ", from " in dstrain.train(job).stdout


@pytest.mark.parametrize(
    ("mistake", "parts"),
    [
        ({"zero_optimization.stage": 1}, ["zero_optimization.stage", "fp16", "bf16", "param_dtype"]),
        ({"fp16.enabled": True, "model.dtype": "bf16"}, ["model.dtype", "fp16"]),
        ({"fp16.enabled": True, "bf16.enabled": True}, ["fp16.enabled", "bf16.enabled"]),
        ({"train_batch_size": 25}, ["train_batch_size", "25", "2 ranks"]),
        ({"model.name": "bert-larg"}, ["model.name", "bert-large"]),
        ({"train.max_step": 3}, ["train.max_step", "max_steps"]),
        ({"model.freeze": ["bert.encoder.layer.7"]}, ["model.freeze", "bert.encoder.layer.7"]),
    ],
)
def test_a_bad_config_exits_2_with_one_message_and_writes_nothing(dstrain, mistake, parts):
    run = dstrain.attempt(mistake, ranks=2)
    run.assert_error(2, *parts)
    assert not run.folder.exists()


def test_check_needs_no_data_and_prints_a_config_that_checks_the_same(dstrain, repo):
    config = repo / "configs" / "deepspeed_bsz24_config.json"
    described = dstrain.run("check", "--deepspeed_config", config, "--ranks", 4)
    assert re.search(r"gradient_accumulation_steps\W+2\b", described.stdout)
    resolved = dstrain.run("check", "--config", config, "--ranks", 8, "--json").stdout
    assert json.loads(resolved)["model"]["name"] == "bert-large"
    (dstrain.folder / "resolved.json").write_text(resolved)
    assert dstrain.run("check", "--config", "resolved.json", "--json", "--strict").stdout == resolved
    dstrain.run("check", "--config", config, "--ranks", 3).assert_error(2, "train_batch_size")
    misspelt = ["check", "--config", config, "--set", "gradient_cliping=1"]
    assert "gradient_clipping" in dstrain.run(*misspelt).stderr
    dstrain.run(*misspelt, "--strict").assert_error(2, "gradient_clipping")


def test_check_shows_what_matters_and_ends_with_a_verdict(dstrain):
    job = {"gradient_clipping": 0.5, "gradient_cliping": 1, "zero_optimization.overlap_comm": True}
    short, full = (dstrain.run("check", "--ranks", 2, *more, settings=job).stdout for more in ([], ["--all"]))
    for text in (short, full):
        assert re.search(r"gradient_clipping +0.5 +--set\n", text)
        assert re.search(r"optimizer.params.lr +3e-05 +the bert-large recipe\n", text)
        assert "No effect here: zero_optimization.overlap_comm\n" in text
        assert text.splitlines()[-1].startswith("OK: the config is valid on 2 ranks, with 1 warning.")
    assert len(short.splitlines()) < 30
    assert "debug.overlap" in full
    assert "needs a multiple of 3 ranks" in dstrain.run("check", settings={"train.diloco.workers": 3}).stdout
    read = dstrain.attempt(arguments=["check", "--inputs"]).stdout
    assert read.endswith("its inputs are valid on 1 rank. The run has 20 steps, and will be in run0.\n")


def test_a_first_run_is_told_all_that_it_must_download(dstrain, repo):
    run = dstrain.run("--config", repo / "configs" / "deepspeed_bsz24_config.json", ranks=2)
    run.assert_error(2, "scripts/download model google-bert/bert-large-uncased", "scripts/download squad")


@pytest.mark.parametrize(
    ("content", "place"),
    [
        (None, ""),
        ("", "empty"),
        ('{"data": [\n{"paragr', "2"),
        ('{"data": [{"paragraphs": 3}]}', "data[0].paragraphs"),
    ],
)
def test_bad_data_is_refused_with_the_file_and_the_place(dstrain, content, place):
    job = write_repeated_question(dstrain.folder / "data", 3)
    job["data.train"].unlink()
    if content is not None:
        job["data.train"].write_text(content)
    dstrain.attempt(job, ranks=2).assert_error(2, "train.json", place)


@pytest.mark.parametrize(
    ("argument", "words"),
    [
        ("--help", "--config --set check prepare eval"),
        ("--version", "dstrain LibTorch CUDA NCCL MPI"),
    ],
)
def test_it_describes_itself(dstrain, argument, words):
    run = dstrain.run(argument)
    assert run.status == 0
    assert all(word in run.stdout for word in words.split())


def test_models_is_a_table_and_prints_recipes_on_request(dstrain):
    heading, *rows = dstrain.run("models").stdout.split("\n\n")[0].splitlines()
    cells = {row.split()[0]: re.split(" {2,}", row) for row in rows}
    assert cells["bert-base"][1:5] == ["12", "768", "google-bert/bert-base-uncased", "AdamW 3e-05"]
    assert (cells["bert"][3], cells["bert-tiny"][3]) == ("model.pretrained", "random")
    assert {row.rindex(cells[row.split()[0]][-1]) for row in rows} == {heading.index("model.task")}
    every = dstrain.run("models", "--all").stdout
    assert re.findall(r"^(\S+): ", every, re.MULTILINE) == list(cells)
    one = dstrain.run("models", "gpt2").stdout
    assert one.startswith("gpt2: ")
    assert one in every
    dstrain.run("models", "bert-bas").assert_error(2, 'Did you mean "bert-base"?')


def test_a_bad_command_line_exits_2(dstrain):
    dstrain.run().assert_error(2, "--config")
    dstrain.run("--confg", "x.json", ranks=2).assert_error(2, "--confg")
