"""token-classify against Transformers and seqeval, and CoNLL as people save it."""

import json
import random

import pytest
import torch
import transformers
from harness import PLAIN_SGD, assert_matches, layout
from reference import load_quietly
from seqeval import metrics
from small_models import JOB, LENGTH, assert_trains_as, save_model, save_tokenizer, sentences, write_csv

TAGS = ["O", "B-PER", "I-PER", "B-creative-work", "I-creative-work"]
TAG = JOB | {"model.task": "token-classify", "data.train": "train.conll"}
HEAD = "ForTokenClassification"


def write_conll(path, count, longest, tags=TAGS, seed=0):
    """The tags are in any order, so every rule for where an entity begins and ends comes up."""
    draw = random.Random(seed)
    tagged = [(words, draw.choices(tags, k=len(words))) for words in sentences(count, longest, seed)]
    path.write_text("".join("".join(map("{}\t{}\n".format, *sentence)) + "\n" for sentence in tagged))
    return tagged


def run_on(model, tokenizer, tagged):
    """The loss, and each word's likeliest tag. A word's first token has its tag."""
    inputs = tokenizer(
        [words for words, _ in tagged], is_split_into_words=True, padding=True, return_tensors="pt"
    )
    assert inputs["input_ids"].shape[1] <= LENGTH
    labels = torch.full_like(inputs["input_ids"], -100)
    for row, (_, tags) in enumerate(tagged):
        for word, tag in enumerate(tags):
            labels[row, inputs.word_to_tokens(row, word).start] = model.config.label2id[tag]
    output = model(**inputs, labels=labels)
    guesses = [logits[row >= 0].argmax(1).tolist() for logits, row in zip(output.logits, labels, strict=True)]
    return output.loss, [[model.config.id2label[guess] for guess in row] for row in guesses]


def scores_of(tagged, guesses):
    truth = [tags for _, tags in tagged]
    names = ["precision", "recall", "f1", "accuracy"]
    return {name: 100 * getattr(metrics, f"{name}_score")(truth, guesses) for name in names} | {
        "count": len(tagged)
    }


@pytest.mark.parametrize(
    ("kind", "tags"), [("Bert", TAGS), ("Roberta", TAGS), ("DistilBert", [*TAGS, "E-PER", "S-PER"])]
)
def test_twenty_steps_are_those_of_transformers_and_the_scores_those_of_seqeval(
    dstrain, build_dir, kind, tags
):
    model, _ = save_model(kind, HEAD, dstrain.folder / "start", tags)
    tagged = write_conll(dstrain.folder / "train.conll", 40, 5, tags)
    held_out = write_conll(dstrain.folder / "test.conll", 150, 5, tags, seed=1)
    # The weights' head says which task it is.
    run = dstrain.train({"data.train": "train.conll", "data.eval": "test.conll"}, layout(1), base=JOB)

    tokenizer = transformers.AutoTokenizer.from_pretrained(dstrain.folder / "start", add_prefix_space=True)
    assert_trains_as(run, model, build_dir, tagged, lambda batch: run_on(model, tokenizer, batch)[0])

    folder = run.folder / "model"
    saved = load_quietly(transformers.AutoModelForTokenClassification, folder)
    assert type(saved) is type(model)
    loss, guesses = run_on(saved, transformers.AutoTokenizer.from_pretrained(folder), held_out)
    assert run.summary["eval"] == pytest.approx(
        scores_of(held_out, guesses) | {"loss": loss.item()}, abs=1e-4
    )
    assert run.summary["eval"]["f1"] > 0

    text = "kalomi so lora nu kape"
    ours = json.loads(dstrain.run("predict", "--model", folder, "--text", text, "--json").stdout)
    pipeline = transformers.pipeline("token-classification", str(folder), device="cpu", ignore_labels=[])
    starts = [text.index(word) for word in text.split()]
    first_tokens = [next(token for token in pipeline(text) if token["end"] > start) for start in starts]
    assert (ours["tokens"], ours["tags"]) == (text.split(), [token["entity"] for token in first_tokens])
    found = [(entity["label"], entity["first_word"], entity["last_word"]) for entity in ours["entities"]]
    assert found == metrics.sequence_labeling.get_entities(ours["tags"])
    assert all(text[entity["start"] : entity["end"]] == entity["text"] for entity in ours["entities"])


def test_every_word_of_a_long_sentence_is_scored_once_and_entities_span_its_windows(dstrain):
    # Its layers add nothing and it has no positions, so a word's tag does not depend on its window.
    model, tokenizer = save_model("Bert", HEAD, dstrain.folder / "start", TAGS)
    for name, parameter in model.named_parameters():
        if "output.dense" in name or "position" in name:
            parameter.data.zero_()
    model.save_pretrained(dstrain.folder / "start")
    tagged = write_conll(dstrain.folder / "test.conll", 12, 90)
    tagged.append(
        (["ka", "ka" * 40, "\u200b", "lo"], ["O", "B-PER", "I-PER", "I-PER"])
    )  # Too many tokens, and none.
    with (dstrain.folder / "test.conll").open("a") as file:
        file.writelines(map("{}\t{}\n".format, *tagged[-1]))

    def guess(word):
        first = [*tokenizer(word, add_special_tokens=False)["input_ids"], tokenizer.unk_token_id][0]
        return TAGS[model(torch.tensor([[first]])).logits.argmax().item()]

    run = dstrain.run(
        "eval",
        "--model",
        "start",
        settings={"data.eval": "test.conll", "data.max_length": 18, "train.device": "cpu"},
    )
    assert "split into windows" in run.stderr
    scores = json.loads(run.stdout)
    expected = scores_of(tagged, [list(map(guess, words)) for words, _ in tagged])
    assert {name: scores[name] for name in expected} == pytest.approx(expected)


def test_the_split_does_not_change_the_answer_even_with_dropout(dstrain):
    save_model("DistilBert", "ForMaskedLM", dstrain.folder / "start")
    write_conll(dstrain.folder / "train.conll", 25, 30)
    job = TAG | {
        "model.dropout": 0.2,
        "data.eval_fraction": 0.2,
        "train.max_steps": 4,
        "train_batch_size": 18,
    }
    alone = dstrain.train(PLAIN_SGD, base=job)
    for stage in range(4):
        run = dstrain.train(PLAIN_SGD, layout(stage, 2), base=job, ranks=3)
        assert_matches(run, alone)
        assert run.summary["eval"] == pytest.approx(alone.summary["eval"], rel=1e-5)


SENTENCES = [(["#", "kalo", "mi"], ["O", "B-X", "I-X"]), (['"', "so"], ["O", "B-X"])]
SHOWN = [
    "[CLS]⟦ [UNK] → O⟧⟦ ka → B-X⟧lo⟦ mi → I-X⟧ [SEP]",
    "[CLS]⟦ [UNK] → O⟧⟦ so → B-X⟧ [SEP]",
]


def lines(pattern, end="\n", start=""):
    return "".join(
        start
        + "".join(
            pattern.format(n=n, word=word, tag=tag)
            for n, (word, tag) in enumerate(zip(*sentence, strict=True), 1)
        )
        + end
        for sentence in SENTENCES
    )


FORMS = {
    "wnut.conll": (lines("{word}\t{tag}\n", end="\t\n"), {}),
    "2003.txt": ("-DOCSTART- -X- -X- O\n\n" + lines("{word} NNP  B-NP {tag} \n"), {}),
    "windows.bio": ("\ufeff\r\n" + lines("{word}\t{tag}\r\n", end="\r\n \r\n").rstrip(), {}),
    "sheet.tsv": (
        "My tags\t\t\n\t\t\nTag\tWord\tNote\n"
        + lines("{tag}\t{word}\tx\n", end="\t\t\n").replace('"', '""""'),
        {},
    ),
    "quoted.tsv": (lines('"{word}"\t"{tag}"\n', end='""\t""\n').replace('"""', '""""'), {}),
    "ud.conllu": (
        lines("{n}\t{word}\t_\t{tag}" + "\t_" * 6 + "\n", start="# text = a b\n1-2\tab" + "\t_" * 8 + "\n"),
        {},
    ),
    "germeval.tsv": (lines("{n}\t{word}\t{tag}\tO\n", start="#\tsource\t[2009]\n"), {"data.columns.tags": 3}),
    "ids.tsv": ('sentence_id\twords\tlabels\n7\t#\tO\n7\tkalo\tB-X\n7\tmi\tI-X\n8\t"\tO\n8\tso\tB-X\n', {}),
    "rows.tsv": ('tokens\ttags\n# kalo mi\tO B-X I-X\n""" so"\tO B-X\n', {}),
    "hub.jsonl": (
        '{"tokens": ["#", "kalo", "mi"], "ner_tags": [0, 1, 2]}\n'
        '{"tokens": ["\\"", "so"], "ner_tags": [0, 1]}\n',
        {"data.labels": ["O", "B-X", "I-X"]},
    ),
}


def prepare(dstrain, name, content, settings=None):
    save_tokenizer("Bert", dstrain.folder / "words")
    (dstrain.folder / name).write_bytes(content.encode())
    job = {
        "model.name": "bert-tiny",
        "model.task": "token-classify",
        "data.train": name,
        "data.tokenizer": "words",
    }
    return dstrain.run("prepare", "--show", 9, settings=job | (settings or {}))


@pytest.mark.parametrize("name", FORMS)
def test_each_form_of_a_file_gives_the_same_samples(dstrain, name):
    run = prepare(dstrain, name, *FORMS[name])
    assert sorted(line.strip() for line in run.stdout.splitlines() if "[CLS]" in line) == sorted(SHOWN), (
        run.stderr
    )


@pytest.mark.parametrize(
    ("name", "content", "parts"),
    [
        ("a.conll", "ka\tO\nlo\t\nmi\tB-X\n", ["a.conll:2", "1 column", "give every word a tag"]),
        ("a.conll", "ka O\nlo mi B-X\nmi O\n", ["a.conll:2", "3 columns", "tabs"]),
        ("a.conll", "ka\nlo\n\nmi\n", ["a.conll:1", "no column of tags"]),
        ("a.conll", "ka\tO\nlo\t0\nmi\tB-X\n", ["a.conll:2", 'the tag "0" is not O']),
        ("a.conll", "ka\tO\n" + "x" * 70_000 + "\tO\n", ["a.conll:2", "limit"]),
        ("a.conll", "O ka\nB-X lo\n", ["column 1 looks like the tags", "data.columns.tags"]),
        ("a.tsv", "1\tka\tB-X\tO\n2\tlo\tI-X\tB-X\n3\tmi\tO\tO\n", ["column 3 looks like the tags"]),
        ("a.conll", "\n\n", ["no examples"]),
        ("a.jsonl", '{"tokens": ["ka", "lo"], "tags": ["O"]}\n', ["a.jsonl:1", "1 tags for 2 words"]),
        ("a.jsonl", '{"tokens": ["ka", "lo"], "tags": ["O", ""]}\n', ["a.jsonl:1", "no tag for word 2"]),
        ("a.jsonl", '{"tokens": ["ka", "lo"], "tags": [0, 1]}\n', ["a.jsonl:1", "numbers", "data.labels"]),
        ("a.csv", "tokens,tags\nka,O\nlo,B-X\n,\nmi,O\n", ["a.csv:2", "every sentence", "one word"]),
    ],
    ids=lambda value: value[-1] if isinstance(value, list) else "",
)
def test_a_faulty_file_is_refused_with_its_line(dstrain, name, content, parts):
    prepare(dstrain, name, content).assert_error(2, *parts)


def test_a_tag_that_only_the_evaluation_data_has_is_named_with_its_line(dstrain):
    write_csv(dstrain.folder / "train.csv", ["tokens", "tags"], SENTENCES)
    run = prepare(
        dstrain,
        "test.conll",
        "ka\tO\n\nlo\tO\nmi\tB-Y\n",
        {"data.train": "train.csv", "data.eval": "test.conll"},
    )
    run.assert_error(2, "test.conll:4", '"B-Y"')
