"""The text tasks on tables, and with a share of their data held out."""

import csv
import json
import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from harness import FP32, PLAIN_SGD, TINY, TINY_GPT, assert_matches, layout
from test_chat import TINY_CHAT, lines_of, samples_in, show, tokenizer, turns  # noqa: F401

VOCABULARY = "[PAD] [UNK] [CLS] [SEP] [MASK] we saw the cat on a mat who sat " + " ".join(map(str, range(40)))


def write_table(path, rows):
    """A CSV file has nested values as `datasets` writes them, through NumPy."""

    def cell(value):
        if isinstance(value, dict):
            return {
                key: np.array(items, dtype=object if key == "text" else "int32")
                for key, items in value.items()
            }
        return np.array(value, dtype=object) if isinstance(value, list) else value

    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    elif path.suffix in (".json", ".jsonl"):
        path.write_text(lines_of(rows))
    else:
        with path.open("w", newline="") as file:
            writer = csv.writer(file, delimiter=";" if path.suffix == ".csv" else "\t")
            writer.writerows([rows[0], *(map(cell, row.values()) for row in rows)])


def question_rows():
    answers = [{"text": ["the cat"], "answer_start": [7]}, {"text": [], "answer_start": []}]
    return [
        {
            "id": f"q{i}",
            "context": f"we saw the cat on {i // 2} the cat",
            "question": "who sat",
            "answers": answers[i % 2],
        }
        for i in range(40)
    ]


@pytest.fixture
def tasks(dstrain, tokenizer):  # noqa: F811
    """For each task its settings, and rows for it."""
    tokenizer.save_pretrained(dstrain.folder / "bytes")
    (dstrain.folder / "words").mkdir()
    (dstrain.folder / "words" / "vocab.txt").write_text(VOCABULARY.replace(" ", "\n"))
    documents = [{"id": i, "Body": f" we saw {i} the cat\non a mat"} for i in range(40)]
    words = {"data.tokenizer": "words", "data.max_length": 24}
    return {
        "squad": (TINY | words, question_rows()),
        "mlm": (TINY | words | {"model.task": "mlm", "data.columns.text": "body"}, documents),
        "lm": (TINY_GPT | words | {"data.columns.text": "body"}, documents),
        "chat": (
            TINY_CHAT | {"data.tokenizer": "bytes"},
            [{"messages": turns(f"It's {i // 2}?", f'"{i}"\n')} for i in range(40)],
        ),
    }


@pytest.mark.parametrize("task", ["squad", "mlm", "lm", "chat"])
def test_every_format_gives_the_same_samples(dstrain, tasks, task):
    settings, rows = tasks[task]
    names = ["a.jsonl", "b.json", "c.csv", "d.tsv", "hub/data/train-00000-of-00001.parquet"]
    for name in names:
        write_table(dstrain.folder / name, rows)
    write_table(dstrain.folder / "hub/data/test-00000-of-00001.parquet", [{"other": 1}])
    if task == "squad":
        paragraphs = [
            {
                "context": row["context"],
                "qas": [
                    row | {"answers": [{"text": "the cat", "answer_start": 7}] * len(row["answers"]["text"])}
                ],
            }
            for row in rows
        ]
        clean = json.dumps({"version": "v2.0", "data": [{"paragraphs": paragraphs}]})
    else:
        clean = lines_of({"body": row["Body"]} if "Body" in row else row for row in rows)
    (dstrain.folder / "clean.json").write_text(clean)
    settings = settings | {"data.max_examples": None}
    expected = samples_in(show(dstrain, settings | {"data.train": ["clean.json"] * 5}, 999))
    assert len(expected) >= 50
    run = show(dstrain, settings | {"data.train": ["*.jsonl", "[bcd].*sv", "b.json", "hub"]}, 999)
    assert samples_in(run) == expected
    assert all("same id" in line for line in run.stderr.splitlines() if line.startswith("warning"))


def test_a_spreadsheet_of_questions_needs_only_the_answers_text(dstrain, tasks):
    (dstrain.folder / "a.csv").write_text("Q,Context,Answer\nwho sat,we saw the cat,the cat\nwho,a mat,\n")
    run = show(dstrain, tasks["squad"][0] | {"data.train": "a.csv", "data.columns.question": "q"})
    (dstrain.folder / "b.csv").write_text(
        "question,context,answer,answer_start\nwho sat,we saw the cat,the cat,7.0\n"
    )
    assert samples_in(run) == samples_in(show(dstrain, tasks["squad"][0] | {"data.train": "b.csv"}))
    assert re.findall(r"warning: (.*)", run.stderr) == [
        "training questions left out for having no answer, though not marked is_impossible: 1 "
        "(the first is a.csv:3)"
    ]


@pytest.mark.parametrize("task", ["squad", "lm", "chat"])
def test_a_held_out_share_is_the_same_on_more_ranks_after_a_resume_and_in_eval(dstrain, tasks, task):
    settings, rows = tasks[task]
    write_table(dstrain.folder / "a.parquet", rows)
    job = (
        settings
        | PLAIN_SGD
        | FP32
        | {"data.train": "a.parquet", "data.eval": None, "data.eval_fraction": 0.2}
    )
    job |= {"train.max_steps": 4, "train_batch_size": 6}
    whole = dstrain.train(base=job)
    assert re.search(r"evaluation data: \w+ 8,", whole.stdout)
    dstrain.attempt({"train.output_dir": "split", "train.stop_after_step": 2}, base=job)
    resumed = dstrain.train({"train.output_dir": "split"}, layout(2), base=job, ranks=2)
    assert "resum" in resumed.stdout
    assert_matches(resumed, whole)
    scored = dstrain.run("eval", "--checkpoint", "split")
    for scores in (resumed.summary["eval"], json.loads(scored.stdout)):
        assert scores == pytest.approx(whole.summary["eval"], rel=1e-5)


def test_chats_that_open_alike_are_held_out_together_and_other_data_can_be_scored(dstrain, tasks):
    settings, rows = tasks["chat"]
    write_table(dstrain.folder / "a.csv", rows)
    job = settings | {"data.train": "a.csv", "data.eval_fraction": 0.2}
    openings = [re.search(r"It's (\d+)", sample)[1] for sample in samples_in(show(dstrain, job, 99))]
    assert (len(openings), len(set(openings))) == (32, 16)

    run = dstrain.train(base=job)
    other = dstrain.run("eval", "--checkpoint", run.folder, settings={"data.eval": "a.csv"})
    assert json.loads(other.stdout)["count"] > run.summary["eval"]["count"]
    dstrain.attempt({"data.eval_fraction": 0.3, "train.output_dir": run.folder}, base=job).assert_error(
        2, "data.eval_fraction"
    )
    dstrain.attempt({"data.eval": "a.csv"}, base=job).assert_error(2, "data.eval_fraction", "Leave out one")
    write_table(dstrain.folder / "a.csv", rows[:2])
    dstrain.attempt(base=job).assert_error(2, "can hold out none of the 2 examples")
    assert dstrain.run("predict", "--model", run.folder, "--text", "a", "--max-new-tokens", 1).status == 0
