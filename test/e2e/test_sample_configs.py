"""Configs from other projects train a tiny job as they stand, or are refused for the key at fault."""

import json
import math

import pytest

EXAMPLES = "deepspeedai__DeepSpeedExamples__"
DEEPSPEED = "deepspeedai__DeepSpeed__"

# What each must train with: precision, ZeRO stage, optimizer and scheduler. "-" is the recipe's.
TRAINS = {
    "AndreSoble__PerformerDualEncoder__ds_config": "fp32 0 Lamb WarmupLR",
    "CalogeroZarbo__bioshield__ds_config": "fp16 0 - -",
    # Its scheduler lies inside its optimizer, where DeepSpeed does not look either.
    "EleutherAI__gpt-neox__ds_zero_stage_1_onebitadam": "fp16 0 OneBitAdam -",
    "OptimalScale__LMFlow__ds_config_chatbot": "bf16 0 - -",
    "THUDM__GLM__config_block_10B": "fp16 2 Adam -",
    "TsinghuaAI__CPM-2-Finetune__ds_ccpm_prompt": "fp16 1 - -",
    "Xirider__finetune-gpt2xl__ds_config_gptneo": "fp16 2 AdamW WarmupLR",
    "aqlaboratory__openfold__deepspeed_config": "fp16 2 Adam WarmupLR",
    "axolotl-ai-cloud__axolotl__ds_config": "bf16 3 AdamW OneCycle",
    "axolotl-ai-cloud__axolotl__zero1": "bf16 1 - -",
    "axolotl-ai-cloud__axolotl__zero3_bf16_cpuoffload_all": "bf16 3 - -",
    "cofe-ai__fast-gector__ds_config_basic": "fp32 0 Adam -",
    "databrickslabs__dolly__a100_config": "bf16 3 AdamW WarmupLR",
    EXAMPLES + "cifar_ds_config": "fp16 0 Adam WarmupLR",
    EXAMPLES + "deepspeed_bsz24_config": "fp16 0 Adam -",
    EXAMPLES + "deepspeed_bsz32k_lamb_config_seq512": "fp16 0 Lamb -",
    EXAMPLES + "deepspeed_bsz4k_01adam_config_seq128_nccl": "fp16 0 ZeroOneAdam -",
    EXAMPLES + "deepspeed_bsz4k_01adam_config_seq512_mpi_ethernet": "fp16 0 ZeroOneAdam -",
    EXAMPLES + "deepspeed_bsz4k_onebitadam_config_seq128_mpi_infiniband": "fp16 0 OneBitAdam -",
    EXAMPLES + "deepspeed_bsz64k_onebitlamb_config_seq128_nccl": "fp16 0 OneBitLamb -",
    EXAMPLES + "deepspeed_onebitadam_bsz96_config": "fp16 0 OneBitAdam -",
    EXAMPLES + "ds_config_tune": "fp32 0 - -",
    EXAMPLES + "ds_zero_stage_3_config_release": "fp16 3 - -",
    EXAMPLES + "imagenet_ds_config": "fp32 0 Adam -",
    DEEPSPEED + "deepspeed_bsz24_fp16_config": "fp16 1 Adam -",
    DEEPSPEED + "deepspeed_bsz24_fp16_zero2_config": "fp16 2 Adam -",
    DEEPSPEED + "ds_config_func_bs8_zero2_offload": "fp16 2 - -",
    "deepspeedai__Megatron-DeepSpeed__ds_config": "bf16 1 - -",
    "haotian-liu__LLaVA__zero2": "bf16 2 - -",
    "hiyouga__LLaMA-Factory__ds_z0_config": "bf16 0 - -",
    "hiyouga__LLaMA-Factory__ds_z2_offload_config": "bf16 2 - -",
    "hiyouga__LLaMA-Factory__ds_z3_config": "bf16 3 - -",
    "hiyouga__LLaMA-Factory__ds_z3_fp8_config": "bf16 3 - -",
    "huggingface__accelerate__ds_config_zero3": "bf16 3 AdamW WarmupLR",
    "huggingface__transformers__ds_config_zero2": "fp16 2 AdamW WarmupLR",
    "huggingface__transformers__ds_config_zero3": "fp16 3 AdamW WarmupLR",
    "lm-sys__FastChat__deepspeed_config_s2": "fp16 2 - -",
    "lucidrains__reformer-pytorch__ds_config": "fp16 1 Adam WarmupLR",
    "nomic-ai__contrastors__ds_config": "bf16 2 - -",
}
RECIPE = ["", "", "AdamW", "WarmupDecayLR"]

# The key that the error must name, and a part of its reason.
REFUSED = {
    "CarperAI__trlx__ds_config_gpt_j": ("fp16.opt_level", "no such key"),
    "EleutherAI__gpt-neox__deepspeed_zero1": ("optimizer.type", "set the stage to 0"),
    "EleutherAI__gpt-neox__ds_config_flops_profile": ("optimizer.params.max_grad_norm", "gradient_clipping"),
    "LLaVA-VL__LLaVA-NeXT__zero3pp": ("zero_optimization.zero_quantized_weights", "ZeRO++"),
    "ai-forever__ru-gpts__gpt3_small_sparse": ("sparse_attention", "does not support"),
    EXAMPLES + "bf16_full": ("bf16.bf16_master_weights_and_grads", "16-bit master weights"),
    EXAMPLES + "deepspeed_bsz4k_progressive_layer_drop_config_seq128": ("progressive_layer_drop", "layers"),
    EXAMPLES + "deepspeed_bsz64k_lamb_config_seq128": ("sparse_attention", "does not support"),
    EXAMPLES + "ds_offload_nvme_aio": ("zero_optimization.stage", "ZeRO without fp16"),
    EXAMPLES + "ds_zero_stage_infinity_config": (
        "zero_optimization.stage3_param_persitence_threshold",
        "Did you mean zero_optimization.stage3_param_persistence_threshold?",
    ),
    "deepspeedai__Megatron-DeepSpeed__ds_zero_stage_1_config_baseline": (
        "optimizer.params.max_grad_norm",
        "gradient_clipping",
    ),
}

# Enough steps for a loss scale that starts at 2^32 to come down.
JOB = {
    "model": {"name": "bert-tiny", "layers": 1, "hidden": 16, "ffn": 16, "max_positions": 64},
    "data": {"train": "synthetic", "eval": False, "max_examples": 48},
    "train.max_steps": 24,
    "train.device": "cpu",
    "train_batch_size": 2,
    "train_micro_batch_size_per_gpu": 2,
    "gradient_accumulation_steps": 1,
}


@pytest.fixture(scope="module")
def samples(real_data):
    return {path.stem: path for path in (real_data.parent / "configs").glob("*.json")}


def test_every_sample_has_an_expected_outcome(samples):
    assert sorted(samples) == sorted([*TRAINS, *REFUSED])


@pytest.mark.parametrize("name", TRAINS)
def test_it_trains_as_it_asks(dstrain, samples, name):
    run = dstrain.train(base=JOB, arguments=["--config", samples[name]])
    config = json.loads((run.folder / "config.resolved.json").read_text())
    used = [config["model"]["dtype"], str(config["zero_optimization"]["stage"])]
    used += [config[section]["type"] for section in ("optimizer", "scheduler")]
    asked = zip(TRAINS[name].split(), RECIPE, strict=True)
    assert used == [recipe if word == "-" else word for word, recipe in asked]
    updates = [line for line in run.lines if not line["skipped"]]
    assert sum(update["lr"] > 0 and update["grad_norm"] > 0 for update in updates) >= 3
    assert all(math.isfinite(loss) for loss in run.series("loss"))


@pytest.mark.parametrize("name", REFUSED)
def test_it_is_refused_for_the_key_at_fault(dstrain, samples, name):
    key, reason = REFUSED[name]
    run = dstrain.attempt(base=JOB, arguments=["--config", samples[name]])
    run.assert_error(2, samples[name], f": {key} is ", reason)
    assert not run.folder.exists()


def test_each_auto_of_a_stock_hugging_face_file_is_shown_with_its_origin_or_as_idle(dstrain, samples):
    def autos(node, prefix=""):
        for key, value in node.items():
            if isinstance(value, dict):
                yield from autos(value, f"{prefix}{key}.")
            elif value == "auto":
                yield prefix + key

    file = samples["huggingface__transformers__ds_config_zero3"]
    job = {key: JOB[key] for key in ("model", "data", "train.max_steps")}
    run = dstrain.run("check", "--config", file, "--strict", settings=job)
    assert run.status == 0, run.stderr
    shown = {line.split()[0]: line for line in run.stdout.splitlines() if line}
    idle = shown["No"].removeprefix("No effect here: ").split(", ")
    keys = list(autos(json.loads(file.read_text())))
    assert len(keys) == 15
    for key in keys:
        assert key in idle or f'for "auto" at {file}:' in shown[key]
