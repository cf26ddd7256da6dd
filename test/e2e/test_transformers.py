"""dstrain against Transformers: from its weights, to its losses, and back into it."""

import json

import numpy as np
import pytest
import torch
import transformers
from harness import FP16, FP32, layout
from reference import SEED, assert_trains_alike, batches_of, decay_groups, dump, perturb
from safetensors.torch import load_file, save_file

STEPS = 20
BATCH = 6
JOB = {
    "model.name": "bert",
    "model.dropout": 0,
    "train_batch_size": BATCH,
    "train.seed": SEED,
    "train.device": "cpu",
}
SYNTHETIC = JOB | {
    "data.train": "synthetic",
    "data.eval": False,
    "train.max_steps": 1,
    "optimizer.params.lr": 0,
}


def random_bert(folder, tokenizer, pre_layer_norm=False, **save_options):
    kind = "MegatronBert" if pre_layer_norm else "Bert"
    config = getattr(transformers, f"{kind}Config")(
        vocab_size=30522,
        hidden_size=48,
        num_hidden_layers=2,
        num_attention_heads=3,
        intermediate_size=80,
        hidden_dropout_prob=0.0,
        attention_probs_dropout_prob=0.0,
    )
    torch.manual_seed(0)
    model = perturb(getattr(transformers, f"{kind}ForQuestionAnswering")(config))
    model.save_pretrained(folder, **save_options)
    if tokenizer:
        transformers.BertTokenizerFast.from_pretrained(tokenizer).save_pretrained(folder)
    return model


def forward(model, window, **labels):
    """One window at a time, because Transformers would count padding among the answers."""
    ids = torch.tensor([window["ids"]])
    types = (torch.arange(ids.numel()) >= window["context_start"]).long()[None]
    return model(ids, token_type_ids=types, **{name: torch.tensor([value]) for name, value in labels.items()})


OPTIMIZERS = {
    "AdamW": ({"lr": 1e-3, "weight_decay": 0.1}, {}, torch.optim.AdamW),
    "Adam": (
        {"lr": 1e-3, "weight_decay": 0.1, "betas": [0.8, 0.95], "eps": 1e-6},
        {"adam_w_mode": False},
        torch.optim.Adam,
    ),
    "SGD": ({"lr": 0.02, "weight_decay": 0.1, "momentum": 0.9, "dampening": 0.2}, {}, torch.optim.SGD),
}


@pytest.mark.parametrize(
    ("pre_layer_norm", "name"), [(False, "AdamW"), (True, "AdamW"), (False, "Adam"), (True, "SGD")]
)
def test_twenty_steps_give_the_losses_of_transformers(dstrain, build_dir, squad, pre_layer_norm, name):
    options, extras, optimizer_class = OPTIMIZERS[name]
    model = random_bert(dstrain.folder / "start", squad["data.tokenizer"], pre_layer_norm)
    job = JOB | {
        "model.pretrained": "start",
        "data.max_examples": 100,
        "data.eval": False,
        "train.max_steps": STEPS,
    }
    job |= {
        "optimizer": {"type": name, "params": options | extras},
        "scheduler.type": "Constant",
        "gradient_clipping": 1,
    }
    run = dstrain.train(job, FP32, layout(2), base=squad, ranks=2)

    windows = dump(
        build_dir, "windows", tokenizer=squad["data.tokenizer"], train=squad["data.train"], max_examples=100
    )

    def loss_of(batch):
        chosen = [windows[index] for index in batch]
        outputs = [
            forward(model, w, start_positions=w["start_label"], end_positions=w["end_label"]) for w in chosen
        ]
        return torch.stack([output.loss for output in outputs]).mean()

    losses = map(loss_of, batches_of(build_dir, len(windows), BATCH, STEPS))
    assert_trains_alike(run, model, optimizer_class(decay_groups(model), **options), losses, clipping=1)


@pytest.mark.parametrize("pre_layer_norm", [False, True])
def test_transformers_loads_the_saved_model_and_gives_its_answers(dstrain, build_dir, squad, pre_layer_norm):
    job = {
        "model.name": "bert-tiny",
        "model.pre_layer_norm": pre_layer_norm,
        "data.max_examples": 40,
        "train.max_steps": 4,
    }
    run = dstrain.train(job, {"optimizer.params.lr": 1e-3}, base=squad)
    folder = run.folder / "model"
    model, report = transformers.AutoModelForQuestionAnswering.from_pretrained(
        folder, output_loading_info=True
    )
    assert not any(report.values())
    assert (model.config.model_type == "bert") != pre_layer_norm
    assert transformers.AutoTokenizer.from_pretrained(folder)("Hello")["input_ids"] == [101, 7592, 102]

    data = {"tokenizer": folder, "eval": squad["data.eval"], "max_examples": 40}
    with torch.no_grad():
        outputs = [forward(model, window) for window in dump(build_dir, "windows", **data)]
    logits = {
        side: [output[side][0].tolist() for output in outputs] for side in ("start_logits", "end_logits")
    }
    expected = dump(build_dir, "answers", **data, **logits)
    assert json.loads((run.folder / "predictions.json").read_text()) == expected["predictions"]


@pytest.mark.parametrize("stage", [0, 1, 2])
def test_sharded_weights_load_whole_at_every_stage(dstrain, squad, stage):
    model = random_bert(dstrain.folder / "start", squad["data.tokenizer"], max_shard_size="50KB")
    assert (dstrain.folder / "start" / "model.safetensors.index.json").exists()
    run = dstrain.train({"model.pretrained": "start"}, FP16, layout(stage), base=SYNTHETIC, ranks=3)
    assert run.weights.keys() == model.state_dict().keys()
    for name, weight in model.state_dict().items():
        assert np.array_equal(run.weights[name], weight.numpy()), name


def test_old_names_load_from_the_hub_cache_and_the_log_lists_what_did_not(dstrain, squad):
    repository = dstrain.folder / "cache" / "huggingface" / "hub" / "models--someone--old-bert"
    folder = repository / "snapshots" / ("a" * 40)
    model = random_bert(folder, squad["data.tokenizer"])
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(folder.name)
    old = {
        name.removeprefix("bert.")
        .replace("LayerNorm.weight", "LayerNorm.gamma")
        .replace("LayerNorm.bias", "LayerNorm.beta"): weight.half()
        for name, weight in model.state_dict().items()
        if not name.startswith("qa_outputs")
    }
    save_file(old | {"pooler.dense.bias": torch.zeros(48)}, folder / "model.safetensors")
    run = dstrain.train({"model.pretrained": "someone/old-bert"}, base=SYNTHETIC)
    name = "bert.encoder.layer.0.output.LayerNorm.weight"
    assert np.array_equal(run.weights[name], model.state_dict()[name].half().float().numpy())
    assert "unused in the weights: pooler.dense.bias" in run.stdout
    assert "newly initialised: qa_outputs" in run.stdout
    refusal = dstrain.run(
        "eval", settings=SYNTHETIC | {"model.pretrained": "someone/old-bert", "data.eval": "synthetic"}
    )
    refusal.assert_error(2, "qa_outputs", "--checkpoint")


def test_bad_weights_are_refused_with_the_file_and_the_place(dstrain, squad):
    folder = dstrain.folder / "start"
    random_bert(folder, squad["data.tokenizer"])
    file = folder / "model.safetensors"
    good = file.read_bytes()
    name = "bert.encoder.layer.1.output.dense.weight"
    tensors = {key: value.clone() for key, value in load_file(file).items()}

    def refused(*parts, **settings):
        run = dstrain.attempt({"model.pretrained": "start"}, settings, base=SYNTHETIC, ranks=2)
        run.assert_error(2, *parts)
        assert not (run.folder / "metrics.jsonl").exists()

    refused("config.json", "model.hidden", **{"model.name": "bert-base"})
    refused("config.json", "model.pre_layer_norm", **{"model.pre_layer_norm": True})
    save_file(tensors | {name: tensors[name].T.contiguous()}, file)
    refused("model.safetensors", name, "[80, 48]", "[48, 80]")
    tensors[name][-1, -1] = torch.nan  # In rank 1's shard alone.
    save_file(tensors, file)
    refused("model.safetensors", name, **FP16, **layout(1))
    for content in (b"", good[:100], good[:-100]):
        file.write_bytes(content)
        refused("start/model.safetensors")
    file.unlink()
    refused("start", "safetensors")


def test_bare_weights_need_a_tokenizer_and_must_still_be_the_configs_model(dstrain):
    random_bert(dstrain.folder / "start", tokenizer=None)
    (dstrain.folder / "start" / "config.json").unlink()
    job = {
        "model.name": "bert-tiny",
        "model.pretrained": "start",
        "model.hidden": 48,
        "model.heads": 3,
        "model.ffn": 80,
    }
    dstrain.attempt(job, base=SYNTHETIC).assert_error(2, "has no tokenizer", "data.tokenizer")
    # Without a config.json the vocabulary's size is the tokenizer's, so the weights must have that too.
    (dstrain.folder / "start" / "vocab.txt").write_text("[UNK]\n[CLS]\n[SEP]\n")
    dstrain.attempt(job, base=SYNTHETIC).assert_error(2, "word_embeddings")
    (dstrain.folder / "start" / "vocab.txt").write_text(
        "\n".join(["[UNK]", "[CLS]", "[SEP]", *map(str, range(30519))])
    )
    dstrain.train(job, base=SYNTHETIC)
    dstrain.attempt(job, {"model.heads": None}, base=SYNTHETIC).assert_error(2, "config.json", "model.heads")
    dstrain.attempt(job, {"model.layers": 1}, base=SYNTHETIC).assert_error(2, "layer.1", "model.layers")
    dstrain.attempt(job, {"model.pre_layer_norm": True}, base=SYNTHETIC).assert_error(
        2, "model.pre_layer_norm"
    )
