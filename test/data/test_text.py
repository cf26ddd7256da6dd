"""BPE and whole corpora against Transformers, and what only separate processes can show."""

import gzip
import json
import os
import random
import re
import signal
import subprocess
import time
import unicodedata
from pathlib import Path

import pytest

transformers = pytest.importorskip("transformers")

END = "<|endoftext|>"
AWKWARD = [
    *"asStdm 19.,-'|<>[]",
    *"    \t\n\n\x0b\x0c\x1c\x7f\x85\xa0\xad\u180e\u200b\u2028\u2029\u3000\ufffd\ue000\u0378",
    *"\xe9\u0301\u01c5\u02b0\xb2\u2167\u0663\u4e2d\u6587\u3002\u0915\u093f\u2019\U0001f600\U00020000",
    *["'s", "'re", "'ve", "'ll", "'LL", " the", "ing", END, END[:-1], END[1:], "[SEP]", "[MASK]"],
]
# Unicode 3.2's characters, which every library's tables have.
OLD_CHARACTERS = [
    c for c in map(chr, range(0x21, 0x10000)) if unicodedata.ucd_3_2_0.category(c) not in {"Cn", "Cs", "Co"}
]


def random_texts(alphabet, count, longest):
    generator = random.Random(11)
    return ["".join(generator.choices(alphabet, k=generator.randrange(longest))) for _ in range(count)]


def ids_of(tokenizer, texts):
    """As `tokenizer(texts)`, less the offsets, which take as long as the ids."""
    tokenizer.backend_tokenizer.no_truncation()  # Other tests leave their settings in it.
    tokenizer.backend_tokenizer.no_padding()
    return [e.ids for e in tokenizer.backend_tokenizer.encode_batch_fast(texts, add_special_tokens=False)]


def assert_same(ours, theirs):
    """Points to the first difference, where pytest would compare millions of ids for minutes."""
    if ours != theirs:
        at = next(i for i in range(len(ours) + 1) if ours[i : i + 1] != theirs[i : i + 1])
        pytest.fail(f"from {at} of {len(theirs)}: {ours[at : at + 8]} is not {theirs[at : at + 8]}")


@pytest.fixture(scope="session")
def gpt2_folder(real_data):
    return real_data / "tokenizers" / "gpt2"


@pytest.fixture(scope="session")
def gpt2(gpt2_folder):
    return transformers.GPT2TokenizerFast.from_pretrained(gpt2_folder)


@pytest.fixture(params=["bpe", "wordpiece"])
def pair(request, gpt2_folder, gpt2, bert_folder, bert_tokenizer):
    """How to ask dump_data for a tokenizer, Transformers' own, and its separator."""
    if request.param == "bpe":
        return {"bpe": gpt2_folder}, gpt2, gpt2.eos_token_id
    return {"tokenizer": bert_folder}, bert_tokenizer, bert_tokenizer.sep_token_id


def test_awkward_text_gets_gpt2s_ids(dump, gpt2_folder, gpt2):
    texts = [
        *random_texts([*AWKWARD, "\r", "\0"], 4000, 12),
        *(f"a{c}1{c} {c}'s" for c in OLD_CHARACTERS if unicodedata.category(c) != "Lo" or ord(c) % 16 == 0),
        *(unit * 50_001 for unit in ["a", " ", "\n", "=", "0", "\u4e2d"]),
        *random_texts("acgt", 1, 100_000),
    ]
    ours = dump("bpe", bpe=gpt2_folder, texts=texts)
    for text, mine, theirs in zip(texts, ours, gpt2(texts).input_ids, strict=True):
        assert mine == theirs, ascii(text[:40])


@pytest.mark.parametrize("source", ["gpt2", "bytes", "added tokens", "merges as lines"])
def test_tokenizers_pass_both_ways_between_dstrain_and_transformers(dump, gpt2_folder, tmp_path, source):
    texts = random_texts([*AWKWARD, "<pad>", "<pad>s", " lorem ipsum"], 300, 12)
    folder = {"gpt2": gpt2_folder, "bytes": "bytes"}.get(source, tmp_path / "theirs")
    if source in {"added tokens", "merges as lines"}:
        small = transformers.GPT2TokenizerFast().train_new_from_iterator(texts, 400)
        small.add_special_tokens({"pad_token": "<pad>"})
        small.add_tokens(["<pad>s", "lorem ipsum"])
        small.save_pretrained(folder)
        whole = json.loads((folder / "tokenizer.json").read_text(encoding="utf-8"))
        if source == "merges as lines":
            whole["model"]["merges"] = [" ".join(merge) for merge in whole["model"]["merges"]]
            (folder / "tokenizer.json").write_text(json.dumps(whole), encoding="utf-8")
        assert dump("bpe", bpe=folder, texts=texts) == small(texts).input_ids
    ours = dump("bpe", bpe=folder, texts=texts, save_to=tmp_path / "ours")
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "ours")(texts).input_ids == ours
    assert dump("bpe", bpe=tmp_path / "ours", texts=texts) == ours


@pytest.mark.parametrize("part", ["train", "valid", "test"])
def test_wikitext_gets_gpt2s_ids(dump, real_data, gpt2_folder, gpt2, part):
    path = real_data / "wikitext-2" / f"wiki.{part}.tokens.gz"
    text = gzip.decompress(path.read_bytes()).decode()
    # Transformers is slow on one long text. No word of GPT-2's pattern spans a full stop and a space.
    pieces = re.split(r"(?<=\.)(?= \n)", text) if part == "train" else [text]
    theirs = [i for ids in ids_of(gpt2, pieces) for i in ids]
    assert_same(dump("corpus", bpe=gpt2_folder, train=path)["ids"], theirs)


def test_wikitext_gets_berts_ids(dump, real_data, bert_folder, bert_tokenizer):
    text = gzip.decompress((real_data / "wikitext-2" / "wiki.valid.tokens.gz").read_bytes()).decode()
    ours = dump("corpus", tokenizer=bert_folder, eval=real_data / "wikitext-2")
    assert_same(ours["ids"], ids_of(bert_tokenizer, [text])[0])


def test_each_format_gives_the_ids_of_its_whole_documents(dump, real_data, questions_of, pair, tmp_path):
    choice, tokenizer, separator = pair
    chinese = sorted({q["context"] for q in questions_of(real_data / "xquad" / "xquad.zh.json")})
    play = (real_data / "tinyshakespeare" / "input.txt").read_text(encoding="utf-8")
    awkward = "x".join(random_texts(AWKWARD, 3, 150_000))
    speeches = play[:30_000].split("\n\n")
    articles = [f"Title\n\n{speech} <b> </do\n" for speech in speeches]

    (tmp_path / "AA").mkdir()
    (tmp_path / "AA" / "wiki_00").write_text(
        "".join(f'<doc id="{i}" url="u?curid={i}" title="T">\n{a}</doc>\n' for i, a in enumerate(articles))
    )
    records = [
        json.dumps({"id": 1, "text": text, "score": float("nan")}) + "\n" for text in [*chinese, awkward]
    ]
    (tmp_path / "AA" / "wiki_01").write_text("".join(records))
    (tmp_path / "b.txt").write_text(play, encoding="utf-8-sig", newline="\r\n")
    (tmp_path / "c.txt").write_text(awkward, encoding="utf-16")
    members = ["".join(chinese).encode()[part] for part in (slice(1001), slice(1001, None))]
    (tmp_path / "d.gz").write_bytes(b"".join(gzip.compress(member, 1) for member in members))

    documents = [*articles, *chinese, awkward, play, awkward, "".join(chinese)]
    ours = dump("corpus", **choice, train=tmp_path)
    assert_same(ours["ids"], [i for ids in ids_of(tokenizer, documents) for i in [separator, *ids]][1:])
    assert ours["documents"] == len(documents)


def start(build_dir, **request):
    process = subprocess.Popen(
        [build_dir / "test" / "dump_data", "corpus"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        encoding="utf-8",
    )
    process.stdin.write(json.dumps({"bpe": "bytes", "count": 10, **request}, default=str))
    process.stdin.close()
    process.stdin = None
    return process


def result_of(process):
    output, errors = process.communicate(timeout=120)
    assert process.returncode == 0, errors
    return json.loads(output), errors


def test_invalid_utf8_is_replaced_as_python_does_and_reported_every_time(build_dir, tmp_path):
    pieces = [bytes([b]) for b in b"a \n\r\x80\x9f\xa0\xbe\xc0\xc2\xe0\xe4\xed\xf0\xf4\xf5\x8f\x90"]
    pieces += ["\xe9\u4e2d".encode()] * 12  # Without valid characters it would be a file in another encoding.
    content = b"one\r\ntwo\n\xff" + b"".join(random.Random(3).choices(pieces, k=200_000)) + b"\xe4\xb8"
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "a.txt").write_text("ok")
    (tmp_path / "data" / "b.txt").write_bytes(content)
    text = content.decode(errors="replace").replace("\r\n", "\n")
    expected = [*b"ok", 256, *text.encode()]
    count = text.count("\ufffd")
    for name, built in [("data", True), ("moved", False)]:
        folder = (tmp_path / "data").rename(tmp_path / name)
        ours, errors = result_of(
            start(build_dir, train=folder, cache_dir=tmp_path / "c", count=len(expected))
        )
        assert_same(ours["ids"], expected)
        assert (ours["size"], ours["built"]) == (len(expected), built)
        assert f"in {count:,} places, first at {folder / 'b.txt'}:3" in errors


def test_of_jobs_that_start_together_one_builds(build_dir, tmp_path):
    (tmp_path / "text").write_text("some words\n" * 300_000)
    jobs = [start(build_dir, train=tmp_path / "text", cache_dir=tmp_path / "cache") for _ in range(6)]
    results = [result_of(job)[0] for job in jobs]
    assert sum(result.pop("built") for result in results) == 1
    assert all(result == results[0] for result in results)
    assert results[0]["size"] == 3_300_000
    assert [str(path) for path in (tmp_path / "cache").iterdir()] == [results[0]["file"]]


def test_a_killed_builder_leaves_nothing_that_lasts(build_dir, tmp_path):
    (tmp_path / "long.gz").write_bytes(gzip.compress(b"some words\n" * 100_000) * 200)
    (tmp_path / "short").write_text("some words")
    cache = tmp_path / "cache"
    victim = start(build_dir, train=tmp_path / "long.gz", cache_dir=cache)
    while victim.poll() is None and not any(path.stat().st_size for path in cache.glob("*.partial")):
        time.sleep(0.005)
    (tmp_path / "other").write_text("other words")
    other = result_of(start(build_dir, train=tmp_path / "other", cache_dir=cache))[0]["file"]
    victim.kill()
    victim.communicate()
    assert sorted(path.suffix for path in cache.iterdir()) == [".cache", ".lock", ".partial"]
    short = result_of(start(build_dir, train=tmp_path / "short", cache_dir=cache))[0]["file"]
    assert {str(path) for path in cache.iterdir()} == {other, short}


def test_a_builder_is_waited_for_only_while_it_runs(build_dir, tmp_path):
    (tmp_path / "long.gz").write_bytes(gzip.compress(b"some words\n" * 100_000) * 10)
    job = {"train": tmp_path / "long.gz", "cache_dir": tmp_path / "cache"}
    suspended = start(build_dir, **job)
    while suspended.poll() is None and not any((tmp_path / "cache").glob("*.partial")):
        time.sleep(0.002)
    suspended.send_signal(signal.SIGSTOP)
    try:
        ours, errors = result_of(start(build_dir, **job))
    finally:
        suspended.send_signal(signal.SIGCONT)
    assert "waiting for another process" in errors
    assert ours["built"]
    assert result_of(suspended)[0] == ours
    assert [str(path) for path in (tmp_path / "cache").glob("text-*")] == [ours["file"]]


@pytest.mark.parametrize(
    ("head", "unit", "tail"),
    [("", "word ", ""), ('{"text": "', "word\\n ", '"}'), ('<doc id="1">', "word ", "</doc>")],
)
def test_memory_does_not_grow_with_a_file_that_has_no_line_ends(build_dir, tmp_path, head, unit, tail):
    def peak_mebibytes(mebibytes):
        path = tmp_path / f"{mebibytes}.txt"
        path.write_text(head + unit * ((mebibytes << 20) // len(unit)) + tail)
        request = {"bpe": "bytes", "train": path, "cache_dir": tmp_path / "cache", "count": 40_000}
        process = start(build_dir, **request)
        process.stdout.read(1)  # It now waits for the pipe to drain, so its peak can be read.
        status = Path(f"/proc/{process.pid}/status").read_text().splitlines()
        peak = next(int(line.split()[1]) for line in status if line.startswith("VmHWM"))
        process.communicate()
        assert process.returncode == 0
        return peak / 1024

    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})  # So that the small file too keeps every core busy.
    try:
        assert peak_mebibytes(17) < peak_mebibytes(5) + 6
    finally:
        os.sched_setaffinity(0, cores)
