"""Unfinished runs of version 0.1.0 on inputs that later releases read differently, or record differently.

`python first_release_inputs.py BINARY`, with that version's program, writes them into ARCHIVE.
"""

import json
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

from harness import Dstrain

ARCHIVE = Path(__file__).with_suffix(".tar.gz")
SIZES = {"model.layers": 1, "model.hidden": 8, "model.heads": 1, "model.ffn": 8, "model.max_positions": 16}
COMMON = {
    "data.eval": False,
    "data.cache_dir": "tokens",
    "data.max_length": 16,
    "train.max_steps": 4,
    "train.device": "cpu",
    "train_batch_size": 2,
    "optimizer": {"type": "SGD", "params": {"lr": 0.1}},
    "scheduler.type": "Constant",
}
MLM = COMMON | SIZES | {"model.name": "bert-base", "model.task": "mlm", "data.tokenizer": "words"}
SQUAD = COMMON | {"model.name": "bert", "model.pretrained": "start", "data.train": "questions.json"}
GPT = COMMON | SIZES | {"model.name": "gpt-tiny", "data.tokenizer": "bytes", "data.train": "books"}

# Their samples are still the same.
SAME = {
    "no choice of weights": MLM | {"data.train": "books"},
    "the recipe's dropout, and an added token that no text has": SQUAD,
    "merges and a cap": GPT | {"data.max_examples": 5},
}
CHANGED = {
    "a held-out file": MLM | {"data.train": "leaky"},
    "one folder for both splits": MLM | {"data.train": "books", "data.eval": "books", "train.seed": 1},
    "entities": MLM | {"data.train": "wiki"},
    "an added token": SQUAD | {"data.train": "marked.json"},
    "line ends": SQUAD | {"data.train": "windows.json"},
}


def squad_file(context, start):
    answers = [{"text": "cat", "answer_start": start}], [{"text": "we", "answer_start": 0}]
    questions = [{"id": str(i), "question": "who sat", "answers": answers[i % 2]} for i in range(6)]
    return json.dumps({"data": [{"paragraphs": [{"context": context, "qas": questions}]}]})


def write_inputs(folder):
    import transformers
    from tokenizers.pre_tokenizers import ByteLevel

    words = "[PAD] [UNK] [CLS] [SEP] [MASK] we saw the cat on a mat who sat & ; amp".replace(" ", "\n")
    tokens = [*sorted(ByteLevel.alphabet()), "at", "cat", "<|endoftext|>", "<pad>"]
    text = "we saw the cat on a mat " * 8
    files = {
        "words/vocab.txt": words,
        "start/vocab.txt": words,
        "start/added_tokens.json": '{"[E1]": 17}',
        "bytes/vocab.json": json.dumps({token: i for i, token in enumerate(tokens[:-1])}),
        "bytes/added_tokens.json": json.dumps({"<pad>": len(tokens) - 1}),
        "bytes/merges.txt": "a t\nc at\n",
        "books/a.txt": text,
        "books/b.txt": "who sat " * 20,
        "leaky/corpus.txt": text,
        "leaky/valid.txt": "who sat",
        "wiki": f'<doc id="1">\n{text} &amp; who sat\n</doc>\n',
        "questions.json": squad_file("we saw the cat", 11),
        "marked.json": squad_file("we saw the cat [E1]", 11),
        "windows.json": squad_file("we saw cat" + "\r\n" * 5 + "cat", 15),
    }
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(content)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    dropouts = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    config = transformers.BertConfig(vocab_size=18, max_position_embeddings=16, **sizes, **dropouts)
    transformers.BertForQuestionAnswering(config).save_pretrained(folder / "start")


def main(binary, folder):
    write_inputs(folder)
    dstrain = Dstrain(binary, folder)
    runs = {}
    for name, job in (SAME | CHANGED).items():
        before = set(folder.glob("runs/*"))
        assert dstrain.run(settings=job | {"train.stop_after_step": 2}).status == 0
        (run,) = set(folder.glob("runs/*")) - before
        unbroken = dstrain.train({"train.output_dir": "unbroken"}, base=job)
        runs[name] = {"folder": str(run.relative_to(folder)), "losses": unbroken.series("loss")}
        shutil.rmtree(unbroken.folder)
    (folder / "runs.json").write_text(json.dumps(runs))
    shutil.rmtree(folder / "tokens")
    with tarfile.open(ARCHIVE, "w:gz") as archive:
        archive.add(folder, ".")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1]).resolve(), Path(scratch))
