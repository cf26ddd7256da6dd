"""Pairs of small runs that must agree: the GPU and the CPU, graphs and eager launches, many ranks and one."""

import tempfile
from dataclasses import dataclass
from functools import partial

from outcomes import Check, require
from runner import Run, Runner, Settings

# Plain SGD, because Adam and clipping would hide a gradient that is wrong by a factor. Step 5 is an epoch's
# short last batch.
SMALL: Settings = {
    "data.train": "synthetic",
    "data.eval": False,
    "data.max_examples": 100,
    "train.max_steps": 8,
    "train.timeout_s": 30,
    "train_batch_size": 24,
    "optimizer": {"type": "SGD", "params": {"lr": 0.002}},
    "scheduler.type": "Constant",
    "gradient_clipping": 0,
    "debug.poison_buffers": True,
}
# Narrow, since the simulator's time grows with the width. Each kind of attention also runs with WIDE's heads,
# which are as large as a real model's.
NARROW: Settings = {"model.hidden": 48, "model.ffn": 96, "model.heads": 2}
WIDE: Settings = {"model.hidden": 128, "model.ffn": 512, "model.heads": 2}
# For checks that are not about attention. The simulator's time grows with the tokens, too.
SHORT: Settings = {"data.max_length": 24}
TEXT = SMALL | NARROW | {"model.layers": 3, "model.dropout": 0.1, "data.max_length": 64}
MODELS: dict[str, Settings] = {
    "squad": TEXT | {"model.name": "bert-tiny"},
    "mlm": TEXT | {"model.name": "bert-tiny", "model.task": "mlm"},
    "classes": TEXT | SHORT | {"model.name": "bert-tiny", "model.task": "text-classify"},
    "tags": TEXT | SHORT | {"model.name": "bert-tiny", "model.task": "token-classify"},
    "gpt": TEXT | {"model.name": "gpt-tiny"},
    "moe": TEXT | {"model.name": "moe-gpt-tiny", "model.moe.every": 1},
    "llama": TEXT
    | {"model.name": "llama-tiny", "model.type": "qwen3", "model.kv_heads": 1, "model.head_dim": 32},
    # Few steps, of which the last is short, because runs drift apart once their ReLUs differ.
    "resnet": SMALL | {"model.name": "resnet20", "data.max_examples": 60, "train.max_steps": 3},
    "imagenet": SMALL | {"model.name": "resnet-tiny", "data.max_examples": 60, "train.max_steps": 3},
}

ON_CPU: Settings = {"train.device": "cpu", "debug.mimic_gpu": False}
BERT_LARGE: Settings = {
    "model.name": "bert-large",
    "model.pretrained": False,
    "model.layers": 24,
    "model.hidden": 1024,
    "model.ffn": 4096,
    "model.heads": 16,
}
FP32: Settings = {"data_types.param_dtype": "fp32"}
FP16: Settings = {"fp16": {"enabled": True, "initial_scale_power": 10}}
BF16: Settings = {"bf16.enabled": True}
# In 16 bits attention draws its dropout from LibTorch's generator, which neither the CPU nor another split
# can follow.
NO_DROPOUT: Settings = {"model.dropout": 0}
# This also makes a GPT attend with FlashAttention where it would use cuDNN.
REPEATABLE: Settings = {"train.deterministic": True}
DROPLESS: Settings = {"model.moe.drop_tokens": False, "model.moe.k": 2}
WINDOWED: Settings = {"model.type": "qwen2", "model.sliding_window": 20}
SPREAD: Settings = {"model.moe.ep_size": 2}
EVALUATING: Settings = {"data.eval": "synthetic", "train.eval_every": 3}
TIMERS: Settings = {"wall_clock_breakdown": True, "comms_logger.enabled": True}
RECOMPUTING: Settings = {"activation_checkpointing.enabled": True}
# So that there are moments to offload.
MOMENTUM: Settings = {"optimizer": {"type": "SGD", "params": {"lr": 0.0005, "momentum": 0.9}}}
ADAM: Settings = {"optimizer": {"type": "Adam", "params": {"lr": 0.0002}}}

FP32_ROUNDING = 1e-5
FP16_ROUNDING = 2**-8
BF16_ROUNDING = 2**-5
# Rounding can send a token to another expert, or put a pixel on the other side of a ReLU.
FP32_ROUTING = 1e-4
FP32_RELUS = 1e-3
FP16_RELUS = 2**-5


def split(stage: int, accumulation: int) -> Settings:
    return {
        "zero_optimization.stage": stage,
        "gradient_accumulation_steps": accumulation,
        "debug.force_collectives": True,
    }


def offload(optimizer: str, param: str | None = None) -> Settings:
    """In pieces so small that each buffer which they pass through is reused within a block."""
    settings: Settings = {"zero_optimization.sub_group_size": 16384}
    for state, device in {"optimizer": optimizer, "param": param}.items():
        if device:
            settings[f"zero_optimization.offload_{state}.device"] = device
        if device == "nvme":
            settings[f"zero_optimization.offload_{state}.nvme_path"] = tempfile.gettempdir()
    return settings


@dataclass(frozen=True)
class Comparison:
    """Two runs of the model that is the name's first word."""

    name: str
    first: Settings
    second: Settings
    tolerance: float
    ranks: tuple[int, int] = (1, 1)


def against_cpu(name: str, settings: Settings, tolerance: float) -> Comparison:
    return Comparison(name, settings, settings | ON_CPU, tolerance)


def against_eager(name: str, settings: Settings, tolerance: float = 0, ranks: int = 1) -> Comparison:
    return Comparison(name, settings, settings | {"debug.cuda_graphs": False}, tolerance, (ranks, ranks))


def against_no_overlap(name: str, settings: Settings) -> Comparison:
    late = settings | {"debug.collective_delay_ms": 5}
    return Comparison(name, late, settings | {"debug.overlap": False}, 0, (2, 2))


def against_without(
    name: str, feature: Settings, settings: Settings, tolerance: float = 0, ranks: int = 1
) -> Comparison:
    return Comparison(name, settings | feature, settings, tolerance, (ranks, ranks))


def against_one_rank(
    name: str, settings: Settings, ranks: int, layout: Settings, tolerance: float
) -> Comparison:
    """Capacity, the balance loss and BatchNorm see one micro-batch, so there the lone rank's are as large."""
    alone = settings.copy()
    if name.startswith(("moe/", "resnet/", "imagenet/")):
        alone["gradient_accumulation_steps"] = ranks * layout["gradient_accumulation_steps"]
    return Comparison(name, settings | layout, alone, tolerance, (ranks, 1))


COMPARISONS = [
    against_cpu("squad/cpu/fp32", FP32, FP32_ROUNDING),
    against_cpu("squad/cpu/fp16", FP16 | NO_DROPOUT | WIDE, FP16_ROUNDING),
    against_cpu("squad/cpu/bf16", BF16 | NO_DROPOUT | split(0, 3), BF16_ROUNDING),
    against_eager("squad/eager/fp16", FP16 | REPEATABLE),
    against_eager("squad/eager/stage2", BF16 | REPEATABLE | split(2, 3), ranks=2),
    against_without("squad/evaluating", EVALUATING, FP16 | REPEATABLE),
    against_without("gpt/timers", TIMERS, FP16 | REPEATABLE | split(2, 2), ranks=2),
    against_no_overlap("squad/overlap", FP16 | REPEATABLE | split(2, 2)),
    against_one_rank("squad/ranks/stage0", FP32, 2, split(0, 1), FP32_ROUNDING),
    against_one_rank("squad/ranks/stage1", FP32, 3, split(1, 2), FP32_ROUNDING),
    against_one_rank("squad/ranks/stage2", FP32, 4, split(2, 3), FP32_ROUNDING),
    against_one_rank("squad/ranks/fp16", FP16 | NO_DROPOUT, 2, split(1, 2), FP16_ROUNDING),
    against_cpu("mlm/cpu/fp32", FP32, FP32_ROUNDING),
    against_cpu("mlm/cpu/fp16", FP16 | NO_DROPOUT, FP16_ROUNDING),
    against_eager("mlm/eager", BF16 | REPEATABLE),
    against_one_rank("mlm/ranks", FP32, 2, split(2, 2), FP32_ROUNDING),
    against_cpu("classes/cpu/fp32", FP32 | EVALUATING, FP32_ROUNDING),
    against_cpu(
        "classes/cpu/decoder",
        BF16 | NO_DROPOUT | {"model.name": "llama-tiny", "model.kv_heads": 1, "model.head_dim": 32},
        BF16_ROUNDING,
    ),
    against_eager("classes/eager", FP16 | REPEATABLE),
    against_one_rank("classes/ranks", FP32, 2, split(3, 2), FP32_ROUNDING),
    against_cpu("tags/cpu/fp16", FP16 | NO_DROPOUT | EVALUATING, FP16_ROUNDING),
    against_one_rank("tags/ranks", FP32, 2, split(2, 2), FP32_ROUNDING),
    against_cpu("gpt/cpu/fp32", FP32, FP32_ROUNDING),
    against_cpu("gpt/cpu/cudnn/fp16", FP16 | NO_DROPOUT | WIDE, FP16_ROUNDING),
    against_cpu("gpt/cpu/cudnn/bf16", BF16 | NO_DROPOUT | split(1, 3), BF16_ROUNDING),
    against_cpu("gpt/cpu/flash", FP16 | NO_DROPOUT | WIDE | REPEATABLE, FP16_ROUNDING),
    # cuDNN's backward pass is not repeatable, but its dropout is.
    against_eager("gpt/eager/cudnn", FP16, FP16_ROUNDING),
    against_eager("gpt/eager/flash", BF16 | REPEATABLE),
    against_one_rank("gpt/ranks/fp32", FP32, 3, split(2, 2), FP32_ROUNDING),
    against_one_rank("gpt/ranks/cudnn", FP16 | NO_DROPOUT, 2, split(1, 2), FP16_ROUNDING),
    against_cpu("moe/cpu/fp32", FP32, FP32_ROUTING),
    against_cpu("moe/cpu/bf16", BF16 | NO_DROPOUT | {"model.moe.use_residual": True}, BF16_ROUNDING),
    against_cpu("moe/cpu/fp16", FP16 | NO_DROPOUT, FP16_ROUNDING),
    against_cpu("moe/cpu/dropless", FP16 | NO_DROPOUT | DROPLESS, FP16_ROUNDING),
    against_eager("moe/eager", BF16 | REPEATABLE | SPREAD | split(2, 2), ranks=4),
    against_no_overlap("moe/overlap", FP16 | REPEATABLE | SPREAD | split(2, 2)),
    against_one_rank("moe/ranks/capacity", FP32, 4, SPREAD | split(2, 2), FP32_ROUTING),
    against_one_rank("moe/ranks/dropless", FP32 | DROPLESS, 4, SPREAD | split(2, 2), FP32_ROUTING),
    against_cpu("llama/cpu/fp32", FP32 | WINDOWED, FP32_ROUNDING),
    against_cpu("llama/cpu/cudnn", BF16 | NO_DROPOUT | {"model.head_dim": 128}, BF16_ROUNDING),
    against_cpu("llama/cpu/flash", FP16 | NO_DROPOUT | WINDOWED, FP16_ROUNDING),
    against_cpu("llama/cpu/chat", FP16 | NO_DROPOUT | {"model.task": "chat"}, FP16_ROUNDING),
    against_eager("llama/eager", BF16 | REPEATABLE),
    against_one_rank("llama/ranks", FP32 | SHORT, 3, split(3, 2), FP32_ROUNDING),
    against_cpu("resnet/cpu/fp32", FP32, FP32_RELUS),
    against_cpu("resnet/cpu/fp16", FP16 | {"model.name": "resnet18"}, FP16_RELUS),
    against_eager("resnet/eager", FP16 | REPEATABLE),
    against_one_rank("resnet/ranks", FP32, 2, split(1, 1), FP32_RELUS),
    against_cpu("imagenet/cpu/fp32", FP32, FP32_RELUS),
    against_cpu("imagenet/cpu/fp16", FP16, FP16_RELUS),
    against_eager("imagenet/eager", FP16 | REPEATABLE),
    against_one_rank("imagenet/ranks", FP32, 2, split(3, 2), FP32_RELUS),
]

STAGE_3 = [
    *(against_without(f"{model}/stage3/forced", split(3, 1), FP16 | REPEATABLE) for model in MODELS),
    against_eager("squad/eager/stage3", BF16 | REPEATABLE | EVALUATING | split(3, 3), ranks=2),
    against_eager("moe/eager/stage3", BF16 | REPEATABLE | SPREAD | split(3, 2), ranks=4),
    against_no_overlap("gpt/overlap/stage3", FP16 | REPEATABLE | split(3, 2)),
    against_one_rank("squad/ranks/stage3", FP32, 3, split(3, 2), FP32_ROUNDING),
    against_one_rank("gpt/ranks/stage3", FP32, 4, split(3, 1), FP32_ROUNDING),
    against_one_rank("moe/ranks/stage3", FP32 | SHORT, 4, SPREAD | split(3, 2), FP32_ROUTING),
]

# The host does not round as a GPU does, in drawing the weights or in updating them. Two offloads round alike.
OFFLOAD = [
    against_without("squad/offload/stage1", offload("cpu"), FP32 | MOMENTUM | split(1, 2), FP32_ROUNDING, 2),
    against_without(
        "mlm/offload/stage2", offload("cpu"), FP16 | REPEATABLE | MOMENTUM | split(2, 3), FP16_ROUNDING
    ),
    against_without(
        "gpt/offload/param", offload("cpu", "cpu"), FP32 | MOMENTUM | split(3, 2), FP32_ROUNDING, 3
    ),
    against_without(
        "moe/offload/param", offload("cpu", "cpu"), FP32 | MOMENTUM | SPREAD | split(3, 2), FP32_ROUTING, 4
    ),
    against_without("resnet/offload/nvme", offload("nvme"), FP32 | MOMENTUM | split(2, 1), FP32_RELUS),
    against_without(
        "squad/offload/nvme", offload("nvme", "nvme"), FP32 | MOMENTUM | split(3, 2), FP32_ROUNDING, 2
    ),
    against_without(
        "gpt/offload/nvme",
        offload("nvme", "nvme"),
        BF16 | REPEATABLE | ADAM | split(3, 2) | offload("cpu", "cpu"),
    ),
    against_eager(
        "squad/eager/offload", BF16 | REPEATABLE | ADAM | EVALUATING | split(3, 3) | offload("nvme", "cpu")
    ),
    against_no_overlap("gpt/overlap/offload", FP16 | REPEATABLE | ADAM | split(2, 2) | offload("cpu")),
]

# In 16 bits and with dropout, where a recomputation cannot draw attention's mask again.
RECOMPUTATION = [
    against_without("squad/recompute", RECOMPUTING, FP16 | REPEATABLE),
    against_without("gpt/recompute/flash", RECOMPUTING, BF16 | REPEATABLE),
    against_without("gpt/recompute/cudnn", RECOMPUTING, FP16, FP16_ROUNDING),
    against_without("moe/recompute", RECOMPUTING, BF16 | REPEATABLE | SPREAD | split(3, 2), ranks=4),
    against_without("resnet/recompute", RECOMPUTING, FP16 | REPEATABLE),
]


# The rank is odd and the keys have no adapter, so B is padded and has a gap. A large alpha lets B's first
# small steps show in the loss.
STACKED: Settings = {
    "model.lora": {"r": 5, "alpha": 320, "dropout": 0.1, "target_modules": ["query", "value", "dense"]}
}
PLAIN_LORA: Settings = {"model.lora": {"r": 8, "alpha": 512}}
LORA = [
    against_cpu("squad/lora/cpu", FP16 | NO_DROPOUT | SHORT | STACKED, FP16_ROUNDING),
    against_cpu("llama/lora/cpu", BF16 | NO_DROPOUT | SHORT | {"model.lora.alpha": 64}, BF16_ROUNDING),
    against_cpu("gpt/lora/cpu", BF16 | NO_DROPOUT | SHORT | PLAIN_LORA | split(1, 2), BF16_ROUNDING),
    against_one_rank(
        "squad/lora/stage3", FP32 | SHORT | STACKED, 2, split(3, 2) | RECOMPUTING, FP32_ROUNDING
    ),
]


def optimizer(kind: str) -> Settings:
    return {"optimizer": {"type": kind, "params": {"lr": 0.0002}}}


# Adaptive optimizers make full steps of rounding errors, as in a key's bias.
FP32_ADAPTIVE = 1e-3
OPTIMIZERS = [
    *(
        against_cpu(f"gpt/optimizer/{kind.lower()}", FP32 | SHORT | optimizer(kind), FP32_ADAPTIVE)
        for kind in ("Adam", "Lamb", "Lion", "Adagrad", "Muon")
    ),
    *(
        against_cpu(f"gpt/forced/{kind.lower()}", FP32 | optimizer(kind) | split(1, 1), FP32_ADAPTIVE)
        for kind in ("Lamb", "Muon")
    ),
    *(
        against_eager(f"gpt/eager/{kind.lower()}", BF16 | REPEATABLE | optimizer(kind) | split(2, 1), ranks=2)
        for kind in ("Lamb", "Muon")
    ),
    *(
        against_without(
            f"gpt/offload/{kind.lower()}",
            offload("cpu"),
            FP32 | optimizer(kind) | split(3, 1),
            FP32_ADAPTIVE,
            2,
        )
        for kind in ("Lamb", "Muon")
    ),
]


def in_groups(size: int, stage: int) -> Settings:
    return split(stage, 2) | {"zero_optimization.mics_shard_size": size}


def diloco(bits: int) -> Settings:
    return {"train.diloco": {"workers": 2, "inner_steps": 3, "fragments": 2, "delay": 1, "bits": bits}}


def against_cpu_ranks(name: str, settings: Settings, tolerance: float, ranks: int) -> Comparison:
    return Comparison(name, settings, settings | ON_CPU, tolerance, (ranks, ranks))


MANY_HOSTS = [
    *(
        against_one_rank(f"{model}/hybrid/{ranks}", FP32 | more, ranks, layout, tolerance)
        for model, more, tolerance in [
            ("squad", SHORT, FP32_ROUNDING),
            ("mlm", SHORT, FP32_ROUNDING),
            ("gpt", SHORT, FP32_ROUNDING),
            ("llama", SHORT, FP32_ROUNDING),
            ("moe", SHORT, FP32_ROUTING),
            ("resnet", {}, FP32_RELUS),
        ]
        for ranks, layout in [
            (4, in_groups(2, 3) | (SPREAD if model == "moe" else {})),
            (6, in_groups(3, 2) | offload("cpu")),
        ]
    ),
    against_eager("gpt/hybrid/eager", BF16 | SHORT | REPEATABLE | in_groups(2, 2), ranks=4),
    against_cpu_ranks("gpt/diloco/cpu", FP32 | SHORT | EVALUATING | diloco(4) | split(0, 1), FP32_ROUTING, 4),
    against_cpu_ranks(
        "moe/diloco/offload", FP32 | SHORT | diloco(32) | in_groups(1, 2) | offload("cpu"), FP32_ROUTING, 4
    ),
    against_cpu_ranks("resnet/diloco/cpu", FP32 | diloco(8), FP32_RELUS, 2),
    against_eager("llama/diloco/eager", BF16 | SHORT | REPEATABLE | diloco(4) | split(3, 2), ranks=4),
]


def agreement(
    first: Run, second: Run, tolerance: float, fields: tuple[str, ...] = ("loss", "grad_norm", "aux_loss")
) -> str:
    """With no tolerance, the final weights must be identical too."""
    require(not any(step["skipped"] for step in first.steps + second.steps), "a step was skipped")
    worst = max(
        abs(a[field] / b[field] - 1)
        for a, b in zip(first.steps, second.steps, strict=True)
        for field in b.keys() & set(fields)
    )
    report = require(worst <= tolerance, f"differs by {worst:.1e}; {tolerance:.1e} allowed")
    if tolerance == 0:
        require(first.weights_checksum is not None, "only train.deterministic promises identical weights")
        require(first.weights_checksum == second.weights_checksum, "the final weights differ")
    return report


def compare(runner: Runner, comparison: Comparison) -> str:
    model = MODELS[comparison.name.partition("/")[0]]
    first = runner.train(model | comparison.first, comparison.ranks[0])
    second = runner.train(model | comparison.second, comparison.ranks[1])
    return agreement(first, second, comparison.tolerance)


def checks(runner: Runner) -> list[Check]:
    comparisons = COMPARISONS + STAGE_3 + OFFLOAD + RECOMPUTATION + LORA + OPTIMIZERS + MANY_HOSTS
    return [Check(comparison.name, partial(compare, runner, comparison)) for comparison in comparisons]
