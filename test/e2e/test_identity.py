"""A run is what it contains: spelling does not matter, and content and length do."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from harness import TINY, Run, assert_identical, write_repeated_question
from safetensors.numpy import load_file, save_file
from saved import OUT, names_in

UNFINISHED, FINISHED = "runs/bert-tiny-squad-5562cd0b", "runs/bert-tiny-squad-4f21c170"
SHORT = TINY | {"train.max_steps": 2, "data.max_examples": 48}


def folders(dstrain):
    return set((dstrain.folder / "runs").iterdir())


def launch(dstrain, *layers, arguments=()):
    """With no train.output_dir."""
    run = dstrain.run(*arguments, settings={key: value for layer in layers for key, value in layer.items()})
    assert run.status == 0, run.stderr
    return run


def new_folder(dstrain, *layers):
    """Trains, and returns the run, which must have a folder of its own."""
    before = folders(dstrain) if (dstrain.folder / "runs").exists() else set()
    run = launch(dstrain, *layers)
    (folder,) = folders(dstrain) - before
    return Run(run.status, run.stdout, run.stderr, folder)


def rescale(model):
    weights = load_file(model / "model.safetensors")
    weights["qa_outputs.weight"] *= 2
    save_file(weights, model / "model.safetensors")


def test_another_length_is_another_run_unless_the_folder_is_named(dstrain):
    job = {key: value for key, value in SHORT.items() if key not in ("train.max_steps", "scheduler.type")}
    job |= {"data.eval": "synthetic"}
    one = new_folder(dstrain, job, {"train.epochs": 1})
    # While there is only one, it is the run that was meant.
    scored = launch(dstrain, job, {"train.epochs": 3}, arguments=["eval"])
    assert json.loads(scored.stdout) == one.summary["eval"]
    two = new_folder(dstrain, job, {"train.epochs": 2})
    assert (one.summary["steps"], two.summary["steps"]) == (2, 4)
    assert_identical(two, dstrain.train({"train.epochs": 2}, base=job))
    dstrain.run("eval", settings=job | {"train.epochs": 3}).assert_error(2, one.folder.name, two.folder.name)


def test_inputs_are_known_by_their_content_and_by_their_path_once_they_are_gone(dstrain):
    data = write_repeated_question(dstrain.folder / "a", 24) | {"train.max_steps": 2}
    pre = dstrain.train(data, {"train.output_dir": "pre"}).folder / "model"
    job = SHORT | {"data.train": "a/train.json", "data.eval": "a/train.json", "model.pretrained": "pre/model"}
    first = new_folder(dstrain, job)
    shutil.copytree(dstrain.folder / "a", dstrain.folder / "b")
    shutil.copytree(pre, dstrain.folder / "copy")
    respelt = {"data.train": "./a//train.json", "model.pretrained": "pre/model/"}
    moved = {"data.train": "b/train.json", "model.pretrained": "copy"}
    for spelling in (respelt, moved):
        assert (
            f"complete: its results are in runs/{first.folder.name}" in launch(dstrain, job, spelling).stdout
        )
    scored = launch(dstrain, job, moved, arguments=["eval"])
    assert "holds no model" not in scored.stderr
    assert json.loads(scored.stdout) == first.summary["eval"]

    named = {"train.output_dir": first.folder}
    rescale(dstrain.folder / "copy")
    dstrain.attempt(job, moved, named).assert_error(2, "another run", "model.pretrained")
    shutil.rmtree(pre)
    assert "this run is complete" in launch(dstrain, job, respelt).stdout
    shutil.copytree(dstrain.folder / "copy", pre)
    dstrain.attempt(job, named).assert_error(2, "the weights of model.pretrained have changed")
    second = new_folder(dstrain, job)
    described = (pre / "config.json").read_text()
    (pre / "config.json").write_text(json.dumps(json.loads(described) | {"layer_norm_eps": 0.1}))
    dstrain.attempt(job, {"train.output_dir": second.folder}).assert_error(2, "model.pretrained have changed")
    (pre / "config.json").write_text(json.dumps(json.loads(described) | {"transformers_version": "9"}))
    assert f"have changed since runs/{first.folder.name} began" in second.stderr
    assert second.series("loss") != first.series("loss")
    shown = json.loads(launch(dstrain, job, arguments=["check", "--json"]).stdout)
    assert shown["train"]["output_dir"] == f"runs/{second.folder.name}"

    data["data.train"].write_text(data["data.train"].read_text().replace("who sat", "who saw"))
    assert new_folder(dstrain, job).summary["data_fingerprint"] != second.summary["data_fingerprint"]


def test_new_evaluation_data_is_scored_and_no_old_answers_stay(dstrain):
    job = write_repeated_question(dstrain.folder / "data", 24) | OUT | {"train.max_steps": 2}
    write_repeated_question(dstrain.folder / "dev", 5)
    first = dstrain.train(job, {"data.eval": "data/train.json"})
    weights = (first.folder / "model" / "model.safetensors").stat().st_mtime_ns
    assert first.summary["eval"]["count"] == 24
    scored = dstrain.train(job, {"data.eval": "dev/train.json"})
    assert (
        scored.summary["eval"]["count"]
        == len(json.loads((first.folder / "predictions.json").read_text()))
        == 5
    )
    assert [line["eval"] for line in scored.lines if "eval" in line] == [scored.summary["eval"]]
    assert scored.summary["eval"] == json.loads(dstrain.run("eval", "--checkpoint", "out").stdout)
    assert (first.folder / "model" / "model.safetensors").stat().st_mtime_ns == weights
    assert "scored again" not in dstrain.train(job, {"data.eval": "./dev/train.json"}).stdout
    longer = dstrain.train(job, {"data.eval": False, "train.max_steps": 3})
    assert "eval" not in longer.summary
    assert not (longer.folder / "predictions.json").exists()


def test_a_run_without_a_record_is_scored_once_and_the_users_weights_are_neither_scored_nor_lost(dstrain):
    """Version 0.1.0 wrote the same files, but for .dstrain.json."""
    job = SHORT | OUT | {"data.eval": "synthetic"}
    folder = dstrain.train(base=job).folder
    (folder / ".dstrain.json").unlink()
    assert "scored again" in dstrain.train(base=job).stdout
    assert "scored again" not in dstrain.train(base=job).stdout

    (folder / ".dstrain.json").unlink()
    rescale(folder / "model")
    mine = (folder / "model" / "model.safetensors").read_bytes()
    dstrain.attempt(base=job).assert_error(2, "not those that this run wrote")
    dstrain.train({"train.max_steps": 3}, base=job)
    assert (folder / "model" / "model.safetensors.~1~").read_bytes() == mine


def test_an_edited_config_does_not_pass_for_that_of_a_finished_run(dstrain):
    saved = dstrain.train(SHORT, OUT).folder / "config.resolved.json"
    saved.write_text(saved.read_text().replace('"seed": 42', '"seed": 7'))
    dstrain.run("--config", saved).assert_error(2, "train.seed was 42 and is now 7")


def test_a_run_reads_back_a_config_that_grew_and_a_folder_whose_name_is_not_utf_8(dstrain):
    name = os.fsdecode(b"caf\xe9")
    dstrain.environment |= {"LONG": "./" * 500, "NAME": name}
    (dstrain.folder / "text.txt").write_text("a b")
    job = {"model": {"name": "gpt-tiny"}, "train_batch_size": 2}
    job["data"] = {
        "train": ["${LONG}text.txt"] * 1100,
        "eval": "synthetic",
        "max_length": 16,
        "max_examples": 8,
    }
    job["train"] = {"max_steps": 2, "device": "cpu", "output_dir": "${NAME}"}
    job["data"]["tokenizer"] = str(
        dstrain.train(base=TINY | {"model.name": "gpt-tiny", "train.max_steps": 1}).folder / "model"
    )
    (dstrain.folder / "job.json").write_text(json.dumps(job))

    def run(*arguments):
        process = dstrain.start(dstrain.command_line(arguments, {}, None))
        for stream in (process.stdout, process.stderr):
            stream.reconfigure(errors="surrogateescape")
        result = dstrain.finish(process, dstrain.folder / name)
        assert result.status == 0, result.stderr
        return result

    saved = run("--config", "job.json", "--set", "train.stop_after_step=1").folder / "config.resolved.json"
    assert saved.stat().st_size > 2**20
    assert json.loads(saved.read_text())["train"]["output_dir"] == name
    resumed = run("--config", saved, "--set", "train.stop_after_step=0")
    assert "resuming after step 1" in resumed.stdout
    assert json.loads(run("eval", "--checkpoint", name).stdout) == resumed.summary["eval"]


@pytest.fixture
def released(dstrain):
    """The folder of a user of version 0.1.0, with a job that it left interrupted and one that it finished."""
    kept = Path(__file__).with_name("version-0.1.0")
    shutil.copytree(kept, dstrain.folder, dirs_exist_ok=True)
    return Run(0, "", "", kept)


def test_the_same_command_resumes_a_run_that_version_0_1_0_left_in_a_default_folder(dstrain, released):
    folder = dstrain.folder / UNFINISHED
    logs = folder / "csv_monitor" / "DeepSpeedJobName"
    (logs / "Train_Samples_lr_annotated.csv").write_text("mine")
    before = folders(dstrain)
    command = ["--config", "job.json", "--set", "train.keep_last=5"]
    run = launch(dstrain, arguments=command)
    assert f"resuming after step 3, from {UNFINISHED}" in run.stdout
    resumed = Run(0, "", "", folder)
    for field in ("step", "loss", "grad_norm", "lr", "samples"):
        np.testing.assert_allclose(resumed.series(field), released.series(field), rtol=1e-5)
    assert names_in(resumed) == ["step-3", "step-6"]
    assert (logs / "Train_Samples_lr_annotated.csv").read_text() == "mine"
    assert len((logs / "Train_Samples_lr.csv").read_text().splitlines()) == 1 + 6
    assert list(dstrain.folder.rglob("*~")) == []
    assert "this run is complete" in launch(dstrain, arguments=command).stdout
    assert folders(dstrain) == before


def test_a_run_of_version_0_1_0_is_not_started_over_in_silence_nor_robbed_of_the_users_files(
    dstrain, released
):
    finished = {"train.seed": 1, "train.save_every": 0}
    model = dstrain.folder / FINISHED / "model"
    (model / "README.md").write_text("mine")
    assert (
        f"results are in {FINISHED}" in launch(dstrain, finished, arguments=["--config", "job.json"]).stdout
    )
    # With no checkpoint, nothing shows whether the model's small files were edited.
    edited = (model / "config.json").read_text().replace("{", '{"mine": 1,', 1)
    (model / "config.json").write_text(edited)
    launch(dstrain, finished, {"train.resume": "overwrite"}, arguments=["--config", "job.json"])
    assert (model / "README.md").read_text() == "mine"
    assert (model / "config.json.~1~").read_text() == edited
    assert {file.name for file in dstrain.folder.rglob("*~")} <= {
        "config.json.~1~",
        "tokenizer_config.json.~1~",
    }

    data = dstrain.folder / "data" / "train.json"
    data.write_text(data.read_text().replace("who sat", "who saw"))
    advice = f"train.init_from={UNFINISHED}/checkpoints/step-3"
    dstrain.run("--config", "job.json").assert_error(2, f"{UNFINISHED} holds another run", advice)
    assert (
        "from step 3 of train.init_from"
        in launch(dstrain, arguments=["--config", "job.json", "--set", advice]).stdout
    )
