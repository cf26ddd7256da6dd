"""The CUDA path on a simulated GPU. test/simulator/tests has the simulator's own tests."""

import json
import re
import subprocess
import sys

import pytest
from harness import BF16, FP16, FP32, TINY, TINY_GPT, Dstrain, assert_matches, layout

ON_GPU = {"train.device": "cuda"}
DRY_RUN = ON_GPU | {"model.pretrained": False, "data.train": "synthetic", "data.eval": False}
DRY_RUN |= {"train.max_steps": 3, "optimizer.type": "Adam", "optimizer.params.lr": 1e-4}
CONTEXT_MIB = 520


def skip_without_simulator(build_dir):
    if not (build_dir / "test" / "simulator").is_dir():
        pytest.skip("the simulator needs a build with CUDA, on x86-64")


class Simulated(Dstrain):
    """Its `options` are those of scripts/simulate."""

    def __init__(self, repo, build_dir, folder):
        skip_without_simulator(build_dir)
        super().__init__(build_dir / "dstrain", folder)
        self.script = repo / "scripts" / "simulate"
        self.options = []
        self.environment["DSTRAIN_BUILD_DIR"] = str(build_dir)

    def command_line(self, arguments, settings, ranks):
        words = super().command_line(arguments, settings, ranks)
        place = words.index(str(self.binary))
        return [*words[:place], str(self.script), *map(str, self.options), *words[place:]]

    def count(self, *layers, card="H100", dry=True, base=TINY, ranks=None):
        self.options = ["--gpu", card, "--counts", "counts.json", *["--dry"] * dry]
        self.train(*layers, ON_GPU, base=base, ranks=ranks)
        return json.loads((self.folder / "counts.json").read_text())


@pytest.fixture
def gpu(repo, build_dir, tmp_path):
    return Simulated(repo, build_dir, tmp_path)


def run(gpu, *command, **environment):
    environment = gpu.environment | {"OMPI_MCA_rmaps_base_oversubscribe": "1"} | environment
    words = list(map(str, command))
    return subprocess.run(words, cwd=gpu.folder, env=environment, capture_output=True, text=True, check=False)


OPTIMIZERS = ["adam", "lamb", "lion", "adagrad", "muon", "onebitadam", "zerooneadam", "onebitlamb"]
CHECKS = {
    "the main job": ("H100", ["main-job/cpu"]),
    "each model": (
        "H100",
        ["squad/cpu/fp16", "mlm/cpu/fp16", "gpt/cpu/cudnn/bf16", "moe/cpu/fp16", "resnet/cpu/fp32"],
    ),
    "each optimizer": ("H100", [f"gpt/optimizer/{kind}" for kind in OPTIMIZERS]),
    "each stage": ("H100", [f"squad/ranks/stage{stage}" for stage in range(4)]),
    "each variant": (
        "H100",
        [
            *(f"gpt/variant/{kind}/fp16" for kind in ("epilogues", "second_stream", "algorithms")),
            *("gpt/variant/epilogues/bf16", "gpt/variant/second_stream/bf16", "gpt/variant/fastest"),
        ],
    ),
    "experts": ("H100", ["moe/ranks/stage3", "moe/verify"]),
    "a decoder": ("H100", ["llama/cpu/cudnn", "llama/cpu/flash", "llama/cpu/chat", "plan/llama/stage3"]),
    "classifiers": ("H100", ["classes/cpu/decoder", "tags/cpu/fp16"]),
    "an ImageNet ResNet": ("H100", ["imagenet/cpu/fp32", "plan/imagenet/stage0"]),
    "offload": ("H100", ["squad/offload/nvme", "resnet/offload/nvme"]),
    "LoRA": ("H100", ["squad/lora/cpu", "llama/lora/cpu", "squad/lora/stage3", "plan/gpt/lora"]),
    "hybrid sharding": ("H100", ["moe/hybrid/4", "llama/hybrid/6", "gpt/hybrid/signs"]),
    "DiLoCo": ("H100", ["gpt/diloco/cpu", "moe/diloco/offload", "llama/diloco/eager"]),
    "a resume": ("H100", ["recover/resume/gpt", "squad/evaluating"]),
    "a T4": ("T4", ["mlm/cpu/fp16", "moe/cpu/fp16"]),
    "the plan": (
        "H100",
        ["plan/squad/stage2", "plan/mlm/stage3", "plan/gpt/stage1", "plan/moe/stage3", "plan/resnet/stage0"],
    ),
}


@pytest.mark.parametrize("subject", CHECKS)
def test_checks_of_check_gpu_pass(gpu, repo, build_dir, subject, request):
    if subject == "the main job":
        request.getfixturevalue("real_data")
    card, names = CHECKS[subject]
    check = [sys.executable, repo / "scripts" / "gpu" / "check.py", "--build", build_dir]
    result = run(gpu, *check, "--device", "simulated", "--gpu", card, *names)
    assert result.returncode == 0, result.stdout + result.stderr
    assert f"{len(names)} ok, 0 open, 0 FAILED" in result.stdout
    assert re.search(rf"device .*{card}.*simulated", result.stdout)


def test_ranks_that_share_a_gpu_match_the_cpu(gpu, dstrain):
    job = FP32 | layout(2) | {"train.max_steps": 3}
    gpu.options = ["--gpus", 1]
    shared = gpu.train(job, ON_GPU, {"train.output_dir": "shared"}, ranks=2)
    assert "share GPUs" in shared.stderr
    assert_matches(shared, dstrain.train(job))


def test_counts_are_those_of_the_formulas_and_a_dry_run_estimates_them(gpu):
    job = FP16 | {"train.max_steps": 3, "debug.poison_buffers": False}
    real, dry = gpu.count(job, dry=False, base=TINY_GPT), gpu.count(job, base=TINY_GPT)
    assert real["host_syncs"] == dry["host_syncs"] == 0
    assert real["nodes"] == dry["nodes"] == sum(each["nodes"] for each in real["by_name"].values())
    assert dry["kernel_bytes"] == pytest.approx(real["kernel_bytes"], rel=0.01)
    # Two layers of four products and the head's one, each with two more in backward.
    assert real["by_name"]["a cuBLAS product"] == {"nodes": 3 * (2 * 4 + 1), "kernel_bytes": 0}
    # Adam reads a 16-bit gradient, writes a 16-bit weight, and does both to three fp32 arrays.
    [adam] = [each for name, each in real["by_name"].items() if "AdamUpdate" in name]
    parameters = json.loads((gpu.folder / "run0" / "summary.json").read_text())["parameters"]
    assert adam["kernel_bytes"] == pytest.approx(28 * parameters, rel=0.01)

    offloaded = gpu.count(job, layout(2), {"zero_optimization.offload_optimizer.device": "cpu"})
    assert offloaded["host_syncs"] > 0


def test_lora_shares_products_in_a_stack_and_takes_no_gradient_of_the_base(gpu):
    job = BF16 | {"train.max_steps": 3, "debug.poison_buffers": False, "model.lora.r": 16}
    counts = gpu.count(job)
    assert counts["host_syncs"] == 0
    products = sum(each["nodes"] for name, each in counts["by_name"].items() if "cuBLAS" in name)
    # Two layers of four projections. The base has one product in each direction, and A and B three each.
    assert products == 2 * 4 * (2 + 6)


def test_llama_3_8b_with_lora_fits_an_l4_as_planned(gpu):
    job = DRY_RUN | BF16 | {"model.name": "llama3-8b", "model.lora.r": 16, "data.max_length": 2048}
    job |= {"model.task": "lm", "train_batch_size": 1, "data.max_examples": 3, "train.max_steps": 2}
    job |= {"activation_checkpointing.enabled": True}
    gpu.options = ["--gpu", "L4", "--dry"]
    plan = json.loads(gpu.run("plan", "--json", settings=job).stdout)
    summary = gpu.train(base=job).summary
    assert summary["parameters"] > 8.03e9
    assert plan["fits"] == "yes"
    assert 0.98 <= plan["device_bytes"] / summary["peak_device_bytes"] <= 1.15


SMALL = {"train_batch_size": 8, "train.max_steps": 2, "debug.poison_buffers": False}
WIDE = {"model.hidden": 256, "model.heads": 4, "model.layers": 2}


@pytest.mark.parametrize(
    "job",
    [
        TINY | WIDE | {"model.ffn": 2560},
        TINY_GPT | WIDE | {"model.name": "moe-gpt-tiny", "data.max_length": 64},
        DRY_RUN | {"model.name": "resnet20", "data.max_examples": 16},
    ],
    ids=["bert", "moe", "resnet"],
)
def test_a_dry_run_counts_the_bytes_of_a_real_one(gpu, job):
    real, dry = gpu.count(FP16, SMALL, dry=False, base=job), gpu.count(FP16, SMALL, base=job)
    errors = {
        name: dry["by_name"][name]["kernel_bytes"] - each["kernel_bytes"]
        for name, each in real["by_name"].items()
    }
    assert sum(map(abs, errors.values())) < 0.01 * real["kernel_bytes"], errors


COLLECTIVES = {"sends and receives": "x", "an all-gather": "g", "a reduce-scatter": "r", "an all-reduce": "a"}


def products_beside(graph, index):
    """How many of the libraries' calls the graph lets run at the same time as this node."""
    ordered = {index}
    for later in range(index + 1, len(graph)):
        if ordered & set(graph[later]["after"]):
            ordered.add(later)
    for node in range(index, -1, -1):
        if node in ordered:
            ordered.update(graph[node]["after"])
    return sum(node["kind"] == "library" for number, node in enumerate(graph) if number not in ordered)


@pytest.mark.parametrize(
    ("experts", "stage", "recomputes", "order"),
    [
        # The blocks are the embeddings, a dense layer, one with experts, another dense one, and the head.
        (2, 2, False, "ggg xx g xx g | r xx x r r r r"),
        (4, 3, True, "ggg xx g xx g | rg xx xx xx x rg r r r"),
    ],
    ids=["one expert a rank", "two, recomputed at stage 3"],
)
def test_all_to_alls_go_ahead_of_other_collectives_and_overlap_products(
    gpu, experts, stage, recomputes, order
):
    job = {"model.name": "moe-gpt-tiny", "model.layers": 3, "model.moe.every": 2}
    job |= {"model.moe.num_experts": experts, "model.moe.ep_size": 2}
    job["activation_checkpointing.enabled"] = recomputes
    graph = gpu.count(BF16, SMALL, layout(stage), job, base=TINY_GPT, ranks=2)["graph"]
    collectives = {
        i: COLLECTIVES[node["name"]] for i, node in enumerate(graph) if node["kind"] == "collective"
    }
    assert "".join(collectives.values()) == re.sub("[ |]", "", order) + "a"
    # Forward exposes the first chunk's way out and the last one's way back. Backward exposes only the former,
    # and hides the return behind both weights' gradients.
    forward, backward = [0, 2, 2, 0], [0, 1, 2]
    beside = [products_beside(graph, i) for i, kind in collectives.items() if kind == "x"]
    assert beside == forward * (1 + recomputes) + backward


@pytest.mark.parametrize(
    ("card", "library"), [("B200", "cudnn"), ("RTX5090", "flash"), ("A100", "flash"), ("L4", "flash")]
)
def test_cudnn_attends_only_where_pytorch_would_let_it(gpu, card, library):
    names = gpu.count(BF16, {"data.max_length": 64}, card=card, base=TINY_GPT)["by_name"]
    assert {re.search("cudnn|flash", name)[0] for name in names if "attention" in name} == {library}


LAYERS = 2
LARGE = BF16 | {"model.hidden": 768, "model.heads": 12, "model.ffn": 3072, "model.layers": LAYERS}
LARGE |= {"model.dropout": 0, "train.max_steps": 2, "debug.poison_buffers": False}
LARGE_GPT = TINY_GPT | LARGE | {"data.max_length": 64, "train_batch_size": 32, "train.save_every": 0}


def run_dry(gpu, *layers, base=LARGE_GPT, ranks=None):
    """Returns the log's line on tuning, and the calls of the last step."""
    gpu.options = ["--dry", "--counts", "counts.json"]
    run = gpu.train(*layers, ON_GPU, base=base, ranks=ranks)
    assert "warning: tuning" not in run.stderr
    [line] = re.findall("tuning: .*", run.stdout)
    return line, json.loads((gpu.folder / "counts.json").read_text())["calls"]


def fused_products(calls):
    return sum(call["count"] for call in calls if call["sizes"].get("epilogue_bytes"))


def gelu_kernels(calls):
    return sum(call["count"] for call in calls if "TanhForm" in call["name"])


def test_the_variant_with_the_fewest_bytes_is_chosen_logged_and_remembered(gpu):
    line, calls = run_dry(gpu)
    assert re.search(r"epilogues for 3 of 3, .*algorithms for 0 of .* 0 remembered and 0 left", line)
    assert (fused_products(calls), gelu_kernels(calls)) == (3 * LAYERS, 0)

    [file] = (gpu.folder / "cache" / "dstrain" / "tuning").iterdir()
    assert re.search("H100.* cuBLASLt 1", file.read_text())
    written = file.stat().st_mtime_ns
    line, again = run_dry(gpu)
    assert re.search(r"epilogues for 3 of 3, .*; 0 timed", line)
    assert (again, file.stat().st_mtime_ns) == (calls, written)

    line, calls = run_dry(gpu, {"train.deterministic": True})
    assert line == "tuning: plain, as train.deterministic is set"
    assert (fused_products(calls), gelu_kernels(calls)) == (0, 2 * LAYERS)


@pytest.mark.parametrize(("variant", "fused"), [("plain", 0), ("epilogues", 3 * LAYERS)])
def test_a_forced_variant_is_used_and_not_remembered(gpu, variant, fused):
    line, calls = run_dry(gpu, {"debug.variant": variant, "train.deterministic": True}, layout(0, 2))
    assert (line, fused_products(calls)) == (f"tuning: {variant}, as debug.variant says", 2 * fused)
    assert not (gpu.folder / "cache" / "dstrain" / "tuning").exists()


def test_ranks_time_the_token_counts_that_bert_will_have(gpu):
    job = TINY | LARGE | {"train_batch_size": 48, "train.max_steps": 6, "train.save_every": 0}
    _, calls = run_dry(gpu, base=job, ranks=2)
    [file] = (gpu.folder / "cache" / "dstrain" / "tuning").iterdir()
    timed = set(map(int, re.findall(r"; (\d+) rows", file.read_text())))
    assert len(timed) > 1
    assert timed & {call["sizes"].get("n") for call in calls if call["sizes"].get("m") == 2304} - {768}


def test_ranks_that_choose_differently_keep_identical_weights(gpu):
    """The run compares its ranks' weights and moments at its end, and fails if a bit differs."""
    job = TINY_GPT | ON_GPU | FP16 | {"model.dropout": 0, "train.max_steps": 3, "train.output_dir": "run"}
    first, second = (
        gpu.command_line([], job | {"debug.variant": variant}, None) for variant in ("plain", "epilogues")
    )
    result = run(gpu, "mpirun", "-np", 1, *first, ":", "-np", 1, *second)
    assert result.returncode == 0, result.stderr
    assert "ranks 2" in result.stdout


def test_a_card_that_the_build_has_no_code_for_is_refused(gpu):
    gpu.options = ["--gpu", "V100"]
    gpu.attempt(ON_GPU).assert_error(2, "has no code for Tesla V100", "7.0", "train.device=cpu")


def test_a_job_that_nearly_fills_the_card_is_evaluated_and_saved(gpu):
    gpu.options = ["--dry", "--gpu", "T4"]
    job = FP16 | {"model.name": "resnet18", "train_batch_size": 4000, "data.max_examples": 12000}
    job |= {"train_micro_batch_size_per_gpu": "auto", "data.eval": "synthetic", "train.eval_every": 2}
    assert "micro-batch 4000 " in gpu.train(job, base=DRY_RUN).stdout
    # A little more than "auto" would dare.
    trained = gpu.train(job, {"train_batch_size": 4200, "train_micro_batch_size_per_gpu": 4200}, base=DRY_RUN)
    assert trained.summary["peak_device_bytes"] > 12e9
    assert (trained.folder / "checkpoints" / "step-3").is_dir()


def test_memory_does_not_peak_after_the_last_step(gpu):
    """The card has room for the plan, and so not for an eager pass beside the graphs."""
    job = DRY_RUN | BF16 | {"model.name": "gpt2", "model.layers": 1, "train_batch_size": 2}
    job |= {
        "data.eval": "synthetic",
        "data.max_examples": 6,
        "train.eval_batch_size": 2,
        "train.save_every": 0,
    }
    gpu.options = ["--dry"]
    planned = json.loads(gpu.run("plan", "--json", settings=job).stdout)["device_bytes"]
    gpu.options += ["--memory", planned // 2**20 + CONTEXT_MIB]
    assert gpu.train(base=job).summary["peak_device_bytes"] > 0.85 * planned


@pytest.mark.parametrize("ranks", [None, 2])
def test_a_matrix_goes_on_after_a_row_runs_out_of_memory(gpu, ranks):
    gpu.options = ["--memory", CONTEXT_MIB + 150]
    gpu.environment["DSTRAIN_DEVICE_MEMORY"] = (
        "80GiB"  # As if another process took it after the job's admission.
    )
    rows = [{"train_batch_size": 256, "data.max_examples": 256, "model.ffn": 8192}, {"train_batch_size": 4}]
    job = TINY_GPT | ON_GPU | FP16 | {"data.max_length": 64, "matrix": {"steps": 2, "include": rows}}
    result = gpu.run("matrix", settings=job, ranks=ranks)
    result.assert_error(1, "1 of 2 rows failed", "the GPU is out of memory")
    assert "1 ok, 0 rejected as expected, 1 failed" in result.stdout


def test_verify_falls_back_when_the_plain_run_is_out_of_memory(gpu):
    job = TINY_GPT | ON_GPU | FP32 | {"model.layers": 10, "model.ffn": 1024, "train_batch_size": 64}
    job |= {"activation_checkpointing.enabled": True, "matrix.steps": 1}
    gpu.environment["DSTRAIN_DEVICE_MEMORY"] = "80GiB"
    gpu.options = ["--memory", CONTEXT_MIB + 120]
    result = gpu.run("verify", "--json", settings=job)
    assert result.status == 0, result.stderr
    assert json.loads(result.stdout)["plain"]["notes"] == ["recomputed to fit"]


def test_predict_on_a_gpu_gives_the_cpus_answer(gpu, dstrain, real_data):
    job = FP32 | {"data.train": real_data / "wikitext-2" / "wiki.valid.tokens.gz", "train.max_steps": 2}
    model = (
        dstrain.train(job, {"data.tokenizer": real_data / "tokenizers" / "gpt2"}, base=TINY_GPT).folder
        / "model"
    )
    arguments = ["predict", "--model", model, "--text", "The", "--max-new-tokens", 4]
    on_gpu, on_cpu = gpu.run(*arguments, settings=ON_GPU), dstrain.run(*arguments)
    assert on_gpu.status == on_cpu.status == 0, on_gpu.stderr + on_cpu.stderr
    assert on_gpu.stdout == on_cpu.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "name the program"),
        (["--gpu", "H1000", "true"], "must be one of H100, A100"),
        (["--gpus", "two", "true"], "whole number"),
        (["--counts"], "needs a value"),
        (["--counts", "absent/counts.json", "true"], "a folder that exists"),
        (["--fast", "true"], "no option --fast"),
        (["mpirun", "-np", "2", "true"], "put the launcher first"),
        (["./absent"], "there is no program"),
    ],
)
def test_a_wrong_command_is_refused(gpu, arguments, message):
    result = run(gpu, gpu.script, *arguments)
    assert (result.returncode, message in result.stderr) == (2, True), result.stderr


def test_a_bundle_checks_outside_the_checkout_and_can_be_continued(gpu, repo, build_dir, real_data):
    bundle = gpu.folder / "a bundle"
    pack = [
        sys.executable,
        repo / "scripts" / "gpu" / "check.py",
        "--build",
        build_dir,
        "--without-deepspeed",
    ]
    packed = run(gpu, *pack, "--bundle", bundle)
    assert packed.returncode == 0, packed.stderr
    assert sum(file.stat().st_size for file in bundle.rglob("*")) < 50e6  # DeepSpeed takes under 5 MB.
    assert "new or an empty folder" in run(gpu, *pack, "--bundle", bundle).stderr

    for name in ("DSTRAIN_BUILD_DIR", "DSTRAIN_TEST_DATA"):
        gpu.environment.pop(name, None)

    def check(*arguments):
        script = bundle / "scripts" / "check_gpu"
        return run(gpu, script, "--device", "simulated", *arguments, PYTHON=sys.executable)

    assert check("ops", "--budget", 0.01).returncode == 75
    # A failure stops nothing.
    first = check("ops", "time/bert-3", "time/resnet18", "--cifar", "absent")
    assert first.returncode == 1
    assert "1 ok, 1 open, 1 FAILED" in first.stdout, first.stdout + first.stderr
    second = check("ops", "time/gpt2", "time/resnet18")
    assert second.returncode == 0, second.stdout + second.stderr
    assert re.findall(r"^\w+ +(\S+) \(", second.stdout, re.MULTILINE) == [
        "device",
        "time/gpt2",
        "time/resnet18",
    ]
    [file] = (bundle / "results").iterdir()
    results = json.loads(file.read_text())
    assert "simulated" in file.name
    assert results["checks"]["ops"]["verdict"] == "ok"
    assert [row["workload"] for row in results["timings"]] == ["bert-3", "gpt2", "resnet18"]
