"""dstrain removes only what it wrote, and only once it has something better."""

import json
import random
import shutil
import signal

import pytest
from harness import TINY, write_repeated_question
from saved import OUT, assert_same_run, checkpoint_of, names_in, signal_at

JOB = TINY | OUT | {"train.max_steps": 4, "data.max_examples": 48, "data.eval": "synthetic"}
OVERWRITE = {"train.resume": "overwrite"}
OTHER = OVERWRITE | {"train.seed": 1}


def write(folder, *names):
    """Returns the files, each with content of its own."""
    files = {folder / name: f"the user's {name}".encode() for name in names}
    for path, content in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    return files


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def changed(files):
    return [
        str(path) for path, content in files.items() if not path.is_file() or path.read_bytes() != content
    ]


def results_of(folder):
    return {path: content for path, content in contents(folder).items() if path.name != ".dstrain.json"}


@pytest.fixture(scope="module")
def finished_once(shared_dstrain):
    return shared_dstrain.train(JOB, {"train.save_every": 2})


@pytest.fixture
def finished(dstrain, finished_once):
    return shutil.copytree(finished_once.folder, dstrain.folder / "out")


def test_what_the_user_added_or_set_in_the_model_survives_lengthening_and_overwriting(dstrain, finished):
    model = finished / "model"
    files = write(model, "README.md", ".git/HEAD", "onnx/model.onnx")
    edited = json.loads((model / "config.json").read_text()) | {"id2label": {"0": "start", "1": "end"}}
    (model / "config.json").write_text(json.dumps(edited))
    model.chmod(0o750)
    (model / "model.safetensors").chmod(0o600)
    shorter = (model / "model.safetensors").read_bytes()

    dstrain.train(JOB, {"train.max_steps": 6})
    assert (model / "model.safetensors").read_bytes() != shorter
    assert json.loads((model / "config.json").read_text()) == edited
    assert [path.stat().st_mode & 0o777 for path in (model, model / "model.safetensors")] == [0o750, 0o600]

    renamed = (model / "model.safetensors").rename(model / "best.safetensors")
    files[renamed] = renamed.read_bytes()
    dstrain.train(JOB, {"train.max_steps": 6})
    assert (model / "model.safetensors").read_bytes() == files[renamed]

    # Another model needs another config.json, so the edited one makes way.
    assert "config.json.~1~" in dstrain.train(JOB, OVERWRITE, {"model.ffn": 32}).stderr
    assert json.loads((model / "config.json").read_text())["intermediate_size"] == 32
    assert json.loads((model / "config.json.~1~").read_text()) == edited
    assert changed(files) == []


def test_a_tokenizer_file_of_the_users_stays_until_the_model_has_another_tokenizer(dstrain, finished):
    [added] = write(finished / "model", "special_tokens_map.json")
    mine = added.read_bytes()
    dstrain.train(JOB, {"train.max_steps": 5})
    assert added.read_bytes() == mine
    other = write_repeated_question(dstrain.folder / "data", 24) | {"data.eval": False}
    assert "special_tokens_map.json.~1~" in dstrain.train(JOB, OVERWRITE, other).stderr
    assert not added.exists()
    assert added.with_name("special_tokens_map.json.~1~").read_bytes() == mine


def test_a_folder_with_no_run_is_never_emptied(dstrain):
    out = dstrain.folder / "out"
    files = write(
        out, "model/net.py", ".job-id", ".saved", "model.partial/a", "checkpoints/step-500/optim.pt"
    )
    for options in ({}, OVERWRITE):
        refused = dstrain.attempt(JOB, options)
        refused.assert_error(2, "checkpoints/step-500 was not written by dstrain")
        assert "overwrite" not in refused.stderr
    assert changed(files) == []
    files = {path: content for path, content in files.items() if path.name != "optim.pt"}
    shutil.rmtree(out / "checkpoints")
    assert dstrain.train(JOB, OVERWRITE).weights
    assert changed(files) == []


def test_a_run_stays_whole_until_the_one_that_overwrites_it_has_trained(dstrain, finished):
    before = results_of(finished)
    for point in ("start", "loaded"):
        stopped = dstrain.attempt(JOB, OTHER, signal_at(point, 0, "SIGINT"))
        assert (stopped.status, "before it had trained" in stopped.stderr) == (75, True)
        assert results_of(finished) == before
    ruinous = {"optimizer.params.lr": 1e30, "train.save_every": 1}
    dstrain.attempt(JOB, OTHER, ruinous).assert_error(3, "was not replaced")
    assert dstrain.attempt(JOB, OTHER, signal_at("rename", 0, "SIGKILL")).status == -signal.SIGKILL
    assert changed(before) == []

    interrupted = dstrain.attempt(JOB, OTHER, signal_at("step", 2, "SIGTERM"))
    assert (interrupted.status, names_in(interrupted)) == (75, ["step-3"])
    assert changed({path: before[path] for path in (finished / "model").iterdir()}) == []
    again = dstrain.train(JOB, OTHER)
    assert "resuming after step 3" in again.stdout
    assert_same_run(again, dstrain.train(JOB, OTHER, {"train.output_dir": "alone"}))
    assert "resuming" not in dstrain.train(JOB, OTHER).stdout


def test_an_overwriting_run_has_not_trained_while_its_rate_is_0(dstrain, finished):
    job = JOB | OTHER | {"scheduler.type": "WarmupLR", "train.max_steps": 9, "train.save_every": 1}
    before = results_of(finished)
    assert dstrain.attempt(job, signal_at("step", 1, "SIGTERM")).status == 75
    assert results_of(finished) == before
    limited = dstrain.attempt(job, {"train.time_limit_s": 1e-3})
    assert (limited.status, limited.series("lr")[:2], limited.summary["steps"]) == (75, [0, 0], 4)


def test_what_a_run_was_told_to_keep_stays_until_it_is_told_otherwise(dstrain):
    job = JOB | {"train.max_steps": 12, "data.eval": False}
    dstrain.train(job, {"train.stop_after_step": 4, "train.save_every": 2, "train.keep_last": 0})
    resumed = dstrain.train(job, {"train.stop_after_step": 8})
    assert names_in(resumed) == ["step-2", "step-4", "step-6", "step-8"]
    assert "train.keep_last stays 0" in resumed.stdout
    checkpoint_of(resumed, 2).chmod(0o555)
    told = dstrain.train(job, {"train.keep_last": 1, "train.keep_every": 9})
    assert names_in(told) == ["step-12", "step-2", "step-9"]


STRAY_NAMES = [
    "README.md",
    "notes.txt",
    ".job-id",
    ".job-0123abcd",
    ".saved",
    ".git/HEAD",
    "onnx/model.onnx",
    "model.partial/net.py",
    "model.replaced/net.py",
    "Train_Samples_lr_annotated.csv",
    "events.out.tfevents.1.mine.dstrain",
    "best.safetensors",
    "step-5/optim.pt",
    "step-6/notes.txt",
    "partial-step-2-mine/notes.txt",
    "damaged-step-2/notes.txt",
    "a.0123abcd.partial",
]
POINTS = [
    "start",
    "loaded",
    "step",
    "evaluation",
    "write",
    "flush",
    "flushed",
    "manifest",
    "rename",
    "rotate",
    "remove",
    "model",
    "summary",
]


@pytest.mark.parametrize("seed", [1, 2])
def test_stray_files_survive_any_sequence_of_commands_signals_and_kills(dstrain, seed):
    chance = random.Random(seed)
    out = dstrain.folder / "out"
    job = JOB | {"csv_monitor.enabled": True, "tensorboard.enabled": True, "train.save_every": 2}
    job |= {"train.keep_last": 1}
    dstrain.train(job)
    strays, statuses = {}, []
    for _ in range(14):
        for folder in sorted(path for path in (out, *out.rglob("*")) if path.is_dir()):
            if not any(stray.parent == folder for stray in strays) or chance.random() < 0.1:
                strays |= write(folder, chance.choice(STRAY_NAMES))
        asked = chance.choice([{}, {}, OVERWRITE, OVERWRITE, {"train.stop_after_step": chance.randint(1, 8)}])
        job |= {"train.max_steps": job["train.max_steps"] + chance.choice([0, 2, 3])}
        if chance.random() < 0.75:
            name = chance.choice(["SIGKILL", "SIGKILL", "SIGTERM", "SIGINT"])
            asked = asked | signal_at(chance.choice(POINTS), chance.choice([0, 0, 4]), name)
        run = dstrain.attempt(job, asked)
        statuses.append(run.status)
        assert run.status in (0, 75, -signal.SIGKILL), (asked, run.stderr)
        assert changed(strays) == [], asked
        assert (out / "model" / "model.safetensors").exists(), asked
    assert {0, -signal.SIGKILL} <= set(statuses)

    # Nothing of dstrain's is left over either.
    run = dstrain.train(job, {"train.max_steps": job["train.max_steps"] + 1})
    assert changed(strays) == []
    own = [path.relative_to(out) for path in contents(out) if path not in strays]
    assert [path for path in own if "partial" in str(path) or "~" in path.name] == []
    steps = {path.parent.name for path in own if path.parts[0] == "checkpoints"}
    assert steps == {f"step-{run.summary['steps']}"}
