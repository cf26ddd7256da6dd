"""A small GPT that dstrain and PyTorch both start from, for checking optimizers against their formulas."""

import numpy as np
import torch
import transformers
from harness import FP32, TINY_GPT
from reference import batches_of, perturb, windows_of

LENGTH = 16
BATCH = 6
TEXT = "Zinc, quartz & jade! The five boxing wizards jump quickly; 0123456789 " * 6


class Subject:
    def __init__(self, dstrain, build_dir):
        self.dstrain, self.build_dir = dstrain, build_dir
        self.start = dstrain.folder / "start"
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            dstrain.train({"train.max_steps": 1}, base=TINY_GPT).folder / "model"
        )
        sizes = {"n_embd": 32, "n_layer": 1, "n_head": 2, "n_positions": 24, "vocab_size": 257}
        config = transformers.GPT2Config(**sizes, embd_pdrop=0.0, attn_pdrop=0.0, resid_pdrop=0.0)
        torch.manual_seed(0)
        perturb(transformers.GPT2LMHeadModel(config)).save_pretrained(self.start)
        tokenizer.save_pretrained(self.start)
        text = TEXT[: 4 * BATCH * LENGTH]
        (dstrain.folder / "text.txt").write_text(text)
        self.windows = torch.tensor(windows_of(tokenizer(text).input_ids, LENGTH))

    def model(self):
        """Key biases have no true gradient, and an adaptive optimizer would follow their rounding errors."""
        model = transformers.GPT2LMHeadModel.from_pretrained(self.start)
        model.transformer.h[0].attn.c_attn.bias.requires_grad_(False)
        return model

    def batches(self, steps):
        return [self.windows[batch] for batch in batches_of(self.build_dir, len(self.windows), BATCH, steps)]

    def train(self, kind, options, steps, *layers, ranks=None):
        job = {"model.name": "gpt", "model.pretrained": self.start, "model.dropout": 0}
        job |= {"model.freeze": ["h.0.attn.c_attn.bias"], "data.train": "text.txt", "data.max_length": LENGTH}
        job |= {"train.max_steps": steps, "train_batch_size": BATCH, "train.device": "cpu"}
        job |= {"optimizer": {"type": kind, "params": options}, "scheduler.type": "Constant"}
        return self.dstrain.train(FP32, {"debug.poison_buffers": True}, *layers, base=job, ranks=ranks)

    def errors(self, run, model):
        """Each trained tensor's distance from PyTorch's, as a share of how far that has moved."""
        start = dict(self.model().named_parameters())
        return {
            name: np.linalg.norm(run.weights[name] - p.detach().numpy()) / (p - start[name]).norm().item()
            for name, p in model.named_parameters()
            if p.requires_grad
        }
