"""`dstrain plan` on hybrid sharding and DiLoCo, against real runs and hand arithmetic."""

import json
import shlex

import pytest
from harness import BF16, FP16, FP32, TINY, TINY_GPT, layout
from test_plan import HEAVY, MOE, offload, plan

GROUPS_OF_2 = {"zero_optimization.mics_shard_size": 2}
DILOCO = {"train.diloco.workers": 2, "train.diloco.inner_steps": 4, "train.diloco.fragments": 2}
SIGNS = {"optimizer.type": "OneBitAdam", "optimizer.params.freeze_step": 2}
LARGE = BF16 | layout(3, 4) | {"model.name": "gpt-1.3b", "train_micro_batch_size_per_gpu": 2}
LARGE |= {"train.max_steps": 10_000}
CLUSTER = ("--ranks", 32, "--gpu", "a100-40")


def saved_bytes(run):
    last = run.folder / "checkpoints" / f"step-{run.summary['steps']}"
    return sum(part.stat().st_size for part in last.glob("*.safetensors"))


@pytest.mark.parametrize(
    "settings",
    [
        TINY_GPT | MOE | BF16 | layout(3, 2) | GROUPS_OF_2,
        TINY | FP16 | layout(2, 2) | GROUPS_OF_2 | SIGNS,
        TINY_GPT | MOE | BF16 | layout(2) | DILOCO,
        TINY | FP32 | layout(0) | DILOCO | {"train.diloco.bits": 8, "train.diloco.delay": 0},
    ],
    ids=["hybrid", "hybrid-signs", "diloco", "diloco-replicas"],
)
def test_a_round_sends_and_saves_what_was_planned(dstrain, settings):
    settings = settings | {"train.max_steps": 9, "model.hidden": 64}
    planned = plan(dstrain, settings, "--ranks", 4)
    run = dstrain.train(base=settings, ranks=4)
    # The plan's mean is rounded to whole bytes.
    assert sum(run.series("comm_bytes")[4:8]) / 4 == pytest.approx(planned["comm_bytes"], abs=0.5)
    assert planned["checkpoint_bytes"] == pytest.approx(saved_bytes(run), rel=0.05)


@pytest.mark.usefixtures("ordinary_pages")
@pytest.mark.parametrize(
    ("settings", "ranks"),
    [
        (layout(2) | GROUPS_OF_2 | {"train_batch_size": 4, "debug.mimic_gpu": True}, 4),
        (layout(1) | offload("cpu") | DILOCO | {"train.diloco.bits": 32}, 2),
    ],
    ids=["hybrid", "diloco"],
)
def test_the_plan_is_within_a_tenth_of_the_peak(dstrain, settings, ranks):
    settings = TINY | HEAVY | FP16 | {"model.layers": 6} | settings
    planned = plan(dstrain, settings, "--ranks", ranks)["host_bytes"]
    assert planned == pytest.approx(
        dstrain.train(base=settings, ranks=ranks).summary["peak_host_bytes"], rel=0.1
    )


def test_what_crosses_between_hosts_is_as_the_manual_says(dstrain):
    planned = plan(dstrain, LARGE, *CLUSTER, "--link-speed", "10Gbit")
    rows = {row["name"].partition(" at ")[0]: row for row in planned["layouts"]["options"]}
    crossing = {name: row["between_hosts_bytes"] / (2 * planned["parameters"]) for name, row in rows.items()}
    # In 16-bit copies of the model. A ring of four hosts sends three quarters of one, twice.
    assert crossing["stage 3 in groups of 8"] == pytest.approx(2 * 3 / 4, rel=0.01)
    assert crossing["stage 2"] > 4 * 31 / 32
    assert crossing["OneBitAdam"] == pytest.approx(2 * 3 / 4 * (0.2 + 0.8 / 16), rel=0.02)
    assert crossing["DiLoCo with 4 workers"] == pytest.approx(2 * 3 / 4 * 4.125 / 16 / 80, rel=0.02)
    assert [name for name, row in rows.items() if not row["same_result"]] == [
        "OneBitAdam",
        "DiLoCo with 4 workers",
    ]


def test_another_algorithm_is_recommended_only_where_it_gains_much(dstrain):
    def compare(speed, more=None):
        return plan(dstrain, LARGE | (more or {}), *CLUSTER, "--link-speed", speed)["layouts"]

    slow, middling = compare("1Gbit"), compare("100Gbit")
    assert "train.diloco.workers=4" in slow["best"]["set"]
    assert "It is another algorithm" in slow["answer"]
    assert "zero_optimization.mics_shard_size=8" in slow["best_with_same_result"]["set"]
    assert 1.1 < middling["best"]["predicted_step_ms"] / middling["options"][-1]["predicted_step_ms"] < 1.5
    assert middling["best"]["same_result"]
    assert compare("1Gbit", {"train.max_steps": 500})["best"]["name"].startswith("OneBitAdam")
    assert "optimizer.type=Adam" in compare("1000GB/s", layout(0, 4) | SIGNS)["best"]["set"]


def test_every_layouts_flags_select_it(dstrain):
    job = TINY | FP16 | SIGNS | {"train.max_steps": 2000, "zero_optimization.mics_shard_size": 4}
    hosts = ("--ranks", 4, "--ranks-per-host", 2, "--link-speed", "1mbit")
    compared = plan(dstrain, job, *hosts)["layouts"]
    assert len(compared["options"]) >= 9
    for row in compared["options"]:
        chosen = dstrain.finish(
            dstrain.start(
                dstrain.command_line(["plan", "--json", *hosts], job, None)
                + [f"--set={flag}" for flag in row["set"]]
            )
        )
        again = json.loads(chosen.stdout)
        assert (again["comm_bytes"], again["breakdown"]["optimizer"]) == (
            row["comm_bytes"],
            row["breakdown"]["optimizer"],
        )
    last_line = dstrain.run("plan", *hosts, settings=job).stdout.splitlines()[-1]
    assert shlex.split(last_line)[1::2] == compared["best"]["set"]


def test_the_link_inside_a_host_decides_between_gathering_and_recomputing(dstrain):
    job = BF16 | {"model.name": "llama3-8b", "model.lora.r": 16, "data.train": "a.txt"}
    job |= {"train_micro_batch_size_per_gpu": 1}

    def best(*more):
        return plan(dstrain, job, "--ranks", 8, "--gpu", "4090", *more)["layouts"]["best"]["name"]

    assert (best(), best("--intra-host-speed", "8GB/s")) == ("stage 3", "stage 0, recomputed")
    dstrain.run("plan", "--ranks", 16, "--intra-host-speed", "1GB/s", settings=job).assert_error(
        2, "--link-speed"
    )


@pytest.mark.parametrize(("ranks", "per_host"), [(4, 1), (12, 6), (32, 8)])
def test_a_host_has_the_same_ranks_for_memory_as_for_speed(dstrain, ranks, per_host):
    arguments = ("--ranks", ranks, "--gpu", "h100", "--host-memory", "1TB", "--link-speed", "10Gbit")
    assumed, stated = (
        plan(dstrain, LARGE, *arguments, *more) for more in ((), ("--ranks-per-host", per_host))
    )
    assert assumed["prediction"] == stated["prediction"]
    assert assumed["layouts"]["hosts"] == ranks // per_host
    diloco = plan(dstrain, LARGE | {"train.diloco": {}}, *arguments)["layouts"]["options"]
    assert [row["name"] for row in diloco if not row["set"]] == [
        f"DiLoCo with {ranks // per_host} workers at stage 3"
    ]
    need = "a rank needs" if per_host == 1 else f"{per_host} ranks need"
    lines = dstrain.run("plan", *arguments, settings=LARGE).stdout.splitlines()
    assert [need in line for line in lines if "and the host has" in line] == [True]
