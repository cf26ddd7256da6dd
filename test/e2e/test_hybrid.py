"""Hybrid sharding: groups of ranks shard the model, and replicate each other."""

import numpy as np
import pytest
from harness import BF16, FP32, PLAIN_SGD, TINY, TINY_GPT, assert_matches, largest_difference, layout
from saved import OUT, assert_same_run, checkpoint_of, rewind, tensors_of

# At equal micro-batches, since experts' capacity and BatchNorm see one at a time.
SHORT = FP32 | PLAIN_SGD | {"train.max_steps": 4, "train_micro_batch_size_per_gpu": 2}
MOMENTUM = {"optimizer.params.momentum": 0.9}
MOE = TINY_GPT | {"model.name": "moe-gpt-tiny", "model.moe.every": 1}
RESNET = {key: value for key, value in TINY.items() if not key.startswith("model.")}
MODELS = {
    "bert": TINY,
    "gpt": TINY_GPT,
    "moe": MOE,
    "llama": TINY_GPT | {"model.name": "llama-tiny", "model.dropout": 0, "model.ffn": 64, "model.heads": 2},
    "resnet": RESNET | {"model.name": "resnet20", "data.max_examples": 48},
}


def groups(size, stage, ep_size=None, optimizer=None, param=None):
    settings = {"zero_optimization.stage": stage, "zero_optimization.mics_shard_size": size}
    if ep_size:
        settings["model.moe.ep_size"] = ep_size
    for state, device in {"optimizer": optimizer, "param": param}.items():
        if device:
            settings[f"zero_optimization.offload_{state}"] = {"device": device, "nvme_path": "."}
            settings["zero_optimization.sub_group_size"] = 2048
    return settings


@pytest.mark.parametrize(
    ("model", "layouts"),
    [
        ("bert", [(4, groups(2, 1)), (6, groups(3, 3, optimizer="nvme", param="nvme"))]),
        ("gpt", [(4, groups(2, 2, optimizer="cpu")), (6, groups(2, 3))]),
        ("llama", [(4, groups(2, 3)), (6, groups(3, 2))]),
        ("moe", [(4, groups(2, 3, ep_size=4)), (4, groups(4, 2, ep_size=2)), (6, groups(2, 1, 2, "cpu"))]),
        ("resnet", [(4, groups(2, 3)), (6, groups(3, 1))]),
    ],
)
def test_every_model_matches_one_rank(dstrain, model, layouts):
    # A ReLU turns a rounding error into another gradient, so a ResNet makes only two small steps.
    job = (
        SHORT | MOMENTUM | ({"train.max_steps": 2, "optimizer.params.lr": 1e-5} if model == "resnet" else {})
    )
    expected = dstrain.train(job, base=MODELS[model])
    for ranks, split in layouts:
        run = dstrain.train(job, split, base=MODELS[model], ranks=ranks)
        assert_matches(run, expected, 1e-3 if model == "resnet" else 1e-5)
        assert largest_difference(run, expected) < (1e-4 if model == "resnet" else 1e-6)


@pytest.mark.parametrize(
    "extra", [{"optimizer.type": "Lamb"}, {"optimizer.type": "Muon"}, {"model.lora.r": 4}]
)
def test_what_needs_whole_tensors_or_never_trains_matches_too(dstrain, extra):
    job = SHORT | {"optimizer.params.lr": 1e-3, "gradient_clipping": 0.1} | extra
    base = MODELS["llama"]
    assert_matches(dstrain.train(job, groups(2, 3), base=base, ranks=4), dstrain.train(job, base=base), 1e-4)


def test_gradients_cross_between_groups_once_a_step(dstrain):
    job = BF16 | layout(3, 3) | {"train.max_steps": 2, "model.hidden": 128}
    alone = dstrain.train(job, {"train_batch_size": 12}, ranks=2)
    run = dstrain.train(job, groups(2, 3), ranks=4)
    # Inside a group, all is as on two ranks. Between two, a rank sends its half of the 2-byte gradient once.
    crossing = run.series("comm_bytes")[-1] - alone.series("comm_bytes")[-1]
    assert crossing / run.summary["parameters"] == pytest.approx(1, rel=0.1)
    np.testing.assert_allclose(
        run.series("grad_norm"), dstrain.train(job, ranks=4).series("grad_norm"), rtol=2.0**-6
    )


def test_a_checkpoint_moves_between_layouts(dstrain):
    job = SHORT | MOMENTUM | {"train.max_steps": 5, "train.save_every": 1, "train.keep_last": 0}
    expected = dstrain.train(job, base=MOE)
    layouts = [(4, groups(2, 3, 2)), (3, layout(0)), (4, groups(1, 2, 2, "cpu")), (6, groups(3, 1)), (1, {})]
    for step, (ranks, split) in enumerate(layouts, 1):
        split = {key: value for key, value in split.items() if key != "gradient_accumulation_steps"}
        run = dstrain.train(job, OUT, split, {"train.stop_after_step": step % 5}, base=MOE, ranks=ranks)
        ours, theirs = (tensors_of(checkpoint_of(each, step)) for each in (run, expected))
        assert ours.keys() == theirs.keys()
        for name in ours:
            np.testing.assert_allclose(ours[name], theirs[name], rtol=0, atol=1e-5, err_msg=name)
    assert_matches(run, expected)
    sizes = [part.stat().st_size for part in checkpoint_of(run, 1).glob("part-*")]
    assert max(sizes) < 0.4 * sum(sizes), "one group wrote it all"


@pytest.mark.parametrize(
    ("kind", "options", "stage"),
    [
        ("OneBitAdam", {"freeze_step": 3}, 1),
        ("OneBitLamb", {"freeze_step": 3}, 2),
        ("ZeroOneAdam", {"var_freeze_step": 3, "local_step_scaler": 1, "local_step_clipper": 4}, 3),
    ],
)
def test_a_compressed_optimizer_resumes_exactly_and_sends_signs_between_groups(dstrain, kind, options, stage):
    job = BF16 | groups(2, stage, ep_size=2) | {"optimizer": {"type": kind, "params": options | {"lr": 1e-3}}}
    job |= {"train.max_steps": 10, "train.save_every": 7, "train_micro_batch_size_per_gpu": 3}
    base = {key: value for key, value in MOE.items() if not key.startswith("optimizer")}
    run = dstrain.train(job, base=base, ranks=4)
    assert_same_run(dstrain.train(job, rewind(dstrain, run, 7, "again"), base=base, ranks=4), run)
    # A rank's half of the 2-byte gradient is replaced by a sixteenth of that, or less.
    first, *_, last = run.series("comm_bytes")
    assert (first - last) / run.summary["parameters"] > 0.9


def test_a_replica_that_has_drifted_is_not_saved(dstrain):
    drift = {"debug.drift_step": 2, "debug.fault_rank": 3, "train.max_steps": 2}
    run = dstrain.attempt(FP32, groups(2, 3, optimizer="cpu"), drift, ranks=4)
    run.assert_error(1, "replicas have drifted apart", "rank 3 ", "rank 1 ")


def test_its_model_is_scored_on_any_number_of_ranks(dstrain):
    run = dstrain.train(SHORT, groups(2, 3), {"data.eval": "synthetic"}, base=TINY_GPT, ranks=4)
    scored = dstrain.run("eval", "--checkpoint", run.folder, ranks=3)
    assert scored.status == 0, scored.stderr
    assert float(scored.stdout.split('"loss":')[1].split(",")[0]) == pytest.approx(
        run.summary["eval"]["loss"]
    )
