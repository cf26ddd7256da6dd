"""Where the Python tests find the checkout, the build and the real data, and how they run dump_data."""

import gzip
import json
import os
import subprocess
from pathlib import Path

import pytest

REPO = Path(__file__).resolve().parent.parent

# Tests run side by side, and threads that spin while they wait for a core make PyTorch ten times slower.
os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture(scope="session")
def repo():
    return REPO


@pytest.fixture(scope="session")
def build_dir():
    return Path(os.environ.get("DSTRAIN_BUILD_DIR", REPO / "build")).resolve()


@pytest.fixture(scope="session")
def real_data():
    folder = os.environ.get("DSTRAIN_TEST_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("DSTRAIN_TEST_DATA does not name the folder of real data")
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def dump(build_dir):
    """Runs a command of test/data/dump_data.cpp."""

    def run(command, **request):
        result = subprocess.run(
            [build_dir / "test" / "dump_data", command],
            input=json.dumps(request, default=str),
            capture_output=True,
            encoding="utf-8",
            check=False,
        )
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    return run


@pytest.fixture(scope="session")
def questions_of():
    """Each question of a SQuAD file, with its context."""

    def read(path):
        content = path.read_bytes()
        articles = json.loads(gzip.decompress(content) if path.suffix == ".gz" else content)["data"]
        return [
            {**question, "context": paragraph["context"]}
            for article in articles
            for paragraph in article["paragraphs"]
            for question in paragraph["qas"]
        ]

    return read


@pytest.fixture(scope="session")
def bert_folder(real_data):
    return real_data / "tokenizers" / "bert-base-uncased"


@pytest.fixture(scope="session")
def bert_tokenizer(bert_folder):
    transformers = pytest.importorskip("transformers")
    return transformers.BertTokenizerFast.from_pretrained(bert_folder)
