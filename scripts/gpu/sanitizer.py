"""The kernels, the operations and a few steps of each model, under NVIDIA's Compute Sanitizer."""

import shutil
from functools import partial

from comparisons import ADAM, FP16, MODELS
from outcomes import Check, NotCheckedError
from runner import Runner

TIMEOUT_S = 400


def under(runner: Runner, tool: str) -> tuple[list[str], str]:
    """The words before a command, and what it will then have shown.

    With LibTorch's cache off each tensor is an allocation of its own, and so has its own bounds.
    """
    uncached = ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1"]
    if runner.is_simulated:
        return uncached, "clean by the simulator's own checks, which are not Compute Sanitizer's"
    program = shutil.which("compute-sanitizer") or shutil.which("/usr/local/cuda/bin/compute-sanitizer")
    if not runner.on_gpu or not program:
        raise NotCheckedError("it needs a GPU, and compute-sanitizer of the CUDA toolkit")
    return [*uncached, program, "--error-exitcode", "1", "--tool", tool], f"{tool} is clean"


def run_tests(runner: Runner, tool: str, program: str) -> str:
    wrapper, report = under(runner, tool)
    runner.execute([*wrapper, *runner.program(f"test/{program}")], TIMEOUT_S)
    return report


def train(runner: Runner, model: str) -> str:
    """Without graphs, since a capture cannot allocate without the cache."""
    wrapper, report = under(runner, "memcheck")
    job = MODELS[model] | FP16 | ADAM | {"train.max_steps": 2, "train.timeout_s": TIMEOUT_S}
    runner.train(job | {"debug.cuda_graphs": False}, timeout_s=TIMEOUT_S, wrapper=wrapper)
    return report


def checks(runner: Runner) -> list[Check]:
    return [
        Check("sanitizer/memcheck", partial(run_tests, runner, "memcheck", "test_kernels_on_gpu")),
        Check("sanitizer/racecheck", partial(run_tests, runner, "racecheck", "test_kernels_on_gpu")),
        Check("sanitizer/operations", partial(run_tests, runner, "memcheck", "test_ops")),
        *(Check(f"sanitizer/{model}", partial(train, runner, model)) for model in MODELS),
    ]
