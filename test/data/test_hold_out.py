"""data.eval_fraction: what is held out of examples, corpora and SQuAD."""

import json
import random
from collections import Counter

import pytest


def test_the_share_is_exact_and_does_not_depend_on_the_order_or_the_cap(dump):
    texts = [f"example {i}" for i in range(1000)]
    parts = dump("held_out", texts=texts, eval_fraction=0.1)
    assert len(parts["eval"]) == 100
    assert sorted(parts["train"] + parts["eval"]) == list(range(1000))
    assert 30 < sum(index < 500 for index in parts["eval"]) < 70  # Four standard deviations.

    shuffled = random.Random(0).sample(texts, len(texts))
    again = dump("held_out", texts=shuffled, eval_fraction=0.1)
    assert {shuffled[i] for i in again["eval"]} == {texts[i] for i in parts["eval"]}
    capped = dump("held_out", texts=texts, eval_fraction=0.1, max_examples=20)
    assert capped == {split: indices[:20] for split, indices in parts.items()}


def test_near_copies_stay_together(dump):
    texts = [
        spelling.format(i) for spelling in ("Is it {}?", " is it  {}", "IS IT {}!\n") for i in range(100)
    ]
    held = dump("held_out", texts=texts, eval_fraction=0.2)["eval"]
    assert list(Counter(index % 100 for index in held).values()) == [3] * 20


def test_each_class_gives_its_share_and_keeps_an_example(dump):
    labels = [0] * 400 + [1] * 80 + [2] * 20 + list(range(3, 23))
    held = dump("held_out", texts=[str(i) for i in range(len(labels))], labels=labels, eval_fraction=0.5)[
        "eval"
    ]
    assert Counter(labels[index] for index in held) == {0: 208, 1: 42, 2: 10}
    assert dump("held_out", texts=["a", "a", "b"], eval_fraction=0.01) == {"train": [0, 1], "eval": [2]}


def documents_of(dump, path, fraction):
    """Those of training, and those that are held out."""
    parts = (
        dump("corpus", bpe="bytes", eval_fraction=fraction, **{split: path})["ids"]
        for split in ("train", "eval")
    )
    return [bytes(0 if i == 256 else i for i in ids).decode().strip("\0").split("\0") for ids in parts]


def test_a_corpus_gives_whole_documents_with_their_copies(dump, tmp_path):
    documents = [f"document {i:03}" for i in range(200)] * 2
    (tmp_path / "a.csv").write_text("text\n" + "\n".join(documents))
    train, held = documents_of(dump, tmp_path / "a.csv", 0.1)
    assert len(held) == 40
    assert train == [document for document in documents if document not in held]


@pytest.mark.parametrize("word", ["word{} ", "中{}"])
def test_a_long_document_gives_its_end(dump, tmp_path, word):
    book = "".join(word.format(i) for i in range(30_000))
    notes = [f"note {i}" for i in range(10, 50)]
    (tmp_path / "a.txt").write_text(book)
    (tmp_path / "b.jsonl").write_text("\n".join(json.dumps({"text": note}) for note in notes))
    train, held = documents_of(dump, tmp_path, 0.25)
    assert train[0] + held[0] == book
    assert 0 <= len(book.encode()) / 4 - len(held[0].encode()) < 70
    assert held[0].startswith(" ") == (" " in book)
    assert len(held[1:]) == 10 and sorted(train[1:] + held[1:]) == notes


def test_squad_is_held_out_by_context(dump, real_data, questions_of, bert_folder):
    path = real_data / "xquad" / "xquad.zh.json"
    context_of = {question["id"]: question["context"] for question in questions_of(path)}
    train, held = (
        {
            window["id"]
            for window in dump("windows", tokenizer=bert_folder, eval_fraction=0.2, **{split: path})
        }
        for split in ("train", "eval")
    )
    assert train | held == context_of.keys()
    assert 0 <= 0.2 * len(context_of) - len(held) < 5
    assert not {context_of[i] for i in train} & {context_of[i] for i in held}
