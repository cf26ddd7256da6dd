"""Fine-tunes the real BERT-large on the simulator, and compares its first loss with Transformers'.

    python scripts/reference/simulate_bert_large.py data/squad/train-v1.1.json

Each step has the same questions. The whole takes a few minutes.
"""

import argparse
import gzip
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers

REPO = Path(__file__).resolve().parents[2]
FP16_ROUNDING = 2**-10
LONGEST_CONTEXT = 1000  # In characters, so that each question is one window.


def first_paragraphs(squad: Path, count: int) -> list[dict[str, Any]]:
    """With one question each."""
    text = gzip.decompress(squad.read_bytes()) if squad.suffix == ".gz" else squad.read_bytes()
    paragraphs = [each for article in json.loads(text)["data"] for each in article["paragraphs"]]
    short = [each for each in paragraphs if len(each["context"]) <= LONGEST_CONTEXT]
    return [each | {"qas": each["qas"][:1]} for each in short[:count]]


def loss_of(model: Any, tokenizer: Any, paragraph: dict[str, Any]) -> float:
    [question] = paragraph["qas"]
    answer = question["answers"][0]
    inputs = tokenizer(question["question"], paragraph["context"], return_tensors="pt")
    characters = (answer["answer_start"], answer["answer_start"] + len(answer["text"]) - 1)
    start, end = (torch.tensor([inputs.char_to_token(at, sequence_index=1)]) for at in characters)
    with torch.no_grad():
        return float(model(**inputs, start_positions=start, end_positions=end).loss)


def simulated_steps(folder: Path, batch: int, steps: int, build: Path) -> list[dict[str, Any]]:
    settings = {
        "model.pretrained": folder / "start",
        "model.dropout": 0,
        "data.train": folder / "train.json",
        "data.eval": "false",
        "train_batch_size": batch,
        "fp16.initial_scale_power": 8,
        "scheduler.type": "Constant",
        "train.max_steps": steps,
        "train.save_every": 0,
        "train.timeout_s": 3600,
        "train.device": "cuda",
        "train.output_dir": folder / "run",
    }
    command = [str(REPO / "scripts" / "simulate"), str(build / "dstrain")]
    command += ["--config", str(REPO / "configs" / "deepspeed_bsz24_config.json")]
    subprocess.run([*command, *(f"--set={key}={value}" for key, value in settings.items())], check=True)
    return [json.loads(line) for line in (folder / "run" / "metrics.jsonl").read_text().splitlines()]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("squad", type=Path)
    parser.add_argument("--model", default="google-bert/bert-large-uncased")
    parser.add_argument("--batch", type=int, default=3, help="a multiple of the config's micro-batch, 3")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--build", type=Path, default=REPO / "build")
    options = parser.parse_args()

    torch.manual_seed(0)  # For the new head, which both sides then share.
    model = transformers.AutoModelForQuestionAnswering.from_pretrained(options.model).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    paragraphs = first_paragraphs(options.squad, options.batch)
    expected = sum(loss_of(model, tokenizer, each) for each in paragraphs) / len(paragraphs)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        model.save_pretrained(folder / "start")
        tokenizer.save_pretrained(folder / "start")
        (folder / "train.json").write_text(
            json.dumps({"version": "1.1", "data": [{"paragraphs": paragraphs}]})
        )
        steps = simulated_steps(folder, options.batch, options.steps, options.build)
    difference = abs(steps[0]["loss"] / expected - 1)
    print("losses:", *(f"{step['loss']:.5f}" for step in steps))
    print(
        f"Transformers' first, in fp32: {expected:.5f}; {difference:.1e} apart, {FP16_ROUNDING:.1e} allowed"
    )
    return 0 if difference <= FP16_ROUNDING and steps[-1]["loss"] < steps[0]["loss"] else 1


if __name__ == "__main__":
    sys.exit(main())
