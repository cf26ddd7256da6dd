"""Pretrains a small BERT on WikiText-2 with each compressed optimizer and with its uncompressed twin.

Prints the held-out losses beside the unigram loss, draws the curves, and fails if one ends more than 1% above
its twin. Run it again after an interruption, and it goes on.
"""

import argparse
import collections
import gzip
import json
import math
import re
import string
import subprocess
import sys
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
from tokenizers import BertWordPieceTokenizer
from tokenizers.implementations.base_tokenizer import BaseTokenizer

WORDS = 2000
TWINS = {"OneBitAdam": "Adam", "ZeroOneAdam": "Adam", "OneBitLamb": "Lamb"}


def find(folder: Path, split: str) -> Path:
    return next(folder.glob(f"wiki.{split}.*")).resolve()


def text_of(path: Path) -> str:
    return (gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()).decode()


def write_vocabulary(train: Path, folder: Path) -> None:
    """The commonest words, and letters to spell the rest. A small one makes the runs affordable on a CPU."""
    counts = collections.Counter(re.findall(r"[a-z0-9]{2,}", text_of(train).lower()))
    letters = string.ascii_lowercase + string.digits
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *string.punctuation]
    tokens += [f"##{letter}" for letter in letters] + [word for word, _ in counts.most_common(WORDS)]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "vocab.txt").write_text("\n".join(tokens) + "\n")


def unigram_loss(train: Path, held_out: Path, tokenizer: BaseTokenizer) -> float:
    def counts_in(path: Path) -> collections.Counter[int]:
        lines = tokenizer.encode_batch(text_of(path).splitlines(), add_special_tokens=False)
        return collections.Counter(token for line in lines for token in line.ids)

    seen, wanted = counts_in(train), counts_in(held_out)
    total = seen.total() + tokenizer.get_vocab_size()
    return -sum(n * math.log((seen[token] + 1) / total) for token, n in wanted.items()) / wanted.total()


def optimizer_options(kind: str, steps: int) -> dict[str, Any]:
    options: dict[str, Any] = {
        "lr": 2e-2 if "Lamb" in kind else 3e-3,
        "weight_decay": 0.01,
        "bias_correction": True,
    }
    if kind == "ZeroOneAdam":
        return options | {"var_freeze_step": steps // 5, "local_step_scaler": steps // 5}
    return options | {"freeze_step": steps // 5} if kind in TWINS else options


def config_of(kind: str, options: argparse.Namespace) -> dict[str, Any]:
    sizes = {"hidden": 64, "ffn": 256, "heads": 2, "max_positions": 64, "dropout": 0}
    schedule = {"warmup_type": "linear", "warmup_num_steps": "auto", "total_num_steps": "auto"}
    return {
        "model": {"name": "bert-tiny", "task": "mlm", **sizes},
        "data": {
            "train": str(find(options.data, "train")),
            "eval": str(find(options.data, "valid")),
            "tokenizer": str(options.folder / "vocabulary"),
            "max_length": 32,
        },
        "train": {
            "max_steps": options.steps,
            "eval_every": options.steps // 10,
            "eval_batch_size": 128,
            "seed": options.seed,
            "output_dir": str(options.folder / kind),
        },
        "train_batch_size": 64,
        "steps_per_print": 500,
        "optimizer": {"type": kind, "params": optimizer_options(kind, options.steps)},
        "scheduler": {"type": "WarmupDecayLR", "params": schedule},
    }


def held_out_losses(kind: str, options: argparse.Namespace) -> dict[int, float]:
    config = options.folder / f"{kind}.json"
    config.write_text(json.dumps(config_of(kind, options), indent=2))
    # A twin's answer does not depend on the ranks.
    ranks = options.ranks if kind in TWINS else 1
    launcher = ["mpirun", "--oversubscribe", "--bind-to", "none", "-np", str(ranks)]
    subprocess.run([*launcher, options.binary, "--config", config], check=True)
    lines = map(json.loads, (options.folder / kind / "metrics.jsonl").read_text().splitlines())
    return {line["step"]: line["eval"]["loss"] for line in lines if "eval" in line}


def draw(curves: dict[str, dict[int, float]], unigram: float, freeze: int, output: Path) -> None:
    plt.rcParams["svg.fonttype"] = "none"
    figure, panels = plt.subplots(1, 2, figsize=(8, 3.2), sharey=True, layout="constrained")
    for axes, twin in zip(panels, ("Adam", "Lamb"), strict=True):
        axes.plot(*zip(*curves[twin].items(), strict=True), label=twin, linewidth=4, alpha=0.45)
        for kind in (kind for kind in TWINS if TWINS[kind] == twin):
            axes.plot(*zip(*curves[kind].items(), strict=True), label=kind, linewidth=1.2)
        axes.axhline(unigram, color="grey", linestyle="--", linewidth=0.8, label="unigram")
        axes.axvline(freeze, color="grey", linestyle=":", linewidth=0.8, label="freeze")
        axes.set(xlabel="step")
        axes.legend(frameon=False, loc="center right")
    panels[0].set(ylabel="held-out loss")
    figure.savefig(output, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("data/wikitext-2"))
    parser.add_argument("--binary", type=Path, default=Path("build/dstrain"))
    parser.add_argument("--folder", type=Path, default=Path("runs/compression"))
    parser.add_argument("--steps", type=int, default=4000)
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--seed", type=int, default=42)
    options = parser.parse_args()

    train = find(options.data, "train")
    write_vocabulary(train, options.folder / "vocabulary")
    curves = {kind: held_out_losses(kind, options) for kind in ("Adam", "Lamb", *TWINS)}
    tokenizer = BertWordPieceTokenizer(str(options.folder / "vocabulary" / "vocab.txt"))
    unigram = unigram_loss(train, find(options.data, "valid"), tokenizer)
    draw(curves, unigram, options.steps // 5, options.folder / "curves.svg")

    last = {kind: curve[options.steps] for kind, curve in curves.items()}
    excess = {kind: last[kind] / last[twin] - 1 for kind, twin in TWINS.items()}
    print(f"unigram      {unigram:.3f}")
    for kind, loss in last.items():
        print(f"{kind:<12} {loss:.3f}" + (f"  {excess[kind]:+.2%} on {TWINS[kind]}" if kind in TWINS else ""))
    sys.exit(max(excess.values()) > 0.01)


if __name__ == "__main__":
    main()
