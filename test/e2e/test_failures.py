"""A fault on one rank ends the whole job, with one message, and leaves no process behind."""

import shlex
import time
from pathlib import Path

import pytest
from harness import FP16, TINY, layout

ENDLESS = TINY | FP16 | layout(2) | {"train.max_steps": 10**7, "train.output_dir": "out"}


def ranks_running_in(dstrain):
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        try:
            if (process / "exe").readlink() == dstrain.binary and (
                process / "cwd"
            ).readlink() == dstrain.folder:
                found.append(int(process.name))
        except OSError:
            continue
    return sorted(found)


def start_training(dstrain, settings, ranks):
    process = dstrain.start(dstrain.command_line([], settings, ranks))
    result = dstrain.folder / "out" / "metrics.jsonl"
    while not (result.exists() and result.stat().st_size):
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.05)
    return process


def assert_all_gone(dstrain):
    for _ in range(200):
        if not ranks_running_in(dstrain):
            return
        time.sleep(0.05)
    pytest.fail("ranks outlived the job")


@pytest.mark.parametrize("rank", [0, 2])
def test_an_error_on_one_rank_ends_the_job(dstrain, rank):
    run = dstrain.attempt(ENDLESS, {"debug.error_step": 3, "debug.fault_rank": rank}, ranks=3)
    run.assert_error(1, f"rank {rank} on ", "step 3")
    assert_all_gone(dstrain)
    # What it left is not taken for a finished run, and does not stand in the way of the next.
    assert not (run.folder / "summary.json").exists()
    assert dstrain.attempt(ENDLESS, {"debug.error_step": 2}).series("step") == [1]


def test_two_jobs_cannot_share_a_folder(dstrain):
    with start_training(dstrain, ENDLESS, ranks=None) as process:
        second = dstrain.attempt(ENDLESS, {"train.resume": "overwrite"})
        process.kill()
    second.assert_error(2, "another job")


def test_ranks_that_read_different_configs_are_refused(dstrain):
    first = dstrain.command_line([], TINY, 1)
    second = dstrain.command_line([], TINY | {"train.max_steps": 21}, None)
    dstrain.finish(dstrain.start([*first, ":", "-np", "1", *second])).assert_error(2, "20 steps", "21 steps")


def test_an_output_folder_that_cannot_be_written_is_refused_before_training(dstrain):
    (dstrain.folder / "file").touch()
    dstrain.attempt({"train.output_dir": "file/out"}, ranks=2).assert_error(2, "train.output_dir", "file/out")


def test_without_a_gpu_auto_warns_and_cuda_is_refused(dstrain):
    dstrain.environment["CUDA_VISIBLE_DEVICES"] = ""
    assert dstrain.train({"train.device": "auto"}, ranks=2).stderr.count("warning: running on the CPU") == 1
    dstrain.attempt({"train.device": "cuda"}, ranks=2).assert_error(2, "train.device")


def test_a_file_that_cannot_be_written_is_named_and_a_closed_log_is_survived(dstrain):
    command = shlex.join(dstrain.command_line([], TINY | {"train.output_dir": "out"}, None))
    limited = dstrain.finish(dstrain.start(["bash", "-c", f"ulimit -f 40; {command}"]))
    limited.assert_error(1, "model.safetensors", "File too large")
    assert not (dstrain.folder / "out" / "model").exists()
    assert dstrain.finish(dstrain.start(["bash", "-o", "pipefail", "-c", f"{command} | true"])).status == 0
    assert (dstrain.folder / "out" / "summary.json").exists()
