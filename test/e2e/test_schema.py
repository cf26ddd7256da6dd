"""`dstrain schema` against a real validator, and the reference page that comes from the same table."""

import json

import hjson
import jsonschema
import pytest


@pytest.fixture(scope="module")
def validator(shared_dstrain):
    schema = json.loads(shared_dstrain.run("schema").stdout)
    kind = jsonschema.validators.validator_for(schema, default=None)
    kind.check_schema(schema)
    return kind(schema)


def faults(validator, config):
    return sorted(".".join(error.absolute_path) for error in validator.iter_errors(config))


def test_the_shipped_configs_and_a_resolved_one_are_valid(validator, dstrain, repo):
    for path in (repo / "configs").rglob("*.json"):
        assert faults(validator, hjson.loads(path.read_text())) == [], path
    resolved = dstrain.run("check", "--config", repo / "configs" / "quickstart.json", "--json").stdout
    assert faults(validator, json.loads(resolved)) == []


def test_configs_of_other_projects_are_valid_but_for_their_unknown_keys(validator, real_data):
    files = (real_data.parent / "configs").glob("*.json")
    found = {path.stem: faults(validator, hjson.loads(path.read_text())) for path in files}
    assert {name: sections for name, sections in found.items() if sections} == {
        "CarperAI__trlx__ds_config_gpt_j": ["fp16"],
        "EleutherAI__gpt-neox__deepspeed_zero1": ["optimizer.params"],
        "deepspeedai__DeepSpeedExamples__ds_zero_stage_infinity_config": ["zero_optimization"],
    }


def test_the_schema_takes_the_spellings_that_dstrain_takes(validator, dstrain):
    config = {
        "train_batch_size": "24",
        "steps_per_print": 5e8,
        "gradient_clipping": "${CLIPPING}",
        "bfloat16": {"enabled": "Yes"},
        "communication_data_type": "torch.Float32",
        "zero_optimization": True,
        "optimizer": {"type": "adamw", "params": {"betas": ["0.5", 0.9], "eps": None}},
        "scheduler": "auto",
        "data": {"train": ["a", "b"], "eval": False},
        "colour": "blue",
    }
    assert faults(validator, config) == []
    (dstrain.folder / "ds.json").write_text(json.dumps(config))
    dstrain.environment["CLIPPING"] = "2"
    assert dstrain.run("check", "--config", "ds.json").status == 0


def test_the_schema_and_dstrain_refuse_the_same_values(validator, dstrain):
    config = {
        "train_batch_size": 2.5,
        "gradient_clipping": -1,
        "fp16": {"enabled": "maybe"},
        "model": {"dropout": 1, "pretrained": True},
        "optimizer": {"type": "Adamax", "params": {"betas": [0.9], "eps": 0}},
        "data": {"train": []},
        "train": {"output_dir": ""},
        "zero_optimization": 2,
    }
    found = faults(validator, config)
    assert len(found) == 11
    (dstrain.folder / "ds.json").write_text(json.dumps(config))
    dstrain.run("check", "--config", "ds.json").assert_error(2, *(f": {key} is " for key in found))


def test_the_reference_page_is_up_to_date(dstrain, repo):
    page = (repo / "docs" / "config-reference.md").read_text()
    assert dstrain.run("schema", "--markdown").stdout == page, "run: dstrain schema --markdown > the page"
