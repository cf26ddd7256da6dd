"""Which model and task a config means when it has model.pretrained and no model.name."""

import json
import shutil

import pytest
from harness import TINY

LARGE = {"num_hidden_layers": 24, "hidden_size": 1024, "num_attention_heads": 16, "intermediate_size": 4096}
SMALL = {"num_hidden_layers": 2, "hidden_size": 128, "num_attention_heads": 2, "intermediate_size": 512}
SMALL_KEYS = {"model.layers": 2, "model.hidden": 128, "model.heads": 2, "model.ffn": 512}


def bert(architecture, sizes):
    return {"model_type": "bert", "architectures": [architecture], "max_position_embeddings": 512} | sizes


def check(dstrain, config, settings):
    (dstrain.folder / "weights").mkdir(exist_ok=True)
    (dstrain.folder / "weights" / "config.json").write_text(json.dumps(config))
    return dstrain.run(
        "check", "--json", settings={"model.pretrained": "weights", "data.train": "x"} | settings
    )


def model_of(run):
    assert run.status == 0, run.stderr
    model = json.loads(run.stdout)["model"]
    return model["name"], model["task"]


@pytest.mark.parametrize(
    ("config", "settings", "expected"),
    [
        (bert("BertForMaskedLM", SMALL), {}, ("bert", "squad")),
        (bert("BertForMaskedLM", SMALL), {"model.task": "mlm"}, ("bert", "mlm")),
        (bert("BertForQuestionAnswering", SMALL), {}, ("bert", "squad")),
        (bert("BertForSequenceClassification", SMALL), {}, ("bert", "text-classify")),
        (bert("BertForSequenceClassification", SMALL), {"model.task": "squad"}, ("bert", "squad")),
        (bert("BertForTokenClassification", LARGE), {}, ("bert-large", "token-classify")),
        (
            {"model_type": "gpt2", "architectures": ["GPT2ForSequenceClassification"]},
            {},
            ("gpt", "text-classify"),
        ),
        ({"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"]}, {}, ("llama", "lm")),
        ({"model_type": "gpt2", "dstrain_task": "chat"}, {}, ("gpt", "chat")),
        ({"model_type": "gpt2", "dstrain_task": "chat"}, {"model.name": "gpt"}, ("gpt", "lm")),
    ],
)
def test_the_weights_pick_the_model_and_a_fine_tuned_head_the_task(dstrain, config, settings, expected):
    assert model_of(check(dstrain, config, settings)) == expected


@pytest.mark.parametrize(("sizes", "settings"), [(LARGE, {}), (SMALL, SMALL_KEYS)])
def test_weights_that_fit_the_default_model_keep_its_recipe_and_its_folder(dstrain, sizes, settings):
    config = bert("BertForMaskedLM", sizes)
    implied, named = (check(dstrain, config, settings | more) for more in ({}, {"model.name": "bert-large"}))
    assert model_of(implied) == ("bert-large", "squad")
    assert implied.stdout == named.stdout


def test_a_run_that_took_a_classifier_for_squad_keeps_its_task(dstrain):
    config = bert("BertForSequenceClassification", LARGE)
    run = dstrain.folder / "runs" / "earlier"
    run.mkdir(parents=True)
    (run / "config.resolved.json").write_text(check(dstrain, config, {"model.task": "squad"}).stdout)
    assert model_of(check(dstrain, config, {})) == ("bert-large", "squad")
    assert model_of(check(dstrain, config, {"data.train": "y"})) == ("bert-large", "text-classify")


def test_weights_that_are_not_here_are_known_by_their_name_or_said_to_be_unknown(dstrain):
    named = dstrain.run("check", "--json", settings={"model.pretrained": "google-bert/bert-base-uncased"})
    assert model_of(named) == ("bert-base", "squad")
    assert "a guess, until" in dstrain.run("check", settings={"model.pretrained": "no/body"}).stdout
    (dstrain.folder / "photos").mkdir()
    missing = dstrain.run(settings={"model.pretrained": "no/body", "data.train": "photos"})
    missing.assert_error(2, "scripts/download model no/body")
    assert "SQuAD" not in missing.stderr
    check(dstrain, {"model_type": "t5"}, {}).assert_error(2, "weights/config.json", '"model_type" is "t5"')


def test_data_that_does_not_suit_the_default_task_is_told_of_the_others(dstrain):
    start = dstrain.train({"train.max_steps": 1}).folder / "model"
    (dstrain.folder / "tickets.csv").write_text("text,label\nhello,greeting\n")
    job = {"model.pretrained": start, "data.train": "tickets.csv"}
    dstrain.attempt(base=job).assert_error(2, "tickets.csv", "model.task is not set", "text-classify")
    assert "model.task is not set" not in dstrain.attempt({"model.task": "squad"}, base=job).stderr


def test_a_run_that_the_weights_chose_resumes_when_they_are_gone(dstrain):
    start = dstrain.train({"train.max_steps": 1}).folder
    job = {key: value for key, value in TINY.items() if not key.startswith("model.")}
    job |= {"model.pretrained": start / "model", "train.max_steps": 3}
    assert dstrain.run(settings=job | {"train.stop_after_step": 1}).status == 0
    shutil.rmtree(start)
    resumed = dstrain.run(settings=job)
    assert resumed.status == 0, resumed.stderr
    [run] = (dstrain.folder / "runs").iterdir()
    assert run.name.startswith("bert-squad-")
    assert json.loads((run / "summary.json").read_text())["steps"] == 3
