"""Fine-tunes a classifier on the CPU with one recipe over several seeds, and prints each score as JSON.

The trainer is dstrain if --dstrain names the program, and otherwise Transformers, scored by seqeval. Each
draws the head, the order and the dropout with its own random numbers. The files are Banking77's CSV for
text-classify, and WNUT-17's CoNLL for token-classify. They may be gzipped.
"""

import argparse
import csv
import gzip
import io
import itertools
import json
import math
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import seqeval.metrics
import torch
import transformers

BATCH_SIZE = 32
WEIGHT_DECAY = 0.01
WARM_UP_SHARE = 0.1

# A text and its class, or a sentence's words and their tags.
Example = tuple[Any, Any]


def read_examples(path: Path, task: str) -> list[Example]:
    content = path.read_bytes()
    text = (gzip.decompress(content) if path.suffix == ".gz" else content).decode()
    if task == "text-classify":
        return [(row["text"], row["category"]) for row in csv.DictReader(io.StringIO(text, newline=""))]
    groups = itertools.groupby(text.split("\n"), key=lambda line: bool(line.strip()))
    sentences = [[line.split("\t") for line in lines] for has_words, lines in groups if has_words]
    return [([word for word, _ in rows], [tag for _, tag in rows]) for rows in sentences]


def step_counts(options: argparse.Namespace, train: list[Example]) -> tuple[int, int]:
    """Of the warm-up, and of the run."""
    steps: int = options.epochs * math.ceil(len(train) / BATCH_SIZE)
    return round(WARM_UP_SHARE * steps), steps


def with_dstrain(options: argparse.Namespace, train: list[Example], seed: int) -> float:
    warm_up, _ = step_counts(options, train)
    columns = {"columns": {"label": "category"}} if options.task == "text-classify" else {}
    schedule = {"warmup_type": "linear", "warmup_num_steps": warm_up, "total_num_steps": "auto"}
    with tempfile.TemporaryDirectory() as name:
        config = {
            "model": {"pretrained": options.model, "task": options.task},
            "data": {"train": str(options.train), "eval": str(options.eval)} | columns,
            "train": {
                "epochs": options.epochs,
                "seed": seed,
                "device": "cpu",
                "output_dir": f"{name}/run",
                "save_every": 0,
            },
            "train_batch_size": BATCH_SIZE,
            "gradient_clipping": 1,
            "optimizer": {"type": "AdamW", "params": {"lr": options.lr, "weight_decay": WEIGHT_DECAY}},
            "scheduler": {"type": "WarmupDecayLR", "params": schedule},
        }
        Path(name, "config.json").write_text(json.dumps(config))
        subprocess.run(
            [options.dstrain.absolute(), "--config", f"{name}/config.json"], check=True, capture_output=True
        )
        scores = json.loads(Path(name, "run", "summary.json").read_text())["eval"]
    return float(scores["accuracy" if options.task == "text-classify" else "f1"])


def batch_of(examples: list[Example], tokenizer: Any, classes: list[str]) -> Any:
    """A word's tag is at its first token. A word that has no token is read as the unknown one."""
    if isinstance(examples[0][0], str):
        inputs = tokenizer([text for text, _ in examples], padding=True, return_tensors="pt")
        return {**inputs, "labels": torch.tensor([classes.index(label) for _, label in examples])}
    words = [
        [word if word.isascii() or tokenizer.tokenize(word) else tokenizer.unk_token for word in row]
        for row, _ in examples
    ]
    inputs = tokenizer(words, is_split_into_words=True, padding=True, return_tensors="pt")
    labels = torch.full_like(inputs["input_ids"], -100)
    for row, (_, tags) in enumerate(examples):
        labels[row, [inputs.word_to_tokens(row, word).start for word in range(len(tags))]] = torch.tensor(
            [classes.index(tag) for tag in tags]
        )
    return {**inputs, "labels": labels}


def score_of(model: Any, tokenizer: Any, held_out: list[Example], classes: list[str]) -> float:
    guesses: list[Any] = []
    for first in range(0, len(held_out), BATCH_SIZE):
        batch = batch_of(held_out[first : first + BATCH_SIZE], tokenizer, classes)
        with torch.no_grad():
            best = model.eval()(**batch).logits.argmax(-1)
        guesses += [
            [classes[i] for i in row[labels >= 0]] for row, labels in zip(best, batch["labels"], strict=True)
        ]
    truth = [labels for _, labels in held_out]
    if isinstance(truth[0], str):
        return 100 * sum(guess == [label] for guess, label in zip(guesses, truth, strict=True)) / len(truth)
    return 100 * float(seqeval.metrics.f1_score(truth, guesses))


def with_transformers(options: argparse.Namespace, train: list[Example], seed: int) -> float:
    is_text = options.task == "text-classify"
    classes = sorted({label for _, labels in train for label in ([labels] if is_text else labels)})
    torch.manual_seed(seed)
    auto = (
        transformers.AutoModelForSequenceClassification
        if is_text
        else transformers.AutoModelForTokenClassification
    )
    model = auto.from_pretrained(options.model, num_labels=len(classes), dtype=torch.float32).train()
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model, add_prefix_space=not is_text)
    parameters = list(model.parameters())
    groups = [
        {"params": [p for p in parameters if p.dim() > 1], "weight_decay": WEIGHT_DECAY},
        {"params": [p for p in parameters if p.dim() == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=options.lr, fused=True)
    schedule = transformers.get_scheduler("linear", optimizer, *step_counts(options, train))
    for _ in range(options.epochs):
        for chosen in torch.split(torch.randperm(len(train)), BATCH_SIZE):
            model(**batch_of([train[index] for index in chosen], tokenizer, classes)).loss.backward()
            torch.nn.utils.clip_grad_norm_(parameters, 1)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
    return score_of(model, tokenizer, read_examples(options.eval, options.task), classes)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("task", choices=["text-classify", "token-classify"])
    parser.add_argument("train", type=Path)
    parser.add_argument("eval", type=Path)
    parser.add_argument(
        "--model", default="google/bert_uncased_L-2_H-128_A-2", help="a downloaded hub name or a folder"
    )
    parser.add_argument("--epochs", type=int, default=3, help="passes over the training data")
    parser.add_argument("--lr", type=float, default=1e-3, help="AdamW's peak rate")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3], help="one run for each")
    parser.add_argument("--dstrain", type=Path, help="the program")
    options = parser.parse_args()
    train = read_examples(options.train, options.task)
    for seed in options.seeds:
        score = (with_dstrain if options.dstrain else with_transformers)(options, train, seed)
        print(
            json.dumps({"seed": seed, "accuracy" if options.task == "text-classify" else "f1": score}),
            flush=True,
        )


if __name__ == "__main__":
    main()
