"""The table reader, against Python's csv and json and against pyarrow."""

import csv
import datetime
import gzip
import io
import json
import random
import shutil
import subprocess
import unicodedata

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

TEXT_AND_LABEL = {"text": "", "label": ""}


def csv_of(rows, **dialect):
    out = io.StringIO()
    csv.writer(out, **dialect).writerows(rows)
    return out.getvalue()


@pytest.fixture
def save(tmp_path):
    def write(name, content):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write


@pytest.fixture
def cells(dump):
    """Each row whole, or with `read` the columns that it names."""

    def run(path, columns=TEXT_AND_LABEL, **request):
        return [row["cells"] for row in dump("rows", train=path, columns=columns, **request)["rows"]]

    return run


@pytest.fixture
def refusal(build_dir):
    def run(path, columns=TEXT_AND_LABEL, kind="text", program=build_dir / "test" / "dump_data"):
        request = {"train": str(path), "columns": columns, "read": dict.fromkeys(columns, kind)}
        result = subprocess.run([program, "rows"], input=json.dumps(request), capture_output=True, text=True)
        assert result.returncode == 2, result.stdout + result.stderr
        return result.stderr

    return run


@pytest.mark.parametrize("separator", ",;\t|")
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_what_pythons_csv_writes_is_read_back(save, cells, separator, quoting):
    chance = random.Random(separator)
    pieces = [*",;|\"' \n", '""', "é", "中", "\\", "word", "text"]
    rows = [
        [str(i), *("".join(chance.choices(pieces, k=chance.randint(0, 9))) for _ in "ab")] for i in range(400)
    ]
    rows[7][1] = 'long\t"\n' * 50_000
    names = ["id", "text", "label"]
    path = save("a.csv", csv_of([names, *rows], delimiter=separator, quoting=quoting))
    assert cells(path) == [dict(zip(names, row, strict=True)) for row in rows if (row[1] + row[2]).strip()]


def test_real_files_give_the_rows_of_python_and_pyarrow(cells, real_data):
    banking = real_data / "banking77" / "train.csv.gz"
    with gzip.open(banking, "rt") as lines:
        assert cells(banking) == list(csv.DictReader(lines))
    for name in ("gsm8k/test", "oasst/chat"):
        rows = pq.read_table(real_data / f"{name}.parquet").to_pylist()
        assert cells(real_data / f"{name}.parquet") == rows == cells(real_data / f"{name}.jsonl.gz")


HEADER = ["id", "text", "label"]
BODY = [["1", 'Café, "cold"; again', "food"], ["2", "two\nlines", "text"], ["3", "plain", "other"]]
CLEAN = csv_of([HEADER, *BODY])
SAVED = {
    "semicolons and a mark": "\ufeff" + csv_of([HEADER, *BODY], delimiter=";"),
    "Unicode text": csv_of([HEADER, *BODY], delimiter="\t").encode("utf-16"),
    "a separator line": "sep=:\r\n" + csv_of([HEADER, *BODY], delimiter=":"),
    "a title": "Tickets, by text\n\n" + csv_of([HEADER, *BODY], delimiter=";"),
    "a padded title": csv_of([["Tickets", "", ""], ["Exported:", "today", ""], ["", "", ""], HEADER, *BODY]),
    "empty rows": csv_of([[], HEADER, ["", "", ""], BODY[0], [" "], [], *BODY[1:], ["", "", ""]]),
    "units and totals": csv_of([HEADER, ["no.", "", ""], *BODY, ["Total: 3", "", ""]]),
    "other headers": csv_of([["ID", " Text\u00a0", "LABEL "], *BODY]),
    "empty columns": csv_of([["", *row, "", ""] for row in [HEADER, *BODY]]),
    "a separator after each row": csv_of([HEADER, *([*row, ""] for row in BODY)]),
    "spaces after separators": 'id, text, label\n1, "Café, ""cold""; again", food\n'
    '2, "two\nlines", text\n3, plain, other',
    "old Mac line ends": csv_of([HEADER, *BODY], lineterminator="\r", quoting=csv.QUOTE_ALL),
    "two files joined": csv_of([HEADER, BODY[0]]) + "\ufeff" + csv_of([HEADER, *BODY[1:]]),
    "gzip": gzip.compress(CLEAN.encode()),
    "JSON": json.dumps([dict(zip(HEADER, row, strict=True)) for row in BODY], indent=1),
}


@pytest.mark.parametrize("content", SAVED.values(), ids=SAVED)
def test_a_table_as_people_save_it_gives_the_clean_rows(save, cells, content):
    rows = cells(save("a.txt", content), read={"text": "text", "label": "label"})
    assert rows == [{"text": text, "label": label} for _, text, label in BODY]


def test_a_tsv_file_that_quotes_nothing_keeps_its_quotes(save, cells):
    filler = ["plain"] * 40_000
    for texts in (
        ['"Quoted"', '"Hi" he said'],
        ['"Open', 'closed"'],
        [*filler, '"never closed', 'a 5" disk'],
    ):
        path = save("a.tsv", "text\tlabel\n" + "".join(f"{text}\tx\n" for text in texts))
        assert [row["text"] for row in cells(path)] == texts


FAULTS = {
    "a field too many": (
        CLEAN + "4,a,b,c\n",
        'a.csv:6: the row has 4 fields, and the header names 3; put quotes around a field that has a ","',
    ),
    "an empty field too many": (CLEAN + "4,a,b,\n", "a.csv:6: the row has 4 fields"),
    "a field too few": (CLEAN + "4,a\n" + CLEAN, "a.csv:6: the row has 2 fields"),
    "a value with no name": (
        "text,label,\na,b,\nc,d,e\n",
        "a.csv:3: the row has 3 fields, and the header names 2",
    ),
    "a code fence": ("```csv\n" + CLEAN + "```\n", 'a.csv:7: the row has 1 field, "```", and the header'),
    "truncated": (CLEAN + '4,a,"b\nc', "a.csv:6: a quote opens a field and none closes it"),
    "a stray quote": (
        CLEAN + '4,"a "b" c",d\n',
        "a.csv:6: a field in quotes goes on after its closing quote",
    ),
    "Windows' encoding": (
        CLEAN.encode("cp1252"),
        'a.csv:2: this is not UTF-8 text. Save the table as "CSV UTF-8"',
    ),
    "no such column": (
        "Title\n\nid;body;label\n1;a;b\n",
        'a.csv:4: there is no column "text", only "id", "body", "label"; name the right one in data.columns',
    ),
    "no such columns": ("a;b\n1;text\n", 'a.csv:2: there is no column "label", only "a", "b"'),
    "one name twice": ("text,label,text\na,b,c\n", 'a.csv:1: two columns are called "text"'),
    "too long": (
        gzip.compress(b'text,label\na,"' + b"b\n" * (1 << 10) + b"c" * (17 << 20), 1),
        "a.csv:2: the row does not end within the limit of 16",
    ),
    "too wide": (
        "text,label" + "," * 20_000 + "\n",
        "a.csv:1: there are more than the limit of 16,384 columns",
    ),
}


@pytest.mark.parametrize(("content", "message"), FAULTS.values(), ids=FAULTS)
def test_a_flawed_table_is_refused_with_its_place(save, refusal, content, message):
    assert message in refusal(save("a.csv", content))


def test_a_column_is_found_by_its_key_its_usual_name_or_the_users(save, cells, refusal):
    path = save(
        "a.jsonl", '{"Sentence1": "a", "sentence2": "b", "Body ": "c", "Text_Pair": "d", "text_pair": 5}'
    )
    read = {"text": "text", "text_pair": "text"}
    assert cells(path, {"text": "", "text_pair": ""}, read=read) == [{"text": "a", "text_pair": "5"}]
    assert cells(path, {"text": "body", "text_pair": "Text_Pair"}, read=read) == [
        {"text": "c", "text_pair": "d"}
    ]
    assert 'a.jsonl:1: there is no column "review"' in refusal(path, {"text": "review"})


def test_a_label_is_the_same_however_it_was_stored(save, cells):
    labels = [
        1,
        1.0,
        "1.0",
        " 1\u00a0",
        -1,
        1.5,
        "01",
        unicodedata.normalize("NFD", "é"),
        None,
        float("nan"),
        " ",
    ]
    path = save("a.jsonl", "\n".join(json.dumps({"label": label}) for label in labels))
    rows = cells(path, {"label": ""}, read={"label": "label"})
    assert [row["label"] for row in rows] == ["1", "1", "1", "1", "-1", "1.5", "01", "é", "", "", ""]


def test_a_list_in_a_cell_is_read_as_json_python_or_numpy_wrote_it(save, cells, refusal):
    words = [
        "It's",
        '"a"',
        "'\"",
        "\\",
        "é\u200b\U000e0001\x01\t",
        "[",
        *["a", "long", "line", "that", "NumPy", "folds"] * 4,
    ]
    spellings = [
        json.dumps(words),
        repr(words),
        str(np.array(words, dtype=object)),
        repr(list(np.array(words))),
    ]
    path = save("a.csv", csv_of([["tokens"], *([cell] for cell in [*spellings, "[ a  b ]", "[1 2]", "[]"])]))
    rows = cells(path, {"tokens": ""}, read={"tokens": "texts"})
    assert [row["tokens"] for row in rows] == [words] * 4 + [["[", "a", "b", "]"], ["1", "2"], []]
    for cell in (str(np.array(words * 99)), str(np.arange(2000))):
        path = save("a.csv", csv_of([["tokens"], [cell]]))
        assert 'a.csv:2: the column "tokens" has a list that is cut short' in refusal(
            path, {"tokens": ""}, "texts"
        )


@pytest.mark.parametrize("codec", ["none", "snappy", "zstd", "gzip"])
def test_parquet_gives_pyarrows_values(tmp_path, cells, codec):
    count = 300
    message = pa.struct({"role": pa.string(), "calls": pa.large_list(pa.int16())})
    table = pa.table(
        {
            "text": pa.array(
                [None if i % 7 == 0 else f"\ufeff é{i}\r\n" for i in range(count)], pa.large_string()
            ),
            "kind": pa.array(["ab"[i % 2] for i in range(count)]).dictionary_encode(),
            "flag": [i % 3 == 0 for i in range(count)],
            "small": pa.array([i % 256 for i in range(count)], pa.uint8()),
            "real": pa.array([i / 4 for i in range(count)], pa.float32()),
            "pair": pa.array([[i, -i] for i in range(count)], pa.list_(pa.int64(), 2)),
            "chat": pa.array(
                [[{"role": "r", "calls": [i] * j or None} for j in range(i % 4)] for i in range(count)],
                pa.list_(message),
            ),
        }
    )
    pq.write_table(table, tmp_path / "a.parquet", compression=codec, row_group_size=170)
    assert cells(tmp_path / "a.parquet") == table.to_pylist()


def test_parquets_other_types_are_text_or_none(tmp_path, cells):
    table = pa.table(
        {"old": [b"text"], "image": [b"\xff\xd8"], "day": [datetime.date(2025, 1, 31)], "gap": [np.nan]}
    )
    pq.write_table(table, tmp_path / "no extension")
    assert cells(tmp_path / "no extension") == [
        {"old": "text", "image": None, "day": "2025-01-31", "gap": None}
    ]


def test_the_hubs_class_names_stand_for_their_numbers(tmp_path, dump, refusal):
    classes = {"names": ["neg", "pos"], "_type": "ClassLabel"}
    features = {"label": classes, "ner_tags": {"feature": classes | {"names": ["O", "B-x"]}, "_type": "List"}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    path = tmp_path / "a.parquet"
    pq.write_table(pa.table({"label": [1, -1], "ner_tags": [[0, 1], []]}, metadata=metadata), path)
    result = dump(
        "rows", train=path, columns={"label": "", "tags": ""}, read={"label": "label", "tags": "labels"}
    )
    assert result["class_names"] == {"label": ["neg", "pos"], "tags": ["O", "B-x"]}
    assert result["rows"] == [
        {"place": f"{path}: row 1", "cells": {"label": "pos", "tags": ["O", "B-x"]}},
        {"place": f"{path}: row 2", "cells": {"label": "", "tags": []}},
    ]
    pq.write_table(pa.table({"label": [0, 2]}, metadata=metadata), path)
    assert 'a.parquet: row 2: the column "label" has the class 2' in refusal(path, {"label": ""}, "label")


def test_a_damaged_parquet_file_is_refused_with_its_place(build_dir, tmp_path, save, refusal):
    path = tmp_path / "whole.parquet"
    table = pa.table({"text": [f"row {i}" for i in range(512)], "label": [0] * 512})
    pq.write_table(table, path, row_group_size=256, compression="none", write_page_checksum=True)
    whole = path.read_bytes()
    for size in (0, 3, len(whole) // 2, len(whole) - 1):
        message = refusal(save("a.parquet", whole[:size]))
        assert (
            f"a.parquet: the index at the end of its {size} bytes cannot be read, so the file is truncated"
            in message
        )
    assert "a.parquet: row 257: the file is damaged" in refusal(
        save("a.parquet", whole.replace(b"row 300", b"row 3OO"))
    )
    assert "gunzip" in refusal(save("a.parquet.gz", gzip.compress(whole)))

    (tmp_path / "bin").mkdir()
    alone = shutil.copy(build_dir / "test" / "dump_data", tmp_path / "bin")
    assert "whole.parquet is a Parquet file, and this dstrain was built or copied without Arrow" in refusal(
        path, program=alone
    )
