"""RoBERTa and DistilBERT on SQuAD and on masked tokens, against Transformers."""

import json
import random
import struct

import peft
import pytest
import torch
import transformers
import xxhash
from harness import PLAIN_SGD, assert_matches, layout
from reference import SEED, dump, load_quietly, windows_of
from small_models import JOB, LENGTH, assert_trains_as, save_model, sentences
from test_simulator import ON_GPU, Simulated

KINDS = ["Roberta", "DistilBert"]


def write_questions(path, count):
    """Each fits in one window. Returns the question, the context and the answer's characters of each."""
    draw = random.Random(0)
    rows, paragraphs = [], []
    for number, (asked, words) in enumerate(
        zip(sentences(count, 1), sentences(count, 4, seed=1), strict=True)
    ):
        first = draw.randrange(len(words))
        answer, start = " ".join(words[first : first + 2]), sum(len(word) + 1 for word in words[:first])
        rows.append((asked[0], " ".join(words), start, start + len(answer) - 1))
        question = {
            "id": str(number),
            "question": asked[0],
            "answers": [{"text": answer, "answer_start": start}],
        }
        paragraphs.append({"context": " ".join(words), "qas": [question]})
    path.write_text(json.dumps({"version": "1.1", "data": [{"paragraphs": paragraphs}]}))
    return rows


@pytest.mark.parametrize("kind", KINDS)
def test_twenty_steps_on_squad_give_the_losses_of_transformers_which_loads_the_result(
    dstrain, build_dir, kind
):
    model, tokenizer = save_model(kind, "ForQuestionAnswering", dstrain.folder / "start")
    rows = write_questions(dstrain.folder / "train.json", 40)
    run = dstrain.train({"data.train": "train.json"}, layout(3), base=JOB, ranks=2)

    def loss_of(question, context, first, last):
        inputs = tokenizer(question, context, return_tensors="pt")
        start, end = (
            torch.tensor([inputs.char_to_token(0, place, sequence_index=1)]) for place in (first, last)
        )
        return model(**inputs, start_positions=start, end_positions=end).loss

    assert_trains_as(
        run, model, build_dir, rows, lambda batch: torch.stack([loss_of(*row) for row in batch]).mean()
    )
    assert type(load_quietly(transformers.AutoModelForQuestionAnswering, run.folder / "model")) is type(model)


@pytest.mark.parametrize("kind", KINDS)
def test_twenty_steps_on_masked_tokens_give_the_losses_of_transformers_which_fills_masks_alike(
    dstrain, build_dir, kind
):
    start = dstrain.folder / "start"
    model, tokenizer = save_model(kind, "ForMaskedLM", start)
    text = " ".join(word for words in sentences(100, 9) for word in words)
    (dstrain.folder / "corpus.txt").write_text(text)
    run = dstrain.train({"model.task": "mlm", "data.train": "corpus.txt"}, base=JOB)

    first, *ids, last = tokenizer(text)["input_ids"]
    samples = list(enumerate([first, *window, last] for window in windows_of(ids, LENGTH - 2)))
    steps = iter(range(1, 100))

    def loss_of(batch):
        step = next(steps)
        rows = [
            {"ids": sample, "key": xxhash.xxh3_64_intdigest(struct.pack("<qq", step, index), SEED)}
            for index, sample in batch
        ]
        rows = dump(build_dir, "mask", tokenizer=start, mask_probability=0.15, rows=rows)
        logits = torch.cat([model(torch.tensor([row["ids"]])).logits[0] for row in rows])
        targets = torch.tensor([target for row in rows for target in row["targets"]])
        return torch.nn.functional.cross_entropy(logits, targets, ignore_index=-1)

    assert_trains_as(run, model, build_dir, samples, loss_of)
    folder = run.folder / "model"
    assert type(load_quietly(transformers.AutoModelForMaskedLM, folder)) is type(model)
    masked = f"kalomi {tokenizer.mask_token} so"
    theirs = transformers.pipeline("fill-mask", str(folder), device="cpu")(masked)[0]
    ours = json.loads(dstrain.run("predict", "--model", folder, "--text", masked, "--json").stdout)["masks"][
        0
    ][0]
    assert (ours["id"], ours["probability"]) == (theirs["token"], pytest.approx(theirs["score"], abs=1e-5))


@pytest.mark.parametrize("kind", KINDS)
def test_peft_loads_an_adapter_for_squad_and_agrees_with_the_merged_model(dstrain, kind):
    _, tokenizer = save_model(kind, "ForMaskedLM", dstrain.folder / "start")
    write_questions(dstrain.folder / "train.json", 12)
    run = dstrain.train({"data.train": "train.json", "model.lora.alpha": 64, "train.max_steps": 3}, base=JOB)
    assert dstrain.run("export", run.folder, "merged").status == 0
    auto = transformers.AutoModelForQuestionAnswering
    adapted = peft.PeftModel.from_pretrained(
        auto.from_pretrained(dstrain.folder / "start"), run.folder / "adapter"
    )
    inputs = tokenizer("ka", "lo mi sotinura", return_tensors="pt")
    merged = load_quietly(auto, dstrain.folder / "merged")
    torch.testing.assert_close(adapted(**inputs).start_logits, merged(**inputs).start_logits)


def test_roberta_takes_two_positions_fewer_than_its_table_has(dstrain):
    save_model("Roberta", "ForMaskedLM", dstrain.folder / "start")
    (dstrain.folder / "corpus.txt").write_text("ka lo " * 100)
    job = JOB | {"model.task": "mlm", "data.train": "corpus.txt", "train.max_steps": 1}
    dstrain.attempt({"data.max_length": 39}, base=job).assert_error(2, "38 or less")
    run = dstrain.train({"data.max_length": 38}, base=job)
    assert json.loads((run.folder / "model/config.json").read_text())["max_position_embeddings"] == 40


def test_distilbert_keeps_each_of_its_dropout_rates_unless_the_config_gives_one(dstrain):
    rates = {"dropout": 0.1, "attention_dropout": 0.05, "seq_classif_dropout": 0.2}
    save_model("DistilBert", "ForMaskedLM", dstrain.folder / "start", **rates)
    job = JOB | {
        "model.task": "text-classify",
        "data.train": "synthetic",
        "data.max_examples": 6,
        "train.max_steps": 1,
    }
    for given, expected in (None, rates), (0.3, dict.fromkeys(rates, 0.3)):
        config = json.loads(
            (dstrain.train({"model.dropout": given}, base=job).folder / "model/config.json").read_text()
        )
        assert {key: config[key] for key in rates} == expected


@pytest.mark.parametrize("kind", KINDS)
def test_a_simulated_gpu_matches_the_cpu_and_its_step_is_one_graph(dstrain, repo, build_dir, kind):
    gpu = Simulated(repo, build_dir, dstrain.folder)
    save_model(kind, "ForMaskedLM", dstrain.folder / "start")
    job = JOB | {"model.task": "text-classify", "data.train": "synthetic", "data.max_examples": 12}
    job |= {"model.dropout": 0.1, "train.max_steps": 3, "train.output_dir": "cpu"}
    gpu.options = ["--counts", "counts.json"]
    assert_matches(
        gpu.train(PLAIN_SGD, ON_GPU, {"train.output_dir": "gpu"}, base=job),
        dstrain.train(PLAIN_SGD, base=job),
    )
    counts = json.loads((dstrain.folder / "counts.json").read_text())
    assert counts["host_syncs"] == 0
    assert len(counts["graph"]) > 0.9 * counts["nodes"]
