"""`matrix` and `verify`: they pass what is right, and nothing that is wrong or idle."""

import json
import os
import signal
import time
from xml.etree import ElementTree

import numpy as np
import pytest
from harness import BF16, FP16, FP32, TINY, TINY_GPT, layout

JOB = TINY | {"train_batch_size": 8, "data.max_examples": 100}
STAGE = "zero_optimization.stage"
MICRO = "train_micro_batch_size_per_gpu"


@pytest.fixture(autouse=True)
def scratch(dstrain):
    folder = dstrain.folder / "scratch"
    folder.mkdir()
    dstrain.environment["TMPDIR"] = str(folder)
    return folder


class Row:
    """A test case of the JUnit report, with its line of the table."""

    def __init__(self, case):
        self.name = case.get("name")
        self.failure = case.findtext("failure")
        self.text = case.findtext("system-out")
        _, self.result, updates, self.loss, self.against = self.text.splitlines()[1].split()[:5]
        self.updates = int(updates)


def rows_of(run, junit="matrix.xml"):
    suite = ElementTree.parse(run.folder / junit).find("testsuite")
    rows = [Row(case) for case in suite.iter("testcase")]
    assert int(suite.get("tests")) == len(rows)
    assert int(suite.get("failures")) == sum(row.failure is not None for row in rows)
    for row in rows:
        assert row.text.splitlines()[1] in run.stdout
    return rows


def run_matrix(dstrain, section, *layers, ranks=None):
    settings = JOB | {key: value for layer in layers for key, value in layer.items()}
    return dstrain.run("matrix", settings=settings | {"matrix": {"steps": 3} | section}, ranks=ranks)


def verify(dstrain, *layers, base=JOB, ranks=None):
    settings = base | {key: value for layer in layers for key, value in layer.items()}
    run = dstrain.run("verify", "--json", settings=settings, ranks=ranks)
    return run, json.loads(run.stdout or "null")


def test_the_shipped_matrix_passes_and_leaves_only_its_report(dstrain, repo, scratch):
    run = dstrain.run("matrix", "--config", repo / "configs" / "smoke_matrix.json")
    assert (run.status, run.stderr) == (0, ""), run.stdout
    rows = rows_of(run, "smoke_matrix.xml")
    assert [row.result for row in rows] == ["ok"] * 66 + ["rejected"] * 4
    assert {row.updates for row in rows[:66]} == {4}
    # One row leads each model in each precision, 3 more tasks, 7 more optimizers, and 3 for a Llama.
    assert sum(row.against == "-" for row in rows[:66]) == 5 * 3 + 3 + 7 + 3
    assert all("brought forward to 2" in row.text for row in rows[62:66])
    assert {path.name for path in dstrain.folder.iterdir()} == {"scratch", "smoke_matrix.xml"}
    assert not list(scratch.iterdir())


def test_each_kind_of_failure_is_found_and_stops_no_other_row(dstrain):
    odd = "<b>&\"q\" ]]> 'é'"
    section = {
        "axes": {STAGE: [0, 1, 2, 3], "debug.wrong_gradient": [False, True]},
        "exclude": [{STAGE: stage, "debug.wrong_gradient": True} for stage in (0, 1, 3)],
        "include": [
            {"optimizer.params.lr": 0},
            {"optimizer.params.lr": 1e38},
            {"data.train": odd},
            {"data.train": "a\x01b\nc"},
            {"data_types": None, "fp16": {"enabled": True, "loss_scale": 2**40}},
            {STAGE: 3, MICRO: 1, "activation_checkpointing.enabled": True},
        ],
        "expect_reject": [{STAGE: 1}, {STAGE: 2, "data_types": None}],
        "junit": "reports/rows.xml",
    }
    run = run_matrix(dstrain, section, FP32, ranks=2)
    run.assert_error(1, "7 of 12 rows failed", "The first is row 2")
    rows = rows_of(run, "reports/rows.xml")
    failures = {number: row.failure for number, row in enumerate(rows, 1) if row.failure}
    causes = {
        2: "accepted",
        4: "disagrees with row 1: the difference in",
        6: "learning rate of 0",
        7: "finite",
        8: odd,
        9: "a\ufffdb\nc",
        10: "finite",
    }
    assert failures.keys() == causes.keys()
    for number, cause in causes.items():
        assert cause in failures[number]
    assert "in gradient is 0.5 at bert.encoder.layer.1." in failures[4]
    assert rows[7].name == f"data.train={odd}"
    assert [rows[i].against for i in (0, 2, 4, 10)] == ["-", "1", "1", "1"]
    assert rows[11].result == "rejected"
    assert "ZeRO without fp16" in rows[11].text


def test_experts_and_batch_norm_are_compared_only_at_one_micro_batch_size(dstrain):
    models = [TINY_GPT | {"model.ffn": None, "model.name": name} for name in ("gpt-tiny", "moe-gpt-tiny")]
    models = [{key: value for key, value in model.items() if key.startswith("model.")} for model in models]
    models.append({"model": {"name": "resnet20", "hidden": None, "ffn": None, "max_positions": None}})
    splits = [{MICRO: 2}, {MICRO: 1}, {MICRO: 1, STAGE: 2}]
    section = {"steps": 2, "axes": {"network": models, "split": splits}}
    run = run_matrix(dstrain, section, FP32, {"train_batch_size": 4, "data.max_length": 16}, ranks=2)
    assert run.status == 0, run.stdout + run.stderr
    assert [row.against for row in rows_of(run)] == ["-", "1", "1", "-", "-", "5", "-", "-", "8"]


def test_a_rows_loss_is_that_of_training_and_a_tolerance_is_honoured(dstrain):
    trained = dstrain.train(BF16, {"train.max_steps": 3, MICRO: 2}, base=JOB)
    axes = {
        "communication_data_type": ["bf16", "fp32"],
        "optimizer.params.lr": [2e-3],
        "optimizer.type": ["Adam"],
    }
    run = run_matrix(dstrain, {"axes": axes, "tolerance": 0}, BF16, {"optimizer.type": "SGD", MICRO: 2})
    run.assert_error(1, "over the tolerance of 0")
    first, second = rows_of(run)
    assert float(second.loss) == pytest.approx(trained.series("loss")[-1], rel=1e-4)
    assert (first.result, second.result) == ("ok", "FAILED")


def test_a_rows_file_comes_before_its_other_values_and_patterns_see_it(dstrain):
    (dstrain.folder / "a.json").write_text('{"optimizer": {"params": {"lr": 1e-3}}, "train": {"seed": 1}}')
    (dstrain.folder / "b.json").write_text('{"train": {"seed": 2}}')
    axes = {"optimizer.params.lr": [1e-3, 1e-2], "extends": ["a.json", "b.json"]}
    first, second = rows_of(run_matrix(dstrain, {"axes": axes, "exclude": [{"train.seed": 2}]}))
    assert first.loss != second.loss


def test_mistakes_in_the_section_are_listed_together_before_any_row_runs(dstrain):
    section = {
        "axes": {"zero_optimisation.stage": [1], "train.seed": 3, "train.max_steps": [1], MICRO: []},
        "exclude": STAGE,
        "include": [{"optimiser.type": "SGD"}],
        "steps": 0,
        "tolerence": 1,
    }
    run_matrix(dstrain, section).assert_error(
        2,
        "8 errors",
        'Did you mean "zero_optimization.stage"?',
        'the axis "train.seed" is 3, but it must be a list',
        '"train.max_steps", which the matrix sets itself',
        f'matrix.exclude is "{STAGE}"',
        'Did you mean "optimizer.type"?',
        "matrix.steps is 0",
        'Did you mean "tolerance"?',
    )
    huge = {"axes": {key: list(range(1000)) for key in ("train.seed", "steps_per_print", MICRO)}}
    run_matrix(dstrain, huge).assert_error(2, "1000000000 combinations", "limit is 1000")
    run_matrix(dstrain, {"axes": {STAGE: [0]}, "exclude": [{STAGE: 0}]}).assert_error(2, "left with no row")
    dstrain.run("matrix", settings=JOB).assert_error(2, "no matrix section")
    assert not (dstrain.folder / "matrix.xml").exists()


def test_a_strict_check_reads_the_section(dstrain, repo):
    typo = JOB | {"matrix": {"axes": {"zero_optimisation.stage": [1]}}}
    dstrain.run("check", "--strict", settings=typo).assert_error(2, f'Did you mean "{STAGE}"?')
    assert dstrain.run("check", settings=typo).status == 0
    assert dstrain.run("check", "--strict", settings=JOB | {"matrix.steps": 2}).status == 0
    assert dstrain.run("check", "--strict", "--config", repo / "configs" / "smoke_matrix.json").status == 0


def test_one_object_stands_for_a_list_of_it(dstrain):
    lone = {"exclude": {"train.seed": 1}, "include": {"train.seed": 3}, "expect_reject": {STAGE: 7}}
    run = run_matrix(dstrain, {"axes": {"train.seed": [1, 2]}} | lone)
    assert [(row.name, row.result) for row in rows_of(run)] == [
        ("train.seed=2", "ok"),
        ("train.seed=3", "ok"),
        (f"{STAGE}=7", "rejected"),
    ]


def test_a_fault_that_all_rows_share_does_not_pass_for_their_rejection(dstrain):
    run = run_matrix(dstrain, {"expect_reject": [{"train.seed": 1}]}, {"model.pretrained": "missing"})
    run.assert_error(1, "refused without this row's keys too", "missing")


def test_only_an_earlier_report_is_replaced(dstrain):
    section = {"expect_reject": [{STAGE: 7}], "junit": "report"}
    for _ in range(2):
        run = run_matrix(dstrain, section)
        assert (run.status, [row.result for row in rows_of(run, "report")]) == (0, ["rejected"])
    (dstrain.folder / "report").write_text("{}")
    run_matrix(dstrain, section).assert_error(2, "report is not a JUnit report")
    assert (dstrain.folder / "report").read_text() == "{}"


def test_a_killed_launch_leaves_a_report_that_fails_and_scratch_that_the_next_removes(dstrain, scratch):
    stalled = {"include": [{}, {"debug.collective_delay_ms": 100_000}, {"train.seed": 1}], "steps": 1}
    process = dstrain.start(dstrain.command_line(["matrix"], JOB | {"matrix": stalled}, None))
    report = dstrain.folder / "matrix.xml"
    while process.poll() is None and not (report.exists() and "system-out" in report.read_text()):
        time.sleep(0.05)
    kept = set(scratch.iterdir())
    assert verify(dstrain, {"matrix.steps": 1})[0].status == 0
    assert set(scratch.iterdir()) == kept != set()
    os.kill(process.pid, signal.SIGKILL)
    dstrain.finish(process)
    cases = ElementTree.parse(report).iter("testcase")
    assert [case[0].tag for case in cases] == ["system-out", "error", "skipped"]
    assert verify(dstrain, {"matrix.steps": 1})[0].status == 0
    assert not list(scratch.iterdir())


def test_verify_compares_the_configured_run_with_what_one_rank_trains(dstrain):
    experts = TINY_GPT | {"model.name": "moe-gpt-tiny", "train_batch_size": 8, MICRO: 2} | FP32
    split = {STAGE: 3, "model.moe.ep_size": 2, "zero_optimization.offload_optimizer.device": "cpu"}
    outputs = {"train.output_dir": "mine", "train.save_every": 1, "csv_monitor.enabled": True}
    run, result = verify(dstrain, split, outputs, {"csv_monitor.output_path": "csv"}, base=experts, ranks=2)
    assert run.status == 0, run.stderr
    assert [path.name for path in dstrain.folder.iterdir()] == ["scratch"]
    assert (result["agree"], result["ranks"], result["compared_updates"]) == (True, 2, 6)
    trained = dstrain.train(base=experts)
    for field in ("loss", "grad_norm"):
        plain, configured = ([u[field] for u in result[name]["updates"]] for name in ("plain", "configured"))
        assert plain == trained.series(field)
        expected = (np.abs(np.subtract(configured, plain)) / np.maximum.accumulate(plain)).max()
        assert result["differences"][field]["largest"] == pytest.approx(expected)


@pytest.mark.parametrize(("precision", "ranks"), [(FP16, 2), (BF16, None)])
def test_verify_fails_on_a_wrong_gradient_that_adam_hides_from_the_loss(dstrain, precision, ranks):
    run, result = verify(dstrain, precision, layout(2), {"debug.wrong_gradient": True}, ranks=ranks)
    run.assert_error(1, "disagrees with one plain rank", "in gradient is 0.5 at bert.encoder.layer.1.")
    assert not result["agree"]
    assert result["differences"]["loss"]["largest"] < result["differences"]["loss"]["tolerance"]


def test_the_weights_are_measured_against_how_far_they_moved(dstrain):
    """One plain step on twice the gradient goes twice as far, so the runs end half of that apart."""
    sgd = {"optimizer.type": "SGD", "optimizer.params.lr": 0.1, "gradient_clipping": 0, "matrix.steps": 1}
    run, result = verify(dstrain, sgd, {"debug.wrong_gradient": True})
    run.assert_error(1, "the difference in weights is 0.5")
    assert result["differences"]["weights"]["largest"] == pytest.approx(0.5, abs=0.01)


def test_verify_counts_only_applied_updates(dstrain):
    run, result = verify(dstrain, FP16, {"fp16.initial_scale_power": 40, "debug.overflow_steps": [2]})
    assert run.status == 0, run.stderr
    for name in ("configured", "plain"):
        assert [update["step"] for update in result[name]["updates"]] == [1, 3, 4, 5, 6, 7]
    assert "loss scale lowered" in result["configured"]["notes"][0]


def test_verify_takes_a_compressed_optimizer_past_its_freeze(dstrain):
    run = dstrain.run("verify", settings=JOB | {"optimizer.type": "OneBitAdam"}, ranks=2)
    assert run.status == 0, run.stderr
    assert "freeze_step brought forward to 3" in run.stdout
    assert "verified: 3 updates" in run.stdout
    last = [line.split() for line in run.stdout.splitlines() if "compressed, so not compared" in line]
    assert [words[0] for words in last] == ["4", "5", "6"]
    assert last[-1][1] != last[-1][2]
