"""`predict --input` answers each row of a file as `predict` answers it alone, on any number of ranks."""

import csv
import gzip
import json
import os
from collections import Counter

import numpy as np
import pytest
import torch
import transformers
from harness import TINY_GPT
from PIL import Image
from reference import load_quietly, perturb
from test_predict import WORDS, assert_likeliest, ids_of, picture, predict, random_bert
from test_simulator import Simulated

IN_PAIRS = {"train.eval_batch_size": 2}


def write_rows(path, rows):
    if path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return path
    with path.open("w", newline="", encoding="utf-8-sig") as file:
        writer = csv.DictWriter(file, rows[0], delimiter=";")
        writer.writeheader()
        writer.writerows(rows)
    return path


def written(dstrain, model, rows, *arguments, settings=IN_PAIRS, ranks=None):
    output = dstrain.folder / "answers.jsonl"
    command = ("predict", "--model", model, "--input", rows, "--output", output, *arguments)
    run = dstrain.run(*command, settings=settings, ranks=ranks)
    assert (run.status, run.stdout) == (0, ""), run.stderr
    return output.read_bytes()


def parsed(content):
    """The lines, without their numbers."""
    lines = [json.loads(line) for line in content.splitlines()]
    assert [line.pop("row") for line in lines] == list(range(1, len(lines) + 1))
    return lines


def approximately(value):
    if isinstance(value, dict):
        return {key: approximately(item) for key, item in value.items()}
    if isinstance(value, list):
        return [approximately(item) for item in value]
    return pytest.approx(value, rel=1e-3) if isinstance(value, float) else value


def sentences(*lengths):
    generator = np.random.default_rng(0)
    return [" ".join(generator.choice(WORDS, length)) for length in lengths]


@pytest.fixture(scope="module")
def gpt(shared_dstrain):
    """A GPT over bytes that can chat, and its folder."""
    trained = shared_dstrain.train(
        {"train.max_steps": 1, "model.task": "chat", "data.max_length": 64}, base=TINY_GPT
    )
    folder = (trained.folder / "model").rename(shared_dstrain.folder / "gpt")
    torch.manual_seed(0)
    model = perturb(load_quietly(transformers.AutoModelForCausalLM, folder), 0.3)
    model.save_pretrained(folder)
    return model, folder


@pytest.fixture(scope="module")
def filler(shared_dstrain):
    return random_bert(shared_dstrain.folder / "filler", "MaskedLM"), shared_dstrain.folder / "filler"


def test_questions_come_from_a_table_or_squads_json_with_no_answers(dstrain):
    random_bert(dstrain.folder / "bert", "QuestionAnswering")
    windows = IN_PAIRS | {"data.max_length": 20, "data.doc_stride": 9, "data.max_query_length": 4}
    pairs = zip(sentences(2, 3, 1, 6, 2), sentences(45, 5, 12, 30, 8), strict=True)
    rows = [
        {"id": f"q{i}", "Question": question, "context": text} for i, (question, text) in enumerate(pairs)
    ]
    content = written(
        dstrain, "bert", write_rows(dstrain.folder / "q.csv", rows), "--top", 2, settings=windows
    )
    lines = parsed(content)
    assert [line.pop("id") for line in lines] == [row["id"] for row in rows]
    assert [line.pop("truncated", False) for line in lines] == [False, False, False, True, False]
    for index in (1, 3):
        asked = ("--question", rows[index]["Question"], "--context", rows[index]["context"], "--top", 2)
        assert lines[index] == approximately(predict(dstrain, "bert", *asked, settings=windows))

    paragraphs = [
        {"context": r["context"], "qas": [{"id": r["id"], "question": r["Question"]}]} for r in rows
    ]
    (dstrain.folder / "q.json.gz").write_bytes(
        gzip.compress(json.dumps({"data": [{"paragraphs": paragraphs}]}).encode())
    )
    assert written(dstrain, "bert", "q.json.gz", "--top", 2, settings=windows, ranks=2) == content


def test_masks_are_filled_as_transformers_fills_them_on_any_ranks_and_on_the_simulator(
    dstrain, filler, repo, build_dir
):
    model, folder = filler
    texts = [f"{text} [MASK] w1{' [MASK]' * (len(text) % 2)}" for text in sentences(3, 20, 1, 8, 9, 4, 15)]
    rows = dstrain.folder / "rows.txt"
    rows.write_text("\r\n".join([*texts[:2], " ", *texts[2:]]), encoding="utf-16", newline="")
    content = written(dstrain, folder, rows, "--top", 3)
    for line, text in zip(parsed(content), texts, strict=True):
        ids = ids_of("[CLS]", *text.split(), "[SEP]")
        for candidates, logits in zip(line["masks"], model(ids).logits[ids == 4], strict=True):
            assert_likeliest(candidates, logits, 3)
    assert written(dstrain, folder, rows, "--top", 3, ranks=3) == content

    gpu = Simulated(repo, build_dir, dstrain.folder)
    gpu.options = ["--gpus", 2]
    on_gpus = written(gpu, folder, rows, "--top", 3, settings=IN_PAIRS | {"train.device": "cuda"}, ranks=2)
    assert parsed(on_gpus) == approximately(parsed(content))


def test_texts_are_continued_as_transformers_continues_them(dstrain, gpt):
    model, folder = gpt
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    rows = [{"id": 7, "body": 'Ünï "once"\nupon'}, {"id": None, "body": "=a"}]
    write_rows(dstrain.folder / "rows.jsonl", rows)
    arguments = ("predict", "--model", folder, "--input", "rows.jsonl", "--max-new-tokens", 6)
    dstrain.run(*arguments, settings={"model.task": "lm"}).assert_error(2, "rows.jsonl:1", '"id", "body"')
    lines = parsed(dstrain.run(*arguments, settings={"model.task": "lm", "data.columns.text": "body"}).stdout)
    assert [line.get("id") for line in lines] == [7, None]
    for line, row in zip(lines, rows, strict=True):
        ids = model.generate(
            **tokenizer(row["body"], return_tensors="pt"), max_new_tokens=6, do_sample=False
        )[0]
        assert (line["new_tokens"], line["text"]) == (ids[-6:].tolist(), tokenizer.decode(ids))


def test_each_row_draws_its_own_tokens_from_the_nucleus_by_the_seed(dstrain, gpt):
    model, folder = gpt
    (dstrain.folder / "same.txt").write_text("ab\n" * 400)

    def draw(seed, ranks=None):
        arguments = ("--max-new-tokens", 1, "--top-p", 0.3, "--seed", seed)
        return written(dstrain, folder, "same.txt", *arguments, settings={"model.task": "lm"}, ranks=ranks)

    content = draw(1)
    assert content == draw(1, ranks=3) != draw(2)
    ids = transformers.AutoTokenizer.from_pretrained(folder)("ab", return_tensors="pt").input_ids
    expected = transformers.TopPLogitsWarper(0.3)(ids, model(ids).logits[:, -1].detach())[0].softmax(0)
    drawn = Counter(line["new_tokens"][0] for line in parsed(content))
    assert len(drawn) > 2
    assert set(drawn) == set(expected.nonzero().flatten().tolist())
    for token, count in drawn.items():
        assert abs(count - 400 * expected[token]) < 4 * (400 * expected[token]) ** 0.5


def test_a_chat_is_answered_from_its_last_question(dstrain, gpt):
    def say(role, content):
        return {"role": role, "content": content}

    model, folder = gpt
    earlier = [say("user", "a"), say("assistant", "b"), say("user", "c")]
    rows = [
        {"prompt": "hi"},
        {"prompt": "hi", "completion": "left out"},
        {"messages": [say("system", "own"), say("user", "hi")]},
        {"messages": [*earlier, say("assistant", "left out")]},
    ]
    asked = [[say("system", "usual"), say("user", "hi")]] * 2 + [
        rows[2]["messages"],
        [say("system", "usual"), *earlier],
    ]
    arguments = ("--system", "usual", "--max-new-tokens", 2, "--top", 3)
    lines = parsed(written(dstrain, folder, write_rows(dstrain.folder / "chats.jsonl", rows), *arguments))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    for line, messages in zip(lines, asked, strict=True):
        ids = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt"
        ).input_ids
        assert_likeliest(line["candidates"], model(ids).logits[0, -1], 3)
    (dstrain.folder / "plain").write_text("hi\n")
    assert parsed(written(dstrain, folder, "plain", *arguments)) == lines[:1]
    write_rows(dstrain.folder / "chats.jsonl", [rows[0], {"question": "hi"}])
    refused = dstrain.run("predict", "--model", folder, "--input", "chats.jsonl", *arguments)
    refused.assert_error(2, "chats.jsonl:2", '"question"', "data.columns.prompt")


def test_texts_are_classified_as_transformers_classifies_them(dstrain):
    model = random_bert(dstrain.folder / "bert", "SequenceClassification")
    texts = sentences(3, 12, 1, 40, 6)
    rows = write_rows(dstrain.folder / "rows.csv", [{"note": "x", "Text": text} for text in texts])
    content = written(dstrain, "bert", rows, "--top", 2)
    for line, text in zip(parsed(content), texts, strict=True):
        assert_likeliest(line["candidates"], model(ids_of("[CLS]", *text.split()[:30], "[SEP]")).logits[0], 2)
        assert line.get("truncated", False) == (len(text.split()) > 30)
    assert written(dstrain, "bert", rows, "--top", 2, ranks=2) == content


def test_words_are_tagged_from_a_list_a_text_or_conll(dstrain):
    random_bert(dstrain.folder / "bert", "TokenClassification")
    texts = sentences(3, 12, 5)
    (dstrain.folder / "rows.conll").write_text("\n\n".join(text.replace(" ", "\n") for text in texts))
    content = written(dstrain, "bert", "rows.conll")
    lists = write_rows(dstrain.folder / "rows.csv", [{"n": 1, "tokens": text.split()} for text in texts])
    assert written(dstrain, "bert", lists, ranks=2) == content
    (dstrain.folder / "rows.txt").write_text("\n".join(texts))
    lines = parsed(written(dstrain, "bert", "rows.txt"))
    assert lines[1] == approximately(predict(dstrain, "bert", "--text", texts[1]))
    assert [line["tags"] for line in lines] == [line["tags"] for line in parsed(content)]


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("prose.txt", "ka lo mi\n\nso ka lo\n", [["ka", "lo", "mi"], ["so", "ka", "lo"]]),
        ("tagged.txt", "ka NN\nlo VB\n\nmi NN\n", [["ka", "lo"], ["mi"]]),
        ("short.tsv", "id\ttext\n1\tka lo\n2\tmi\n3\tso\n", [["ka", "lo"], ["mi"], ["so"]]),
        ("words.tsv", "sentence_id\tword\n1\tka\n1\tlo\n2\tmi\n", [["ka", "lo"], ["mi"]]),
    ],
)
def test_a_tagger_tells_prose_and_tables_from_conll(shared_dstrain, name, content, expected):
    random_bert(shared_dstrain.folder / "tagger", "TokenClassification")
    (shared_dstrain.folder / name).write_text(content)
    lines = parsed(written(shared_dstrain, "tagger", name, "--overwrite"))
    assert [line["tokens"] for line in lines] == expected


def test_every_row_of_a_spreadsheet_s_file_is_answered(dstrain):
    random_bert(dstrain.folder / "bert", "SequenceClassification")
    (dstrain.folder / "sheet.txt").write_text(
        "id\ttext\ttext_pair\nA\tka\t\nB\t\t\nC\tlo\t\n", encoding="utf-16"
    )
    assert [line["id"] for line in parsed(written(dstrain, "bert", "sheet.txt"))] == ["A", "B", "C"]
    (dstrain.folder / "column.csv").write_text('text\nka\n""\n\nlo\n')
    assert len(parsed(written(dstrain, "bert", "column.csv"))) == 3


def test_a_folder_of_images_is_labelled(dstrain):
    job = {"model.name": "resnet20", "data.train": "synthetic", "data.eval": False, "train.device": "cpu"}
    model = dstrain.train(job, base={"train.max_steps": 1, "train_batch_size": 2}).folder
    names = ["a.png", "b.png", "more/c.png"]
    (dstrain.folder / "photos" / "more").mkdir(parents=True)
    for turns, name in enumerate(names):
        picture(40, 40).rotate(90 * turns, Image.Resampling.NEAREST).save(dstrain.folder / "photos" / name)
    content = written(dstrain, model, "photos")
    lines = parsed(content)
    assert [line.pop("id") for line in lines] == names
    assert lines[1] == approximately(predict(dstrain, model, "--image", "photos/b.png")) != lines[0]
    assert written(dstrain, model, "photos", ranks=2) == content


def test_it_replaces_only_its_own_output_and_never_the_input(dstrain, filler):
    rows, output = dstrain.folder / "rows.txt", dstrain.folder / "answers.jsonl"
    rows.write_text("w1 [MASK]\n")
    command = ("predict", "--model", filler[1], "--input", rows, "--output")
    edited = written(dstrain, filler[1], rows).replace(b"w1", b"w2")
    output.write_bytes(edited)
    dstrain.run(*command, output).assert_error(2, "is there already", "--overwrite")
    assert output.read_bytes() == edited
    assert written(dstrain, filler[1], rows, "--overwrite") != edited

    (dstrain.folder / "link").symlink_to(rows)
    dstrain.run(*command, "link", "--overwrite").assert_error(2, "which is the input")
    os.mkfifo(dstrain.folder / "pipe")
    dstrain.run(*command, "pipe", "--overwrite").assert_error(2, "not a plain file")
    assert rows.read_text() == "w1 [MASK]\n"


def test_a_bad_row_is_named_and_leaves_the_earlier_output(dstrain, filler):
    rows = dstrain.folder / "rows.txt"
    rows.write_text("[MASK]\n" * 6)
    content = written(dstrain, filler[1], rows)
    rows.write_text("[MASK]\n" * 6 + "\nw1\n")
    (dstrain.folder / "ragged.csv").write_text("text,note\n[MASK],a\n[MASK],b,c\n")
    (dstrain.folder / "empty.txt").write_text("\n")
    command = ("predict", "--model", filler[1], "--output", "answers.jsonl", "--input")
    dstrain.run(*command, "rows.txt", settings=IN_PAIRS, ranks=2).assert_error(2, "rows.txt:8 has none")
    dstrain.run(*command, "ragged.csv").assert_error(2, "ragged.csv:3")
    dstrain.run(*command, "empty.txt").assert_error(2, "empty.txt has no rows")
    dstrain.run(*command, "rows.txt", "--text", "[MASK]").assert_error(2, "--input excludes --text")
    assert [path.read_bytes() for path in dstrain.folder.glob("answers*")] == [content]
