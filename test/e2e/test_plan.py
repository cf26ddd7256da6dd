"""`dstrain plan` against what runs really hold and send, and training's use of it."""

import json
import re
import shlex

import pytest
from harness import BF16, FP16, FP32, TINY, TINY_GPT, layout
from saved import preload_faults

pytestmark = pytest.mark.usefixtures("ordinary_pages")

RECOMPUTED = {"activation_checkpointing.enabled": True}
SHORT = {"train.max_steps": 2, "debug.poison_buffers": False}
# 50 million parameters, and next to no arithmetic.
HEAVY = SHORT | {
    "model.layers": 16,
    "model.hidden": 512,
    "model.heads": 8,
    "model.ffn": 2048,
    "train_batch_size": 2,
}
# Activations that outweigh the process, in a model too narrow to take long.
LONG = SHORT | {
    "model.layers": 8,
    "model.hidden": 16,
    "model.ffn": 1024,
    "model.dropout": 0,
    "data.max_examples": 256,
    "train_batch_size": 256,
}
MOE = {"model.name": "moe-gpt-tiny", "model.moe.ep_size": 2, "model.moe.every": 1}


def offload(optimizer, param="none"):
    return {
        "zero_optimization.offload_optimizer": {"device": optimizer, "nvme_path": "."},
        "zero_optimization.offload_param": {"device": param, "nvme_path": "."},
    }


def plan(dstrain, settings, *arguments):
    run = dstrain.run("plan", "--json", *arguments, settings=settings)
    assert run.status == 0, run.stderr
    return json.loads(run.stdout)


def remedies_in(message):
    """The flags of each line of advice that needs no more ranks."""
    return [shlex.split(flags) for flags in re.findall(r"iB with (--set .*)", message)]


@pytest.mark.parametrize(
    ("settings", "ranks"),
    [
        (TINY | HEAVY | FP16 | layout(0, 2), 1),
        (TINY | HEAVY | FP16 | layout(3), 2),
        (TINY | HEAVY | BF16 | layout(3) | offload("nvme", "nvme"), 1),
        (TINY | HEAVY | FP32 | layout(1) | offload("cpu") | {"model.task": "mlm", "data.max_length": 16}, 1),
        (
            TINY
            | HEAVY
            | FP32
            | {"optimizer.type": "ZeroOneAdam", "debug.mimic_gpu": True, "model.layers": 6},
            2,
        ),
        (TINY_GPT | LONG | FP32 | {"data.max_length": 32}, 1),
        (
            TINY_GPT
            | LONG
            | MOE
            | BF16
            | RECOMPUTED
            | layout(2)
            | {"data.max_length": 64, "model.layers": 2},
            2,
        ),
    ],
    ids=[
        "stage-0",
        "stage-3",
        "nvme",
        "mlm-offload",
        "compressed-staged",
        "gpt-activations",
        "moe-recomputed",
    ],
)
def test_the_plan_is_within_a_tenth_of_the_peak(dstrain, settings, ranks):
    planned = plan(dstrain, settings, "--ranks", ranks)
    run = dstrain.train(base=settings, ranks=ranks if ranks > 1 else None)
    assert planned["host_bytes"] == pytest.approx(run.summary["peak_host_bytes"], rel=0.1)
    assert planned["device_bytes"] == run.summary["peak_device_bytes"] == 0
    assert run.series("comm_bytes") == [planned["comm_bytes"]] * 2
    saved = sum(part.stat().st_size for part in run.folder.glob("checkpoints/step-2/*.safetensors"))
    assert planned["checkpoint_bytes"] == pytest.approx(saved, rel=0.05)


@pytest.mark.parametrize(
    "settings",
    [
        TINY | FP16 | layout(3, 3) | {"model.layers": 4, "model.freeze": ["embeddings", "encoder.layer.0"]},
        TINY_GPT | MOE | FP16 | RECOMPUTED | layout(3, 2) | {"model.layers": 3},
    ],
    ids=["frozen", "experts"],
)
def test_traffic_is_exact_with_accumulation(dstrain, settings):
    run = dstrain.train(SHORT, base=settings, ranks=4)
    assert run.series("comm_bytes") == [plan(dstrain, settings, "--ranks", 4)["comm_bytes"]] * 2


def test_a_plan_needs_no_downloads_and_gives_the_zero_papers_figures(dstrain, repo):
    config = ("--config", repo / "configs" / "deepspeed_bsz24_config.json")
    planned = plan(dstrain, {}, *config, "--ranks", 8, "--device-memory", "11GB")
    count = planned["parameters"]
    assert count == 334_094_338  # Transformers' BertForQuestionAnswering, from bert-large-uncased.
    assert any("30,522" in assumption for assumption in planned["assumptions"])
    assert planned["answer"].startswith("You do not need ZeRO")
    states = {
        option["name"]: sum(option["breakdown"][part] for part in ("weights", "gradients", "optimizer"))
        / count
        for option in planned["options"]
    }
    slots = 2 * (31_782_912 + 12_596_224) / count  # The embeddings and a layer, in fp16.
    expected = {
        "stage 0": 16,
        "stage 1": 4 + 12 / 8,
        "stage 2": 2 + 14 / 8 + slots,
        "stage 3": 14 / 8 + 2 * slots,
    }
    assert {name: states[name] for name in expected} == pytest.approx(expected, rel=1e-3)

    text = dstrain.run("plan", *config, "--ranks", 8, "--device-memory", "6GB").stdout
    assert "You need ZeRO. Pick stage 1" in text


def test_a_hundred_billion_parameters_on_thousands_of_ranks(dstrain):
    giant = BF16 | {
        "model": {"name": "gpt-1.3b", "layers": 128, "hidden": 8192, "heads": 64},
        "train_micro_batch_size_per_gpu": 1,
    }
    planned = plan(dstrain, giant, "--ranks", 4096, "--device-memory", "80GiB")
    assert planned["parameters"] > 100e9
    assert (planned["fits"], planned["pick"]["stage"]) == ("no", 3)
    alone = plan(dstrain, giant, "--device-memory", "11GB", "--host-memory", "64GB")
    assert alone["pick"] is None


def test_a_card_is_named_with_its_memory_and_abilities(dstrain):
    def on(*arguments, precision=FP16):
        return plan(dstrain, precision | {"train_micro_batch_size_per_gpu": 24}, *arguments)

    turing, ampere = on("--gpu", "RTX 2080 Ti"), on("--gpu", "A100-40GB")
    assert (turing["fits"], ampere["fits"]) == ("no", "yes")
    assert not any("FlashAttention" in assumption for assumption in turing["assumptions"])
    # Without FlashAttention each of 24 layers keeps the scores of 16 heads, for 24 samples of 384 tokens.
    assert turing["device_bytes"] - ampere["device_bytes"] > 16 * 24 * 384**2 * 4
    assert on("--gpu", "a100-40", "--device-memory", "8GB")["fits"] == "no"
    dstrain.run("plan", "--gpu", "t4", settings=BF16).assert_error(2, "Tesla T4", "fp16.enabled=true")
    dstrain.run("plan", "--gpu", "a100", settings=BF16).assert_error(2, "a100-40, ", "a100-80")
    dstrain.run("plan", "--gpu", "v100", settings=BF16).assert_error(2, "2080ti", "--device-memory")


def test_lora_is_told_to_recompute_before_it_gathers_its_base(dstrain):
    job = BF16 | {"model.name": "llama3-8b", "model.lora.r": 16, "data.train": "a.txt"}
    planned = plan(dstrain, job | {"train_micro_batch_size_per_gpu": 1}, "--ranks", 8, "--gpu", "4090")
    fits = {option["name"]: option["fits"] for option in planned["options"]}
    assert (fits["stage 2"], fits["stage 3"], planned["pick"]["name"]) == (
        "doubtful",
        "yes",
        "stage 0, recomputed",
    )


def test_a_size_without_a_unit_is_refused(dstrain):
    dstrain.run("plan", "--device-memory", "11", settings=TINY).assert_error(2, "--device-memory", "11GB")


def test_ranks_that_cannot_share_a_host_are_refused_with_a_change_that_fits(dstrain):
    settings = TINY | HEAVY | FP16
    alone = plan(dstrain, settings, "--ranks", 2)["host_bytes"]
    budget = int(1.4 * alone)  # Ample for one rank.
    dstrain.environment["DSTRAIN_HOST_MEMORY"] = str(budget)
    refused = dstrain.attempt(base=settings, ranks=2)
    refused.assert_error(2, "cannot fit", "2 ranks need", f"({budget} bytes) free")
    assert not (refused.folder / "metrics.jsonl").exists()
    (flags,) = remedies_in(refused.stderr)
    assert flags[1].startswith("zero_optimization.stage=")
    run = dstrain.train(base=settings, ranks=2, arguments=flags)
    assert "fit" not in run.stderr


def test_a_near_miss_only_warns(dstrain):
    dstrain.environment["DSTRAIN_HOST_MEMORY"] = str(plan(dstrain, TINY)["host_bytes"])
    assert "warning: the job may not fit" in dstrain.train(SHORT).stderr


def test_a_disk_too_small_for_the_checkpoints_draws_a_warning(dstrain):
    hoarding = {"train.max_steps": 2 * 10**9, "train.save_every": 1, "train.keep_every": 1}
    run = dstrain.train(hoarding, {"train.stop_after_step": 1})
    assert re.search(r"warning: train.output_dir needs up to [\d.]+ TiB", run.stderr)


def test_an_automatic_micro_batch_is_the_largest_that_fits(dstrain):
    settings = TINY_GPT | LONG | {"data.max_length": 16, "train.max_steps": 1}
    needs = {
        size: plan(dstrain, settings | {"train_micro_batch_size_per_gpu": size})["host_bytes"]
        for size in (64, 128)
    }
    dstrain.environment["DSTRAIN_HOST_MEMORY"] = str(needs[128])
    assert needs[64] < 0.9 * needs[128]
    automatic = settings | {"train_micro_batch_size_per_gpu": "auto"}
    assert plan(dstrain, automatic)["micro_batch"] == 64
    run = dstrain.train(base=automatic)
    resolved = json.loads((run.folder / "config.resolved.json").read_text())
    assert (resolved["train_micro_batch_size_per_gpu"], resolved["gradient_accumulation_steps"]) == (64, 4)
    assert run.summary["peak_host_bytes"] == pytest.approx(needs[64], rel=0.1)


def test_running_out_of_memory_gives_the_same_advice(dstrain):
    settings = TINY_GPT | LONG | {"data.max_length": 64, "model.layers": 16, "train.output_dir": "run"}
    command = shlex.join(dstrain.command_line([], settings, None))
    # Unlike a limit on all addresses, this one leaves out the gigabytes of CUDA's libraries.
    run = dstrain.finish(dstrain.start(["bash", "-c", f"ulimit -d 800000; {command}"]))
    run.assert_error(1, "the host is out of memory", "activation_checkpointing.enabled=true")
    assert any("train_micro_batch_size_per_gpu=128" in flags for flags in remedies_in(run.stderr))


def test_a_disk_that_one_rank_lacks_is_one_error(dstrain):
    (dstrain.folder / "disk0").mkdir()
    path = {"zero_optimization.offload_optimizer.nvme_path": "disk${OMPI_COMM_WORLD_RANK}"}
    run = dstrain.attempt(FP16, layout(3), offload("nvme"), path, ranks=2)
    run.assert_error(2, "rank 1 on", "offload_optimizer.nvme_path is disk1")
    assert "MPI_ABORT" not in run.stderr
    assert not list((dstrain.folder / "disk0").iterdir())


@pytest.mark.parametrize("blocks", [40, 200], ids=["masters", "moments"])
def test_a_disk_that_fills_on_one_rank_is_one_error(dstrain, blocks):
    settings = TINY | FP16 | layout(3) | offload("nvme") | {"model.hidden": 64, "train.output_dir": "run"}
    command = shlex.join(dstrain.command_line([], settings, None))
    launcher = dstrain.command_line([], {}, 2)[:-1]
    dstrain.environment["OMPI_MCA_btl"] = "self,tcp"  # Shared memory is a file too.
    dstrain.environment["OMPI_MCA_btl_tcp_if_include"] = "lo"
    limited = f"[ $OMPI_COMM_WORLD_RANK = 0 ] || ulimit -f {blocks}; exec {command}"
    run = dstrain.finish(dstrain.start([*launcher, "bash", "-c", limited]))
    run.assert_error(2, "rank 1 on", "could not grow")
    assert "MPI_ABORT" not in run.stderr
    assert not list(dstrain.folder.glob("dstrain-*"))


def test_a_disk_that_cannot_hold_the_result_is_refused_before_training(dstrain):
    job = TINY | {"train.max_steps": 3, "train.save_every": 1}
    planned = plan(dstrain, job)
    needed = planned["checkpoint_bytes"] + 4 * planned["parameters"]
    preload_faults(dstrain, DISK_FREE_BYTES=needed - 2**15)
    refused = dstrain.attempt(job)
    refused.assert_error(2, "could not be saved", "its model and one checkpoint")
    assert "training:" not in refused.stdout
    preload_faults(dstrain, DISK_FREE_BYTES=needed + 2**15)
    assert "keep fewer checkpoints" in dstrain.train(job).stderr
