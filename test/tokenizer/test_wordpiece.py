"""WordPiece against Hugging Face's fast tokenizer."""

import json
import random
import unicodedata

import pytest

transformers = pytest.importorskip("transformers")

SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
AWKWARD = [
    *"abeXY z.,-'$^`#[]",
    *"\t\n\r\x00\x01\x0b\x0c\x1c\x7f\x85\xa0\xad\u200b\u200d\u2028\u2029\u3000\ufeff\ufffd\ue000\u0378",
    *"\xe9\xc9\xf1\xc5\u212b\u1ec7\u0301\u0323\u0130\u0131\xdf\u1e9e\u01c5\ufb01\u03a3\u03c2\u0390\u0419\u2260",
    *"\u4e2d\u6587\uf900\U00020000\U0002b820\U0002b920\u304c\ud55c\u0915\u093f\u094d\u0e31\u0627\u064e",
    *"\u2014\u201c\u2026\u3002\uff0c\xbf\u20ac\xb2\U0001f600\U0001f3fd\ufe0f",
    *SPECIAL,
    *["[sep]", "[SEP", "##", "##a", "a" * 99, "\xe9" * 100, "b" * 101],
]


def assert_same_tokens(dump, folder, tokenizer, texts):
    ours = dump("tokens", tokenizer=folder, texts=texts)
    theirs = tokenizer(texts, add_special_tokens=False, return_offsets_mapping=True)
    for text, mine, ids, offsets in zip(texts, ours, theirs.input_ids, theirs.offset_mapping, strict=True):
        assert mine["ids"] == ids, ascii(text)
        assert [tuple(pair) for pair in mine["offsets"]] == offsets, ascii(text)


def awkward_texts():
    generator = random.Random(7)
    return ["".join(generator.choices(AWKWARD, k=generator.randrange(12))) for _ in range(3000)]


@pytest.fixture
def awkward_folder(tmp_path):
    """A vocabulary that can spell nearly every awkward text, so that [UNK] hides no difference."""
    text = "".join(AWKWARD)
    forms = text + text.lower() + unicodedata.normalize("NFD", text + text.lower())
    letters = sorted(c for c in set(forms) - {"z"} if c.isprintable() and c != " ")
    vocabulary = [*SPECIAL, *letters, *(f"##{c}" for c in letters), "ab", "##ab", "aaa", "##aaaa"]
    (tmp_path / "vocab.txt").write_text("\n".join(vocabulary) + "\n", encoding="utf-8")
    return tmp_path


@pytest.mark.parametrize("name", ["squad/dev-v1.1.rebuilt.json.gz", "xquad/xquad.zh.json"])
def test_real_text_gets_hugging_faces_ids_and_offsets(
    dump, real_data, questions_of, bert_folder, bert_tokenizer, name
):
    texts = sorted({q[part] for q in questions_of(real_data / name) for part in ("question", "context")})
    assert len(texts) > 1000
    assert_same_tokens(dump, bert_folder, bert_tokenizer, texts)


def test_awkward_text_gets_hugging_faces_ids_and_offsets(dump, bert_folder, bert_tokenizer):
    assert_same_tokens(dump, bert_folder, bert_tokenizer, awkward_texts())


@pytest.mark.parametrize("lower_case", [True, False])
@pytest.mark.parametrize("strip_accents", [None, True, False])
@pytest.mark.parametrize("chinese", [True, False])
def test_options_mean_what_they_mean_to_hugging_face(
    dump, awkward_folder, lower_case, strip_accents, chinese
):
    options = {"do_lower_case": lower_case, "strip_accents": strip_accents, "tokenize_chinese_chars": chinese}
    (awkward_folder / "tokenizer_config.json").write_text(json.dumps(options))
    tokenizer = transformers.BertTokenizerFast.from_pretrained(awkward_folder)
    assert_same_tokens(dump, awkward_folder, tokenizer, awkward_texts())


def test_auto_tokenizer_loads_what_is_saved(dump, awkward_folder):
    saved = awkward_folder / "saved"
    dump("tokens", tokenizer=awkward_folder, texts=[], save_to=saved)
    tokenizer = transformers.AutoTokenizer.from_pretrained(saved)
    assert tokenizer.tokenize("X\xe9") == ["X", "##\xe9"]
    assert_same_tokens(dump, awkward_folder, tokenizer, awkward_texts())


def test_a_folder_that_transformers_saved_is_read(dump, awkward_folder):
    tokenizer = transformers.BertTokenizerFast.from_pretrained(awkward_folder, strip_accents=False)
    saved = awkward_folder / "saved"
    tokenizer.save_pretrained(saved)
    (saved / "vocab.txt").unlink(missing_ok=True)
    assert_same_tokens(dump, saved, tokenizer, awkward_texts())
