"""DeepSpeed's example config on SQuAD, on 8 ranks."""

import json
from functools import partial

from comparisons import FP16_ROUNDING, NO_DROPOUT, ON_CPU, agreement
from outcomes import Check, require
from runner import DRY, Runner, Settings
from workloads import MAIN_CONFIG, Data, job_for

RANKS = 8
STEPS: Settings = {"train.max_steps": 3, "train.timeout_s": 120}


def match_cpu(runner: Runner, data: Data) -> str:
    job = job_for("bert", data, full_size=False) | NO_DROPOUT | STEPS
    eight, on_cpu = runner.train(job, RANKS, MAIN_CONFIG), runner.train(job | ON_CPU, 1, MAIN_CONFIG)
    return agreement(eight, on_cpu, FP16_ROUNDING)


def match_one_rank(runner: Runner, data: Data) -> str:
    job = job_for("bert", data, full_size=runner.on_gpu) | NO_DROPOUT | STEPS | {"train.save_every": 0}
    eight, one = (runner.train(job, ranks, MAIN_CONFIG) for ranks in (RANKS, 1))
    return agreement(eight, one, 2**-6)


def run_dry(runner: Runner, data: Data) -> str:
    """BERT-large's arithmetic is too slow to simulate on 8 ranks, but its calls and its memory are not."""
    file = runner.scratch / "main_job_counts.json"
    job = job_for("bert", data, full_size=True) | STEPS | {"train.save_every": 0}
    run = runner.train(job, RANKS, MAIN_CONFIG, simulation=(*DRY, "--counts", str(file)))
    counts = json.loads(file.read_text())
    report = (
        f"{counts['nodes']} nodes and {counts['host_syncs']} waits of the host a step, "
        f"in {run.summary['peak_device_bytes'] / 1e9:.1f} GB"
    )
    return require(run.summary["skipped_steps"] == counts["host_syncs"] == 0, report)


def checks(runner: Runner, data: Data) -> list[Check]:
    actions = {"cpu": match_cpu, "ranks": match_one_rank} | ({"dry": run_dry} if runner.is_simulated else {})
    return [
        Check(f"main-job/{name}", partial(act, runner, data), alone=True) for name, act in actions.items()
    ]
