"""Lamb, Lion, Adagrad and Muon: against their formulas on whole tensors, in layouts that cut those."""

import math

import pytest
import torch
from formulas import Subject
from harness import FP16, FP32, TINY_GPT, assert_identical, assert_matches, layout
from reference import assert_trains_alike, decay_groups

STEPS = 8
PIECES = {"zero_optimization.sub_group_size": 2048}
OFFLOAD = PIECES | {"zero_optimization.offload_optimizer.device": "cpu"}
NVME = PIECES | {
    "zero_optimization.offload_optimizer": {"device": "nvme", "nvme_path": "."},
    "zero_optimization.offload_param": {"device": "nvme", "nvme_path": "."},
}


class ByFormula(torch.optim.Optimizer):
    def __init__(self, model, rule, options):
        super().__init__(decay_groups(model), options)
        self.rule = rule
        self.names = {p: name for name, p in model.named_parameters()}

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None):
                state = self.state[p]
                if not state:
                    state.update(t=0, m=torch.zeros_like(p), v=torch.zeros_like(p), name=self.names[p])
                state["t"] += 1
                p -= self.rule(p, p.grad, state, group)


def moments(g, state, betas):
    return state["m"].lerp_(g, 1 - betas[0]), state["v"].lerp_(g * g, 1 - betas[1])


def lamb(p, g, state, o):
    m, v = moments(g, state, (0.9, 0.999))
    u = (
        m / ((v + o["eps"]).sqrt() if o.get("eps_inside_sqrt") else v.sqrt() + o["eps"])
        + o["weight_decay"] * p
    )
    trust = (p.norm() / u.norm()).clamp(o["min_coeff"], o["max_coeff"])
    return o["lr"] * math.sqrt(1 - 0.999 ** state["t"]) / (1 - 0.9 ** state["t"]) * trust * u


def lion(p, g, state, o):
    direction = state["m"].lerp(g, 1 - o["betas"][0]).sign()
    state["m"].lerp_(g, 1 - o["betas"][1])
    return o["lr"] * (direction + o["weight_decay"] * p)


def muon(p, g, state, o):
    if p.dim() == 1 or "wte" in state["name"] or "wpe" in state["name"]:
        l2 = 0 if o.get("adam_w_mode", True) else o["weight_decay"]
        m, v = moments(g + l2 * p, state, (0.9, 0.95))
        u = m / (1 - 0.9 ** state["t"]) / ((v / (1 - 0.95 ** state["t"])).sqrt() + 1e-10)
        return o["adam_lr"] * (u + (o["weight_decay"] - l2) * p)
    x = g.lerp(state["m"].lerp_(g, 0.05), 0.95)
    # The iteration acts on the singular values alone.
    left, s, right = torch.linalg.svd(x.double() / (x.norm() + 1e-7), full_matrices=False)
    for _ in range(5):
        s = 3.4445 * s - 4.775 * s**3 + 2.0315 * s**5
    u = (left * s @ right).float() * math.sqrt(max(1, p.shape[0] / p.shape[1]))
    return o["muon_lr"] * (u + o["weight_decay"] * p)


LAMB = {"lr": 0.02, "weight_decay": 0.1, "eps": 1e-6, "min_coeff": 0.035, "max_coeff": 0.2}
LION = {"lr": 1e-3, "weight_decay": 0.1, "betas": [0.9, 0.99]}
ADAGRAD = {"lr": 0.01, "weight_decay": 0.1, "eps": 1e-6}
MUON = {"muon_lr": 0.01, "adam_lr": 1e-3, "weight_decay": 0.1}


@pytest.fixture(scope="module")
def subject(shared_dstrain, build_dir):
    return Subject(shared_dstrain, build_dir)


@pytest.mark.parametrize(
    ("kind", "options", "rule", "split", "ranks"),
    [
        ("Lamb", LAMB, lamb, layout(2) | {"debug.mimic_gpu": True}, 3),
        ("Lamb", LAMB | {"eps_inside_sqrt": True}, lamb, layout(3) | NVME, 2),
        ("Lion", LION, lion, layout(1, 3) | OFFLOAD, 2),
        ("Adagrad", ADAGRAD, None, layout(3) | OFFLOAD, 2),
        ("Muon", MUON, muon, layout(0), 3),
        ("Muon", MUON | {"adam_w_mode": False}, muon, layout(0), None),
        ("Muon", MUON, muon, layout(3) | NVME, 2),
    ],
)
def test_each_optimizer_follows_its_formula(subject, kind, options, rule, split, ranks):
    run = subject.train(kind, options, STEPS, split, ranks=ranks)
    model = subject.model()
    optimizer = (
        ByFormula(model, rule, options) if rule else torch.optim.Adagrad(decay_groups(model), **options)
    )
    losses = (model(ids, labels=ids).loss for ids in subject.batches(STEPS))
    assert_trains_alike(run, model, optimizer, losses, clipping=1)
    assert max(subject.errors(run, model).values()) < 1e-3


@pytest.mark.parametrize(("kind", "options"), [("Lamb", LAMB), ("Muon", MUON)])
def test_each_expert_is_a_tensor_of_its_own_however_they_are_spread(dstrain, kind, options):
    job = {"model.name": "moe-gpt-tiny", "optimizer": {"type": kind, "params": options}}
    alone = dstrain.train(job, FP32, layout(0, 4), base=TINY_GPT)
    spread = dstrain.train(job, FP32, layout(2), {"model.moe.ep_size": 2}, base=TINY_GPT, ranks=4)
    assert_matches(spread, alone, 1e-4)


@pytest.mark.parametrize(("kind", "options"), [("Lamb", LAMB), ("Muon", MUON)])
def test_an_overflow_leaves_both_passes_undone(dstrain, kind, options):
    job = {"optimizer": {"type": kind, "params": options}, "debug.force_collectives": True}
    job |= {"debug.overflow_steps": [2, 4], "debug.mimic_gpu": True}
    on_device = dstrain.train(job, FP16, layout(1), base=TINY_GPT)
    # Under offload the host does not even start on a skipped step.
    assert_identical(on_device, dstrain.train(job, FP16, layout(1), OFFLOAD, base=TINY_GPT))
