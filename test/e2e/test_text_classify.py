"""text-classify against Transformers, PEFT and scikit-learn, and the rule for a run's classes."""

import json
import random

import numpy as np
import peft
import pytest
import torch
import transformers
from harness import PLAIN_SGD, TINY, assert_identical, assert_matches, layout
from reference import load_quietly
from sklearn import metrics
from small_models import JOB, LENGTH, assert_trains_as, save_model, sentences, write_csv

# Names that would do harm if they were ever taken for anything but text. They are not in sorted order.
LABELS = ['say "no"', "</script><b>", "=1+1", "naïve ${HOME}"]
CLASSIFY = JOB | {"model.task": "text-classify", "data.train": "train.csv"}
STILL = {"train.max_steps": 1, "optimizer.params.lr": 0}
HEAD = "ForSequenceClassification"
AUTO = transformers.AutoModelForSequenceClassification


def write_rows(path, labels=LABELS, pairs=False, count=40, seed=0):
    """Some are longer than a sample may be."""
    columns = [map(" ".join, sentences(count, 14, seed + side)) for side in range(1 + pairs)]
    chosen = [*labels, *random.Random(seed).choices(labels, k=count - len(labels))]
    rows = list(zip(*columns, chosen, strict=True))
    write_csv(path, ["sentence1", "sentence2", "label"] if pairs else ["text", "label"], rows)
    return rows


def run_on(model, tokenizer, rows):
    *texts, labels = map(list, zip(*rows, strict=True))
    inputs = tokenizer(*texts, truncation=True, max_length=LENGTH, padding=True, return_tensors="pt")
    return model(**inputs, labels=torch.tensor([model.config.label2id[label] for label in labels]))


def saved_classes(run, file="model/config.json"):
    config = json.loads((run.folder / file).read_text())
    names = [config["id2label"][str(i)] for i in range(len(config["id2label"]))]
    assert config["label2id"] == {name: i for i, name in enumerate(names)}
    return names


@pytest.mark.parametrize(
    ("kind", "pairs"),
    [
        ("Bert", True),
        ("MegatronBert", False),
        ("Roberta", True),
        ("DistilBert", False),
        ("GPT2", False),
        ("Llama", True),
    ],
)
def test_twenty_steps_and_the_scores_are_those_of_transformers(dstrain, build_dir, kind, pairs):
    model, tokenizer = save_model(kind, HEAD, dstrain.folder / "start", LABELS)
    rows = write_rows(dstrain.folder / "train.csv", pairs=pairs)
    held_out = write_rows(dstrain.folder / "test.csv", pairs=pairs, count=37, seed=5)
    # The weights' head says which task it is.
    run = dstrain.train({"data.train": "train.csv", "data.eval": "test.csv"}, layout(2), base=JOB)

    if tokenizer.pad_token is None:
        tokenizer.pad_token, model.config.pad_token_id = tokenizer.eos_token, tokenizer.eos_token_id
    assert_trains_as(run, model, build_dir, rows, lambda batch: run_on(model, tokenizer, batch).loss)

    folder = run.folder / "model"
    saved = load_quietly(AUTO, folder)
    assert type(saved) is type(model)
    assert saved_classes(run) == LABELS
    with torch.no_grad():
        output = run_on(saved, transformers.AutoTokenizer.from_pretrained(folder), held_out)
    truth, guesses = [LABELS.index(row[-1]) for row in held_out], output.logits.argmax(1).tolist()
    expected = {
        "count": len(held_out),
        "loss": output.loss.item(),
        "accuracy": 100 * metrics.accuracy_score(truth, guesses),
        "macro_f1": 100 * metrics.f1_score(truth, guesses, average="macro"),
    }
    assert run.summary["eval"] == pytest.approx(expected, abs=1e-4)
    matrix = metrics.confusion_matrix(truth, guesses)
    cells = [[row, column, matrix[row, column]] for row, column in zip(*matrix.nonzero(), strict=True)]
    assert json.loads((run.folder / "confusion.json").read_text()) == {"labels": LABELS, "cells": cells}

    texts = [dict(zip(["text", "text_pair"], row[:-1], strict=False)) for row in held_out[:4]]
    pipeline = transformers.pipeline("text-classification", str(folder), device="cpu")
    answers = pipeline(texts, batch_size=4, truncation=True, max_length=LENGTH)
    assert [answer["label"] for answer in answers] == [LABELS[guess] for guess in guesses[:4]]
    flags = [word for pair in zip(["--text", "--text-pair"], held_out[0][:-1], strict=False) for word in pair]
    ours = json.loads(dstrain.run("predict", "--model", folder, *flags, "--json").stdout)
    assert ours["label"] == answers[0]["label"]
    assert ours["candidates"][0]["probability"] == pytest.approx(answers[0]["score"], abs=1e-5)


@pytest.mark.parametrize(
    ("kind", "stages"), [("Roberta", [0, 1, 2, 3]), ("GPT2", [0, 1, 2, 3]), ("Llama", [0, 1, 2, 3])]
)
def test_the_split_does_not_change_the_answer_even_with_dropout(dstrain, kind, stages):
    save_model(kind, "Model", dstrain.folder / "start")
    write_rows(
        dstrain.folder / "train.csv", count=25
    )  # The third step has fewer samples than there are ranks.
    job = CLASSIFY | {
        "model.dropout": 0.2,
        "data.eval_fraction": 0.2,
        "train.max_steps": 4,
        "train_batch_size": 18,
    }
    alone = dstrain.train(PLAIN_SGD, base=job)
    for stage in stages:
        run = dstrain.train(
            PLAIN_SGD, layout(stage, 2), {"activation_checkpointing.enabled": stage == 3}, base=job, ranks=3
        )
        assert_matches(run, alone)
        assert run.summary["eval"] == pytest.approx(alone.summary["eval"], rel=1e-5)


@pytest.mark.parametrize(
    ("kind", "head"),
    [
        ("Bert", "ForMaskedLM"),
        ("Roberta", "ForMaskedLM"),
        ("DistilBert", "ForMaskedLM"),
        ("Llama", "ForCausalLM"),
    ],
)
def test_peft_loads_an_adapter_with_its_new_head_and_it_merges(dstrain, kind, head):
    save_model(kind, head, dstrain.folder / "start")
    rows = write_rows(dstrain.folder / "train.csv")
    job = {"model.lora": {"r": 4, "alpha": 64}, "data.eval": "train.csv", "train.max_steps": 5}
    run = dstrain.train(job, base=CLASSIFY)
    assert json.loads((run.folder / "adapter/adapter_config.json").read_text())["task_type"] == "SEQ_CLS"
    assert dstrain.run("export", run.folder, "merged").status == 0

    merged = load_quietly(AUTO, dstrain.folder / "merged")
    base = AUTO.from_pretrained(dstrain.folder / "start", config=merged.config)
    adapted = peft.PeftModel.from_pretrained(base, run.folder / "adapter").eval()
    for model, folder in (merged, dstrain.folder / "merged"), (adapted, run.folder / "adapter"):
        loss = run_on(model, transformers.AutoTokenizer.from_pretrained(folder), rows).loss
        assert loss.item() == pytest.approx(run.summary["eval"]["loss"], abs=1e-5)
    assert dstrain.run("predict", "--model", run.folder / "adapter", "--text", "ka").stdout[:-1] in LABELS


@pytest.mark.parametrize(
    ("weights", "in_data", "given", "classes", "keeps_head"),
    [
        (["c", "a", "b"], ["a", "b"], None, ["c", "a", "b"], True),
        (["c", "a", "b"], ["a", "b", "d"], None, ["a", "b", "d"], False),
        (["c", "a", "b"], ["10", "9", "-2", "1"], None, ["-2", "1", "9", "10"], False),
        (["c", "a", "b"], ["a", "b"], ["a", "b", "c"], ["a", "b", "c"], False),
        (["LABEL_0", "LABEL_1"], ["1", "0"], ["no", "yes"], ["no", "yes"], True),
        (["LABEL_0", "LABEL_1"], ["yes", "no"], None, ["no", "yes"], False),
    ],
)
def test_the_head_is_kept_only_for_the_classes_that_it_was_trained_on(
    dstrain, weights, in_data, given, classes, keeps_head
):
    model, _ = save_model("DistilBert", HEAD, dstrain.folder / "start", weights)
    write_rows(dstrain.folder / "train.csv", in_data)
    run = dstrain.train(STILL, {"data.labels": given}, base=CLASSIFY)
    assert saved_classes(run) == classes
    renewed = {
        name for name, value in model.state_dict().items() if not np.array_equal(run.weights[name], value)
    }
    assert renewed == (set() if keeps_head else {"classifier.weight", "classifier.bias"})


def test_the_report_draws_the_confusion_of_the_best_model(dstrain):
    save_model("Bert", "Model", dstrain.folder / "start")
    write_rows(dstrain.folder / "train.csv")
    job = {"data.eval": "train.csv", "train.eval_every": 1, "train.max_steps": 4, "train.best_metric": "loss"}
    run = dstrain.train(job, base=CLASSIFY)
    cells = json.loads((run.folder / "best" / "confusion.json").read_text())["cells"]
    right = sum(count for label, guess, count in cells if label == guess)
    assert 100 * right / 40 == pytest.approx(run.summary["best"]["eval"]["accuracy"])
    assert not [*run.folder.glob("*partial*"), *run.folder.glob("best/*~")]
    assert dstrain.run("report", run.folder, "-o", "report.html").status == 0
    assert '"is_best":true' in (dstrain.folder / "report.html").read_text()


def test_a_head_for_words_is_not_taken_for_one_for_texts(dstrain):
    model, _ = save_model("Bert", "ForTokenClassification", dstrain.folder / "start", LABELS)
    write_rows(dstrain.folder / "train.csv")
    run = dstrain.train(STILL, base=CLASSIFY)
    assert not np.array_equal(run.weights["classifier.weight"], model.classifier.weight.detach())


def test_all_classes_are_found_in_a_sorted_file_that_is_cut_short(dstrain):
    write_csv(dstrain.folder / "train.csv", ["text", "label"], [("ka", label) for label in "aaabbbccc"])
    save_model("Bert", "Model", dstrain.folder / "start")
    assert saved_classes(dstrain.train(STILL, {"data.max_examples": 2}, base=CLASSIFY)) == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("train", "test", "settings", "parts"),
    [
        ("ka,a\nlo,b\n", "ka,a\n\nlo,c\n", {}, ["test.csv:4", '"c"', "data.labels"]),
        ("ka,a\nlo,b\n", "ka,1\n", {}, ["test.csv:2", '"1"']),
        ("ka,a\nlo, \nmi,b\n", "ka,a\n", {}, ["train.csv:3", "has no label"]),
        ("ka,a\nlo,a\n", "ka,a\n", {}, ["only one class"]),
        ("ka,a\nlo,b\nmi,A\n", "ka,a\n", {}, ["train.csv:4", "only in case", "train.csv:2"]),
        ("ka,a\nlo,#N/A\n", "ka,a\n", {}, ["train.csv:3", "missing value"]),
        ("ka,3\nlo,3.75\n", "ka,3\n", {}, ["train.csv:3", "like a score", "data.labels"]),
        ("ka,[PAD]\nlo,\"['a', 'b']\"\n", "ka,a\n", {}, ["train.csv:3", "like a list"]),
        ("ka,a\nlo,[0 1]\n", "ka,a\n", {}, ["train.csv:3", "like a list"]),
        (",a\n ,b\n", "ka,a\n", {}, ["train.csv:2", "no text of data.train has a word"]),
        ("ka,a\nlo,b\n", "ka,a\n", {"data.labels": ["a", "c"]}, ["train.csv:3", '"b"', "of data.labels"]),
        ("ka,0\nlo,2\n", "ka,0\n", {"data.labels": ["a", "c"]}, ["train.csv:3", "count from 0"]),
        ("ka,a\nlo,b\n", "ka,a\n", {"data.labels": ["a", "b", "a"]}, ['"a" twice']),
    ],
)
def test_a_label_that_does_not_fit_is_named_with_its_row(dstrain, train, test, settings, parts):
    save_model("Bert", "Model", dstrain.folder / "start")
    for name, rows in ("train.csv", train), ("test.csv", test):
        (dstrain.folder / name).write_text("text,label\n" + rows)
    dstrain.attempt({"data.eval": "test.csv"}, settings, base=CLASSIFY).assert_error(2, *parts)


def test_fractions_are_classes_if_they_are_listed(dstrain):
    save_model("Bert", "Model", dstrain.folder / "start")
    (dstrain.folder / "train.csv").write_text("text,label\nka,1.1\nlo,1.2\n")
    run = dstrain.train(STILL, {"data.labels": ["1.1", "1.2"]}, base=CLASSIFY)
    assert saved_classes(run) == ["1.1", "1.2"]


def test_rows_and_columns_that_look_like_slips_are_named(dstrain):
    save_model("Bert", "Model", dstrain.folder / "start")
    (dstrain.folder / "train.csv").write_text("text,label\nka,a\n,a\nlo,b\nmi,b\nTotal,4\n")
    warnings = dstrain.train(STILL, base=CLASSIFY).stderr
    assert "texts with no word: 1, the first at train.csv:3" in warnings
    assert "only one text: 1, the first at train.csv:6" in warnings
    (dstrain.folder / "train.csv").write_text("question,sentence,label\nka,lo,a\nmi,so,b\n")
    dstrain.attempt(base=CLASSIFY).assert_error(2, "data.columns.text_pair to sentence")
    (dstrain.folder / "train.csv").write_text("ka,a\nlo,b\n")
    dstrain.attempt(base=CLASSIFY).assert_error(2, "has no header")


def test_a_model_that_scores_pairs_is_not_taken_for_a_classifier(dstrain):
    save_model("Bert", HEAD, dstrain.folder / "start", ["a", "b"], problem_type="multi_label_classification")
    dstrain.run("predict", "--model", "start", "--text", "ka").assert_error(
        2, "no head that gives one of several"
    )


def test_three_keys_are_enough_and_a_run_resumes(dstrain):
    save_model("Roberta", "ForMaskedLM", dstrain.folder / "start", hidden_dropout_prob=0.1)
    write_rows(dstrain.folder / "train.csv", pairs=True)
    job = {
        "model.pretrained": "start",
        "model.task": "text-classify",
        "data.train": "train.csv",
        "train.device": "cpu",
    }
    whole = dstrain.train(base=job)
    assert len(dstrain.train({"train.output_dir": "parts", "train.stop_after_step": 4}, base=job).lines) == 4
    assert_identical(dstrain.train({"train.output_dir": "parts"}, base=job), whole)
    dstrain.run("predict", "--model", "parts", "--text", "ka").assert_error(
        2, "trained on pairs", "--text-pair"
    )


def test_prepare_shows_where_the_class_is_predicted(dstrain):
    for name, expected in ("bert-tiny", "⟦ [CLS] → wh"), ("gpt-tiny", "[SEP] → wh"):
        job = TINY | {"model.name": name, "model.task": "text-classify"}
        assert expected in dstrain.run("prepare", "--show", 1, settings=job).stdout
