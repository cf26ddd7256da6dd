"""Status 0 means that there is a result that can be trusted."""

import re

import pytest
from harness import FP16, TINY, TINY_GPT
from safetensors.numpy import save_file
from saved import OUT, names_in

RESNET = {key: value for key, value in TINY.items() if not key.startswith("model.")}
RESNET |= {"model.name": "resnet20", "train_batch_size": 2}


@pytest.mark.parametrize(
    ("job", "tensor", "block", "ranks"),
    [
        (TINY, "bert.encoder.layer.1.intermediate.dense.weight", "bert.encoder.layer.1", 2),
        (TINY_GPT, "transformer.h.0.mlp.c_fc.weight", "transformer.h.0", None),
        (RESNET, "layer2.0.conv2.weight", "layer2.0", None),
    ],
    ids=["squad", "lm", "classify"],
)
def test_weights_whose_activations_overflow_are_not_scored(dstrain, job, tensor, block, ranks):
    job = job | FP16 | {"train.max_steps": 1, "data.max_examples": 8, "train.save_every": 0}
    start = dstrain.train(base=job)
    save_file(
        start.weights | {tensor: start.weights[tensor] * 2e6}, start.folder / "model" / "model.safetensors"
    )
    asked = job | {"data.eval": "synthetic"}
    run = dstrain.run("eval", "--checkpoint", start.folder / "model", settings=asked, ranks=ranks)
    run.assert_error(3, f"the output of {block} is not finite", "bf16")
    assert run.stdout == ""


@pytest.mark.parametrize("warms_up", [False, True])
def test_a_run_whose_weights_never_moved_has_no_model(dstrain, warms_up):
    job = FP16 | {"train.max_steps": 4, "fp16.initial_scale_power": 32}
    if warms_up:  # Its first two updates have a rate of 0.
        job |= {"fp16.initial_scale_power": 4, "debug.overflow_steps": [3, 4], "scheduler.type": "WarmupLR"}
    run = dstrain.attempt(job)
    run.assert_error(3, "the model is untrained", "initial_scale_power")
    assert run.summary["status"] == "diverged"
    assert not (run.folder / "model").exists()


@pytest.mark.parametrize(
    "end", [{"train.max_steps": 1}, {"train.max_steps": 8}, {"train.stop_after_step": 8}]
)
def test_a_loss_that_has_blown_up_is_no_result(dstrain, end):
    run = dstrain.attempt({"optimizer.params.lr": 3e5}, end)
    run.assert_error(3, "blown up", "lower the learning rate")
    assert None not in run.series("loss")
    assert run.summary["status"] == "diverged"
    assert not (run.folder / "model").exists()


def test_a_loss_that_dips_under_the_limit_has_not_recovered(dstrain):
    job = {"model.name": "gpt-tiny", "data.train": "synthetic", "data.eval": False, "data.max_length": 32}
    job |= {"train_batch_size": 4, "train.max_steps": 5, "train.device": "cpu", "optimizer.params.lr": 1}
    run = dstrain.attempt({"data_types.param_dtype": "fp32"}, base=job)
    run.assert_error(3, "blown up")
    losses = run.series("loss")
    assert min(losses[-2:]) < 10 * losses[0] < max(losses)


def test_the_last_checkpoint_before_a_blow_up_is_kept_across_a_resume(dstrain):
    # Its first two updates have a rate of 0, and the third blows the weights up.
    job = OUT | {
        "scheduler.type": "WarmupLR",
        "scheduler.params": {"warmup_num_steps": 2, "warmup_max_lr": 3e3},
    }
    job |= {"train.max_steps": 8, "train.save_every": 1, "train.keep_last": 1}
    assert dstrain.attempt(job, {"debug.error_step": 7}).status == 1
    run = dstrain.attempt(job)
    run.assert_error(3, "since step 4", "train.init_from=out/checkpoints/step-2")
    assert [name for name in names_in(run) if re.match("step-", name)] == ["step-2"]


def test_a_finished_run_whose_model_is_gone_is_not_called_complete(dstrain):
    job = OUT | {"train.max_steps": 1, "train.save_every": 0}
    (dstrain.train(job).folder / "model" / "model.safetensors").unlink()
    dstrain.attempt(job).assert_error(2, "model.safetensors is missing", "no checkpoint")
