"""The compressed optimizers as users meet them."""

import json

import numpy as np
import pytest
from harness import BF16, FP16, FP32, TINY, TINY_GPT, assert_identical, layout, write_repeated_question
from saved import OUT, checkpoint_of, rewind, tensors_of

KINDS = ["OneBitAdam", "ZeroOneAdam", "OneBitLamb"]
FORCED = {"debug.force_collectives": True}
MOE = TINY_GPT | {"model.name": "moe-gpt-tiny", "data.max_examples": 300}


def compressed(kind, freeze, **options):
    if kind == "ZeroOneAdam":
        options |= {
            "var_freeze_step": freeze,
            "var_update_scaler": 2,
            "local_step_scaler": 4,
            "local_step_clipper": 4,
        }
    else:
        options |= {"freeze_step": freeze}
    rate = 0.02 if kind == "OneBitLamb" else 2e-3
    return {"optimizer": {"type": kind, "params": {"lr": rate, "bias_correction": True} | options}}


def plain_twin(settings):
    kind, options = settings["optimizer"].values()
    shared = {key: options[key] for key in ("lr", "bias_correction")}
    return {"optimizer": {"type": "Lamb" if kind == "OneBitLamb" else "Adam", "params": shared}}


def fall(run):
    losses = run.series("loss")
    return losses[0] - np.mean(losses[-5:])


@pytest.mark.parametrize(
    ("kind", "job", "ranks"),
    [
        ("OneBitAdam", MOE | FP16 | {"model.moe.ep_size": 2, "debug.mimic_gpu": True}, 4),
        ("ZeroOneAdam", MOE | BF16 | {"model.moe.ep_size": 2, "gradient_accumulation_steps": 2}, 2),
        ("OneBitLamb", TINY | BF16 | {"debug.mimic_gpu": True, "gradient_accumulation_steps": 2}, 3),
        ("OneBitLamb", MOE | FP32, 2),
        ("ZeroOneAdam", TINY | FP16 | {"model.task": "mlm"}, 2),
    ],
)
def test_they_warm_up_as_their_twins_and_then_learn_as_much_on_far_fewer_bytes(dstrain, kind, job, ranks):
    optimizer, steps = compressed(kind, 10), {"train.max_steps": 40}
    run = dstrain.train(optimizer, steps, base=job, ranks=ranks)
    twin = dstrain.train(plain_twin(optimizer), steps, base=job, ranks=ranks)
    warm = 3 if kind == "ZeroOneAdam" else 11
    assert run.series("loss")[:warm] == twin.series("loss")[:warm]
    assert fall(run) > 0.85 * fall(twin) > 0
    if "model.moe.ep_size" not in job:
        assert max(run.series("comm_bytes")[10:]) < twin.series("comm_bytes")[-1] / 12


def test_experts_with_replicas_move_as_far_as_their_twins(dstrain):
    """Their signs cross a group of 2 and the others' one of 4. A wrong count would halve or double them."""
    job = MOE | FP32 | {"model.moe.ep_size": 2, "train.max_steps": 20, "train.save_every": 10}
    optimizer = compressed("OneBitAdam", 10, lr=2e-4)

    def distance(settings):
        run = dstrain.train(settings, base=job, ranks=4)
        before = tensors_of(checkpoint_of(run, 10))
        moves = [(values - before[name]).ravel() for name, values in run.weights.items() if "expert" in name]
        return np.concatenate(moves)

    ours, twins = distance(optimizer), distance(plain_twin(optimizer))
    assert 0.75 < ours @ twins / (twins @ twins) < 1.33


def test_a_resnet_trains_and_its_statistics_stay_in_step(dstrain):
    job = {
        "model.name": "resnet20",
        "data.train": "synthetic",
        "data.max_examples": 64,
        "train.device": "cpu",
    }
    job |= {"train.max_steps": 16, "train_batch_size": 16, "scheduler.type": "Constant", "data.eval": False}
    run = dstrain.train(compressed("OneBitAdam", 4), BF16, base=job, ranks=2)
    assert np.mean(run.series("loss")[-4:]) < 0.8 * np.mean(run.series("loss")[:4])


@pytest.mark.parametrize("backend", ["nccl", "mpi"])
def test_bytes_fall_fifteenfold_from_fp16_whichever_backend_is_named(dstrain, backend):
    job = {key: value for key, value in TINY.items() if key not in ("model.hidden", "model.ffn")}
    optimizer = compressed("OneBitAdam", 1, comm_backend_name=backend)
    run = dstrain.train(optimizer, FP16, {"train.max_steps": 2}, base=job, ranks=2)
    whole, signs = run.series("comm_bytes")
    assert whole >= 2 * run.summary["parameters"]
    assert signs <= whole / 15


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("stage", [1, 2, 3])
def test_zero_is_refused_before_the_data_is_read(dstrain, kind, stage):
    run = dstrain.attempt(compressed(kind, 2), BF16, layout(stage), {"data.train": "missing.json"})
    run.assert_error(2, kind, "zero_optimization.stage", "zero_optimization.mics_shard_size")
    assert "missing.json" not in run.stderr


@pytest.mark.parametrize("kind", KINDS)
def test_skipped_steps_change_nothing_and_are_no_part_of_the_warm_up(dstrain, kind):
    """All batches are alike, so the updates of a run with skips must be those of a run without."""
    job = (
        write_repeated_question(dstrain.folder / "data", 4)
        | {"train_batch_size": 4}
        | compressed(kind, 2)
        | BF16
    )
    clean = dstrain.train(job, {"train.max_steps": 12}, ranks=2)
    faults = {"train.max_steps": 16, "debug.overflow_steps": [1, 2, 6, 12], "debug.fault_rank": 1}
    run = dstrain.train(job, faults, ranks=2)
    assert [line["step"] for line in run.lines if line["skipped"]] == [1, 2, 6, 12]
    applied = [line for line in run.lines if not line["skipped"]]
    assert [line["comm_bytes"] for line in applied] == clean.series("comm_bytes")
    assert [line["loss"] for line in applied] == clean.series("loss")


def test_a_scale_that_starts_far_too_high_settles_and_its_floor_holds(dstrain):
    job = compressed("OneBitAdam", 2) | {
        "fp16": {"enabled": True, "initial_scale_power": 32, "hysteresis": 1}
    }
    run = dstrain.train(job, {"train.max_steps": 60, "debug.overflow_steps": [40]}, ranks=2)
    first = run.series("skipped").index(False)
    assert first > 10
    sent = [line["comm_bytes"] for line in run.lines if not line["skipped"]]
    assert sent[0] == sent[1] > 12 * sent[2]
    assert run.series("skipped")[39]
    assert min(run.series("loss_scale")) >= 2**10
    assert fall(run) > 0.3

    failing = {"fp16.initial_scale_power": 3, "debug.overflow_steps": list(range(4, 20))}
    run = dstrain.attempt(job, FORCED, failing)
    run.assert_error(3, "smallest loss scale allowed, 1")


@pytest.mark.parametrize("kind", KINDS)
def test_positions_that_are_never_used_do_not_move(dstrain, kind):
    job = TINY_GPT | {
        "model.max_positions": 64,
        "train_batch_size": 4,
        "model.layers": 1,
        "data.max_length": 17,
    }
    start = dstrain.train({"optimizer.params.lr": 0, "train.max_steps": 1}, base=job)
    run = dstrain.train(compressed(kind, 4), {"train.max_steps": 204}, base=job, ranks=2)
    before, after = (each.weights["transformer.wpe.weight"] for each in (start, run))
    assert (before[:16] != after[:16]).all()
    assert (before[17:] == after[17:]).all()


def write_rare_words(folder):
    """Each of 48 questions has a word of its own, which one rank sees once. 12 more words are never used."""
    settings = write_repeated_question(folder, 48)
    text = settings["data.train"].read_text()
    for number in range(48):
        text = text.replace("who sat", f"w{number}", 1)
    settings["data.train"].write_text(text)
    with (folder / "vocab.txt").open("a") as vocabulary:
        vocabulary.writelines(f"w{number}\n" for number in range(60))
    return settings | {"train_batch_size": 4, "train.max_steps": 20}


@pytest.mark.parametrize("kind", KINDS)
def test_words_first_seen_after_the_freeze_are_learned_and_the_unseen_left_alone(dstrain, kind):
    job = write_rare_words(dstrain.folder / "data")
    start = dstrain.train(job, {"optimizer.params.lr": 0, "train.max_steps": 1})
    run = dstrain.train(job, compressed(kind, 2, lr=1e-3), ranks=2)
    name = "bert.embeddings.word_embeddings.weight"
    moved = np.abs(run.weights[name] - start.weights[name]).max(axis=1)[-60:]
    assert (moved[:48] > 0).all()
    assert not moved[48:].any()
    assert moved.max() <= 20 * 1e-3 * 1.5


def test_plain_adam_takes_over_a_frozen_variance_without_throwing_weights(dstrain):
    job = write_rare_words(dstrain.folder / "data") | compressed("OneBitAdam", 2, lr=1e-3)
    first = dstrain.train(job, OUT, {"train.stop_after_step": 8}, ranks=2)
    before = tensors_of(checkpoint_of(first, 8))
    inherited = dstrain.train(job, plain_twin(job), {"train.init_from": "out", "train.max_steps": 12})
    alone = dstrain.train(job, OUT)
    for run in (inherited, alone):
        assert (
            max(np.abs(values - before[name]).max() for name, values in run.weights.items()) < 12 * 1e-3 * 3
        )


@pytest.mark.parametrize("kind", KINDS)
def test_weights_that_gain_replicas_go_on_as_if_they_had_frozen_there(dstrain, kind):
    """A variance of 40 updates, corrected as one of 2, would make the steps 4.4 times too short."""

    def frozen_at(step):
        job = TINY_GPT | FP32 | compressed(kind, step, lr=2e-4)
        if kind == "ZeroOneAdam":
            job["optimizer"]["params"] |= {"var_update_scaler": 40, "local_step_clipper": 1}
        return job | {"train.max_steps": 48, "train.save_every": 40}

    alone = dstrain.train(frozen_at(2))
    joined = dstrain.train(frozen_at(2), rewind(dstrain, alone, 40, "joined"), ranks=2)
    reference = dstrain.train(frozen_at(40), ranks=2)
    before = tensors_of(checkpoint_of(alone, 40))
    ours, theirs = (
        np.concatenate([(run.weights[name] - before[name]).ravel() for name in alone.weights])
        for run in (joined, reference)
    )
    assert ours @ theirs / (theirs @ theirs) == pytest.approx(1, abs=1e-3)


def test_only_the_variance_of_weights_that_gain_or_lose_replicas_is_rescaled(dstrain):
    job = MOE | FP32 | compressed("OneBitAdam", 2, betas=[0.9, 0.999]) | OUT | {"train.max_steps": 30}

    def variances(step, ep_size):
        run = dstrain.train(job, {"train.stop_after_step": step, "model.moe.ep_size": ep_size}, ranks=2)
        saved = tensors_of(checkpoint_of(run, step))
        return {key: values for key, values in saved.items() if key.startswith("exp_avg_sq/")}

    def bias(updates):
        return 1 - 0.999**updates

    apart, replicated, apart_again = variances(20, 2), variances(21, 1), variances(22, 2)
    experts = {key for key in apart if "experts" in key}
    assert set() < experts < apart.keys()
    for key, variance in apart.items():
        live = variance > 0
        if key in experts:
            np.testing.assert_allclose(replicated[key][live], variance[live] * bias(2) / bias(20), rtol=1e-6)
            # Adam's next update fades it once, and can only add to that.
            assert np.all(apart_again[key] >= 0.999 * replicated[key] * bias(21) / bias(2) * (1 - 1e-6))
        else:
            np.testing.assert_array_equal(apart_again[key][live], variance[live])


def test_evaluation_sees_agreed_weights_and_does_not_disturb_the_ranks_own(dstrain):
    job = compressed("ZeroOneAdam", 2) | {"train.max_steps": 15, "data.eval": "synthetic"}
    quiet = dstrain.train(job, base=TINY_GPT, ranks=2)
    watched = dstrain.train(job, {"train.eval_every": 1}, base=TINY_GPT, ranks=2)
    assert_identical(watched, quiet)
    alone = dstrain.run("eval", "--checkpoint", quiet.folder / "model")
    assert pytest.approx(quiet.summary["eval"]["loss"], 1e-6) == json.loads(alone.stdout)["loss"]
    stopped = dstrain.train(
        job, {"train.eval_every": 13, "train.stop_after_step": 14}, base=TINY_GPT, ranks=2
    )
    best = dstrain.run("eval", "--checkpoint", stopped.folder / "best")
    assert pytest.approx(stopped.summary["best"]["eval"], 1e-6) == json.loads(best.stdout)


def test_one_rank_has_nothing_to_compress_and_trains_as_the_twin(dstrain):
    optimizer = compressed("OneBitAdam", 2)
    run = dstrain.train(optimizer, base=TINY_GPT)
    assert "stays uncompressed" in run.stdout
    assert_identical(run, dstrain.train(plain_twin(optimizer), base=TINY_GPT))
