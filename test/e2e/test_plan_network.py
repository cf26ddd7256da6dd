"""`dstrain plan` on compressed optimizers and link speeds, against real runs and hand arithmetic."""

import json
import shlex
import subprocess
import sys

import pytest
from cluster import across_hosts
from harness import BF16, FP16, TINY, TINY_GPT, layout
from test_plan import MOE, plan

LARGE = BF16 | {"model.name": "gpt2", "train_micro_batch_size_per_gpu": 8, "train.max_steps": 10_000}
GPUS = ("--device-memory", "80GiB", "--ranks", 16)


def optimizer(name, **params):
    return {"optimizer.type": name} | {f"optimizer.params.{key}": value for key, value in params.items()}


def test_zero_one_adams_traffic_is_exact_in_every_phase(dstrain):
    schedule = optimizer("ZeroOneAdam", var_freeze_step=9, var_update_scaler=2, local_step_scaler=2)
    settings = TINY_GPT | MOE | BF16 | layout(0, 2) | schedule | {"train.max_steps": 18}
    sent = dstrain.train(base=settings, ranks=4).series("comm_bytes")
    assert len(set(sent)) == 3  # Whole gradients, signs, and neither.
    planned = plan(dstrain, settings, "--ranks", 4)
    own = planned["compression"]["optimizers"][0]
    assert (own["optimizer"], own["configured"], own["pays"]) == ("ZeroOneAdam", True, None)
    phases = [(phase["steps"], phase["total_comm_bytes"]) for phase in own["phases"]]
    assert phases == [(2, sum(sent[:2])), (7, sum(sent[2:9])), (9, sum(sent[9:]))]
    assert own["whole_run"]["total_comm_bytes"] == sum(sent)
    assert planned["comm_bytes"] == own["comm_bytes"] == sorted(set(sent))[1]
    assert {option["stage"] for option in planned["options"]} == {0}


def test_the_flags_that_it_offers_select_the_run_that_it_planned(dstrain):
    params = {"lr": 1e-3, "betas": [0.8, 0.99], "weight_decay": 0.1, "max_coeff": 0.3}
    settings = TINY | FP16 | layout(2) | optimizer("Lamb", **params) | {"train.max_steps": 10}
    settings["train.output_dir"] = "run"
    planned = plan(dstrain, settings, "--ranks", 2, "--link-speed", "1mbit")["compression"]
    assert planned["answer"].startswith("Compression will pay: with OneBitLamb")
    flags = shlex.split(planned["answer"].splitlines()[1])
    process = dstrain.start(dstrain.command_line([], settings, 2) + flags)
    run = dstrain.finish(process, dstrain.folder / "run")
    assert run.status == 0, run.stderr
    warm_up, compressed = (phase["comm_bytes"] for phase in planned["optimizers"][0]["phases"])
    assert run.series("comm_bytes") == [warm_up] * 2 + [compressed] * 8
    resolved = json.loads((run.folder / "config.resolved.json").read_text())["optimizer"]["params"]
    assert resolved.items() >= (params | {"bias_correction": True}).items()


@pytest.mark.parametrize("name", ["Lamb", "Muon"])
def test_what_an_optimizer_sends_between_its_passes_is_counted(dstrain, name):
    settings = TINY_GPT | MOE | BF16 | layout(1) | optimizer(name) | {"train.max_steps": 1}
    run = dstrain.train(base=settings, ranks=2)
    assert run.series("comm_bytes") == [plan(dstrain, settings, "--ranks", 2)["comm_bytes"]]


def test_a_step_takes_its_computing_time_or_its_bytes_time_or_between(dstrain):
    def predict(speed, *more):
        return plan(dstrain, LARGE, *GPUS, "--link-speed", speed, "--compute-ms", 100, *more)

    slow, even, fast = predict("100mbit"), predict("40Gbit"), predict("1000GB/s")
    ring_ms = 1000 * 2 * 15 / 16 * 2 * slow["parameters"] / (0.93 * 12.5e6)
    assert slow["prediction"]["step_ms"] == pytest.approx(ring_ms, rel=0.01)
    assert fast["prediction"]["step_ms"] == pytest.approx(100, rel=0.01)
    # Backward hides the layers' gradients. The tied embedding's is complete only when backward ends.
    embedding_ms = ring_ms / 400 * (50_257 + 1024) * 768 / slow["parameters"]
    assert 100 + embedding_ms < even["prediction"]["step_ms"] < 100 + ring_ms / 400 - 30
    assert [run["pays"] for run in slow["compression"]["optimizers"]] == [True] * 3
    assert fast["compression"]["answer"].startswith("Compression will not pay")

    scaling = even["prediction"]["scaling"]
    assert [(row["ranks"], row["batch"]) for row in scaling] == [(2**k, 8 * 2**k) for k in range(3, 11)]
    efficiencies = [row["efficiency"] for row in scaling]
    assert efficiencies == sorted(efficiencies, reverse=True)
    assert efficiencies[1] == pytest.approx(100 / even["prediction"]["step_ms"])


def test_a_prediction_says_what_it_rests_on(dstrain):
    text = dstrain.run("plan", *GPUS, "--link-speed", "25GB/s", settings=LARGE).stdout
    assert "A prediction, for links of 200 Gbit/s" in text
    assert "an estimate from FLOPs" in text
    dstrain.run("plan", "--compute-ms", 5, settings=LARGE).assert_error(2, "needs --link-speed")


def test_compression_cannot_pay_where_stage_0_does_not_fit(dstrain):
    settings = LARGE | {"model.name": "gpt-1.3b", "train_micro_batch_size_per_gpu": 1}
    settings |= optimizer("OneBitAdam", freeze_step=100)
    planned = plan(dstrain, settings, "--device-memory", "16GiB", "--ranks", 16, "--link-speed", "1Gbit")
    assert planned["pick"] is None
    assert "an uncompressed optimizer with ZeRO" in planned["answer"]
    assert planned["compression"]["answer"].startswith("Compression cannot pay")


def test_the_interfaces_count_fifteen_times_fewer_bytes_once_compressing(dstrain, repo):
    """By the benchmark's own measure, on links too fast to wait for."""
    across_hosts(repo, 2)
    figures = dstrain.folder / "figures.json"
    script = [sys.executable, repo / "scripts" / "reference" / "slow_links.py", "compression", "OneBitAdam"]
    options = ["--dstrain", dstrain.binary, "--hosts=2", "--rate=1gbit", "--steps=8", "--json", figures]
    subprocess.run([*script, *options], env=dstrain.environment, check=True)
    adam, compressed = json.loads(figures.read_text())
    for field in ("comm_bytes", "interface_bytes"):
        assert adam[field] > 15 * compressed[field]
    for row in (adam, compressed):
        assert 1 < row["interface_bytes"] / row["comm_bytes"] < 1.15
