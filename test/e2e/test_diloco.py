"""DiLoCo against the formulas of docs/many-hosts.md, and through resumes, overflows and other layouts."""

import json

import numpy as np
import pytest
import torch
from cluster import across_hosts
from formulas import Subject
from harness import (
    BF16,
    FP16,
    FP32,
    PLAIN_SGD,
    TINY,
    TINY_GPT,
    assert_identical,
    assert_matches,
    largest_difference,
)
from saved import OUT, assert_same_run, checkpoint_of, manifest_of, rewind, signal_at, tensors_of
from test_hybrid import MODELS, MOE, groups

ADAMW = {"lr": 1e-3, "eps": 1e-6, "weight_decay": 0}


def diloco(workers, **options):
    return {f"train.diloco.{key}": value for key, value in (options | {"workers": workers}).items()}


STREAMING = {"inner_steps": 4, "fragments": 2, "delay": 2}


def quantised(x, bits):
    if bits == 32:
        return x
    largest = 2 ** (bits - 1) - 1
    blocks = torch.nn.functional.pad(x.flatten(), (0, -x.numel() % 128)).view(-1, 128)
    exact = blocks.abs().amax(1, keepdim=True) / (largest + 0.5)
    scale = ((exact.view(torch.int32) + 0xFFFF) & ~0xFFFF).view(torch.float32)
    levels = (blocks / scale).nan_to_num().round().clamp(-largest, largest)
    return (levels * scale).flatten()[: x.numel()].view_as(x)


class Outer:
    """One tensor's shared weights, which PyTorch's Nesterov SGD moves."""

    def __init__(self, shared, own, o):
        self.shared, self.own, self.bits = shared, own, o["bits"]
        self.sgd = torch.optim.SGD([shared], o["outer_lr"], o["outer_momentum"], nesterov=True)
        self.errors = [torch.zeros_like(shared) for _ in range(len(own) + 1)]
        self.mean = None

    def with_feedback(self, sender, x):
        sent = quantised(x + self.errors[sender], self.bits)
        self.errors[sender] += x - sent
        return sent

    def send(self):
        changes = [self.with_feedback(w, self.shared.data - own.data) for w, own in enumerate(self.own)]
        self.mean = self.with_feedback(-1, sum(changes) / len(changes))

    def apply(self, kept, plain_mean=False):
        if plain_mean:
            self.shared.data -= self.mean
        else:
            self.shared.grad = self.mean
            self.sgd.step()
        for own in self.own:
            own.data = kept * own.data + (1 - kept) * self.shared.data
        self.mean = None

    def after(self, step, first, o, is_last):
        def is_due(t):
            return t >= first and (t - first) % o["inner_steps"] == 0

        if is_last and self.mean is not None:
            self.apply(0.5)
        if is_last or is_due(step):
            self.send()
        if is_last:
            self.apply(0, plain_mean=not is_due(step))
        elif is_due(step - o["delay"]):
            self.apply(0.5 if o["delay"] else 0)


@pytest.fixture(scope="module")
def subject(shared_dstrain, build_dir):
    return Subject(shared_dstrain, build_dir)


@pytest.mark.parametrize(
    ("workers", "options", "steps", "split", "ranks"),
    [
        (2, {"inner_steps": 3, "fragments": 1, "delay": 0, "bits": 32}, 12, {}, 2),
        (3, STREAMING | {"bits": 32}, 13, groups(0, 3, optimizer="nvme"), 6),
        (2, STREAMING | {"bits": 4}, 12, {}, 6),
        (3, STREAMING | {"bits": 2, "delay": 3}, 12, {}, 3),
        (1, STREAMING | {"bits": 8, "delay": 0}, 9, {}, None),
        (2, STREAMING | {"bits": 16}, 7, {}, 2),
    ],
)
def test_the_outer_step_is_what_the_formulas_say(subject, workers, options, steps, split, ranks):
    o = options | {"outer_lr": 0.7, "outer_momentum": 0.9}
    run = subject.train(
        "AdamW", ADAMW, steps, {"gradient_clipping": 0.5}, diloco(workers, **o), split, ranks=ranks
    )

    shared, *models = (subject.model() for _ in range(workers + 1))
    optimizers = [torch.optim.AdamW(model.parameters(), **ADAMW) for model in models]
    outers = {
        name: Outer(p, [model.get_parameter(name) for model in models], o)
        for name, p in shared.named_parameters()
    }
    losses = []
    for step, batch in enumerate(subject.batches(steps), 1):
        losses.append(0)
        for model, optimizer, ids in zip(models, optimizers, batch.chunk(workers), strict=True):
            optimizer.zero_grad()
            loss = model(ids, labels=ids).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            losses[-1] += loss.item() / workers
        for name, outer in outers.items():
            # The layer is the largest unit, and so the first of two fragments.
            is_first_of_two = o["fragments"] == 2 and ".h.0." in name
            outer.after(step, o["inner_steps"] // (2 if is_first_of_two else 1), o, step == steps)

    np.testing.assert_allclose(run.series("loss"), losses, rtol=0, atol=1e-4)
    # A change within rounding of the middle between two levels may get either.
    assert max(subject.errors(run, shared).values()) < (1e-3 if o["bits"] >= 16 else 0.02)
    frozen = "transformer.h.0.attn.c_attn.bias"
    assert np.array_equal(run.weights[frozen], subject.model().get_parameter(frozen).numpy())


def test_one_worker_that_keeps_every_change_is_plain_training(dstrain):
    plain = diloco(1, inner_steps=1, fragments=1, delay=0, outer_lr=1, outer_momentum=0, bits=32)
    run, expected = dstrain.train(FP32, PLAIN_SGD, plain), dstrain.train(FP32, PLAIN_SGD)
    assert_matches(run, expected, 1e-6)
    assert largest_difference(run, expected) < 1e-7


def test_the_layout_inside_a_worker_does_not_change_the_answer(dstrain):
    job = FP32 | PLAIN_SGD | diloco(2, **STREAMING, bits=32) | {"train_micro_batch_size_per_gpu": 3}
    job |= {"train.max_steps": 7}
    expected = dstrain.train(job, base=MOE, ranks=2)
    for ranks, split in [(4, groups(0, 3, ep_size=2)), (8, groups(2, 2, ep_size=2, optimizer="cpu"))]:
        run = dstrain.train(job, split, base=MOE, ranks=ranks)
        assert_matches(run, expected)
        np.testing.assert_allclose(run.series("aux_loss"), expected.series("aux_loss"), rtol=1e-5)
        assert largest_difference(run, expected) < 1e-6


def test_evaluating_saving_and_a_slow_link_change_nothing_and_all_see_the_shared_weights(dstrain):
    job = BF16 | diloco(2, **STREAMING) | {"train.max_steps": 9, "data.eval": "synthetic"}
    expected = dstrain.train(job, {"debug.overlap": False}, base=TINY_GPT, ranks=2)
    watched = {"train.eval_every": 1, "train.save_every": 3, "train.keep_last": 0}
    late = {"debug.collective_delay_ms": 5, "debug.mimic_gpu": False}
    run = dstrain.train(job, watched, late, base=TINY_GPT, ranks=2)
    assert_identical(run, expected)
    scores = [line["eval"]["loss"] for line in run.lines if "eval" in line]
    # Fragments land after steps 4, 6 and 8, and all of them at the end.
    assert [step for step in range(2, 10) if scores[step - 1] != scores[step - 2]] == [4, 6, 8, 9]
    for source, score in [(checkpoint_of(run, 6), scores[5]), (run.folder / "best", min(scores))]:
        scored = dstrain.run("eval", "--checkpoint", source)
        assert json.loads(scored.stdout)["loss"] == pytest.approx(score, rel=1e-3), scored.stderr


ONE_BIT = {"optimizer.type": "ZeroOneAdam", "optimizer.params.var_freeze_step": 2}
ONE_BIT |= {"optimizer.params.local_step_scaler": 1}


@pytest.mark.parametrize(
    ("model", "settings", "ranks"),
    [
        ("bert", FP16 | {"debug.overflow_steps": [3], "debug.fault_rank": 1, "fp16.hysteresis": 1}, 2),
        ("moe", BF16 | groups(0, 3, 2, "nvme", "nvme"), 4),
        ("gpt", BF16 | ONE_BIT | {"debug.mimic_gpu": True}, 4),
        ("resnet", FP32 | {"train_batch_size": 4}, 2),
    ],
)
def test_a_resume_with_a_fragment_on_its_way_is_exact(dstrain, model, settings, ranks):
    job = settings | diloco(2, **STREAMING) | {"train.max_steps": 9, "train.save_every": 5}
    run = dstrain.train(job, base=MODELS[model], ranks=ranks)
    assert_same_run(
        dstrain.train(job, rewind(dstrain, run, 5, "again"), base=MODELS[model], ranks=ranks), run
    )


def test_a_run_outlives_the_loss_of_a_worker_and_takes_on_more(dstrain):
    job = FP32 | {"train.max_steps": 24, "train.keep_last": 0, "data.eval": "synthetic"}
    expected = dstrain.train(job, diloco(3, **STREAMING), base=TINY_GPT, ranks=3)
    stop = signal_at("step", 3, "SIGUSR1", rank=2)
    first = dstrain.attempt(job, OUT, diloco(3, **STREAMING), stop, base=TINY_GPT, ranks=3)
    assert first.status == 75, first.stderr
    stopped = first.summary["steps"]
    assert 3 <= stopped < 12
    for workers, ranks, until in [(2, 4, 13), (1, 1, 16), (4, 4, 0)]:
        more = diloco(workers, **STREAMING) | {"train.stop_after_step": until}
        run = dstrain.train(job, OUT, more, base=TINY_GPT, ranks=ranks)
        assert "DiLoCo goes on from" in run.stdout
    assert run.series("step") == list(range(1, 25))
    assert run.series("loss")[:stopped] == expected.series("loss")[:stopped]
    # The workers keep their own weights, which are well ahead of the shared ones.
    gain = expected.series("loss")[0] - expected.series("loss")[-1]
    np.testing.assert_allclose(run.series("loss"), expected.series("loss"), rtol=0, atol=0.1 * gain)
    assert run.summary["eval"]["loss"] == pytest.approx(expected.summary["eval"]["loss"], abs=0.1 * gain)


def test_another_layout_inside_the_workers_resumes_from_each_one_s_state(dstrain):
    job = FP32 | PLAIN_SGD | diloco(2, inner_steps=4, fragments=2, delay=0, bits=32) | {"train.max_steps": 9}
    job |= {"optimizer.params.momentum": 0.9}
    expected = dstrain.train(job, {"train.save_every": 5}, ranks=2)
    run = dstrain.train(job, rewind(dstrain, expected, 5, "again"), groups(0, 3), ranks=6)
    assert_matches(run, expected)
    assert largest_difference(run, expected) < 1e-6


def test_an_overflow_in_one_worker_harms_no_other(dstrain):
    job = (
        FP16 | diloco(2, inner_steps=8, fragments=1, delay=0) | {"fp16.hysteresis": 1, "train.save_every": 4}
    )
    job |= {"train.max_steps": 10, "train.keep_last": 0}
    clean = dstrain.train(job, ranks=2)
    run = dstrain.train(job, {"debug.overflow_steps": [2, 8], "debug.fault_rank": 1}, ranks=2)
    assert [line.get("skipping_workers") for line in run.lines] == [None, [1], *[None] * 5, [1], None, None]
    assert not any(run.series("skipped"))
    assert "step 2 skipped by worker 1 alone" in run.stdout
    ours, theirs = (checkpoint_of(each, 4) for each in (run, clean))
    assert [(w["updates"], w["loss_scale"]) for w in manifest_of(ours)["workers"]] == [(4, 1024), (3, 512)]
    files = [manifest_of(checkpoint)["files"] for checkpoint in (ours, theirs)]
    assert [
        files[0][f"part-0000{part}.safetensors"] == files[1][f"part-0000{part}.safetensors"]
        for part in (0, 1)
    ] == [True, False]
    assert all(np.isfinite(values).all() for values in tensors_of(checkpoint_of(run, 10)).values())


def test_a_worker_that_never_recovers_ends_the_run_with_a_diagnosis(dstrain):
    faults = {"debug.overflow_steps": list(range(3, 20)), "debug.fault_rank": 1}
    run = dstrain.attempt(BF16, diloco(2, **STREAMING), faults, ranks=2)
    run.assert_error(3, "training diverged at step 12", "has not been finite for 10 steps")


def test_running_statistics_are_the_mean_of_the_workers(dstrain):
    job = FP32 | PLAIN_SGD | {"optimizer.params.lr": 0, "train.max_steps": 2, "train_batch_size": 8}
    job["data.max_examples"] = 9  # So the last batch has fewer samples than there are workers.
    run, expected = (
        dstrain.train(job, more, base=MODELS["resnet"], ranks=2) for more in (diloco(2, **STREAMING), {})
    )
    assert any(name.endswith("running_var") for name in run.weights)
    assert largest_difference(run, expected) < 1e-5


def test_workers_send_four_bits_a_weight_in_a_round(dstrain):
    job = diloco(2, inner_steps=10) | {"train.max_steps": 21, "comms_logger.enabled": True}
    run = dstrain.train(job, base=TINY | {"model.hidden": 64}, ranks=2)
    sent = run.series("comm_bytes")[10:20]
    assert min(sent) < 200
    assert (sum(sent) - 10 * min(sent)) * 8 / run.summary["parameters"] == pytest.approx(4.125, rel=0.05)
    assert "all_to_all" in run.stdout


def test_each_host_is_a_worker_unless_the_config_says_otherwise(dstrain, repo):
    settings = TINY | OUT | {"train.diloco": STREAMING, "train.max_steps": 5}
    command = [*across_hosts(repo, 2, "--ranks-per-host", 2), *dstrain.command_line([], settings, None)]
    run = dstrain.finish(dstrain.start(command), dstrain.folder / "out")
    assert run.status == 0, run.stderr
    assert len(manifest_of(checkpoint_of(run, 5))["workers"]) == 2


def test_a_run_is_not_cut_short_before_its_final_exchange(dstrain):
    dstrain.train(OUT, diloco(1), {"train.stop_after_step": 5})
    dstrain.attempt(OUT, diloco(1), {"train.max_steps": 5}).assert_error(2, "train.max_steps was 20")
    assert dstrain.train(OUT, diloco(1), {"train.max_steps": 6}).summary["steps"] == 6


def test_a_run_with_diloco_is_not_the_same_one_without(dstrain):
    dstrain.train(OUT, {"train.stop_after_step": 2})
    dstrain.attempt(OUT, diloco(1)).assert_error(2, "train.diloco")
