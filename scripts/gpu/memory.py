"""Memory: `dstrain plan` against measured peaks, and a model whose state is larger than an 80 GB card."""

import shutil
from functools import partial

from comparisons import BF16, RECOMPUTING
from outcomes import Check, NotCheckedError, require
from runner import DRY, Runner, Settings

# How far the plan may be under the peak, and how far over it without its allowance for workspaces.
PLAN_UNDER, PLAN_OVER = 0.02, 0.15
PLAN_RANKS = 2

JOB = BF16 | {
    "model.pretrained": False,
    "data.train": "synthetic",
    "data.eval": False,
    "train.max_steps": 3,
    "train.save_every": 0,
    "optimizer": {"type": "Adam", "params": {"lr": 1e-6}},
    "scheduler.type": "Constant",
}
# Of each family: a model at full size and its batch, and a model for the rehearsal on the CPU.
FAMILIES = {
    "squad": ("bert-base", 192, "bert-tiny"),
    "mlm": ("bert-base", 64, "bert-tiny"),
    "gpt": ("gpt2", 8, "gpt-tiny"),
    "moe": ("moe-gpt", 8, "moe-gpt-tiny"),
    "llama": ("qwen3-0.6b", 4, "llama-tiny"),
    "resnet": ("resnet18", 1024, "resnet20"),
    "imagenet": ("resnet", 128, "resnet-tiny"),
}
OFFLOADING: Settings = {"zero_optimization.stage": 2, "zero_optimization.offload_optimizer.device": "cpu"}
LAYOUTS: dict[str, Settings] = {
    **{f"stage{stage}": {"zero_optimization.stage": stage} for stage in range(4)},
    "offload/recompute": OFFLOADING | RECOMPUTING,
}
LORAS: dict[str, Settings] = {
    "squad": {"dropout": 0.1},
    "gpt": {"target_modules": ["c_attn"]},
    "llama": {"r": 16},
}

LARGE_GPT: Settings = {"model.name": "gpt-1.3b", "model.layers": 30, "model.hidden": 4096, "model.heads": 32}
# The simulator computes a smaller one, on a card that its state exceeds too.
SCALED_GPT = LARGE_GPT | {"model.layers": 8, "model.hidden": 512, "model.heads": 8, "data.max_length": 32}
SCALED_CARD_MIB, CONTEXT_MIB = 320, 520
STATE_BYTES = 16  # Of a parameter: its weight and gradient in 16 bits, and its master and moments in 32.
LARGE_GPT_TIMEOUT_S = 560


def compare_with_plan(runner: Runner, family: str, layout: Settings) -> str:
    full, batch, tiny = FAMILIES[family]
    name, batch = (tiny, PLAN_RANKS) if runner.device == "cpu" else (full, batch)
    job = JOB | layout | {"model.name": name, "train_batch_size": batch, "data.max_examples": 3 * batch}
    job |= {"gradient_accumulation_steps": 1} | ({"model.task": "mlm"} if family == "mlm" else {})
    return compare_job_with_plan(runner, job, PLAN_RANKS)


def train_llama_on_a100s(runner: Runner) -> str:
    """Every weight trains, at stage 3 on eight cards of 40 GB, and nothing is recomputed."""
    if not runner.is_simulated:
        raise NotCheckedError("it is a dry run on simulated cards")
    job = JOB | {"model.name": "llama3-8b", "data.max_length": 2048, "zero_optimization.stage": 3}
    job |= {"train_batch_size": 8, "data.max_examples": 16, "train.max_steps": 2, "train.timeout_s": 600}
    return compare_job_with_plan(Runner(runner.build, "simulated", runner.scratch, "A100"), job, ranks=8)


def compare_job_with_plan(runner: Runner, job: Settings, ranks: int) -> str:
    on_cpu = runner.device == "cpu"
    memory = "host" if on_cpu else "device"
    plan = runner.plan(job, ranks)
    planned = plan[f"{memory}_bytes"]
    bare = planned - plan["breakdown"]["workspaces"]
    peak = runner.train(job, ranks, simulation=DRY).summary[f"peak_{memory}_bytes"]
    report = f"planned {bare / 1e9:.2f} GB for a peak of {peak / 1e9:.2f} GB ({bare / peak - 1:+.1%})"
    if planned > bare:
        report += f", and {(planned - bare) / 1e9:.2f} GB for workspaces"
    if on_cpu:
        raise NotCheckedError(f"{report}, of the host; the target needs a GPU")
    # The simulator's libraries take no workspaces.
    covers = (planned if runner.on_gpu else bare) >= (1 - PLAN_UNDER) * peak
    return require(covers and bare <= (1 + PLAN_OVER) * peak, report)


def require_room(runner: Runner, plan: Settings) -> None:
    if plan["fits"] == "no":
        raise NotCheckedError(
            f"this machine lacks {plan['host_bytes'] / 1e9:.0f} GB on the host "
            f"or {plan['device_bytes'] / 1e9:.0f} GB on the GPU"
        )
    model_bytes = 4 * plan["parameters"]
    if shutil.disk_usage(runner.scratch).free < model_bytes:
        raise NotCheckedError(f"the saved model needs {model_bytes / 1e9:.0f} GB in TMPDIR")


def train_large_gpt(runner: Runner) -> str:
    """Every step has the same two samples and no dropout, so small updates must lower the loss."""
    job = JOB | OFFLOADING | {"train_batch_size": 2, "data.max_examples": 2, "train.max_steps": 5}
    job |= LARGE_GPT if runner.on_gpu else SCALED_GPT if runner.is_simulated else {"model.name": "gpt-tiny"}
    require_room(runner, runner.plan(job))
    small_card = ("--memory", str(SCALED_CARD_MIB + CONTEXT_MIB))
    run = runner.train(job, timeout_s=LARGE_GPT_TIMEOUT_S, simulation=small_card)
    summary, first, last = run.summary, run.steps[0], run.steps[-1]
    report = (
        f"{summary['parameters']:,} parameters in {summary['peak_device_bytes'] / 1e9:.1f} GB of the GPU and "
        f"{summary['peak_host_bytes'] / 1e9:.1f} GB of the host, "
        f"loss from {first['loss']:.4f} to {last['loss']:.4f}, {summary['skipped_steps']} steps skipped"
    )
    if runner.on_gpu:
        report += f", {last['step_ms'] / 1000:.1f} s a step"
    require(summary["skipped_steps"] == 0 and last["loss"] < first["loss"], report)
    if runner.device == "cpu":
        raise NotCheckedError(f"{report}; the full size needs a GPU")
    card_bytes = 80e9 if runner.on_gpu else SCALED_CARD_MIB * 2**20
    return require(summary["peak_device_bytes"] < card_bytes < STATE_BYTES * summary["parameters"], report)


def checks(runner: Runner) -> list[Check]:
    return [
        *(
            Check(f"plan/{family}/{name}", partial(compare_with_plan, runner, family, layout))
            for family in FAMILIES
            for name, layout in LAYOUTS.items()
        ),
        Check("llama-8b", partial(train_llama_on_a100s, runner), alone=True),
        *(
            Check(f"plan/{family}/lora", partial(compare_with_plan, runner, family, {"model.lora": lora}))
            for family, lora in LORAS.items()
        ),
        Check("gpt-6b", partial(train_large_gpt, runner), alone=True),
    ]
