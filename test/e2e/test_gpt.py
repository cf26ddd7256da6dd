"""The dense GPT: against Transformers, across layouts, and with the real GPT-2."""

import gzip
import json
import math

import numpy as np
import pytest
import torch
import transformers
from harness import BF16, FP16, FP32, PLAIN_SGD, TINY_GPT, assert_matches, largest_difference, layout
from huggingface_hub import snapshot_download
from reference import assert_trains_alike, batches_of, decay_groups, load_quietly, perturb, windows_of


def summed_loss(model, windows):
    """Transformers' loss over all the windows' predictions, and their number."""
    tensors = [torch.tensor([window]) for window in windows]
    total = sum(model(ids, labels=ids).loss * (ids.numel() - 1) for ids in tensors)
    return total, sum(len(window) - 1 for window in windows)


@pytest.fixture
def shakespeare(real_data, tmp_path):
    text = (real_data / "tinyshakespeare" / "input.txt").read_text()[:2000]
    (tmp_path / "play.txt").write_text(text)
    return text


@pytest.fixture(scope="module")
def byte_tokenizer(shared_dstrain):
    return shared_dstrain.train({"train.max_steps": 1}, base=TINY_GPT).folder / "model"


def test_twenty_steps_give_the_losses_of_transformers_which_loads_the_result(
    dstrain, build_dir, shakespeare, byte_tokenizer
):
    tokenizer = transformers.AutoTokenizer.from_pretrained(byte_tokenizer)
    sizes = {"n_embd": 48, "n_layer": 2, "n_head": 3, "n_positions": 40, "vocab_size": 257}
    config = transformers.GPT2Config(**sizes, embd_pdrop=0.0, attn_pdrop=0.0, resid_pdrop=0.0)
    torch.manual_seed(0)
    model = perturb(transformers.GPT2LMHeadModel(config))
    model.save_pretrained(dstrain.folder / "start")
    tokenizer.save_pretrained(dstrain.folder / "start")
    options = {"lr": 1e-3, "weight_decay": 0.1}
    job = {"model.name": "gpt", "model.pretrained": "start", "model.dropout": 0, "data.max_length": 36}
    job |= {"data.train": "play.txt", "data.eval": "play.txt", "train.max_steps": 20, "train_batch_size": 6}
    job |= {"optimizer": {"type": "AdamW", "params": options}, "scheduler.type": "Constant"}
    run = dstrain.train(job, FP32, layout(2), base={"train.device": "cpu"}, ranks=2)

    windows = windows_of(tokenizer(shakespeare).input_ids, 36)
    assert len(windows[-1]) == 20

    def loss_of(batch):
        total, count = summed_loss(model, [windows[index] for index in batch])
        return total / count

    optimizer = torch.optim.AdamW(decay_groups(model), **options)
    assert_trains_alike(run, model, optimizer, map(loss_of, batches_of(build_dir, len(windows), 6, 20)), 1)
    assert run.summary["parameters"] == model.num_parameters()

    with torch.no_grad():
        total, count = summed_loss(
            load_quietly(transformers.AutoModelForCausalLM, run.folder / "model"), windows
        )
    loss = total.item() / count
    assert run.summary["eval"] == pytest.approx(
        {"count": count, "loss": loss, "perplexity": math.exp(loss)}, 1e-5
    )


@pytest.fixture(scope="module")
def reference(shared_dstrain):
    return shared_dstrain.train(PLAIN_SGD, {"data.eval": "synthetic"}, base=TINY_GPT)


@pytest.mark.parametrize(
    ("stage", "accumulation", "ranks", "mimics_gpu"),
    [(0, 4, 2, False), (1, 1, 3, True), (2, 2, 3, False), (2, 4, 2, True)],
)
def test_tied_embeddings_train_alike_in_every_layout(
    dstrain, reference, stage, accumulation, ranks, mimics_gpu
):
    extras = {"data.eval": "synthetic", "debug.mimic_gpu": mimics_gpu, "debug.collective_delay_ms": 1}
    run = dstrain.train(PLAIN_SGD, FP32, layout(stage, accumulation), extras, base=TINY_GPT, ranks=ranks)
    assert run.series("samples")[3] == 77
    assert_matches(run, reference)
    assert largest_difference(run, reference) < 1e-6
    assert run.summary["eval"] == pytest.approx(reference.summary["eval"], 1e-5)


@pytest.mark.parametrize(("precision", "rounding"), [(FP16, 2**-10), (BF16, 2**-7)], ids=["fp16", "bf16"])
def test_16_bits_track_fp32(dstrain, reference, precision, rounding):
    run = dstrain.train(PLAIN_SGD, precision, layout(2, 2), base=TINY_GPT, ranks=2)
    for field in ("loss", "grad_norm"):
        np.testing.assert_allclose(run.series(field), reference.series(field), rtol=rounding)


def test_a_frozen_embedding_is_frozen_as_the_output_layer_too(dstrain):
    frozen = {"model.freeze": ["wte", "wpe", "h.0"]}
    start = dstrain.train({"optimizer.params.lr": 0, "train.max_steps": 1}, base=TINY_GPT)
    run = dstrain.train(frozen, FP32, layout(2, 2), base=TINY_GPT, ranks=2)
    moved = {name for name in run.weights if not np.array_equal(run.weights[name], start.weights[name])}
    assert moved == {name for name in run.weights if ".h.1." in name or ".ln_f." in name}


def test_a_tokenizer_that_does_not_fit_the_weights_is_refused(dstrain, real_data, byte_tokenizer):
    def attempt(tokenizer):
        job = {"model.pretrained": byte_tokenizer, "data.tokenizer": real_data / "tokenizers" / tokenizer}
        return dstrain.attempt(job, base=TINY_GPT)

    attempt("gpt2").assert_error(2, "50257 tokens", '"vocab_size" of 257', "data.tokenizer")
    attempt("bert-base-uncased").assert_error(2, "30522 tokens", "data.tokenizer")


def test_an_empty_corpus_is_refused(dstrain):
    (dstrain.folder / "empty.txt").write_text("\n")
    job = {"data.train": "empty.txt", "data.tokenizer": dstrain.train(base=TINY_GPT).folder / "model"}
    dstrain.attempt(job, base=TINY_GPT, ranks=2).assert_error(2, "empty.txt", "no text")


@pytest.fixture(scope="module")
def gpt2():
    try:
        return snapshot_download(
            "openai-community/gpt2",
            allow_patterns=["config.json", "model.safetensors", "vocab.json", "merges.txt"],
        )
    except OSError as error:
        pytest.skip(f"GPT-2 could not be fetched: {error}")


def test_pretrained_gpt2_has_the_perplexity_of_transformers(dstrain, real_data, gpt2, byte_tokenizer):
    corpus = real_data / "wikitext-2" / "wiki.test.tokens.gz"
    job = {"model.name": "gpt2", "model.pretrained": gpt2, "data.eval": corpus, "train.device": "cpu"}
    run = dstrain.run("eval", settings=job | {"data.max_length": 256, "data.max_examples": 3})
    assert run.status == 0, run.stderr
    ids = transformers.AutoTokenizer.from_pretrained(gpt2)(
        gzip.decompress(corpus.read_bytes()).decode()[:9000]
    )
    with torch.no_grad():
        model = transformers.AutoModelForCausalLM.from_pretrained(gpt2)
        total, count = summed_loss(model, windows_of(ids.input_ids[:768], 256))
    assert json.loads(run.stdout)["count"] == count
    assert json.loads(run.stdout)["perplexity"] == pytest.approx(math.exp(total / count), 1e-4)

    run = dstrain.run("eval", settings=job | {"data.tokenizer": byte_tokenizer})
    run.assert_error(2, "257 tokens", '"vocab_size" of 50257')
