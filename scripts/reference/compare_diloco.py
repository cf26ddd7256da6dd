"""Pretrains a small GPT on WikiText-2 with data-parallel Adam, and with DiLoCo on 2 and 4 workers.

Each worker has a network namespace of its own (scripts/netns), whose interface counts what it sends. Prints
the held-out losses and the bytes, draws the curves, and fails unless DiLoCo ends within 2% of Adam in at
least 150 times fewer bytes. Runs that have finished in the folder are not made again.
"""

import argparse
import json
import math
import shutil
import statistics
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
from compare_compression import find, text_of, unigram_loss
from tokenizers import ByteLevelBPETokenizer

NETNS = Path(__file__).resolve().parents[1] / "netns"
TOKENS = 2048
SMOOTHING = 100
# Each worker has a smaller batch, and so a lower rate. The outer step makes up for it.
DILOCO = [
    "optimizer.params.lr=6e-3",
    *(f"train.diloco.{key}" for key in ("inner_steps=80", "outer_lr=0.8", "outer_momentum=0.8", "delay=0")),
]


@dataclass(frozen=True)
class Run:
    losses: list[float]  # Of each step.
    held_out: float
    counted: float  # Bytes that the first worker sent, by dstrain's count
    sent: int  # and by its interface's, from launch to exit.


def config_of(options: argparse.Namespace) -> dict[str, Any]:
    sizes = {"layers": 2, "hidden": 32, "ffn": 128, "heads": 2, "max_positions": 32, "dropout": 0}
    schedule = {"warmup_type": "linear", "warmup_num_steps": "auto", "total_num_steps": "auto"}
    return {
        "model": {"name": "gpt-tiny", **sizes},
        "data": {
            "train": str(find(options.data, "train")),
            "eval": str(find(options.data, "valid")),
            "tokenizer": str(options.folder / "tokenizer"),
            "max_length": 32,
        },
        "train": {
            "max_steps": options.steps,
            "eval_batch_size": 128,
            "save_every": 0,
            "seed": options.seed,
            "device": "cpu",
        },
        "train_batch_size": 32,
        "steps_per_print": 500,
        "bf16": {"enabled": True},
        "gradient_clipping": 1,
        "optimizer": {"type": "AdamW", "params": {"lr": options.lr, "weight_decay": 0.01}},
        "scheduler": {"type": "WarmupDecayLR", "params": schedule},
    }


def train(name: str, hosts: int, changes: list[str], options: argparse.Namespace) -> Run:
    folder, counters = options.folder / name, options.folder / f"{name}.counters.json"
    if not (folder / "summary.json").exists():
        shutil.rmtree(folder, ignore_errors=True)  # The counters must be those of a whole run.
        flags = [f"--set={change}" for change in (*changes, f"train.output_dir={folder}")]
        launcher: list[str | Path] = (
            [NETNS, "--hosts", str(hosts), "--counters", counters, "--"] if hosts > 1 else []
        )
        subprocess.run(
            [*launcher, options.binary, "--config", options.folder / "job.json", *flags], check=True
        )
    lines = list(map(json.loads, (folder / "metrics.jsonl").read_text().splitlines()))
    return Run(
        [line["loss"] for line in lines if "eval" not in line],
        lines[-1].get("eval", {}).get("loss", math.nan),
        sum(line.get("comm_bytes", 0) for line in lines),
        json.loads(counters.read_text())[0]["sent"] if hosts > 1 else 0,
    )


def bytes_of_adam(hosts: int, options: argparse.Namespace) -> tuple[float, float]:
    """Every step sends the same, so two short runs give the whole one's bytes, without those of its start."""
    short, long = (
        train(f"adam-{hosts}-{steps}", hosts, [f"train.max_steps={steps}", "data.eval=false"], options)
        for steps in (10, 30)
    )
    return options.steps * (long.counted - short.counted) / 20, options.steps * (long.sent - short.sent) / 20


def draw(runs: dict[str, Run], unigram: float, output: Path) -> None:
    plt.rcParams["svg.fonttype"] = "none"
    figure, axes = plt.subplots(figsize=(7, 3.2), layout="constrained")
    for number, (name, run) in enumerate(runs.items()):
        width, alpha = (4, 0.45) if number == 0 else (1.2, 1)
        ends = range(SMOOTHING, len(run.losses) + 1, SMOOTHING)
        means = [statistics.mean(run.losses[end - SMOOTHING : end]) for end in ends]
        axes.plot(ends, means, label=name, linewidth=width, alpha=alpha)
    axes.axhline(unigram, color="grey", linestyle="--", linewidth=0.8, label="unigram")
    axes.set(xlabel="step", ylabel=f"training loss, mean of {SMOOTHING} steps")
    axes.legend(frameon=False, loc="center right")
    figure.savefig(output, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("data/wikitext-2"))
    parser.add_argument("--binary", type=Path, default=Path("build/dstrain"))
    parser.add_argument("--folder", type=Path, default=Path("runs/diloco"))
    parser.add_argument("--steps", type=int, default=6000)
    parser.add_argument("--lr", type=float, default=1e-2)
    parser.add_argument("--seed", type=int, default=42)
    parser.add_argument(
        "--set", action="append", default=[], metavar="KEY=VALUE", help="change DiLoCo's runs"
    )
    options = parser.parse_args()
    options.folder = options.folder.resolve()

    corpus = find(options.data, "train")
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(
        text_of(corpus).splitlines(), TOKENS, special_tokens=["<|endoftext|>"], show_progress=False
    )
    (options.folder / "tokenizer").mkdir(parents=True, exist_ok=True)
    tokenizer.save_model(str(options.folder / "tokenizer"))
    (options.folder / "job.json").write_text(json.dumps(config_of(options), indent=2))

    # Its answer does not depend on the ranks.
    runs = {"data-parallel": train("adam", 1, [], options)}
    plain = runs["data-parallel"].held_out
    unigram = unigram_loss(corpus, find(options.data, "valid"), tokenizer)
    rows, passes = [f"unigram {unigram:.3f}", f"data-parallel {plain:.3f}"], True
    for workers in (2, 4):
        changes = [f"train.diloco.workers={workers}", *DILOCO, *options.set]
        run = runs[f"DiLoCo, {workers} workers"] = train(f"diloco-{workers}", workers, changes, options)
        counted, sent = bytes_of_adam(workers, options)
        loss = run.held_out
        rows.append(
            f"{workers} workers {loss:.3f} ({loss / plain - 1:+.2%}); bytes by dstrain's count "
            f"{run.counted:,.0f} ({counted / run.counted:.0f} times fewer), by the interface's {run.sent:,} "
            f"({sent / run.sent:.0f} times fewer)"
        )
        passes = passes and loss <= 1.02 * plain and min(counted / run.counted, sent / run.sent) >= 150
    draw(runs, unigram, options.folder / "curves.svg")
    print("\n".join(rows))
    sys.exit(not passes)


if __name__ == "__main__":
    main()
