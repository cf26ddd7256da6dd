"""The manual's links, quoted messages and example configs are checked against the product."""

import csv
import json
import random
import re
import shlex

import transformers


def prose_of(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors_of(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)$", prose_of(page), flags=re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere_and_the_readme_lists_every_page(repo):
    pages = sorted((repo / "docs").glob("*.md"))
    broken = []
    for page in [repo / "README.md", repo / "CHANGELOG.md", *pages]:
        for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose_of(page)):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors_of(target)):
                broken.append(f"{page.name}: {link}")
    assert not broken
    assert [page.name for page in pages if f"(docs/{page.name})" not in prose_of(repo / "README.md")] == []


def test_the_messages_in_troubleshooting_are_the_programs(dstrain, repo):
    first_cells = re.findall(r"^\| (`.*?) \|", prose_of(repo / "docs" / "troubleshooting.md"), re.MULTILINE)
    quoted = [words for cell in first_cells for words in re.findall(r"`(.*?)`", cell)]
    program = dstrain.binary.read_bytes()
    assert len(quoted) > 30
    assert [words for words in quoted if words.encode() not in program] == []


def test_every_page_that_the_sources_name_exists(repo):
    files = [
        file for folder in ("apps", "cmake", "scripts", "src", "test") for file in (repo / folder).rglob("*")
    ]
    named = {
        (file.name, page)
        for file in files
        if file.is_file() and file.suffix != ".pyc"
        for page in re.findall(r"docs/[\w-]+\.md", file.read_text(errors="replace"))
    }
    assert named
    assert sorted((name, page) for name, page in named if not (repo / page).exists()) == []


def test_the_examples_in_getting_started_work(dstrain, repo):
    page = (repo / "docs" / "getting-started.md").read_text()
    _, questions_file, questions, notes, squad = re.findall(r"```json\n(.*?)```", page, re.DOTALL)
    files = {
        "squad.json": squad,
        "questions.json": questions,
        "questions/train.json": questions_file,
        "questions/dev.json": questions_file.replace("q1", "q2"),
        "notes.json": notes,
    }
    (dstrain.folder / "questions").mkdir()
    for name, text in files.items():
        (dstrain.folder / name).write_text(text)

    run = dstrain.run("check", "--config", "squad.json", "--ranks", 4, "--strict", "--json")
    assert run.status == 0, run.stderr
    assert json.loads(run.stdout)["train_batch_size"] == 32
    run = dstrain.run("check", "--config", "notes.json", "--strict")
    assert run.status == 0, run.stderr

    # A tiny model stands in for the one that squad.json trains.
    settings = {"train.max_steps": 2, "train.output_dir": "runs/squad"}
    run = dstrain.run("--config", repo / "configs" / "quickstart.json", settings=settings)
    assert run.status == 0, run.stderr
    run = dstrain.run("--config", "questions.json", "--strict", settings={"train.device": "cpu"})
    assert run.status == 0, run.stderr
    assert list(json.loads((dstrain.folder / "runs/questions/predictions.json").read_text())) == ["q2"]


def test_the_guide_goes_from_tickets_to_the_best_models_answers(dstrain, repo):
    """Its commands run as they are written. The weights are random, in a folder of the hub's name."""
    page = (repo / "docs" / "getting-started.md").read_text()
    guide = page[page.index("## Fine-tuning on your own file") : page.index("## Training on your own data")]
    [table], [config] = (re.findall(f"```{kind}\n(.*?)```", guide, re.DOTALL) for kind in ("csv", "json"))
    header, *examples = table.splitlines()
    draw = random.Random(0)
    rows = [
        f"{' '.join(draw.choices([*text.split(), 'unknown'], k=draw.randint(2, 8)))},{label}"
        for text, label in csv.reader(row.replace(", ", " ") for row in examples * 200)
    ]
    (dstrain.folder / "tickets.csv").write_text("\n".join([header, *rows]) + "\n")
    (dstrain.folder / "new.csv").write_text("text\nWhy a fee?\nMy card hasn't arrived\n")
    (dstrain.folder / "tickets.json").write_text(config)

    weights = dstrain.folder / json.loads(config)["model"]["pretrained"]
    words = [
        "[PAD]",
        "[UNK]",
        "[CLS]",
        "[SEP]",
        "[MASK]",
        *sorted(set(re.findall(r"\w+", " ".join(examples).lower()))),
    ]
    transformers.set_seed(0)
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    transformers.BertForPreTraining(transformers.BertConfig(vocab_size=len(words), **sizes)).save_pretrained(
        weights
    )
    (weights / "vocab.txt").write_text("\n".join(words) + "\n")

    printed = []
    for command in re.findall(r"^dstrain (.*)$", guide, re.MULTILINE):
        run = dstrain.run(*shlex.split(command))
        assert run.status == 0, run.stderr
        printed.append(run.stdout)
    assert printed[0].splitlines()[-1].startswith("OK: ")
    assert printed[2].startswith("card_arrival")
    answers = (dstrain.folder / "answers.jsonl").read_text().splitlines()
    assert [json.loads(line)["label"] for line in answers] == ["transfer_fee_charged", "card_arrival"]
    assert "transfer_fee_charged" in (dstrain.folder / "tickets.html").read_text()
