"""The manual's links, quoted messages and first config are held to the product."""

import json
import re


def prose_of(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors_of(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)$", prose_of(page), flags=re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere_and_the_readme_lists_every_page(repo):
    pages = sorted((repo / "docs").glob("*.md"))
    broken = []
    for page in [repo / "README.md", *pages]:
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


def test_the_config_in_getting_started_is_valid(dstrain, repo):
    text = re.search(r"```json\n(.*?)```", (repo / "docs" / "getting-started.md").read_text(), re.DOTALL)[1]
    (dstrain.folder / "squad.json").write_text(text)
    run = dstrain.run("check", "--config", "squad.json", "--ranks", 4, "--strict", "--json")
    assert run.status == 0, run.stderr
    assert json.loads(run.stdout)["train_batch_size"] == 32
