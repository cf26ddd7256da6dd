"""The body of scripts/check_gpu. With --device cpu it rehearses itself at a small size."""

import argparse
import os
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import comparisons
import memory
import recovery
import signs
import timing
from outcomes import Check, require
from runner import REPO, Runner, Settings, execute
from workloads import MAIN_CONFIG, Data, job_for


def name_device(runner: Runner) -> str:
    return str(runner.train(comparisons.MODELS["squad"] | comparisons.FP32).summary["device_name"])


def run_doctest(runner: Runner, program: str) -> str:
    tally = execute([runner.build / "test" / program]).splitlines()[-3]
    return require("| 0 passed" not in tally, tally.removeprefix("[doctest] "))


def learn_from_too_high_a_scale(runner: Runner) -> str:
    job: Settings = {
        "train.max_steps": 120 if runner.on_gpu else 60,
        "fp16": {"enabled": True, "initial_scale_power": 24},
        "data_types.param_dtype": None,
    }
    summary = runner.train(job, config=REPO / "configs" / "quickstart.json").summary
    f1, skipped = summary["eval"]["f1"], summary["skipped_steps"]
    return require(f1 > 85 and 0 < skipped < 20, f"F1 {f1:.1f} after {skipped} skipped steps")


def start_main_job(runner: Runner, data: Data) -> str:
    job = job_for("bert", data, full_size=runner.on_gpu) | comparisons.NO_DROPOUT
    job |= {"train.max_steps": 3, "train.timeout_s": 120}
    eight, one = (runner.train(job, ranks, MAIN_CONFIG) for ranks in (8, 1))
    return comparisons.agreement(eight, one, 2**-6)


def run_smoke_matrix(runner: Runner) -> str:
    command = [runner.build / "dstrain", "matrix", "--config", REPO / "configs" / "smoke_matrix.json"]
    for setting in (f"train.device={runner.device}", f"matrix.junit={runner.scratch / 'matrix.xml'}"):
        command += ["--set", setting]
    began = time.monotonic()
    execute(command, timeout_s=400)
    seconds = time.monotonic() - began
    return require(seconds < 120 or not runner.on_gpu, f"it passed in {seconds:.0f} s")


def all_checks(runner: Runner, data: Data, json_file: Path | None) -> list[Check]:
    programs = {"kernels": "test_kernels_on_gpu", "ops": "test_ops"} if runner.on_gpu else {}
    return [
        *(Check(name, partial(run_doctest, runner, program)) for name, program in programs.items()),
        *comparisons.checks(runner),
        Check("squad/loss-scale", partial(learn_from_too_high_a_scale, runner)),
        *signs.checks(runner),
        *recovery.checks(runner),
        Check("matrix", partial(run_smoke_matrix, runner), alone=True),
        *memory.checks(runner),
        *timing.checks(runner, data, json_file),
        Check("main-job", partial(start_main_job, runner, data), alone=True),
    ]


def choose(checks: list[Check], wanted: list[str], unwanted: list[str]) -> list[Check]:
    for name in wanted + unwanted:
        if not any(check.answers_to(name) for check in checks):
            raise ValueError(f"no check is called {name}; --list shows the names")
    chosen = [
        check
        for check in checks
        if (not wanted or any(map(check.answers_to, wanted))) and not any(map(check.answers_to, unwanted))
    ]
    if not chosen:
        raise ValueError("--skip leaves no check to run")
    return chosen


def run(checks: list[Check]) -> list[str]:
    with ThreadPoolExecutor(min(4, 1 + len(os.sched_getaffinity(0)) // 4)) as pool:
        outcomes = list(pool.map(Check.attempt, [check for check in checks if not check.alone]))
    return outcomes + [check.attempt() for check in checks if check.alone]


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="scripts/check_gpu", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="run only the checks with these words")
    parser.add_argument("--skip", action="append", default=[], metavar="NAME")
    parser.add_argument("--list", action="store_true", help="print the chosen checks' names, and run none")
    parser.add_argument("--json", type=Path, help="write the timings here")
    parser.add_argument("--build", type=Path, required=True)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    Data.add_options(parser)
    return parser


def main() -> int:
    parser = make_parser()
    options = parser.parse_intermixed_args()
    if options.json and not options.json.parent.is_dir():
        parser.error(f"--json: there is no folder {options.json.parent}")
    data = Data.chosen_in(options)
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as scratch:
        runner = Runner(options.build, options.device, Path(scratch))
        try:
            checks = choose(all_checks(runner, data, options.json), options.names, options.skip)
        except ValueError as error:
            parser.error(str(error))
        if options.list:
            print(*(check.name for check in checks), sep="\n")
            return 0
        if Check("device", partial(name_device, runner)).attempt() != "ok":
            return 1
        outcomes = run(checks)
    counts = ", ".join(f"{outcomes.count(outcome)} {outcome}" for outcome in ("ok", "open", "FAILED"))
    print(f"{counts}, in {time.monotonic() - began:.0f} s")
    return 1 if "FAILED" in outcomes else 0


if __name__ == "__main__":
    sys.exit(main())
