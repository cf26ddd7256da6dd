import pytest

pytest.register_assert_rewrite("harness", "reference", "small_models")

from harness import Dstrain  # noqa: E402


@pytest.fixture
def dstrain(build_dir, tmp_path):
    return Dstrain(build_dir / "dstrain", tmp_path)


@pytest.fixture
def ordinary_pages(dstrain):
    """For tests of how much memory a run takes, which the harness's huge pages would round up."""
    del dstrain.environment["GLIBC_TUNABLES"]


@pytest.fixture(scope="module")
def shared_dstrain(build_dir, tmp_path_factory):
    """For runs that several tests compare with."""
    return Dstrain(build_dir / "dstrain", tmp_path_factory.mktemp("shared"))


@pytest.fixture(scope="session")
def squad(real_data):
    """The settings that name real SQuAD and BERT's vocabulary."""
    return {
        "data.train": real_data / "squad" / "train-v1.1.subset.json.gz",
        "data.eval": real_data / "squad" / "dev-v1.1.rebuilt.json.gz",
        "data.tokenizer": real_data / "tokenizers" / "bert-base-uncased",
        "train.device": "cpu",
    }
