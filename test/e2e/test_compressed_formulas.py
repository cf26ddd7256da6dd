"""The three compressed optimizers against a simulation of what docs/optimizers.md says that they do."""

import numpy as np
import pytest
import torch
from formulas import Subject
from signs import SignAllReduce, to_bf16

RANKS = 2
STEPS = 13
BETA1, BETA2, EPS, DECAY = 0.9, 0.999, 1e-6, 0.1


def round_up(count, multiple):
    return -(-count // multiple) * multiple


class Unit:
    """Tensors in one flat buffer, each at a multiple of 128 elements. The vocabulary is padded."""

    def __init__(self, tensors, shards):
        self.places, size = {}, 0
        for p in tensors:
            self.places[p] = slice(size, size + p.numel())
            size += 320 * p.shape[1] if len(p) == 257 else round_up(p.numel(), 128)
        self.size = round_up(size, 128 * RANKS * shards)
        self.trained = {p: place for p, place in self.places.items() if p.requires_grad}
        self.p = self.flat(lambda p: p.detach())
        self.decay = self.flat(lambda p: torch.full_like(p, DECAY * (p.dim() == 2)))
        self.m, self.v = np.zeros((2, self.size), np.float32)
        self.reduces = [SignAllReduce(RANKS, self.size // shards) for _ in range(shards)]
        self.trust = {}
        self.forget_drift()

    def flat(self, values_of):
        flat = np.zeros(self.size, np.float32)
        for p, place in self.trained.items():
            flat[place] = values_of(p).numpy().ravel()
        return flat

    def load(self, rank=None):
        weights = self.p
        if rank is not None and self.rates:
            weights = weights - self.direction(self.weighted[rank] / self.rates, RANKS) * self.rates
        for p, place in self.trained.items():
            p.data = torch.tensor(weights[place]).view(p.shape)

    def forget_drift(self):
        self.own, self.weighted = np.zeros((2, RANKS, self.size), np.float32)
        self.rates, self.steady = 0, []

    def advance(self, gradients, steps=1):
        g = sum(gradients) / RANKS
        self.m = BETA1 * self.m + (1 - BETA1) * g
        self.v = BETA2**steps * self.v + (1 - BETA2**steps) * g * g

    def make_preconditioner(self, update):
        self.d = np.zeros_like(self.v)
        for place in self.trained.values():
            v = self.v[place] / (1 - BETA2**update)
            size = np.maximum(np.sqrt(v), 0.3 * np.sqrt(v[v > 0].mean())) + EPS
            self.d[place] = to_bf16(np.where(v > 0, size, -size))

    def direction(self, m, limit=1):
        return np.clip(m / np.where(self.d == 0, 1, np.abs(self.d)), -limit, limit)

    def average(self, inputs):
        """Each shard by itself, across the groups."""
        *of_ranks, d = (np.split(x.astype(np.float32), len(self.reduces)) for x in (*inputs, self.d))
        return np.concatenate(
            [reduce([x[i] for x in of_ranks], d[i])[0] for i, reduce in enumerate(self.reduces)]
        )

    def take(self, amount):
        """Returns the momentum as it will be a step later."""
        before, self.m = self.m, BETA1 * self.m + amount
        return 2 * self.m - before

    def take_signs(self, gradients):
        return self.take(self.average([(1 - BETA1) * g for g in gradients]))

    def warm_up(self, gradients, lr):
        self.advance(gradients)
        self.p -= lr * (self.m / (np.sqrt(self.v) + EPS) + self.decay * self.p)

    def follow(self, m, lr):
        self.p -= lr * (self.direction(m) + self.decay * self.p)


def one_bit_adam(unit, gradients, t, o):
    if t <= o["freeze_step"]:
        unit.warm_up(gradients, o["lr"])
        unit.make_preconditioner(t)
    else:
        unit.follow(unit.take_signs(gradients), o["lr"])


def one_bit_lamb(unit, gradients, t, o):
    if t <= o["freeze_step"]:
        unit.advance(gradients)
        unit.make_preconditioner(t)
        u = unit.m / (np.sqrt(unit.v) + EPS) + unit.decay * unit.p
    else:
        u = unit.direction(unit.take_signs(gradients)) + unit.decay * unit.p
        plain = unit.direction(unit.m) + unit.decay * unit.p
    for p, place in unit.trained.items():
        ratio = np.linalg.norm(unit.p[place]) / np.linalg.norm(u[place])
        if t <= o["freeze_step"]:
            corrected = ratio / np.sqrt(1 - BETA2**t)
            unit.trust[p] = o["coeff_beta"] * unit.trust.get(p, corrected) + (1 - o["coeff_beta"]) * corrected
        else:
            ratio = min(unit.trust[p], 4 * np.linalg.norm(unit.p[place]) / np.linalg.norm(plain[place]))
        unit.p[place] -= o["lr"] * np.clip(ratio, 0.01, o["max_coeff"]) * u[place]


def zero_one_adam(unit, gradients, t, o):
    """Whole gradients at updates 1, 2, 4 and 6; then exchanges at 7, 8, 10, 12 and the last."""
    if t <= 2:
        unit.warm_up(gradients, o["lr"])
        unit.make_preconditioner(t)
    elif t <= 6:
        if t % 2 == 0:
            unit.advance(gradients, steps=2)
            unit.make_preconditioner(t)
            unit.follow(unit.m, o["lr"])
        else:
            unit.follow(unit.take_signs(gradients), o["lr"])
    else:
        unit.follow(unit.take(0), o["lr"])
        unit.own = BETA1 * unit.own + (1 - BETA1) * np.array(gradients)
        unit.weighted += o["lr"] * unit.own
        unit.rates += o["lr"]
        unit.steady.append(1 - BETA1 ** (len(unit.steady) + 1))
        if t in (7, STEPS) or t % 2 == 0:
            mean = unit.average(unit.weighted / unit.rates)
            gained = mean * np.float32(unit.steady[-1] / np.mean(unit.steady))
            unit.p -= unit.rates * unit.direction(mean + gained * o["lr"] / unit.rates)
            unit.m += gained
            unit.forget_drift()


@pytest.fixture(scope="module")
def subject(shared_dstrain, build_dir):
    return Subject(shared_dstrain, build_dir)


@pytest.mark.parametrize(
    ("kind", "rule", "options"),
    [
        ("OneBitAdam", one_bit_adam, {"lr": 1e-3, "freeze_step": 4}),
        ("OneBitLamb", one_bit_lamb, {"lr": 0.01, "freeze_step": 4, "coeff_beta": 0.5, "max_coeff": 0.9}),
        (
            "ZeroOneAdam",
            zero_one_adam,
            {
                "lr": 1e-3,
                "var_freeze_step": 6,
                "var_update_scaler": 2,
                "local_step_scaler": 1,
                "local_step_clipper": 2,
            },
        ),
    ],
)
@pytest.mark.parametrize("shards", [1, 3])
def test_two_ranks_or_two_groups_do_what_the_formulas_say(subject, kind, rule, options, shards):
    zero = {"zero_optimization": {"stage": 3, "mics_shard_size": shards}} if shards > 1 else {}
    common = {"eps": EPS, "weight_decay": DECAY}
    run = subject.train(kind, options | common, STEPS, {"gradient_clipping": 0}, zero, ranks=RANKS * shards)

    model = subject.model()
    gpt = model.transformer
    tensors = [[gpt.wte.weight, gpt.wpe.weight], gpt.h[0].parameters(), gpt.ln_f.parameters()]
    units = [Unit(each, shards) for each in tensors]
    losses, norms = [], []
    for t, batch in enumerate(subject.batches(STEPS), 1):
        gradients, loss = {unit: [] for unit in units}, 0
        for rank, ids in enumerate(batch.chunk(RANKS)):
            for unit in units:
                unit.load(rank)
            model.zero_grad()
            own = model(ids, labels=ids).loss
            own.backward()
            loss += own.item() / RANKS
            for unit in units:
                gradients[unit].append(unit.flat(lambda p: p.grad))
        losses.append(loss)
        norms.append(np.linalg.norm(np.concatenate([sum(own) / RANKS for own in gradients.values()])))
        for unit in units:
            rule(unit, gradients[unit], t, options)
    for unit in units:
        unit.load()

    np.testing.assert_allclose(run.series("loss"), losses, rtol=0, atol=1e-4)
    # A value within rounding of 0 may get either sign.
    assert max(subject.errors(run, model).values()) < 0.02
    # Four standard deviations of the sketch.
    np.testing.assert_allclose(run.series("grad_norm"), norms, rtol=0.18)
