"""The compressed optimizers over NCCL: the CPU's bits, a loss that falls, and what compressing costs."""

import random
import statistics
import tempfile
from array import array
from functools import partial
from pathlib import Path

from comparisons import (
    BERT_LARGE,
    BF16,
    FP16,
    FP32,
    FP32_ADAPTIVE,
    FP32_ROUTING,
    MODELS,
    ON_CPU,
    REPEATABLE,
    SHORT,
    SPREAD,
    agreement,
    in_groups,
)
from outcomes import Check, require
from runner import REPO, Runner, Settings, launcher_for

KINDS = ("OneBitAdam", "ZeroOneAdam", "OneBitLamb")


def compressed(kind: str, freeze: int, rate: float = 1e-3) -> Settings:
    options: Settings = {"freeze_step": freeze}
    if kind == "ZeroOneAdam":
        options = {"var_freeze_step": freeze, "var_update_scaler": 2, "local_step_scaler": freeze}
        options["local_step_clipper"] = 4
    options |= {"lr": rate * (10 if kind == "OneBitLamb" else 1), "bias_correction": True}
    return {"optimizer": {"type": kind, "params": options}}


def same_bits(runner: Runner) -> str:
    ranks, lengths, rounds = 3, (24, 3 * 1032, 3 * 40_008), 5
    draws = random.Random(1)
    with tempfile.TemporaryDirectory(dir=runner.scratch) as name:
        folder = Path(name)
        counts = {"preconditioner": sum(lengths)} | {
            f"input.{rank}": rounds * sum(lengths) for rank in range(ranks)
        }
        for file, count in counts.items():
            (folder / file).write_bytes(array("f", (draws.gauss(1, 1) for _ in range(count))).tobytes())
        results = []
        for device in (runner.device, "cpu"):
            program = runner.program("test/reduce_signs")
            runner.execute([*launcher_for(ranks, folder), *program, device, folder, *lengths])
            outputs = [f"{kind}.{rank}" for kind in ("messages", "worker", "server") for rank in range(ranks)]
            results.append([(folder / output).read_bytes() for output in outputs])
    require(results[0] == results[1], "the messages or the error buffers differ")
    return f"{sum(map(len, results[0]))} bytes are the same"


def converge(runner: Runner, kind: str) -> str:
    job = compressed(kind, 30) | FP16 | {"data_types.param_dtype": None, "zero_optimization.stage": 0}
    run = runner.train(job | {"train.max_steps": 150}, 2, REPO / "configs" / "quickstart.json")
    saving = run.steps[0]["comm_bytes"] / max(step["comm_bytes"] for step in run.steps[-50:])
    f1 = run.summary["eval"]["f1"]
    return require(f1 > 85 and saving >= 15, f"F1 {f1:.1f} on {saving:.1f} times fewer bytes")


def match_cpu(runner: Runner, kind: str) -> str:
    job = MODELS["gpt"] | FP32 | SHORT | compressed(kind, 3, 2e-4)
    return agreement(runner.train(job), runner.train(job | ON_CPU), FP32_ADAPTIVE)


def match_cpu_in_groups(runner: Runner) -> str:
    """The norm comes from a sketch in bf16, which NCCL and MPI round differently as they add it up."""
    job = MODELS["gpt"] | FP32 | SHORT | compressed("OneBitLamb", 3, 2e-4) | in_groups(2, 3)
    runs = runner.train(job, 4), runner.train(job | ON_CPU, 4)
    return f"the loss {agreement(*runs, FP32_ROUTING, ('loss',))}; the norm {agreement(*runs, 2**-8)}"


def replay(runner: Runner, kind: str) -> str:
    job = MODELS["moe"] | BF16 | REPEATABLE | SPREAD | compressed(kind, 3)
    return agreement(runner.train(job, 4), runner.train(job | {"debug.cuda_graphs": False}, 4), 0)


def cost(runner: Runner) -> str:
    """With one rank, which merges all of the buffer where each of N would merge a part."""
    job = (
        MODELS["squad"] | BF16 | {"debug.poison_buffers": False, "train_batch_size": 3, "train.max_steps": 20}
    )
    job |= {"wall_clock_breakdown": True, "debug.force_collectives": True, "train.save_every": 0}
    if runner.on_gpu:
        job |= BERT_LARGE

    def median_ms(optimizer: Settings, *phases: str) -> float:
        steps = runner.train(job | optimizer).steps[10:]
        return float(statistics.median(sum(step[f"{phase}_ms"] for phase in phases) for step in steps))

    adam = median_ms({"optimizer": {"type": "Adam", "params": {"lr": 1e-5}}}, "update")
    signs = median_ms(compressed("OneBitAdam", 2, 1e-5), "reduce", "update")
    report = f"{signs:.2f} ms for the sketch, the signs and the update; {adam:.2f} ms for Adam's update"
    return require(signs < 3 * adam or not runner.on_gpu, report)


def checks(runner: Runner) -> list[Check]:
    return [
        Check("compress/bits", partial(same_bits, runner)),
        *(Check(f"gpt/optimizer/{kind.lower()}", partial(match_cpu, runner, kind)) for kind in KINDS),
        *(Check(f"compress/converge/{kind.lower()}", partial(converge, runner, kind)) for kind in KINDS),
        *(Check(f"compress/eager/{kind.lower()}", partial(replay, runner, kind)) for kind in KINDS),
        Check("gpt/hybrid/signs", partial(match_cpu_in_groups, runner)),
        Check("compress/cost", partial(cost, runner), alone=True, is_timing=True),
    ]
