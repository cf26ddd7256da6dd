"""What dstrain and its batch script assume of the programs that start them."""

import json
import os
import shutil
import subprocess

import pytest
from harness import TINY

PSEUDO_TERMINAL = {
    "SLURM_JOB_ID": "7",
    "SLURM_STEP_ID": "0",
    "SLURM_STEP_NUM_TASKS": "5",
    "SLURM_PROCID": "0",
}


def test_processes_that_mpi_does_not_join_do_not_each_train_alone(dstrain):
    """MPICH's mpiexec sets these, and Open MPI makes each such process a job of one rank."""
    dstrain.environment |= {"PMI_RANK": "1", "PMI_SIZE": "2"}
    run = dstrain.attempt()
    run.assert_error(2, "started 2 processes (PMI_SIZE)", "joins only 1", "mpirun")
    assert not run.folder.exists()


def test_a_step_whose_tasks_are_not_ranks_is_refused_unless_they_are_mpiruns_daemons(dstrain):
    dstrain.environment |= {"SLURM_STEP_NUM_TASKS": "3"}
    dstrain.attempt().assert_error(2, "started 3 processes (SLURM_STEP_NUM_TASKS)", "--mpi=pmix")
    assert dstrain.train({"train.max_steps": 1}, ranks=2).summary["ranks"] == 2


def test_check_starts_no_mpi_in_an_interactive_shell(dstrain):
    dstrain.environment |= PSEUDO_TERMINAL | {"SLURM_PTY_PORT": "1", "PMIX_RANK": "0", "SLURM_NODELIST": "a"}
    run = dstrain.run("check", "--json", settings=TINY)
    assert run.status == 0, run.stderr
    assert json.loads(run.stdout)["train_micro_batch_size_per_gpu"] == 24


def test_an_error_does_not_show_what_a_secret_stands_for(dstrain):
    dstrain.environment["HUB_TOKEN"] = "hf_abcdefgh"
    run = dstrain.attempt({"model.pretrained": "https://me:${HUB_TOKEN}@hub/model"})
    run.assert_error(2, "me:${HUB_TOKEN}@hub")
    assert "abcdefgh" not in run.stderr


def run_batch_script(dstrain, repo, commands, **variables):
    """With stand-ins for SLURM's commands, and for dstrain, which saves and exits 75."""
    rank = """[[ $1 == check ]] && exec echo '  "output_dir": "out",'
mkdir -p out/checkpoints/step-1
exit 75"""
    commands = {"dstrain": rank, "squeue": "exit 1", "scontrol": 'echo "$*" >> scontrol.log'} | commands
    for name, body in commands.items():
        (dstrain.folder / name).write_text(f"#!/bin/bash\n{body}\n")
        (dstrain.folder / name).chmod(0o755)
    variables |= {
        "PATH": f"{dstrain.folder}:{os.environ['PATH']}",
        "DSTRAIN": str(dstrain.folder / "dstrain"),
    }
    dstrain.environment |= {"SLURM_JOB_ID": "70", "DSTRAIN_KILL_WAIT": "0"} | variables
    return dstrain.finish(dstrain.start([repo / "scripts" / "slurm" / "dstrain-slurm"]))


def test_a_task_of_an_array_requeues_only_itself(dstrain, repo):
    array = {"SLURM_ARRAY_JOB_ID": "70", "SLURM_ARRAY_TASK_ID": "3"}
    assert run_batch_script(dstrain, repo, {"srun": 'exec "${@: -1}"'}, **array).status == 75
    assert (dstrain.folder / "scontrol.log").read_text() == "requeue 70_3\n"


def test_mpirun_gets_only_options_that_all_its_versions_have_and_never_sees_sigterm(dstrain, repo):
    mpirun = 'echo "${*:1:$#-1}" > options\nkill -TERM $$\nexec "${@: -1}"'
    assert run_batch_script(dstrain, repo, {"mpirun": mpirun}, DSTRAIN_LAUNCHER="mpirun").status == 75
    assert (dstrain.folder / "options").read_text() == "-np 1 --bind-to none\n"


def test_open_mpi_5_starts_the_ranks_and_passes_their_status_on(dstrain, repo):
    mpirun = shutil.which(os.environ.get("DSTRAIN_TEST_MPIRUN_5", "mpirun"))
    if "(Open MPI) 4." in subprocess.run([mpirun, "--version"], capture_output=True, text=True).stdout:
        pytest.skip("DSTRAIN_TEST_MPIRUN_5 does not name the mpirun of Open MPI 5")
    # SLURM_JOB_ID alone would make it look for an allocation.
    commands = {"mpirun": f'unset SLURM_JOB_ID\nexec {mpirun} "$@"'}
    run = run_batch_script(dstrain, repo, commands, DSTRAIN_LAUNCHER="mpirun")
    assert run.status == 75, run.stderr
    assert (dstrain.folder / "scontrol.log").read_text() == "requeue 70\n"
