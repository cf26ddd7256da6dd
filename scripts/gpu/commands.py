"""The commands that use a GPU besides training: eval, verify and matrix."""

import json
import tempfile
import time
from functools import partial
from pathlib import Path

from comparisons import ADAM, FP16, MODELS, NO_DROPOUT
from outcomes import Check, require
from runner import REPO, Runner


def evaluate(runner: Runner) -> str:
    job = MODELS["gpt"] | FP16 | {"data.eval": "synthetic"}
    with tempfile.TemporaryDirectory(dir=runner.scratch) as folder:
        trained = runner.launch(Path(folder), job).summary["eval"]["loss"]
        command = [*runner.command(job | {"train.output_dir": folder}), "eval"]
        scored = json.loads(runner.execute(command).splitlines()[-1])["loss"]
    return require(abs(scored / trained - 1) < 1e-6, f"a loss of {scored:.6f} for the run's {trained:.6f}")


def verify(runner: Runner) -> str:
    job = MODELS["moe"] | FP16 | ADAM | NO_DROPOUT | {"zero_optimization.stage": 2, "matrix.steps": 2}
    return runner.execute([*runner.command(job), "verify"]).splitlines()[-1]


def run_smoke_matrix(runner: Runner) -> str:
    settings = {"matrix.junit": str(runner.scratch / "matrix.xml"), "debug.mimic_gpu": False}
    began = time.monotonic()
    runner.execute([*runner.command(settings, REPO / "configs" / "smoke_matrix.json"), "matrix"], 400)
    seconds = time.monotonic() - began
    return require(seconds < 120 or not runner.on_gpu, f"it passed in {seconds:.0f} s")


def checks(runner: Runner) -> list[Check]:
    return [
        Check("gpt/eval", partial(evaluate, runner)),
        Check("moe/verify", partial(verify, runner)),
        Check("matrix", partial(run_smoke_matrix, runner), alone=runner.on_gpu),
    ]
