"""Small random models of Transformers' with their own tokenizers, and labelled data for them."""

import csv
import random

import tokenizers
import torch
import transformers
from harness import FP32
from reference import SEED, assert_trains_alike, batches_of, decay_groups, perturb

STEPS, BATCH, LENGTH = 20, 6, 24
ADAMW = {"lr": 1e-3, "weight_decay": 0.1}
JOB = FP32 | {
    "model.pretrained": "start",
    "data.max_length": LENGTH,
    "train.max_steps": STEPS,
    "train.seed": SEED,
    "train.device": "cpu",
    "train_batch_size": BATCH,
    "optimizer": {"type": "AdamW", "params": ADAMW},
    "scheduler.type": "Constant",
    "gradient_clipping": 1,
    "debug.poison_buffers": True,
}
SYLLABLES = ["ka", "lo", "mi", "nu", "pe", "ra", "so", "ti"]
WORDS = [*SYLLABLES, *(a + b for a in SYLLABLES[:4] for b in SYLLABLES[4:]), "kalomi", "sotinura", ",", "."]

SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 48}
ENCODER = SIZES | {
    "max_position_embeddings": 40,
    "hidden_dropout_prob": 0.0,
    "attention_probs_dropout_prob": 0.0,
}
CONFIGS = {
    "Bert": ENCODER,
    "MegatronBert": ENCODER,
    "Roberta": ENCODER | {"type_vocab_size": 1, "layer_norm_eps": 1e-5},
    "DistilBert": {"dim": 32, "n_layers": 2, "n_heads": 2, "hidden_dim": 48, "max_position_embeddings": 40}
    | dict.fromkeys(["dropout", "attention_dropout", "qa_dropout", "seq_classif_dropout"], 0.0),
    "GPT2": {"n_embd": 32, "n_layer": 2, "n_head": 2, "n_positions": 40, "bos_token_id": 0, "eos_token_id": 0}
    | dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0),
    "Llama": SIZES
    | {"num_key_value_heads": 1, "max_position_embeddings": 40, "bos_token_id": 0, "eos_token_id": 0},
}


def save_tokenizer(kind, folder):
    """Most words are several tokens. The decoders' has no pad token, as GPT-2's and Llama's have none."""
    folder.mkdir(exist_ok=True)
    if kind in ("Bert", "MegatronBert", "DistilBert"):
        pieces = [
            "[PAD]",
            "[UNK]",
            "[CLS]",
            "[SEP]",
            "[MASK]",
            ",",
            ".",
            *SYLLABLES,
            *(f"##{s}" for s in SYLLABLES),
        ]
        (folder / "vocab.txt").write_text("\n".join(pieces) + "\n")
        name = "DistilBert" if kind == "DistilBert" else "Bert"
    else:
        name = "Roberta" if kind == "Roberta" else "GPT2"
        special = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"] if kind == "Roberta" else ["<|endoftext|>"]
        trainer = tokenizers.ByteLevelBPETokenizer()
        trainer.train_from_iterator(
            [" ".join(WORDS)] * 2, vocab_size=280, special_tokens=special, show_progress=False
        )
        trainer.save_model(str(folder))
    tokenizer = getattr(transformers, f"{name}Tokenizer").from_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return tokenizer


def save_model(kind, head, folder, labels=None, **settings):
    """Returns the model and its tokenizer. `head` is how the name of its class ends."""
    tokenizer = save_tokenizer(kind, folder)
    if labels:
        settings |= {
            "id2label": dict(enumerate(labels)),
            "label2id": {name: i for i, name in enumerate(labels)},
        }
    config = getattr(transformers, f"{kind}Config")(vocab_size=len(tokenizer), **CONFIGS[kind] | settings)
    torch.manual_seed(0)
    model = perturb(getattr(transformers, kind + head)(config))
    model.save_pretrained(folder)
    return model, tokenizer


def sentences(count, longest, seed=0):
    draw = random.Random(seed)
    return [draw.choices(WORDS, k=draw.randint(1, longest)) for _ in range(count)]


def write_csv(path, header, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *rows])


def assert_trains_as(run, model, build_dir, samples, loss_of):
    """`loss_of` takes a step's samples."""
    batches = batches_of(build_dir, len(samples), BATCH, STEPS)
    losses = (loss_of([samples[index] for index in batch]) for batch in batches)
    assert_trains_alike(run, model, torch.optim.AdamW(decay_groups(model), **ADAMW), losses, clipping=1)
