"""best/ holds the model of a run's best evaluation, and patience ends it, however it is split or resumed."""

import json
import re
import shutil
import signal

import numpy as np
import pytest
import torch
import transformers
from harness import BF16, FP32, TINY, TINY_GPT, assert_matches, layout
from reference import load_quietly
from safetensors.numpy import load_file
from saved import OUT, assert_same_run, names_in, signal_at
from test_ownership import OVERWRITE, changed, contents, write
from test_simulator import ON_GPU, Simulated

# It overfits its 12 samples: the evaluation loss is lowest at step 8, and patience runs out at step 14.
JOB = TINY_GPT | FP32 | OUT | {"data.eval": "synthetic", "data.max_examples": 12, "train_batch_size": 6}
JOB |= {"model.ffn": 128, "optimizer.params.lr": 3e-2, "train.max_steps": 30, "train.save_every": 5}
JOB |= {"train.eval_every": 2, "train.patience": 3}
SQUAD = TINY | OUT | {"data.eval": "synthetic", "data.max_examples": 48, "train.eval_every": 2}
MEASURED = {"samples_per_s", "tokens_per_s", "first_step_s", "save_stall_s", "peak_host_bytes"}


def evaluations(run):
    steps = [line["step"] for line in run.lines if "eval" in line]
    assert len(steps) == len(set(steps))
    return {line["step"]: line["eval"] for line in run.lines if "eval" in line}


def best_files(folder):
    return {path.name: content for path, content in contents(folder / "best").items()}


def assert_same_outcome(run, unbroken):
    assert best_files(run.folder) == best_files(unbroken.folder)
    ours, theirs = ({k: v for k, v in r.summary.items() if k not in MEASURED} for r in (run, unbroken))
    assert json.dumps(ours) == json.dumps(theirs)
    assert not list(run.folder.rglob("*partial*"))


def assert_best_is_close(run, reference, tolerance):
    assert (run.summary["steps"], run.summary["best"]["step"]) == (14, 8)
    assert run.summary["best"]["eval"] == pytest.approx(reference.summary["best"]["eval"], rel=tolerance)


@pytest.fixture(scope="module")
def unbroken(shared_dstrain):
    return shared_dstrain.train(JOB)


@pytest.fixture
def finished(dstrain, unbroken):
    return shutil.copytree(unbroken.folder, dstrain.folder / "out")


def test_the_best_model_is_that_of_the_lowest_loss_and_patience_ends_the_run(dstrain, unbroken):
    scores = evaluations(unbroken)
    assert min(scores, key=lambda step: scores[step]["loss"]) == 8
    assert list(scores) == [2, 4, 6, 8, 10, 12, 14]
    best = {"step": 8, "metric": "loss", "eval": scores[8]}
    expected = {"status": "complete", "steps": 14, "stopped_early": True, "eval": scores[14], "best": best}
    assert unbroken.summary.items() >= expected.items()
    assert "stopping early, after step 14 of 30" in unbroken.stdout
    assert "the best model by loss is in out/best, from step 8" in unbroken.stdout.splitlines()[-2]

    files = best_files(unbroken.folder)
    assert json.loads(files.pop("evaluation.json")) == best
    shorter = dstrain.train(JOB, {"train.max_steps": 8, "train.eval_every": 0, "train.patience": 0})
    assert files == {path.name: content for path, content in contents(shorter.folder / "model").items()}
    assert not (shorter.folder / "best").exists()
    assert "best" not in shorter.summary


def test_eval_predict_and_export_take_the_best_model(dstrain, finished, unbroken):
    scored = dstrain.run("eval", "--model", "out/best")
    assert json.loads(scored.stdout) == unbroken.summary["best"]["eval"]
    predicted = dstrain.run("predict", "--model", "out/best", "--text", "ab", "--json")
    model = load_quietly(transformers.AutoModelForCausalLM, finished / "best")
    ids = transformers.AutoTokenizer.from_pretrained(finished / "best")("ab", return_tensors="pt").input_ids
    likeliest = model(ids).logits[0, -1].softmax(0).max().item()
    assert json.loads(predicted.stdout)["candidates"][0]["probability"] == pytest.approx(likeliest, rel=1e-4)

    assert dstrain.run("export", "out/best", "exported", "--dtype", "bf16").status == 0
    exported = load_quietly(transformers.AutoModelForCausalLM, dstrain.folder / "exported").state_dict()
    assert all(torch.equal(exported[name], value.bfloat16()) for name, value in model.state_dict().items())
    assert {path.name for path in (dstrain.folder / "exported").iterdir()} == best_files(finished).keys() - {
        "evaluation.json"
    }


def test_a_run_that_patience_ended_is_finished_until_it_is_given_more(dstrain, finished):
    before = contents(finished)
    for more in ({}, {"train.max_steps": 40}):
        again = dstrain.train(JOB, more)
        assert "train.patience ended this run after step 14" in again.stdout
        assert "is in out/best, from step 8" in again.stdout
        assert not changed(before)
    patient = {"train.patience": 5}
    longer = dstrain.train(JOB, patient)
    assert longer.summary["steps"] == 18
    assert_same_outcome(longer, dstrain.train(JOB, patient, {"train.output_dir": "direct"}))


@pytest.mark.parametrize(
    "faults",
    [
        # Each attempt goes on from the one before. These begin before the first checkpoint, at step 5.
        [("best", 2, "KILL"), ("chosen", 4, "KILL"), ("best", 8, "KILL"), ("chosen", 8, "KILL")],
        # The best model is ahead of the checkpoint, and then evaluations since it are behind one.
        [("evaluation", 8, "TERM"), ("step", 10, "KILL"), ("step", 12, "TERM"), ("step", 14, "KILL")],
        [("chosen", 8, "TERM"), ("manifest", 14, "KILL"), ("model", 14, "KILL"), ("summary", 14, "KILL")],
    ],
)
def test_a_kill_or_a_stop_at_any_point_changes_nothing(dstrain, unbroken, faults):
    for point, step, name in faults:
        run = dstrain.attempt(JOB, signal_at(point, step, name))
        assert run.status == (-signal.SIGKILL if name == "KILL" else 75), run.stderr
        if (run.folder / "best").exists():
            assert load_file(run.folder / "best" / "model.safetensors").keys() == unbroken.weights.keys()
    run = dstrain.train(JOB)
    assert_same_run(run, unbroken)
    assert_same_outcome(run, unbroken)


def test_a_resume_from_before_the_best_step_keeps_that_model(dstrain, unbroken):
    run = dstrain.train(JOB, {"train.keep_last": 0})
    for name in ("checkpoints/step-10", "checkpoints/step-14", "model"):
        shutil.rmtree(run.folder / name)
    (run.folder / "summary.json").unlink()
    stopped = dstrain.train(JOB, {"train.stop_after_step": 6})
    assert (stopped.summary["status"], stopped.summary["best"]["step"]) == ("stopped", 8)
    assert_same_outcome(dstrain.train(JOB), unbroken)


def test_the_choice_does_not_depend_on_the_ranks(dstrain, unbroken):
    dstrain.train(JOB, layout(3), {"train.stop_after_step": 11, "debug.mimic_gpu": True}, ranks=3)
    run = dstrain.train(JOB, layout(1), ranks=2)
    assert_matches(run, unbroken, tolerance=1e-4)
    assert_best_is_close(run, unbroken, 1e-4)
    scored = dstrain.run("eval", "--model", "out/best")
    assert json.loads(scored.stdout) == pytest.approx(run.summary["best"]["eval"], rel=1e-6)


def test_on_the_simulator(repo, build_dir, tmp_path, unbroken):
    run = Simulated(repo, build_dir, tmp_path).train(JOB, ON_GPU, layout(2), ranks=2)
    assert_best_is_close(run, unbroken, 1e-3)


def test_ties_keep_the_earlier_model_and_the_last_evaluation_writes_its_predictions(dstrain):
    run = dstrain.train(SQUAD, {"optimizer.params.lr": 0, "train.patience": 2})
    assert (run.summary["steps"], run.summary["best"]["step"], run.summary["best"]["metric"]) == (6, 2, "f1")
    assert len(json.loads((run.folder / "predictions.json").read_text())) == 48


def test_the_final_evaluation_counts_and_a_higher_f1_is_better(dstrain):
    run = dstrain.train(JOB, {"train.max_steps": 3, "train.best_metric": "perplexity"})
    assert run.summary["best"] == {"step": 3, "metric": "perplexity", "eval": run.summary["eval"]}
    assert "stopped_early" not in run.summary
    run = dstrain.train(SQUAD, {"train.output_dir": "squad", "train.max_steps": 9})
    scores = evaluations(run)
    assert len({score["f1"] for score in scores.values()}) > 2
    assert run.summary["best"]["step"] == max(scores, key=lambda step: scores[step]["f1"])


def test_a_model_that_overflows_is_never_the_best(dstrain):
    blowing_up = {"scheduler": {"type": "LRRangeTest"}, "optimizer.type": "SGD", "gradient_clipping": 0}
    blowing_up |= {
        "scheduler.params.lr_range_test_min_lr": 0.01,
        "scheduler.params.lr_range_test_staircase": True,
    }
    blowing_up |= {
        "scheduler.params.lr_range_test_step_size": 4,
        "scheduler.params.lr_range_test_step_rate": 1e6,
    }
    run = dstrain.attempt(JOB, blowing_up)
    assert run.status == 3, run.stderr
    assert "there is no evaluation at step 6" in run.stderr
    assert run.summary["best"]["step"] <= 4
    assert "the best model by loss is in out/best" in run.stdout
    assert all(
        np.isfinite(value).all() for value in load_file(run.folder / "best/model.safetensors").values()
    )


def test_under_lora_it_is_an_adapter_and_it_replaces_a_whole_model(dstrain, finished):
    run = dstrain.train(JOB, OVERWRITE, {"model.lora": {}, "train.max_steps": 6})
    adapter = {path.name for path in (finished / "adapter").iterdir()}
    assert best_files(finished).keys() == adapter | {"evaluation.json"}
    assert dstrain.run("export", "out/best", "merged").status == 0
    for model, settings in (("out/best", {}), ("merged", JOB)):
        scored = dstrain.run("eval", "--model", model, settings=settings)
        assert json.loads(scored.stdout) == pytest.approx(run.summary["best"]["eval"], rel=1e-5)


def test_an_overwriting_run_leaves_the_old_best_until_it_saves_and_never_the_users_files(dstrain, finished):
    users = write(finished, "best/README.md")
    old = best_files(finished)
    other = JOB | OVERWRITE | {"train.seed": 1, "train.max_steps": 5}
    assert dstrain.attempt(other, signal_at("step", 5, "KILL")).status == -signal.SIGKILL
    assert all((finished / "best" / name).read_bytes() == content for name, content in old.items())
    assert "this run is complete" in dstrain.train(JOB).stdout

    # Its best model is worse than the old one, and still takes its place.
    run = dstrain.train(other)
    fresh = dstrain.train(other, {"train.output_dir": "fresh"})
    assert run.summary["best"] == fresh.summary["best"]
    assert best_files(finished) == best_files(fresh.folder) | {"README.md": old["README.md"]}

    run = dstrain.train(other, {"train.eval_every": 0, "train.patience": 0})
    assert contents(finished / "best") == users
    assert "best" not in run.summary
    assert names_in(run) == ["step-5"]


def test_a_best_model_that_the_user_changed_is_kept_and_another_is_chosen(dstrain):
    dstrain.train(JOB, {"train.stop_after_step": 8})
    [(weights, edited)] = write(dstrain.folder / "out", "best/model.safetensors").items()
    run = dstrain.train(JOB, {"train.max_steps": 10})
    assert "the weights of step 8 are gone from out/best" in run.stderr
    assert run.summary["best"]["step"] == 10
    assert weights.with_name("model.safetensors.~1~").read_bytes() == edited


def test_scores_on_other_evaluation_data_are_not_compared(dstrain):
    for name, text in (("easy", "a"), ("hard", "Q#7!z")):
        (dstrain.folder / f"{name}.txt").write_text(text * 60)
    assert dstrain.run("export", dstrain.train(JOB, {"train.max_steps": 1}).folder, "start").status == 0
    job = JOB | {"train.output_dir": "second", "data.train": "easy.txt", "data.tokenizer": "start"}
    easy = dstrain.train(job, {"data.eval": "easy.txt", "train.stop_after_step": 4}).summary["best"]
    run = dstrain.train(job, {"data.eval": "hard.txt", "train.max_steps": 6})
    assert "was chosen on other evaluation data" in run.stderr
    assert run.summary["best"]["step"] == 6
    assert run.summary["best"]["eval"]["loss"] > easy["eval"]["loss"]


def test_a_run_replaces_neither_what_it_starts_from_nor_anothers_best(dstrain, finished):
    dstrain.attempt(JOB, OVERWRITE, {"model.pretrained": "out/best"}).assert_error(
        2, "which it would replace"
    )
    users = write(dstrain.folder / "theirs", "best/model.safetensors")
    dstrain.attempt(JOB, {"train.output_dir": "theirs"}).assert_error(
        2, "theirs/best/model.safetensors was not"
    )
    assert not changed(users)


def test_the_plan_allows_for_two_more_models_on_the_disk(dstrain):
    job = {"model.name": "gpt2", "model.pretrained": False, "data.train": "synthetic", "train.save_every": 0}
    plain, choosing = (dstrain.run("plan", settings=job | {"train.eval_every": n}).stdout for n in (0, 5))
    model_mib = int(re.search(r"([\d,]+) parameters", plain)[1].replace(",", "")) * 4 / 2**20
    for text, models, what in ((plain, 1, "the model"), (choosing, 3, "the model, the best one")):
        needed = float(re.search(rf"needs up to ([\d.]+) MiB, for {what}\.", text)[1])
        assert needed == pytest.approx(models * model_mib, abs=1)


def test_mistakes_in_the_keys_come_together(dstrain):
    wrong = {"train.best_metric": "accuracy", "train.patience": 2}
    dstrain.attempt(wrong).assert_error(
        2, "no score of squad. Use one of f1, exact_match.", "Set train.eval_every.", "Set data.eval or"
    )


def test_a_run_can_be_scored_in_another_precision(dstrain):
    job = {key: value for key, value in JOB.items() if key not in FP32}
    run = dstrain.train(BF16, layout(2), {"train.max_steps": 4}, base=job)
    in_fp32 = json.loads(dstrain.run("eval", "--model", "out", settings=JOB).stdout)
    assert in_fp32 != run.summary["eval"]
    for arguments, settings, expected in [
        (["--model", "out"], {"bf16.enabled": False}, in_fp32),
        (["--config", "out/config.resolved.json"], {"bf16.enabled": False}, in_fp32),
        (["--model", "out/best"], {"data_types.param_dtype": "float32"}, in_fp32),
        (["--model", "out"], {"fp16.enabled": False}, run.summary["eval"]),
        (["--model", "out"], {"fp16.enabled": True}, pytest.approx(in_fp32, rel=1e-3)),
    ]:
        scored = dstrain.run("eval", *arguments, settings=settings)
        assert scored.status == 0, scored.stderr
        assert json.loads(scored.stdout) == expected
