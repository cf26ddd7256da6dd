"""What comes in with a job: which files train, what its weights and its tokenizer say, and what goes out."""

import fcntl
import gzip
import json
import os
import re
import signal
import subprocess
import time

import first_release_inputs
import numpy as np
import pytest
import torch
import transformers
from harness import TINY, TINY_GPT, assert_identical, write_repeated_question
from reference import load_quietly, perturb, windows_of
from safetensors.torch import load_file, save_file, save_model
from tokenizers.pre_tokenizers import ByteLevel

MLM = TINY | {"model.task": "mlm", "data.max_length": 16, "train.max_steps": 4, "train_batch_size": 4}
FROM_START = {"model.pretrained": "start", "train.device": "cpu", "train.max_steps": 2, "train_batch_size": 2}
TEXT = "the cat sat on the mat, and who saw it? " * 6
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "cat", "sat", "on", "mat", "who", "saw", "we"]


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content)


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def save_gpt(dstrain, **options):
    """Random weights over bytes in `start`, and text.txt. Returns the model, its tokenizer and the job."""
    tokens = [*sorted(ByteLevel.alphabet()), "<|endoftext|>"]
    tokenizer = transformers.GPT2Tokenizer({token: i for i, token in enumerate(tokens)}, [])
    sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 32, "vocab_size": 260}
    config = transformers.GPT2Config(**sizes, **{"bos_token_id": 256, "eos_token_id": 256} | options)
    torch.manual_seed(0)
    model = perturb(transformers.GPT2LMHeadModel(config), 0.3).eval()
    model.save_pretrained(dstrain.folder / "start")
    tokenizer.save_pretrained(dstrain.folder / "start")
    write(dstrain.folder, {"text.txt": TEXT})
    return model, tokenizer, FROM_START | {"model.name": "gpt", "data.train": "text.txt"}


def save_bert(folder, head, rows=None, **options):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    config = transformers.BertConfig(
        vocab_size=rows or len(WORDS), max_position_embeddings=64, **sizes, **options
    )
    torch.manual_seed(0)
    model = perturb(getattr(transformers, f"BertFor{head}")(config), 0.3).eval()
    model.save_pretrained(folder)
    write(folder, {"vocab.txt": "\n".join(WORDS)})
    return model


def loss_of(model, ids):
    windows = [torch.tensor([window]) for window in windows_of(ids, 32)]
    total = sum(model(window, labels=window).loss.item() * (window.numel() - 1) for window in windows)
    return total / (len(ids) - len(windows))


def score(dstrain, *arguments, **settings):
    run = dstrain.run("eval", *arguments, settings={key.replace("__", "."): v for key, v in settings.items()})
    assert run.status == 0, run.stderr
    return json.loads(run.stdout)


def test_one_folder_gives_each_split_its_own_files(dstrain):
    job = write_repeated_question(dstrain.folder / "data", 5) | {"train.max_steps": 1}
    held_out = write_repeated_question(dstrain.folder / "other", 3)["data.train"]
    both = {"data.train": "data", "data.eval": "data"}
    job["data.train"].rename(dstrain.folder / "data" / "questions.json")
    dstrain.attempt(job, both).assert_error(2, "cannot be told from the held-out ones")
    held_out.rename(dstrain.folder / "data" / "validation.json")
    run = dstrain.train(job, both)
    assert (run.series("samples"), run.summary["eval"]["count"]) == ([5], 3)
    assert "warning" not in run.stderr
    run = dstrain.train(job, dict.fromkeys(both, "data/validation.json"))
    assert "warning: data.train and data.eval both name data/validation.json" in run.stderr


def test_a_run_inside_its_corpus_resumes_even_once_the_corpus_is_gzipped(dstrain):
    write(dstrain.folder, {"corpus/a.txt": TEXT, "words/vocab.txt": "\n".join(WORDS)})
    job = MLM | {"data.train": "corpus", "data.tokenizer": "words", "data.cache_dir": "corpus/tokens"}
    unbroken = dstrain.train({"train.output_dir": "corpus/first"}, base=job)
    inside = {"train.output_dir": "corpus/out"}
    dstrain.train(inside, {"train.stop_after_step": 2}, base=job)
    (dstrain.folder / "corpus/a.txt").unlink()
    (dstrain.folder / "corpus/a.txt.gz").write_bytes(gzip.compress(TEXT.encode()))
    run = dstrain.train(inside, {"data.require_cache": True}, base=job)
    assert "resuming after step 2" in run.stdout
    assert_identical(run, unbroken)


def test_a_saved_model_scores_the_same_with_nothing_outside_it(dstrain):
    write(dstrain.folder, {"a.txt": TEXT, "b.txt": TEXT[4:], "words/vocab.txt": "\n".join(WORDS)})
    job = MLM | {"data.train": "a.txt", "data.eval": "b.txt", "data.tokenizer": "words"}
    job |= {"data.mask_probability": 0.4, "train.output_dir": "out"}
    expected = pytest.approx(dstrain.train(base=job).summary["eval"])
    assert dstrain.run("export", "out", "alone").status == 0
    write(dstrain.folder, {"words/vocab.txt": "\n".join(WORDS[:5] + WORDS[:4:-1])})
    assert score(dstrain, "--checkpoint", "out") == expected
    assert score(dstrain, **job) == expected
    assert score(dstrain, "--checkpoint", "alone", data__eval="b.txt") == expected

    # A run that starts from a checkpoint has its tokenizer too, and not the recipe's.
    del job["data.tokenizer"]
    again = dstrain.train({"train.init_from": "out", "train.output_dir": "again"}, base=job)
    assert (again.folder / "model" / "vocab.txt").read_text() == "\n".join(WORDS)


def test_an_export_takes_no_place_beside_another_tokenizer(dstrain):
    run = dstrain.train({"train.max_steps": 1})
    write(dstrain.folder, {"there/tokenizer.json": "{}"})
    dstrain.run("export", run.folder, "there").assert_error(2, "there/tokenizer.json is there already")


def test_pretraining_a_published_bert_must_say_which_weights(dstrain):
    job = MLM | {"model.name": "bert-base", "model.layers": 1, "model.heads": 2, "train.max_steps": 1}
    for command in ("check", "train"):
        refusal = dstrain.attempt(base=job, arguments=[command])
        refusal.assert_error(2, "model.pretrained", "google-bert/bert-base-uncased", "false")
    run = dstrain.train({"model.pretrained": False}, base=job)
    assert re.search(r"^model: bert-base, .* from random weights$", run.stdout, re.MULTILINE)


def test_either_name_of_a_tied_pair_loads(dstrain):
    model, tokenizer, job = save_gpt(dstrain)
    file = dstrain.folder / "start" / "model.safetensors"
    save_model(model, str(file))
    assert "transformer.wte.weight" not in load_file(file)
    run = dstrain.train({"model.dropout": 0, "optimizer.params.lr": 0, "data.eval": "text.txt"}, base=job)
    assert re.search(r"^model: gpt, .* from start$", run.stdout, re.MULTILINE)
    assert run.summary["eval"]["loss"] == pytest.approx(loss_of(model, tokenizer(TEXT).input_ids), 1e-5)

    tensors = {name: value.clone() for name, value in model.state_dict().items()}
    save_file(tensors | {"lm_head.weight": tensors["lm_head.weight"] + 1}, file)
    dstrain.attempt(base=job).assert_error(2, "'transformer.wte.weight' and 'lm_head.weight' differ")


@pytest.mark.parametrize("lost", ["bert.encoder.layer.0.output.dense.bias", "qa_outputs.bias"])
def test_a_missing_tensor_is_refused_unless_it_is_a_whole_head(dstrain, lost):
    tensors = save_bert(dstrain.folder / "start", "QuestionAnswering").state_dict()
    del tensors[lost]
    save_file(tensors, dstrain.folder / "start" / "model.safetensors")
    run = dstrain.attempt({"model.name": "bert", "data.train": "synthetic"}, base=FROM_START)
    run.assert_error(2, f"lacks {lost}")
    assert not run.folder.exists()


def test_weights_with_no_tokenizer_get_no_other_in_its_place(dstrain):
    save_bert(dstrain.folder / "start", "QuestionAnswering", rows=200)  # Enough for the synthetic task's.
    (dstrain.folder / "start" / "vocab.txt").unlink()
    run = dstrain.attempt({"model.name": "bert", "data.train": "synthetic"}, base=FROM_START)
    run.assert_error(2, "start has no tokenizer", "data.tokenizer")


def test_the_weights_settings_outrank_the_recipe_and_the_rest_passes_through(dstrain):
    unused = {"task_specific_params": {"text-generation": {"max_length": 50}}, "summary_first_dropout": 0.3}
    model, tokenizer, job = save_gpt(dstrain, resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0, **unused)
    run = dstrain.train({"train_batch_size": 8, "train.max_steps": 1}, base=job)
    assert run.series("loss")[0] == pytest.approx(loss_of(model, tokenizer(TEXT).input_ids), 1e-5)
    assert config_of(run.folder / "model").items() >= config_of(dstrain.folder / "start").items()
    assert config_of(dstrain.train({"model.dropout": 0.2}, base=job).folder / "model")["attn_pdrop"] == 0.2


def test_each_of_the_weights_dropout_rates_is_kept_and_a_classifiers_labels_are_not(dstrain):
    rates = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.5}
    save_bert(dstrain.folder / "start", "SequenceClassification", num_labels=5, **rates)
    job = FROM_START | {"model.name": "bert", "data.train": "synthetic", "data.eval": False}
    run = dstrain.train(base=job)
    assert config_of(run.folder / "model").items() >= rates.items()
    load_quietly(transformers.AutoModelForQuestionAnswering, run.folder / "model")
    for rate in rates.values():
        assert dstrain.train({"model.dropout": rate}, base=job).series("loss") != run.series("loss")
    assert_identical(dstrain.train(base={}, arguments=["--config", run.folder / "config.resolved.json"]), run)


def test_what_comes_in_with_a_model_goes_out_with_it(dstrain):
    model, tokenizer, job = save_gpt(dstrain, eos_token_id=257, pad_token_id=258)
    tokenizer.add_special_tokens({"eos_token": "<|end|>", "pad_token": "<pad>"})
    tokenizer.add_tokens(["[E1]"])
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}"
    tokenizer.save_pretrained(start := dstrain.folder / "start")
    write(dstrain.folder, {"held/a.txt": "the [E1] cat", "held/b.txt": "sat"})
    run = dstrain.train({"data.eval": "held", "optimizer.params.lr": 0}, base=job)
    ids = tokenizer("the [E1] cat<|end|>sat").input_ids
    assert {257, 259} < set(ids)
    assert run.summary["eval"]["loss"] == pytest.approx(loss_of(model, ids), 1e-5)

    assert dstrain.run("export", run.folder, "alone").status == 0
    files = {"tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "generation_config.json"}
    for folder in (run.folder / "model", run.folder / "checkpoints" / "step-2", dstrain.folder / "alone"):
        assert {
            name for name in files if (folder / name).read_bytes() == (start / name).read_bytes()
        } == files
        assert (config_of(folder)["eos_token_id"], config_of(folder)["pad_token_id"]) == (257, 258)
    fresh = dstrain.train({"data.tokenizer": start, "train.max_steps": 1}, base=TINY_GPT).folder / "model"
    assert (config_of(fresh)["eos_token_id"], config_of(fresh)["pad_token_id"]) == (257, 258)


@pytest.mark.parametrize("experts", [0, 2])
def test_transformers_finds_a_tokenizer_that_only_another_models_config_named(dstrain, experts):
    save_bert(dstrain.folder / "bert", "MaskedLM")
    write(dstrain.folder, {"bert/tokenizer_config.json": '{"do_lower_case": true}', "text.txt": TEXT})
    job = {"data.tokenizer": "bert", "data.train": "text.txt", "model.moe.num_experts": experts}
    model = dstrain.train(job, base=TINY_GPT).folder / "model"
    assert transformers.AutoTokenizer.from_pretrained(model)("The cat").input_ids == [2, 5, 6, 3]
    run = dstrain.run("predict", "--model", model, "--text", "The cat", "--temperature", 9, "--json")
    result = json.loads(run.stdout)
    assert result["text"] == " ".join(["The cat", *(WORDS[token] for token in result["new_tokens"])])


def test_bert_answers_questions_through_a_byte_level_tokenizer(dstrain, dump):
    tokens = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", *sorted(ByteLevel.alphabet()), "\u0120t"]
    tokenizer = transformers.RobertaTokenizer({token: i for i, token in enumerate(tokens)}, [("\u0120", "t")])
    tokenizer.save_pretrained(dstrain.folder / "bytes")
    job = write_repeated_question(dstrain.folder / "data", 24) | {"data.tokenizer": dstrain.folder / "bytes"}
    window = dump("windows", tokenizer=job["data.tokenizer"], train=job["data.train"])[0]
    assert window["ids"] == tokenizer("who sat", "we saw the cat on a mat").input_ids
    assert window["second_segment"] == len(window["ids"])
    run = dstrain.train(job, {"data.eval": job["data.train"], "train.max_steps": 40})
    assert json.loads((run.folder / "predictions.json").read_text())["q0"] == "the cat"


def test_a_job_that_waits_for_a_cache_stops_when_it_is_told_to(dstrain):
    job = TINY | write_repeated_question(dstrain.folder / "data", 3) | {"data.cache_dir": "tokens"}
    assert dstrain.run("prepare", settings=job).status == 0
    (cache,) = (dstrain.folder / "tokens").iterdir()
    with cache.rename(f"{cache}.lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        process = dstrain.start(dstrain.command_line([], job, None))
        assert any("waiting for another process" in line for line in process.stdout)
        process.send_signal(signal.SIGTERM)
        while process.poll() is None:  # As a builder that is running does.
            os.utime(lock.fileno())
            time.sleep(0.05)
    run = dstrain.finish(process)
    assert run.status == 75
    assert "SIGTERM came while another process was building" in run.stderr


def test_pretraining_weights_fill_masks_under_their_hub_name(dstrain):
    repository = dstrain.folder / "cache" / "huggingface" / "hub" / "models--someone--bert"
    model = save_bert(repository / "snapshots" / ("a" * 40), "PreTraining", hidden_act="gelu_new")
    write(repository, {"refs/main": "a" * 40})
    run = dstrain.run("predict", "--model", "someone/bert", "--text", "the [MASK] sat", "--json", "--top", 3)
    assert run.status == 0, run.stderr
    expected = model(torch.tensor([[2, 5, 4, 7, 3]])).prediction_logits[0, 2].softmax(0).topk(3)
    (candidates,) = json.loads(run.stdout)["masks"]
    assert [candidate["id"] for candidate in candidates] == expected.indices.tolist()
    np.testing.assert_allclose([c["probability"] for c in candidates], expected.values.detach(), rtol=1e-5)


def test_a_gpt_with_the_exact_gelu_has_the_loss_of_transformers(dstrain):
    model, tokenizer, job = save_gpt(dstrain, activation_function="gelu")
    run = dstrain.train({"data.eval": "text.txt", "optimizer.params.lr": 0}, base=job)
    assert run.summary["eval"]["loss"] == pytest.approx(loss_of(model, tokenizer(TEXT).input_ids), 5e-7)
    assert config_of(run.folder / "model")["activation_function"] == "gelu"


def test_a_deepspeed_checkpoint_is_called_so_by_every_command(dstrain):
    write(dstrain.folder, {"ds/latest": "global_step9", "ds/global_step9/mp_rank_00_model_states.pt": ""})
    for run in (
        dstrain.attempt({"model.pretrained": "ds"}),
        dstrain.attempt({"train.init_from": "ds"}),
        dstrain.run("predict", "--model", "ds", "--text", "a"),
    ):
        run.assert_error(2, "ds is a DeepSpeed checkpoint", "zero_to_fp32")


@pytest.fixture
def first_release_runs(dstrain):
    subprocess.run(["tar", "xf", first_release_inputs.ARCHIVE], cwd=dstrain.folder, check=True)
    return json.loads((dstrain.folder / "runs.json").read_text())


@pytest.mark.parametrize("name", first_release_inputs.SAME)
def test_a_run_of_the_first_release_goes_on_as_it_began(dstrain, first_release_runs, name):
    run = dstrain.run(settings=first_release_inputs.SAME[name])
    assert run.status == 0, run.stderr
    assert "resuming after step 2" in run.stdout
    run.folder = dstrain.folder / first_release_runs[name]["folder"]
    np.testing.assert_allclose(run.series("loss"), first_release_runs[name]["losses"], rtol=1e-5)


@pytest.mark.parametrize("name", first_release_inputs.CHANGED)
def test_a_run_of_the_first_release_whose_samples_change_is_told_how_to_go_on(
    dstrain, first_release_runs, name
):
    job, folder = first_release_inputs.CHANGED[name], first_release_runs[name]["folder"]
    refusal = dstrain.run(settings=job)
    refusal.assert_error(2, folder, f"train.init_from={folder}/checkpoints/step-2")
    if name == "a held-out file":
        assert dstrain.run(settings=job | {"train.init_from": f"{folder}/checkpoints/step-2"}).status == 0
