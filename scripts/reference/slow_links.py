"""Measures dstrain over capped links between network namespaces, with scripts/netns. Prints Markdown.

  compression   fp16 Adam beside the three compressed optimizers: step times and bytes
  diloco        the share of the time that plain training and DiLoCo spend computing
  prediction    the step times that `dstrain plan --link-speed` predicts, beside real ones
  overlap       when one step's reductions ran, beside its backward pass

Each takes a few minutes at most, nearly all of it waiting for the links. It needs no data and no packages.
"""

import argparse
import json
import os
import re
import shutil
import statistics
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Settings = dict[str, Any]

REPO = Path(__file__).resolve().parents[2]
COMPRESSED = ("OneBitAdam", "ZeroOneAdam", "OneBitLamb")
JOB: Settings = {
    "model.name": "gpt-tiny",
    "model.layers": 4,
    "model.hidden": 192,
    "model.heads": 3,
    "model.dropout": 0,
    "data.train": "synthetic",
    "data.eval": False,
    "data.max_length": 32,
    "train.device": "cpu",
    "train.save_every": 0,
    "gradient_accumulation_steps": 1,
    "steps_per_print": 10**6,
    "fp16": {"enabled": True, "initial_scale_power": 8},
    "scheduler.type": "Constant",
    "optimizer": {"type": "Adam", "params": {"lr": 1e-4}},
}


@dataclass(frozen=True)
class Links:
    hosts: int
    rate: str
    ranks_per_host: int = 1

    @property
    def ranks(self) -> int:
        return self.hosts * self.ranks_per_host


@dataclass(frozen=True)
class Run:
    steps: list[Settings]
    log: str
    sent: int  # By the first host's interface, from launch to exit.

    def total(self, field: str, after: int = 0) -> float:
        return float(sum(step[field] for step in self.steps[after:]))


class Dstrain:
    def __init__(self, binary: Path, changes: list[str]) -> None:
        self._binary = binary
        self._changes = changes

    def train(self, settings: Settings, links: Links | None) -> Run:
        """On one rank, if there are no links."""
        with tempfile.TemporaryDirectory() as folder:
            counters = Path(folder, "counters.json")
            launcher: list[Any] = []
            if links:
                launcher = [REPO / "scripts" / "netns", "--hosts", links.hosts, "--rate", links.rate]
                launcher += ["--ranks-per-host", links.ranks_per_host, "--counters", counters, "--"]
            log = self._run([*launcher, self._binary], settings | {"train.output_dir": f"{folder}/run"})
            steps = list(map(json.loads, Path(folder, "run", "metrics.jsonl").read_text().splitlines()))
            if any(step["skipped"] for step in steps):
                raise SystemExit("a step overflowed and was skipped, so the figures would not be fair")
            return Run(steps, log, json.loads(counters.read_text())[0]["sent"] if links else 0)

    def predict(self, settings: Settings, links: Links, compute_ms: float) -> float:
        flags = ["--ranks", links.ranks, "--ranks-per-host", links.ranks_per_host]
        flags += ["--link-speed", links.rate, "--compute-ms", compute_ms]
        plan = json.loads(self._run([self._binary, "plan", "--json", *flags], settings))
        return float(plan["prediction"]["step_ms"])

    def _run(self, command: list[Any], settings: Settings) -> str:
        flags = [f"--set={key}={json.dumps(value)}" for key, value in (JOB | settings).items()]
        words = [*map(str, command), *flags, *(f"--set={change}" for change in self._changes)]
        done = subprocess.run(words, capture_output=True, text=True, check=False, stdin=subprocess.DEVNULL)
        if done.returncode != 0:
            raise SystemExit(done.stderr)
        return done.stdout


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_head(*titles: str) -> None:
    print_row(*titles)
    print("|---" * len(titles) + "|")


def optimizer(name: str, **params: int) -> Settings:
    return {"optimizer": {"type": name, "params": JOB["optimizer"]["params"] | params}}


def compare_compression(dstrain: Dstrain, links: Links, steps: int, only: list[str]) -> list[Settings]:
    """A run that ends at the freeze gives the bytes that the interface had counted by then."""
    freeze = steps // 5
    # 0/1 Adam's intervals are shortened with the run, so that it goes through all its phases.
    intervals = {"var_update_scaler": -(-freeze // 2), "local_step_scaler": freeze, "local_step_clipper": 4}
    params = {"Adam": {}, "ZeroOneAdam": {"var_freeze_step": freeze, **intervals}}
    print(f"{steps} steps on {links.hosts} hosts at {links.rate}. Means are of those after step {freeze}.\n")
    print_head("Optimizer", "ms a step", "Whole run, s", "Bytes a step, own count", "Bytes a step, interface")
    rows: list[Settings] = []
    for name in ("Adam", *(only or COMPRESSED)):
        job = optimizer(name, **params.get(name, {"freeze_step": freeze})) | {
            "train_micro_batch_size_per_gpu": 2
        }
        start, run = (dstrain.train(job | {"train.max_steps": count}, links) for count in (freeze, steps))
        row = {
            "step_ms": run.total("step_ms", after=freeze) / (steps - freeze),
            "run_s": run.total("step_ms") / 1000,
            "comm_bytes": run.total("comm_bytes", after=freeze) / (steps - freeze),
            "interface_bytes": (run.sent - start.sent) / (steps - freeze),
        }
        cells = [
            f"{value:,.{1 if key == 'run_s' else 0}f}" + (f" ({rows[0][key] / value:.1f}x)" if rows else "")
            for key, value in row.items()
        ]
        rows.append({"optimizer": name, **row})
        print_row(name, *cells)
    return rows


def compare_diloco(dstrain: Dstrain, links: Links, steps: int) -> list[Settings]:
    """The computing time is that of DiLoCo's steps with no exchange, on the same hosts with no cap."""
    job = {"train_micro_batch_size_per_gpu": 8, "train.max_steps": steps + 1}
    diloco = job | {"train.diloco.workers": links.hosts}
    uncapped = Links(links.hosts, "10gbit")
    apart = dstrain.train(diloco | {"train.max_steps": 41, "train.diloco.inner_steps": 10**6}, uncapped)
    compute_ms = statistics.median(step["step_ms"] for step in apart.steps[1:-1])
    print(f"{links.hosts} hosts at {links.rate}. A step computes for {compute_ms:.1f} ms.\n")
    print_head("Training", "ms a step", "Computing")
    rows = []
    for name, settings in {
        "Plain": job | {"train.max_steps": 7},
        "DiLoCo, one fragment and no delay": diloco | {"train.diloco.fragments": 1, "train.diloco.delay": 0},
        "DiLoCo": diloco,
    }.items():
        # The first step starts up, and the last exchanges everything.
        step_ms = statistics.mean(step["step_ms"] for step in dstrain.train(settings, links).steps[1:-1])
        rows.append({"training": name, "step_ms": step_ms, "computing": compute_ms / step_ms})
        print_row(name, f"{step_ms:,.1f}", f"{compute_ms / step_ms:.0%}")
    return rows


def check_predictions(dstrain: Dstrain, steps: int) -> list[Settings]:
    """The computing time comes from one rank, as a user would measure it."""
    slow, fast, four, shared = (
        Links(2, "50mbit"),
        Links(2, "200mbit"),
        Links(4, "50mbit"),
        Links(2, "50mbit", 2),
    )

    def stage(number: int, micro_batch: int = 16) -> Settings:
        return {"zero_optimization.stage": number, "train_micro_batch_size_per_gpu": micro_batch}

    accumulating = {"gradient_accumulation_steps": 4}
    experts = {"model.name": "moe-gpt-tiny", "model.moe.ep_size": 2}
    cases = [
        *((f"Stage {number}", stage(number), links) for links in (slow, fast) for number in range(4)),
        ("Stage 1, accumulation 4", stage(1, 4) | accumulating, fast),
        ("Stage 2, accumulation 4", stage(2, 4) | accumulating, fast),
        ("Stage 3, recomputed", stage(3) | {"activation_checkpointing.enabled": True}, fast),
        ("Experts, stage 2", stage(2) | experts, fast),
        ("1-bit Adam, compressing", stage(0, 4) | optimizer("OneBitAdam", freeze_step=1), Links(2, "20mbit")),
        *((f"Stage {number}", stage(number, 4), four) for number in (0, 3)),
        ("Stage 1", stage(1, 4), shared),
    ]
    print_head("Layout", "Hosts x ranks", "Link", "Computing, ms", "Predicted, ms", "Measured, ms", "Error")
    rows = []
    for name, layout, links in cases:
        job = layout | {"train.max_steps": steps}
        alone = job | ({"model.moe.ep_size": 1} if "model.moe.ep_size" in job else {})
        compute_ms, step_ms = (
            statistics.median(step["step_ms"] for step in run.steps[2:])
            for run in (dstrain.train(alone, None), dstrain.train(job, links))
        )
        predicted_ms = dstrain.predict(job, links, compute_ms)
        times = {"compute_ms": compute_ms, "predicted_ms": predicted_ms, "step_ms": step_ms}
        rows.append({"layout": name, **vars(links), **times})
        cells = (f"{ms:,.0f}" for ms in times.values())
        hosts = f"{links.hosts} x {links.ranks_per_host}"
        print_row(name, hosts, links.rate, *cells, f"{predicted_ms / step_ms - 1:+.0%}")
    return rows


def trace_overlap(dstrain: Dstrain, links: Links, steps: int) -> list[Settings]:
    """The step's last all-reduce ends its reduce phase, which ties the two logs' clocks together."""
    job = {"zero_optimization.stage": 2, "train_micro_batch_size_per_gpu": 32, "train.max_steps": steps + 1}
    job |= {"wall_clock_breakdown": True, "comms_logger.enabled": True, "comms_logger.verbose": True}
    run = dstrain.train(job, links)
    pattern = rf"^comm: step {steps} (\w+) sent [\d,]+ bytes in ([\d.]+) ms, from ([\d.]+) ms$"
    calls = [
        (kind, float(began), float(ms)) for kind, ms, began in re.findall(pattern, run.log, re.MULTILINE)
    ]
    step = run.steps[steps - 1]
    forward, backward = step["forward_ms"], step["backward_ms"]
    origin = sum(calls[-1][1:]) - step["reduce_ms"] - backward - forward
    spans = [("forward", 0, forward), ("backward", forward, backward)]
    spans += [(kind, began - origin, ms) for kind, began, ms in calls]

    length = max(began + ms for _, began, ms in spans)
    for name, began, ms in spans:
        bar = " " * max(0, round(60 * began / length)) + "#" * max(1, round(60 * ms / length))
        print(f"{name:15}{began:7.1f} to {began + ms:6.1f} ms  {bar}")
    reductions = [(began, ms) for name, began, ms in spans if name == "reduce_scatter"]
    hidden = sum(min(ms, max(0, forward + backward - began)) for began, ms in reductions)
    print(f"\n{hidden:.0f} of the reductions' {sum(ms for _, ms in reductions):.0f} ms ran during backward.")
    return [{"name": name, "from_ms": began, "ms": ms} for name, began, ms in spans]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("what", choices=["compression", "diloco", "prediction", "overlap"])
    parser.add_argument("only", nargs="*", metavar="OPTIMIZER", help="the compressed ones; default: all")
    parser.add_argument("--dstrain", type=os.path.abspath, default=REPO / "build" / "dstrain")
    parser.add_argument("--hosts", type=int, help="default: 4 for compression, else 2")
    parser.add_argument("--rate", help="default: 200mbit for overlap, else 20mbit")
    parser.add_argument(
        "--steps", type=int, help="of each run; default: 40 for compression, 240 for diloco, else 8"
    )
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="change the job")
    parser.add_argument("--json", type=Path, help="write the figures here too")
    options = parser.parse_args()
    if not shutil.which(options.dstrain):
        parser.error(f"there is no program {options.dstrain}; run scripts/build, or give --dstrain")
    if options.only and (options.what != "compression" or not set(options.only) <= set(COMPRESSED)):
        parser.error(f"only compression takes optimizers, which are {', '.join(COMPRESSED)}")
    if options.steps is not None and options.steps < 5:
        parser.error("--steps must be 5 or more")
    if options.hosts is not None and options.hosts < 2:
        parser.error("--hosts must be 2 or more")
    if options.what == "prediction" and (options.hosts or options.rate):
        parser.error("prediction goes through links of its own, and takes no --hosts or --rate")
    if options.json and not options.json.parent.is_dir():
        parser.error(f"--json: there is no folder {options.json.parent}")
    os.environ.setdefault("OMP_NUM_THREADS", "1")

    dstrain = Dstrain(options.dstrain, options.set)
    if options.what == "compression":
        links = Links(options.hosts or 4, options.rate or "20mbit")
        rows = compare_compression(dstrain, links, options.steps or 40, options.only)
    elif options.what == "diloco":
        rows = compare_diloco(
            dstrain, Links(options.hosts or 2, options.rate or "20mbit"), options.steps or 240
        )
    elif options.what == "prediction":
        rows = check_predictions(dstrain, options.steps or 8)
    else:
        rows = trace_overlap(
            dstrain, Links(options.hosts or 2, options.rate or "200mbit"), options.steps or 8
        )
    if options.json:
        options.json.write_text(json.dumps(rows, indent=2) + "\n")


if __name__ == "__main__":
    main()
