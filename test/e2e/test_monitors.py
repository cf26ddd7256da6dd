"""TensorBoard, CSV files, timers, NVTX and FLOPs: against TensorBoard's readers and PyTorch's counter."""

import copy
import csv
import json
import re

import numpy as np
import pytest
import torch
import transformers
from harness import FP16, TINY_GPT, layout, write_repeated_question
from tensorboard.backend.event_processing import event_accumulator, plugin_event_accumulator
from tensorboard.util.tensor_util import make_ndarray
from test_mlm import WORDS, Job
from test_resnet import JOB as RESNET_JOB
from test_resnet import ResNet
from torch.utils.flop_counter import FlopCounterMode
from torch.utils.tensorboard import SummaryWriter

NAME = '=SUM(1,2) "<b>é'
MONITORS = {
    section: {"enabled": True, "output_path": "logs", "job_name": NAME}
    for section in ("tensorboard", "csv_monitor")
}
PHASES = ("forward", "backward", "reduce", "update")


def expected_scalars(run):
    """By tag, the pairs of samples seen and value that metrics.jsonl implies."""
    scalars, samples = {}, 0
    for line in run.lines:
        samples = line.get("samples", samples)
        if "eval" in line:
            values = {f"Eval/Samples/{key}": value for key, value in line["eval"].items() if key != "count"}
        else:
            values = {key: line[key] for key in ("lr", "loss_scale", "grad_norm", "step_ms")}
            values["train_loss"] = line["loss"]
            if "forward_ms" in line:
                values |= {
                    "elapsed_time_ms_forward": line["forward_ms"],
                    "elapsed_time_ms_backward": line["backward_ms"] + line["reduce_ms"],
                    "elapsed_time_ms_backward_inner": line["backward_ms"],
                    "elapsed_time_ms_backward_allreduce": line["reduce_ms"],
                    "elapsed_time_ms_step": line["update_ms"],
                }
            values = {f"Train/Samples/{key}": value for key, value in values.items()}
        for tag, value in values.items():
            scalars.setdefault(tag, []).append((samples, np.nan if value is None else value))
    return scalars


def assert_same_scalars(found, expected):
    assert found.keys() == expected.keys()
    for tag, pairs in expected.items():  # metrics.jsonl rounds times to microseconds.
        np.testing.assert_allclose(found[tag], pairs, rtol=1e-6, atol=1.1e-3 * ("_ms" in tag), err_msg=tag)


def events_in(folder):
    """With nothing purged, so that a step that is there twice shows."""
    reader = event_accumulator.EventAccumulator(str(folder), purge_orphaned_data=False).Reload()
    return {tag: [(e.step, e.value) for e in reader.Scalars(tag)] for tag in reader.Tags()["scalars"]}


def assert_monitored(run, folder):
    expected = expected_scalars(run)
    assert_same_scalars(events_in(folder), expected)
    assert len(list(folder.glob("*.csv"))) == len(expected)
    found = {}
    for tag in expected:
        header, *rows = csv.reader((folder / f"{tag.replace('/', '_')}.csv").read_text().splitlines())
        assert header == ["step", tag.split("/")[-1]]
        found[tag] = [(int(step), float(value)) for step, value in rows]
    assert_same_scalars(found, expected)


def test_after_a_crash_each_step_appears_once_even_in_a_tensorboard_that_was_watching(dstrain):
    job = FP16 | MONITORS | {"train.output_dir": "run", "train.max_steps": 9, "train.save_every": 4}
    job |= {"data.eval": "synthetic", "data.max_examples": 60, "train.eval_every": 3}
    job |= {"wall_clock_breakdown": True, "debug.overflow_steps": [2]}
    folder = dstrain.folder / "logs" / NAME
    assert dstrain.attempt(job, {"debug.error_step": 8}).status == 1
    watcher = plugin_event_accumulator.EventAccumulator(str(folder)).Reload()
    assert len(watcher.Tensors("Train/Samples/lr")) == 7

    run = dstrain.train(job, layout(2), ranks=2)
    assert run.series("grad_norm")[1] is None
    assert "step 1/9" not in run.stdout
    assert_monitored(run, folder)
    seen = {
        tag: [(event.step, make_ndarray(event.tensor_proto).item()) for event in watcher.Tensors(tag)]
        for tag in watcher.Reload().Tags()["tensors"]
    }
    assert_same_scalars(seen, expected_scalars(run))
    times = [event.wall_time for event in watcher.Tensors("Train/Samples/lr")]
    assert times == sorted(times)


def test_what_deepspeed_left_in_the_folder_stays_and_a_run_that_diverges_is_all_there(dstrain):
    folder = dstrain.folder / "logs" / NAME
    with SummaryWriter(str(folder)) as writer:
        writer.add_scalar("Train/Samples/lr", 0.5, 24)
    (folder / "Train_Samples_lr.csv").write_text("step,lr\n24,0.5\n")
    before = {file: file.read_bytes() for file in folder.iterdir()}
    run = dstrain.attempt(FP16, MONITORS, {"optimizer.params.lr": 1e30, "train.max_steps": 200})
    assert run.status == 3, run.stderr
    assert None in run.series("loss")
    assert {file: file.read_bytes() for file in folder.iterdir() if file.is_file()} == before
    assert_monitored(run, folder / run.folder.name)
    assert f"tensorboard: writing to logs/{NAME}/{run.folder.name}" in run.stdout


@pytest.mark.parametrize("key", ["tensorboard.output_path", "flops_profiler.output_file"])
def test_a_monitor_that_cannot_write_is_named_and_costs_no_training(dstrain, key):
    (dstrain.folder / "file").touch()
    run = dstrain.train({f"{key.split('.')[0]}.enabled": True, key: "file/inside", "train.max_steps": 2})
    assert re.search(f"warning: .*cannot write.*Choose another {key}", run.stderr)
    assert ("flops profile" in run.stdout) == key.startswith("flops")


def test_the_breakdown_adds_up_and_charges_a_slow_link_to_the_reduction(dstrain):
    job = {"wall_clock_breakdown": True, "train.max_steps": 4, "steps_per_print": 4}
    debug = {"debug.force_collectives": True, "debug.collective_delay_ms": 100, "debug.mimic_gpu": True}
    run = dstrain.train(job, debug, layout(0, accumulation=2))
    times = np.array([run.series(f"{phase}_ms") for phase in PHASES])
    assert (times > 0).all()
    assert (times.sum(0) <= np.array(run.series("step_ms")) + 0.01).all()
    assert (times[2] >= 100).all()  # The last block's reduction has nothing left to hide behind.
    lines = re.findall(r"^time \(ms\) \| (.*)", run.stdout, re.MULTILINE)
    assert len(lines) == 2
    logged = {name: float(value) for name, value in re.findall(r"(\w+): ([\d.]+)", lines[1])}
    forward, backward, reduce, update = times[:, 1:].mean(1)
    means = {"fwd": forward, "bwd": backward + reduce, "bwd_inner": backward, "bwd_allreduce": reduce}
    assert logged == pytest.approx(means | {"step": update}, abs=0.01)


def test_a_profiler_sees_each_phase_as_a_range(dstrain, build_dir):
    recorder = build_dir / "test" / "libnvtx_recorder.so"
    if not recorder.exists():
        pytest.skip("this build has no NVTX")
    dstrain.environment["NVTX_INJECTION64_PATH"] = str(recorder)
    run = dstrain.train({"train.max_steps": 2})
    calls = re.findall(r"^nvtx (.*)", run.stdout, re.MULTILINE)
    assert calls == 2 * ["push step", *(call for phase in PHASES for call in (f"push {phase}", "pop")), "pop"]
    assert "forward_ms" not in run.lines[0]


PROFILE = {"flops_profiler.enabled": True, "train.max_steps": 2}


def assert_counts_as_pytorch(run, model, outputs):
    """`outputs` runs the profiled step's forward pass."""
    with FlopCounterMode(display=False) as forward:
        loss = sum(output.sum() for output in outputs())
    with FlopCounterMode(display=False) as backward:
        loss.backward()
    profile = run.stdout[run.stdout.index("flops profile of step 2 ") :]
    counts = re.findall(r"^  (?:parameters|forward|backward) .*?([\d,]+)\)?$", profile, re.MULTILINE)
    assert [int(count.replace(",", "")) for count in counts] == [
        sum(parameter.numel() for parameter in model.parameters()),
        forward.get_total_flops(),
        backward.get_total_flops(),
    ]
    return forward.get_total_flops() + backward.get_total_flops()


def test_flops_of_bert_for_squad_and_the_rate_of_one_rank(dstrain):
    run = dstrain.train(PROFILE, write_repeated_question(dstrain.folder / "data", 24), ranks=2)
    model = transformers.BertForQuestionAnswering.from_pretrained(
        run.folder / "model", attn_implementation="eager"
    )
    ids = torch.zeros(24, run.series("tokens")[0] // 24, dtype=torch.long)
    flops = assert_counts_as_pytorch(run, model, lambda: model(ids).values())
    rate, prefix = re.search(r"achieved +([\d.]+) (.)FLOP/s per rank", run.stdout).groups()
    expected = flops / (run.series("step_ms")[1] / 1000) / 2
    assert float(rate) * 1000 ** (1 + "kMGT".index(prefix)) == pytest.approx(expected, 2e-3)
    assert "share of the peak is unknown: there is no fp32 figure for CPU" in run.stdout


def test_flops_of_masked_bert_follow_each_samples_length_and_labels(dstrain, build_dir):
    job = Job(dstrain, build_dir, WORDS[:70], width=30)
    run = dstrain.train(PROFILE, {"train_batch_size": 3}, base=job.settings)
    job.model.set_attn_implementation("eager")

    def logits_of(row):
        hidden = job.model.bert(torch.tensor([row["ids"]])).last_hidden_state[0]
        return job.model.cls(hidden[torch.tensor(row["targets"]) >= 0])

    assert_counts_as_pytorch(run, job.model, lambda: map(logits_of, job.masked(range(3), step=2)))


class ResidualTop2(torch.nn.Module):
    def __init__(self, mlp):
        super().__init__()
        self.shared, *experts = (copy.deepcopy(mlp) for _ in range(5))
        self.experts = torch.nn.ModuleList(experts)
        self.gate = torch.nn.Linear(32, 4, bias=False)
        self.coefficient = torch.nn.Linear(32, 2)

    def forward(self, x):
        weights, chosen = self.gate(x).softmax(-1).topk(2)
        routed = torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            rows = (chosen == number).any(-1)
            routed[rows] += weights[chosen == number][:, None] * expert(x[rows])
        blend = self.coefficient(x).softmax(-1)
        return routed * blend[..., :1] + self.shared(x) * blend[..., 1:]


@pytest.mark.parametrize(
    "options",
    [
        {"activation_checkpointing.enabled": True},
        {"model.freeze": ["wte", "wpe", "h.0", "h.1.mlp"]},
        {"model.name": "moe-gpt-tiny", "model.moe.k": 2, "model.moe.use_residual": True},
    ],
    ids=["recomputed", "frozen", "experts"],
)
def test_flops_of_gpt(dstrain, options):
    run = dstrain.train(PROFILE, options, {"data.max_examples": 24}, base=TINY_GPT)
    sizes = json.loads((run.folder / "model" / "config.json").read_text())
    sizes = {key: value for key, value in sizes.items() if key.startswith(("n_", "vocab", "bos", "eos"))}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, attn_implementation="eager"))
    if "model.moe.k" in options:
        model.transformer.h[1].mlp = ResidualTop2(model.transformer.h[1].mlp)
    for prefix in options.get("model.freeze", []):
        model.transformer.get_submodule(prefix).requires_grad_(False)
    assert run.series("tokens")[0] == 24 * 16
    assert_counts_as_pytorch(run, model, lambda: [model(torch.randint(9, (24, 16))).logits])


@pytest.mark.parametrize("name", ["resnet20", "resnet18"])
def test_flops_of_resnets(dstrain, name):
    job = {"model.name": name, "train_batch_size": 2, "data.max_examples": 2, "train.save_every": 0}
    run = dstrain.train(PROFILE, job, base=RESNET_JOB)
    model = ResNet(name)
    assert_counts_as_pytorch(run, model, lambda: [model(torch.randn(2, 3, 32, 32))])
