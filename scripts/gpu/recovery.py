"""What keeps a run safe on a GPU: resuming, a short stall for a save, and an end when a rank stops."""

import signal
import tempfile
import time
from functools import partial
from pathlib import Path

from comparisons import (
    ADAM,
    BERT_LARGE,
    BF16,
    FP16,
    FP32,
    FP32_ADAPTIVE,
    MODELS,
    REPEATABLE,
    SPREAD,
    agreement,
    offload,
    split,
)
from outcomes import Check, CheckFailedError, require
from runner import Run, Runner, Settings
from signs import compressed

CASES: dict[str, tuple[Settings, int]] = {
    "squad": (FP16 | ADAM, 1),
    "mlm": (BF16 | compressed("ZeroOneAdam", 2), 2),
    "gpt": (BF16 | ADAM | split(3, 2) | offload("cpu"), 2),
    "moe": (FP16 | ADAM | SPREAD | split(2, 1), 4),
    "resnet": (FP16 | ADAM | {"train.max_steps": 8}, 1),
}


def in_two_launches(runner: Runner, first: tuple[Settings, int], second: tuple[Settings, int]) -> Run:
    with tempfile.TemporaryDirectory(dir=runner.scratch) as folder:
        runner.launch(Path(folder), first[0] | {"train.stop_after_step": 5}, first[1])
        return runner.launch(Path(folder), *second)


def resume(runner: Runner, model: str) -> str:
    settings, ranks = CASES[model]
    job = MODELS[model] | settings | REPEATABLE
    return agreement(in_two_launches(runner, (job, ranks), (job, ranks)), runner.train(job, ranks), 0)


def resume_on_cpu(runner: Runner) -> str:
    job = MODELS["gpt"] | FP32 | ADAM
    moved = in_two_launches(runner, (job | split(3, 1), 2), (job | {"train.device": "cpu"}, 1))
    return agreement(moved, runner.train(job), FP32_ADAPTIVE)


def stall(runner: Runner) -> str:
    job = MODELS["squad"] | FP16 | ADAM | {"debug.poison_buffers": False, "train.save_every": 5}
    if runner.on_gpu:
        job |= BERT_LARGE
    seconds = runner.train(job).summary["save_stall_s"]
    return require(0 < seconds < 0.5 or not runner.on_gpu, f"a save stalls training for {seconds:.2f} s")


def stop_a_rank(runner: Runner) -> str:
    fault = {"debug.fault_rank": 1, "debug.signal": int(signal.SIGSTOP), "debug.signal_point": "step"}
    began = time.monotonic()
    try:
        runner.train(MODELS["squad"] | FP16 | fault | {"debug.signal_step": 5, "train.timeout_s": 10}, 2)
    except CheckFailedError as failure:
        require("exit status 1\n" in str(failure) and "rank 1 on" in str(failure), str(failure))
        return f"the job named the rank, and was over in {time.monotonic() - began:.0f} s"
    raise CheckFailedError("the job finished, although a rank had stopped")


def checks(runner: Runner) -> list[Check]:
    return [
        *(Check(f"recover/resume/{model}", partial(resume, runner, model)) for model in CASES),
        Check("recover/resume/on-cpu", partial(resume_on_cpu, runner)),
        Check("recover/watchdog", partial(stop_a_rank, runner), alone=True),
        Check("recover/stall", partial(stall, runner), alone=True, is_timing=True),
    ]
