"""Running the same command again goes on as if nothing had happened, on any layout."""

import json
import os
import shutil

import numpy as np
import pytest
import torch
import transformers
from harness import (
    BF16,
    FP16,
    FP32,
    PLAIN_SGD,
    TINY,
    TINY_GPT,
    assert_matches,
    largest_difference,
    layout,
    write_repeated_question,
)
from reference import batches_of, load_quietly, windows_of
from saved import (
    OUT,
    assert_same_run,
    checkpoint_of,
    manifest_of,
    names_in,
    rewind,
    tensors_of,
    write_manifest,
)

SHORT = TINY | {"model.dropout": 0.1, "train.max_steps": 6, "data.max_examples": 77}
TINY_MOE = TINY_GPT | {"model.name": "moe-gpt-tiny", "model.moe.noisy_gate_policy": "Jitter"}
RESNET = {key: value for key, value in SHORT.items() if not key.startswith("model.")}
RESNET |= {"model.name": "resnet20", "train_batch_size": 4, "data.max_examples": 20}
MOMENTUM = PLAIN_SGD | {"optimizer.params.momentum": 0.9, "optimizer.params.dampening": 0.1}
IN_SMALL_PIECES = {"zero_optimization.sub_group_size": 2048}
TO_HOST = IN_SMALL_PIECES | {"zero_optimization.offload_optimizer.device": "cpu"}
TO_DISK = IN_SMALL_PIECES | {
    f"zero_optimization.offload_{what}": {"device": "nvme", "nvme_path": "."}
    for what in ("optimizer", "param")
}
AS_GPU = {"debug.mimic_gpu": True}


def optimizer(name, **params):
    return {"optimizer.type": name} | {f"optimizer.params.{key}": value for key, value in params.items()}


def until(step):
    return OUT | {"train.stop_after_step": step}


@pytest.mark.parametrize(
    ("job", "ranks"),
    [
        pytest.param(SHORT | FP16 | optimizer("AdamW") | layout(1, 2) | AS_GPU, 2, id="squad"),
        pytest.param(
            SHORT
            | {"model.task": "mlm", "data.max_length": 24}
            | BF16
            | optimizer("Lamb")
            | layout(2)
            | TO_HOST,
            None,
            id="mlm",
        ),
        pytest.param(TINY_GPT | BF16 | optimizer("Muon") | layout(3) | TO_DISK, 2, id="gpt"),
        pytest.param(TINY_MOE | FP16 | optimizer("Lion") | {"model.moe.ep_size": 2} | AS_GPU, 2, id="moe"),
        pytest.param(RESNET | MOMENTUM, None, id="resnet"),
        pytest.param(
            SHORT | optimizer("Adagrad") | {"model.freeze": ["embeddings", "encoder.layer.0.attention"]},
            None,
            id="frozen",
        ),
    ],
)
def test_on_the_same_layout_a_resumed_run_is_the_unbroken_one(dstrain, job, ranks):
    job = job | {"train.save_every": 3, "data.eval": "synthetic", "train.eval_every": 3}
    unbroken = dstrain.train(base=job, ranks=ranks)
    run = dstrain.train(rewind(dstrain, unbroken, 3, "out"), base=job, ranks=ranks)
    assert "resuming after step 3" in run.stdout
    assert not any(run.series("skipped"))
    assert_same_run(run, unbroken)
    assert run.summary["eval"] == unbroken.summary["eval"]


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        (optimizer("OneBitAdam", freeze_step=2), 4),
        (optimizer("OneBitLamb", freeze_step=2), 4),
        (
            optimizer(
                "ZeroOneAdam",
                var_freeze_step=3,
                var_update_scaler=1,
                local_step_scaler=1,
                local_step_clipper=2,
            ),
            6,
        ),
    ],
    ids=["OneBitAdam", "OneBitLamb", "ZeroOneAdam"],
)
def test_a_compressed_optimizer_resumes_at_every_step_across_its_freeze(dstrain, options, steps):
    job = SHORT | BF16 | options | {"train.max_steps": steps}
    unbroken = dstrain.train(job, ranks=2)
    assert unbroken.series("comm_bytes")[-1] < unbroken.series("comm_bytes")[0] / 4
    for step in range(1, steps + 1):
        run = dstrain.train(job, until(step), ranks=2)
        assert "error buffers" not in run.stdout
    assert_same_run(run, unbroken)
    if options["optimizer.type"] == "OneBitLamb":
        elsewhere = dstrain.train(job, rewind(dstrain, run, 3, "elsewhere"), ranks=3)
        assert elsewhere.stdout.count("error buffers start from zero") == 1
        assert largest_difference(elsewhere, unbroken) > 0
        # The trust ratios differ manyfold between tensors. Each must have come along.
        before = tensors_of(checkpoint_of(run, 3))
        for name in (name for name in unbroken.weights if name.endswith("weight")):
            ours, theirs = (np.linalg.norm(r.weights[name] - before[name]) for r in (elsewhere, unbroken))
            assert 1 / 1.5 < ours / theirs < 1.5, name


def test_a_run_moves_between_rank_counts_stages_offload_and_ep_sizes(dstrain):
    job = TINY_MOE | FP32 | MOMENTUM | {"train_batch_size": 12, "train_micro_batch_size_per_gpu": 1}
    job |= {"train.max_steps": 8, "debug.log_samples": True, "data.max_length": 8}
    unbroken = dstrain.train(base=job)
    dstrain.train(until(2), {"zero_optimization.stage": 3, "model.moe.ep_size": 2}, base=job, ranks=4)
    shutil.copytree(dstrain.folder / "out", dstrain.folder / "halved")
    dstrain.train(until(4), {"zero_optimization.stage": 1}, base=job, ranks=3)
    moved = dstrain.train(OUT, {"zero_optimization.stage": 2}, TO_HOST, base=job)
    halved = dstrain.train({"train.output_dir": "halved"}, base=job, ranks=2)
    expected = tensors_of(checkpoint_of(unbroken, 8))
    for run in (moved, halved):
        assert_matches(run, unbroken)
        assert largest_difference(run, unbroken) < 1e-6
        for key, values in tensors_of(checkpoint_of(run, 8)).items():
            np.testing.assert_allclose(values, expected[key], atol=1e-5, err_msg=key)
        assert run.series("sample_numbers") == unbroken.series("sample_numbers")
        epoch = [sample for step in run.series("sample_numbers")[:7] for sample in step]
        assert sorted(epoch) == list(range(77))


def test_a_batch_size_that_was_derived_from_the_ranks_stays(dstrain):
    job = {key: value for key, value in SHORT.items() if key != "train_batch_size"} | PLAIN_SGD
    job |= {"train_micro_batch_size_per_gpu": 4, "gradient_accumulation_steps": 1}
    dstrain.train(until(3), base=job, ranks=2)
    assert dstrain.train(OUT, base=job).series("samples") == [8, 16, 24, 32, 40, 48]


def test_the_schedule_goes_on_from_warm_up_and_from_decay(dstrain):
    job = SHORT | PLAIN_SGD | {"train.max_steps": 12, "debug.overflow_steps": [2]}
    job |= {
        "scheduler.type": "WarmupDecayLR",
        "scheduler.params": {"warmup_num_steps": 5, "total_num_steps": 12},
    }
    unbroken = dstrain.train(job)
    assert 3 < np.argmax(unbroken.series("lr")) < 8
    stopped = dstrain.train(job, until(3))
    assert (stopped.summary["status"], stopped.summary["steps"]) == ("stopped", 3)
    assert not (stopped.folder / "model").exists()
    assert dstrain.train(job, until(3)).series("step") == [1, 2, 3]
    dstrain.train(job, until(9))
    assert_same_run(dstrain.train(job, OUT), unbroken)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_updates_too_small_for_16_bits_and_the_loss_scaler_survive(dstrain, dtype):
    scaler = {"fp16.loss_scale_window": 2, "fp16.hysteresis": 2, "debug.overflow_steps": [3, 4]}
    job = SHORT | (FP16 | scaler if dtype == torch.float16 else BF16)
    job |= {"optimizer.params.lr": 1e-6, "train.max_steps": 9, "train.save_every": 3, "train.keep_last": 3}
    unbroken = dstrain.train(job)
    masters = torch.tensor(tensors_of(checkpoint_of(unbroken, 3))["bert.embeddings.LayerNorm.weight"])
    assert (masters != 1).any()
    assert (masters.to(dtype) == 1).all()
    if dtype == torch.float16:
        # One overflow is forgiven before step 3's checkpoint, and step 6's is two clean steps into a window.
        assert unbroken.series("loss_scale") == [1024] * 4 + [512] * 3 + [1024] * 2
        assert_same_run(dstrain.train(job, rewind(dstrain, unbroken, 6, "later")), unbroken)
    assert_same_run(dstrain.train(job, rewind(dstrain, unbroken, 3, "out")), unbroken)


def test_a_tied_output_layer_stays_one_tensor_through_resume_and_export(dstrain):
    text = "to be or not to be, that is the question. " * 8
    (dstrain.folder / "text.txt").write_text(text)
    unbroken = dstrain.train(PLAIN_SGD, base=TINY_GPT)
    dstrain.train(PLAIN_SGD, FP32, layout(3), until(3), base=TINY_GPT, ranks=2)
    run = dstrain.train(PLAIN_SGD, FP32, layout(3), OUT, base=TINY_GPT, ranks=2)
    assert_matches(run, unbroken)
    assert largest_difference(run, unbroken) < 1e-6
    assert [key for key in tensors_of(checkpoint_of(run, 3)) if "wte" in key or "lm_head" in key] == [
        "transformer.wte.weight"
    ]

    assert dstrain.run("export", checkpoint_of(run, 3), "exported").status == 0
    model = load_quietly(transformers.AutoModelForCausalLM, dstrain.folder / "exported")
    assert model.lm_head.weight is model.transformer.wte.weight
    tokenizer = transformers.AutoTokenizer.from_pretrained(dstrain.folder / "exported")
    windows = [torch.tensor([window]) for window in windows_of(tokenizer(text).input_ids, 16)]
    with torch.no_grad():
        losses = [model(ids, labels=ids).loss.item() for ids in windows]
    asked = {"data.train": "text.txt", "data.eval": "text.txt", "data.max_length": 16, "train.device": "cpu"}
    asked |= {"data.tokenizer": "exported", "model.name": "gpt"}
    score = json.loads(dstrain.run("eval", "--checkpoint", checkpoint_of(run, 3), settings=asked).stdout)
    assert score["loss"] == pytest.approx(
        np.average(losses, weights=[ids.numel() - 1 for ids in windows]), 1e-6
    )


def test_resuming_does_not_walk_through_the_data(dstrain, build_dir):
    # So much as counting to this sample would outlast the test's time limit.
    far = 1_999_999_998
    job = SHORT | {"train.max_steps": far + 2, "train_batch_size": 500, "data.max_examples": 500}
    job |= {"debug.log_samples": True, "model.layers": 1}
    first = dstrain.train(job, until(1))
    checkpoint = checkpoint_of(first, 1).rename(checkpoint_of(first, far))
    manifest = manifest_of(checkpoint)
    manifest["state"] |= {"step": far, "updates": far, "samples": far * 500}
    write_manifest(checkpoint, manifest)
    run = dstrain.train(job, OUT)
    assert run.series("step") == [1, far + 1, far + 2]
    assert run.series("samples")[-1] == 10**12
    orders = run.series("sample_numbers")
    assert orders[0] == batches_of(build_dir, 500, 500, 1)[0] != orders[1] != orders[2]
    assert sorted(orders[2]) == list(range(500))


def test_the_logged_accuracy_is_that_of_the_checkpoint_on_one_rank(dstrain):
    job = (
        RESNET
        | BF16
        | layout(1)
        | {"data.eval": "synthetic", "data.max_examples": 60, "train_batch_size": 12}
    )
    run = dstrain.train(until(4), {"train.eval_every": 4}, base=job, ranks=2)
    assert tensors_of(checkpoint_of(run, 4))["bn1.running_mean"].all()
    assert (
        json.loads(dstrain.run("eval", "--checkpoint", checkpoint_of(run, 4)).stdout) == run.lines[-1]["eval"]
    )


def test_a_finished_run_can_be_lengthened_if_it_has_a_checkpoint(dstrain):
    unbroken = dstrain.train(SHORT)
    dstrain.train(SHORT, OUT, {"train.max_steps": 3})
    assert_same_run(dstrain.train(SHORT, OUT), unbroken)
    shutil.rmtree(dstrain.folder / "out" / "checkpoints")
    assert "this run is complete" in dstrain.train(SHORT, OUT).stdout
    longer = dstrain.attempt(SHORT, OUT, {"train.max_steps": 7})
    longer.assert_error(2, "no checkpoint to lengthen it from", "out/model")
    assert longer.summary["status"] == "complete"


def test_another_config_or_other_data_is_refused_with_the_difference(dstrain):
    job = write_repeated_question(dstrain.folder / "data", 3) | until(2)
    run = dstrain.train(job)
    saved = run.folder / "config.resolved.json"
    edited = json.loads(saved.read_text())
    edited["train"] |= {"seed": 7, "stop_after_step": 0}
    saved.write_text(json.dumps(edited))
    dstrain.run("--config", saved).assert_error(2, "train.seed was 42 and is now 7")
    job["data.train"].write_text(job["data.train"].read_text().replace("who sat", "who saw"))
    dstrain.attempt(job, until(0)).assert_error(2, "data.train", "has changed")
    assert names_in(run) == ["step-2"]
    assert names_in(dstrain.train(job, until(1), {"train.resume": "overwrite"})) == ["step-1"]


def test_a_run_resumes_after_its_data_has_moved_and_its_first_weights_are_gone(dstrain):
    data = write_repeated_question(dstrain.folder / "data", 24) | {"train.max_steps": 4}
    start = dstrain.train(data).folder / "model"
    job = {key: value for key, value in data.items() if key != "data.tokenizer"} | {"model.pretrained": start}
    unbroken = dstrain.train(job)
    dstrain.train(job, until(2))
    shutil.rmtree(start)
    moved = {"data.train": job["data.train"].rename(dstrain.folder / "moved.json")}
    dstrain.attempt(job, moved, OUT, {"model.pretrained": "other"}).assert_error(2, "model.pretrained was")
    run = dstrain.train(job, moved, OUT)
    assert "resuming after step 2" in run.stdout
    assert_same_run(run, unbroken)


def test_a_gpt_resumes_with_its_checkpoints_tokenizer(dstrain):
    start = dstrain.train(base=TINY_GPT).folder / "model"
    (dstrain.folder / "text.txt").write_text("Once upon a time. " * 200)
    job = TINY_GPT | {"model.pretrained": start, "data.train": "text.txt"}
    unbroken = dstrain.train(base=job)
    dstrain.train(until(2), base=job)
    shutil.rmtree(start)
    assert_same_run(dstrain.train(OUT, base=job), unbroken)


def test_lost_checkpoints_are_no_reason_to_start_over_and_a_lost_model_is_written_again(dstrain):
    unbroken = dstrain.train(SHORT)
    stopped = dstrain.train(SHORT, until(3))
    shutil.rmtree(stopped.folder / "checkpoints")
    refused = dstrain.attempt(SHORT, OUT)
    refused.assert_error(2, "saved after step 3", "out/checkpoints")
    assert (refused.series("step"), refused.summary["status"]) == ([1, 2, 3], "stopped")

    (stopped.folder / "summary.json").unlink()  # As if it had been killed.
    dstrain.attempt(SHORT, OUT).assert_error(2, "was saved, but its checkpoints are gone")
    again = dstrain.attempt(SHORT, OUT, {"train.resume": "overwrite", "debug.error_step": 2})
    assert again.series("step") == [1]
    assert "starts again at step 1" in dstrain.train(SHORT, OUT).stderr

    os.truncate(stopped.folder / "model" / "model.safetensors", 20_000)
    rewritten = dstrain.train(SHORT, OUT)
    assert "cannot be read" in rewritten.stderr
    assert_same_run(rewritten, unbroken)
    assert (stopped.folder / "model" / "model.safetensors.~1~").stat().st_size == 20_000
    shutil.rmtree(stopped.folder / "model")
    restored = dstrain.train(SHORT, OUT)
    assert "resuming after step 6" in restored.stdout
    assert_same_run(restored, unbroken)

    model = restored.folder / "model"
    resaved = load_quietly(transformers.AutoModelForQuestionAnswering, unbroken.folder / "model")
    (model / "model.safetensors").unlink()
    resaved.save_pretrained(model, max_shard_size="20KB")
    complete = dstrain.train(SHORT, OUT)
    assert "this run is complete" in complete.stdout
    assert "cannot be read" not in complete.stderr
    assert (model / "model.safetensors.index.json").exists()


def test_a_folder_above_the_weights_is_answered_with_the_one_to_name(dstrain):
    dstrain.train(SHORT, until(3))
    newest = "such as out/checkpoints/step-3"
    scored = TINY | {"data.eval": "synthetic"}
    dstrain.run("eval", "--checkpoint", "out/checkpoints/", settings=scored).assert_error(2, newest)
    dstrain.run("export", "out/checkpoints", "exported").assert_error(2, newest)
    dstrain.attempt(SHORT, {"train.init_from": "out/checkpoints"}).assert_error(2, newest)
    dstrain.attempt(SHORT, {"model.pretrained": "out"}).assert_error(2, newest)
    wider = {"train.init_from": "out", "model.hidden": 64}
    dstrain.attempt(SHORT, wider).assert_error(2, "hidden 32", "remove train.init_from")
    dstrain.train(SHORT, OUT)
    dstrain.attempt(SHORT, {"model.pretrained": "out"}).assert_error(2, "name its model, out/model")


def test_init_from_carries_weights_and_optimizer_state_into_a_new_run(dstrain):
    # All batches are alike and the rate is constant, so the second phase must do what the first would have.
    job = write_repeated_question(dstrain.folder / "data", 24) | {"train.save_every": 3, "train.max_steps": 6}
    whole = dstrain.train(job)
    phase_two = job | {"train.init_from": checkpoint_of(whole, 3), "train.max_steps": 3}
    assert dstrain.train(phase_two, until(1)).series("loss") == whole.series("loss")[3:4]
    shutil.rmtree(checkpoint_of(whole, 3))
    run = dstrain.train(phase_two, OUT)
    assert run.series("step") == [1, 2, 3]
    assert largest_difference(run, whole) == 0

    other = dstrain.train(
        job, optimizer("Muon", lr=0), {"train.init_from": whole.folder, "train.max_steps": 1}
    )
    assert "gives only its weights" in other.stderr
    assert largest_difference(other, whole) == 0
    dstrain.attempt(job, {"train.init_from": whole.folder / "model"}).assert_error(2, "model.pretrained")
    own = {"train.init_from": checkpoint_of(run, 3), "train.resume": "overwrite"}
    dstrain.attempt(phase_two, OUT, own).assert_error(2, "would replace")
