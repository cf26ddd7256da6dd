"""Trains a small GPT with dstrain and with real DeepSpeed, and prints how far they differ, as a table.

Both read the same config file, start from the same weights, and take the same batches on two CPU ranks. The
exit status is 1 if any case differs by more than its tolerance. Needs mpirun and test/requirements.txt.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file

Config = dict[str, Any]

STEPS = 50
LENGTH = 16
WINDOWS = 160
MPIRUN = ["mpirun", "--oversubscribe", "--bind-to", "none", "-np", "2"]
# Losses and weights are compared by their difference, rates and norms by their ratio.
TOLERANCES = {"loss": 1e-4, "lr": 1e-6, "grad_norm": 1e-4, "weights": 1e-5}

# An eps well above rounding errors, which Adam would magnify in weights whose true gradient is zero.
ADAMW: Config = {
    "type": "AdamW",
    "params": {"lr": 1e-3, "eps": 1e-5, "weight_decay": 0.1, "torch_adam": True},
}
COMMON = {
    "train_batch_size": 8,
    "train_micro_batch_size_per_gpu": 2,
    "gradient_clipping": 0.5,
    "optimizer": ADAMW,
    "zero_allow_untested_optimizer": True,
    "data_types": {"param_dtype": "fp32"},
}


def stage(number: int) -> Config:
    buckets = {"reduce_bucket_size": 1e5, "allgather_bucket_size": 1e5}
    return {"zero_optimization": {"stage": number, "stage3_param_persistence_threshold": 0} | buckets}


def optimizer(name: str, **params: float) -> Config:
    return stage(2) | {"optimizer": {"type": name, "params": params}}


def schedule(name: str, **params: float | str) -> Config:
    return stage(1) | {"scheduler": {"type": name, "params": params}}


CYCLE = {"cycle_min_lr": 1e-4, "cycle_max_lr": 1e-3, "cycle_first_step_size": 12}
CASES = {
    **{f"stage-{number}": stage(number) for number in range(4)},
    # Without Adam and clipping, which both hide a constant factor on the gradient.
    "sgd": optimizer("SGD", lr=0.01, momentum=0.9, weight_decay=0.1) | {"gradient_clipping": 0},
    "adagrad": optimizer("Adagrad", lr=0.003, eps=1e-5, weight_decay=0.1),
    "warmup-log": schedule("WarmupLR", warmup_min_lr=1e-4, warmup_num_steps=10),
    "warmup-of-1": schedule("WarmupLR", warmup_num_steps=1, warmup_type="linear"),
    "warmup-decay": schedule(
        "WarmupDecayLR", warmup_max_lr=1e-3, warmup_num_steps=10, warmup_type="linear", total_num_steps=45
    ),
    "warmup-cosine": schedule(
        "WarmupCosineLR", warmup_min_ratio=0.1, warmup_num_steps=10, cos_min_ratio=0.05, total_num_steps=45
    ),
    "one-cycle": schedule(
        "OneCycle",
        **CYCLE,
        cycle_second_step_size=20,
        decay_step_size=4,
        decay_lr_rate=0.5,
        decay_mom_rate=0.01,
    )
    | {"optimizer": {"type": "AdamW", "params": ADAMW["params"] | {"betas": [0.9, 0.99]}}},
    "one-cycle-stairs": schedule(
        "OneCycle", **CYCLE, cycle_first_stair_count=3, cycle_second_stair_count=5, cycle_momentum=False
    ),
    "range-test": schedule("LRRangeTest", lr_range_test_step_size=20, lr_range_test_step_rate=0.5),
    "range-test-stairs": schedule("LRRangeTest", lr_range_test_step_size=20, lr_range_test_staircase=True),
}


def run(command: list[str], folder: Path) -> None:
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    environment["OMPI_MCA_mpi_yield_when_idle"] = "1"
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    if done.returncode != 0:
        sys.exit(f"{' '.join(command)} failed:\n{done.stdout}{done.stderr}")


def write_job(binary: str, folder: Path) -> None:
    """Random weights in start/, a text that can be learnt, and job.json, which names them."""
    words = np.random.default_rng(0).choice(["the ", "cat ", "sat ", "on ", "a ", "mat. "], LENGTH * WINDOWS)
    (folder / "text.txt").write_text("".join(words)[: LENGTH * WINDOWS])
    data = {"max_length": LENGTH, "eval": False, "cache_dir": "cache"}
    untrained = {
        "model": {"name": "gpt-tiny", "hidden": 32, "max_positions": LENGTH, "dropout": 0},
        "data": data | {"train": "synthetic"},
        "train": {"max_steps": 1, "device": "cpu", "save_every": 0, "output_dir": "untrained"},
        "optimizer": {"params": {"lr": 0}},
    }
    (folder / "untrained.json").write_text(json.dumps(untrained))
    run([binary, "--config", "untrained.json"], folder)
    (folder / "untrained" / "model").rename(folder / "start")
    job = {
        "model": {"name": "gpt", "pretrained": "start", "dropout": 0},
        "data": data | {"train": "text.txt"},
        "train": {"max_steps": STEPS, "device": "cpu", "save_every": 0},
        "scheduler": {"type": "Constant"},
        "debug": {"log_samples": True},
    }
    (folder / "job.json").write_text(json.dumps(job))


def train_with_dstrain(binary: str, folder: Path, case: str) -> None:
    (folder / f"{case}.json").write_text(json.dumps(COMMON | CASES[case]))
    configs = ["--config", "job.json", "--config", f"{case}.json"]
    run([*MPIRUN, binary, *configs, "--set", f"train.output_dir={case}"], folder)


def differences(folder: Path) -> dict[str, float | None]:
    """The largest of each kind between the two runs in `folder`. None where DeepSpeed reports nothing."""
    ours, theirs = (
        [json.loads(line) for line in (folder / name).read_text().splitlines()]
        for name in ("metrics.jsonl", "deepspeed.jsonl")
    )
    found: dict[str, float | None] = {}
    for field in ("loss", "lr", "grad_norm"):
        mine, other = (np.array([step[field] for step in steps], dtype=float) for steps in (ours, theirs))
        scale = 1 if field == "loss" else np.maximum(np.abs(other), 1e-30)
        is_reported = any(step[field] is not None for step in theirs)
        found[field] = float(np.max(np.abs(mine - other) / scale)) if is_reported else None
    weights, expected = (
        load_file(folder / "model/model.safetensors"),
        load_file(folder / "deepspeed.safetensors"),
    )
    found["weights"] = float(
        np.max([np.abs(weights[name] - expected[name]).max() for name in weights | expected])
    )
    found["first_loss"], found["last_loss"] = theirs[0]["loss"], theirs[-1]["loss"]
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dstrain", default="build/dstrain", type=Path, help="the binary")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES), metavar="CASE")
    options = parser.parse_args()
    binary = str(options.dstrain.resolve())

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_job(binary, folder)
        for case in options.cases:
            train_with_dstrain(binary, folder, case)
        peer = Path(__file__).resolve().with_name("deepspeed_parity_rank.py")
        run([*MPIRUN, sys.executable, str(peer), str(LENGTH), *options.cases], folder)
        results = {case: differences(folder / case) for case in options.cases}

    print("| Case | DeepSpeed's loss | Loss | Rate | Gradient norm | Weights |\n|---|---|---|---|---|---|")
    failures = []
    for case, found in results.items():
        cells = ["" if (value := found[field]) is None else f"{value:.0e}" for field in TOLERANCES]
        print(f"| `{case}` | {found['first_loss']:.2f} to {found['last_loss']:.2f} | {' | '.join(cells)} |")
        failures += [
            f"{case}: {field}" for field, most in TOLERANCES.items() if not (found[field] or 0) <= most
        ]
    if failures:
        sys.exit("beyond the tolerance: " + ", ".join(failures))


if __name__ == "__main__":
    main()
