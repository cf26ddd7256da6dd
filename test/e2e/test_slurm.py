"""The batch scripts, on a real SLURM of one node. It trusts anyone, so it lives in namespaces of its own."""

import json
import os
import re
import shutil
import subprocess
import time

import pytest
from cluster import allows_namespaces, wait_until
from harness import FP16, TINY, Run, assert_identical, layout

CONFIG = """
ClusterName=test SlurmctldHost=node(127.0.0.1) SlurmUser=root AuthType=auth/none CredType=cred/none
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny ProctrackType=proctrack/linuxproc TaskPlugin=task/none
SelectType=select/cons_tres SelectTypeParameters=CR_CPU SlurmdParameters=config_overrides GresTypes=gpu
SchedulerParameters=batch_sched_delay=0,sched_interval=1 ReturnToService=2 KillWait=4 MailProg=/bin/true
StateSaveLocation=/run/state SlurmdSpoolDir=/run/spool SlurmctldPidFile=/run/ctld.pid SlurmdPidFile=/run/d.pid
""".replace(" ", "\n")
NODES = """NodeName=node NodeAddr=127.0.0.1 CPUs=32 Gres=gpu:4
PartitionName=all Nodes=ALL Default=YES State=UP
"""
DAEMONS = """
mount -t tmpfs tmpfs /run
mkdir /run/state /run/spool
for gpu in 0 1 2 3; do mknod /run/gpu$gpu c 1 3; done
hostname node
echo 127.0.0.1 localhost node > /run/hosts
mount --bind /run/hosts /etc/hosts
ip link set lo up
ip address add 127.0.0.2/8 dev lo
slurmctld -D -c &
slurmd -D &
touch ready
wait
"""
# Steps are slowed, so that a signal finds the job under way.
JOB = TINY | FP16 | layout(2) | {"train.max_steps": 30, "train.output_dir": 'the "run"'}
SLOW = {"debug.collective_delay_ms": 15}


class Slurm:
    def __init__(self, folder, scripts):
        self.scripts = scripts
        (folder / "slurm.conf").write_text(CONFIG + NODES)
        (folder / "gres.conf").write_text("Name=gpu File=/run/gpu[0-3] Flags=nvidia_gpu_env\n")
        self.variables = {"SLURM_CONF": str(folder / "slurm.conf"), "OMPI_MCA_oob_tcp_if_include": "lo"}
        # Everything that SLURM starts dies with the first process of this namespace, and that with pytest.
        private = (
            "setpriv --pdeathsig KILL unshare --net --mount --uts --pid --fork --kill-child --mount-proc"
        )
        with (folder / "daemons.log").open("w") as log:
            self.process = subprocess.Popen(
                [*private.split(), "sh", "-ec", DAEMONS],
                cwd=folder,
                env=os.environ | self.variables,
                stdout=log,
                stderr=log,
            )
        wait_until(lambda: (folder / "ready").exists() or self.process.poll() is not None)
        assert self.process.poll() is None, (folder / "daemons.log").read_text()

    def run(self, *command, environment=os.environ, check=True):
        pids = f"--pid=/proc/{self.process.pid}/ns/pid_for_children"
        enter = ["nsenter", "--target", self.process.pid, "--net", "--mount", "--uts", pids]
        result = subprocess.run(
            [str(word) for word in (*enter, *command)],
            env={**environment, **self.variables},
            capture_output=True,
            text=True,
        )
        assert result.returncode == 0 or not check, result.stderr
        return result.stdout

    def submit(self, dstrain, script, settings, **variables):
        small = ["--nodes=1", "--ntasks-per-node=2", "--gpus-per-node=2", "--cpus-per-task=3"]
        program, *arguments = dstrain.command_line([], settings, None)
        environment = dstrain.environment | {"DSTRAIN": program} | variables
        sbatch = ["sbatch", "--parsable", "--chdir", dstrain.folder, "--output", "log", *small]
        return self.run(*sbatch, self.scripts / script, *arguments, environment=environment).strip()

    def job(self, number):
        return dict(re.findall(r"(\w+)=(\S*)", self.run("scontrol", "show", "job", number)))

    def finish(self, number):
        """Spares the job the two minutes that SLURM holds it after each requeue."""
        released = "0"

        def has_ended():
            nonlocal released
            time.sleep(0.2)
            job = self.job(number)
            # A node refuses a job in the second in which it revoked its credential. So each hold is lifted
            # late, and only once: a second release could land just after the next requeue.
            if job["JobState"] == "PENDING" and job["Restarts"] != released:
                released = job["Restarts"]
                time.sleep(1.5)
                self.run("scontrol", "update", f"JobId={number}", "StartTime=now")
            return job["JobState"] in ("COMPLETED", "FAILED", "CANCELLED")

        wait_until(has_ended)
        return self.job(number)


@pytest.fixture(scope="module")
def slurm(repo, tmp_path_factory):
    if os.geteuid() != 0 or not allows_namespaces():
        pytest.skip("SLURM's daemons need root, and network namespaces")
    assert shutil.which("slurmctld"), "SLURM is missing: scripts/test installs it"
    slurm = Slurm(tmp_path_factory.mktemp("slurm"), repo / "scripts" / "slurm")
    try:
        wait_until(lambda: "idle" in slurm.run("sinfo", check=False))
        yield slurm
    finally:
        slurm.process.kill()
        slurm.process.wait()


@pytest.fixture(scope="module")
def unbroken(shared_dstrain):
    return shared_dstrain.train(base=JOB, ranks=2)


def wait_for_steps(slurm, number, dstrain):
    metrics = dstrain.folder / JOB["train.output_dir"] / "metrics.jsonl"
    while not (metrics.exists() and metrics.stat().st_size):
        assert slurm.job(number)["JobState"] in ("PENDING", "RUNNING"), log_of(dstrain)
        time.sleep(0.1)


def log_of(dstrain):
    return (dstrain.folder / "log").read_text()


@pytest.mark.parametrize(
    ("script", "launcher"), [("one_node.sbatch", "srun"), ("many_nodes.sbatch", "mpirun")]
)
def test_a_warned_job_saves_requeues_itself_and_ends_as_an_unbroken_one(
    slurm, dstrain, unbroken, script, launcher
):
    settings = JOB | SLOW | {"train.resume": "overwrite"}
    number = slurm.submit(dstrain, script, settings, DSTRAIN_LAUNCHER=launcher, DSTRAIN_IDLE_ATTEMPTS="1")
    wait_for_steps(slurm, number, dstrain)
    slurm.run("scancel", "--batch", "--signal=USR1", number)
    job = slurm.finish(number)
    assert (job["JobState"], job["Restarts"]) == ("COMPLETED", "1"), log_of(dstrain)
    step = re.search(r"interrupted by SIGUSR1 at step (\d+)", log_of(dstrain))[1]
    assert f"to go on from step {step}\n" in log_of(dstrain)
    assert f"resuming after step {step}," in log_of(dstrain)
    assert "error: rank" not in log_of(dstrain)
    assert_identical(Run(0, "", "", dstrain.folder / JOB["train.output_dir"]), unbroken)


@pytest.mark.parametrize("launcher", ["srun", "mpirun"])
def test_a_cancelled_job_saves_and_stays_cancelled(slurm, dstrain, launcher):
    settings = JOB | SLOW | {"train.max_steps": 10**6}
    number = slurm.submit(dstrain, "one_node.sbatch", settings, DSTRAIN_LAUNCHER=launcher)
    wait_for_steps(slurm, number, dstrain)
    slurm.run("scancel", number)
    job = slurm.finish(number)
    assert (job["JobState"], job["Restarts"]) == ("CANCELLED", "0"), log_of(dstrain)
    folder = dstrain.folder / JOB["train.output_dir"]
    summary = json.loads((folder / "summary.json").read_text())
    assert summary["status"] == "interrupted"  # After SIGTERM, mpirun may pass no more output on.
    assert (folder / "checkpoints" / f"step-{summary['steps']}").is_dir()


def stand_in(dstrain, body):
    """A program that answers `check` as dstrain does."""
    path = dstrain.folder / "stand-in"
    path.write_text(f"""#!/bin/bash\n[[ $1 == check ]] && exec echo '  "output_dir": "out",'\n{body}\n""")
    path.chmod(0o755)
    return str(path)


def test_a_job_that_makes_no_progress_is_not_requeued_for_ever(slurm, dstrain):
    # The second attempt saves, and so starts the count again.
    body = "[[ $SLURM_RESTART_COUNT == 1 ]] && mkdir -p out/checkpoints/step-5; exit 75"
    number = slurm.submit(
        dstrain, "one_node.sbatch", {}, DSTRAIN=stand_in(dstrain, body), DSTRAIN_IDLE_ATTEMPTS="2"
    )
    job = slurm.finish(number)
    assert (job["JobState"], job["Restarts"]) == ("FAILED", "3"), log_of(dstrain)
    assert "2 attempts in a row saved no new checkpoint" in log_of(dstrain)


def test_overwrite_holds_until_an_attempt_has_taken_the_folder_over(slurm, dstrain):
    (dstrain.folder / "out").mkdir()
    (dstrain.folder / "out" / "config.resolved.json").touch()
    body = """[[ $SLURM_PROCID == 0 ]] && echo "attempt with ${*: -1}"
[[ $SLURM_RESTART_COUNT == 1 ]] && touch out/config.resolved.json
exit $((SLURM_RESTART_COUNT == 2 ? 0 : 75))"""
    settings = {"train.resume": "overwrite"}
    slurm.finish(slurm.submit(dstrain, "one_node.sbatch", settings, DSTRAIN=stand_in(dstrain, body)))
    assert re.findall(r'attempt with train.resume="?(\w+)', log_of(dstrain)) == [
        "overwrite",
        "overwrite",
        "auto",
    ]


def test_a_wrong_config_ends_the_job_with_its_message(slurm, dstrain):
    job = slurm.finish(slurm.submit(dstrain, "one_node.sbatch", JOB | {"train.max_stpes": 1}))
    assert (job["ExitCode"], job["Restarts"]) == ("2:0", "0")
    assert log_of(dstrain).count("error: ") == 1
    assert "max_stpes" in log_of(dstrain)


@pytest.mark.parametrize("launcher", ["srun", "mpirun"])
def test_ranks_get_the_jobs_gpus_cores_and_end_time(slurm, dstrain, launcher):
    # Another job holds the first GPU.
    other = slurm.run("sbatch", "--parsable", "--gpus=1", "--output=/dev/null", "--wrap", "sleep 100").strip()
    wait_until(lambda: slurm.job(other)["JobState"] == "RUNNING")
    body = "echo rank $CUDA_VISIBLE_DEVICES $(env -u OMP_NUM_THREADS nproc) $SLURM_JOB_END_TIME"
    number = slurm.submit(
        dstrain, "one_node.sbatch", {}, DSTRAIN=stand_in(dstrain, body), DSTRAIN_LAUNCHER=launcher
    )
    started = time.mktime(time.strptime(slurm.finish(number)["StartTime"], "%Y-%m-%dT%H:%M:%S"))
    slurm.run("scancel", other)
    slurm.finish(other)
    assert log_of(dstrain) == 2 * f"rank 1,2 {len(os.sched_getaffinity(0))} {int(started) + 4 * 3600}\n"
