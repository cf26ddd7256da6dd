"""comms_logger's table, and that the bytes which dstrain counts are those that cross the network."""

import json
import re

import pytest
from cluster import across_hosts
from harness import FP16, FP32, PLAIN_SGD, TINY, TINY_GPT, assert_matches, layout

LOGGER = {"comms_logger.enabled": True}


def table(run):
    """Calls, bytes and milliseconds by kind."""
    rows = re.findall(r"^(all_\w+|reduce_scatter) +([\d,]+) +([\d,]+) +([\d.]+) ", run.stdout, re.MULTILINE)
    return {kind: [float(number.replace(",", "")) for number in numbers] for kind, *numbers in rows}


def test_a_job_across_hosts_sends_what_it_counts_and_gives_one_ranks_answer(dstrain, repo):
    # At stage 0 nothing is padded to suit three ranks.
    job = TINY | FP32 | PLAIN_SGD | layout(0) | {"model.hidden": 64, "model.ffn": 1000, "train.max_steps": 10}
    counters = dstrain.folder / "counters.json"
    launcher = across_hosts(repo, 3, "--rate", "200mbit", "--counters", counters)
    command = dstrain.command_line([], job | LOGGER | {"train.output_dir": "out"}, None)
    run = dstrain.finish(dstrain.start(launcher + command), dstrain.folder / "out")
    assert run.status == 0, run.stderr
    assert all(f"rank {rank}: host{rank}," in run.stdout for rank in range(3))
    assert_matches(run, dstrain.train(base=job))

    [(_, sent, ms)] = table(run).values()
    assert sent == sum(run.series("comm_bytes"))
    assert sent == pytest.approx(10 * 2 * 2 / 3 * 4 * run.summary["parameters"], rel=0.01)
    assert ms > 0.5 * 8e3 * sent / 200e6
    # Headers and acknowledgements add about 7%. Whole copies to each rank would add 50%.
    for host in json.loads(counters.read_text()):
        assert 1 < host["sent"] / sent < 1.2


def test_each_kind_is_listed_and_its_calls_add_up(dstrain):
    experts = {"model.name": "moe-gpt-tiny", "model.moe.ep_size": 2, "debug.mimic_gpu": True}
    run = dstrain.train(
        FP16, layout(2), experts, LOGGER, {"comms_logger.verbose": True}, base=TINY_GPT, ranks=2
    )
    calls = re.findall(
        r"^comm: step \d+ (\w+) sent ([\d,]+) bytes in ([\d.]+) ms, ", run.stdout, re.MULTILINE
    )
    assert table(run).keys() == {"all_reduce", "reduce_scatter", "all_gather", "all_to_all"}
    for kind, (count, sent, ms) in table(run).items():
        own = [call for call in calls if call[0] == kind]
        assert count == len(own)
        assert sent == sum(int(call[1].replace(",", "")) for call in own)
        assert ms == pytest.approx(sum(float(call[2]) for call in own), abs=0.05 + count * 0.0005)


def test_prof_ops_takes_deepspeeds_names(dstrain):
    names = {"comms_logger.prof_all": False, "comms_logger.prof_ops": ["allgather_fn", "broadcast"]}
    run = dstrain.train(FP16, layout(1), LOGGER, names, {"train.max_steps": 2}, ranks=2)
    assert table(run).keys() == {"all_gather"}
    assert "comm: step" not in run.stdout
    assert run.stderr.count('prof_ops names "broadcast"') == 1
