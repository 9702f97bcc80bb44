"""`launch slurm`, against a real Slurm on two hosts."""

import json
import os
import shutil
import subprocess

import pytest

from launcher.cluster import slurm, slurm_task
from launcher.cluster.plan import Plan
from sharding.errors import UserError
from tests.support.forked import gone, steps_logged, until
from tests.support.hosts import SOFTEXPOSURE

CONFIG = """
ClusterName=test
SlurmctldHost=one
SlurmUser=root
AuthInfo=socket={state}/munge.socket
StateSaveLocation={state}
SlurmdSpoolDir={state}/spool-%n
SlurmctldPidFile={state}/slurmctld.pid
SlurmdPidFile={state}/slurmd-%n.pid
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/affinity
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0,sched_min_interval=0
MpiDefault=none
MailProg=/bin/true
KillWait=120
ReturnToService=2
NodeName=one,two CPUs={cores} State=UNKNOWN
PartitionName=main Nodes=ALL Default=YES State=UP
"""
AWKWARD = """it's "a" $(touch hacked) `run`; 100%\\n"""
RANK = r"^\S+ -P -m dist_train"


@pytest.fixture
def login(hosts, tmp_path):
    """The host that runs the controller."""
    if not all(map(shutil.which, ["munged", "slurmctld", "slurmd", "sbatch"])):
        pytest.skip("needs Slurm and munge")
    state = tmp_path / "slurm"
    state.mkdir()
    (state / "slurm.conf").write_text(CONFIG.format(state=state, cores=os.cpu_count()))
    (state / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # Unused; version 2 would want systemd.
    (state / "munge.key").touch(0o600)
    (state / "munge.key").write_bytes(os.urandom(128))
    for host in hosts:
        host.variables["SLURM_CONF"] = str(state / "slurm.conf")
    files = [f"--{name}-file={state}/munge.{name}" for name in ("key", "pid", "seed")]
    munge = hosts[0].start("munged", "--foreground", "--force", f"--socket={state}/munge.socket", *files)
    until((state / "munge.socket").exists, munge.output)
    daemons = [hosts[0].start("slurmctld", "-D"), *(host.start("slurmd", "-D") for host in hosts)]
    daemons[0].wait_for("Running as primary")
    until(
        lambda: hosts[0].run("sinfo", "-h", "-o", "%D %T") == "2 idle\n",
        lambda: [d.output() for d in daemons],
    )
    return hosts[0]


def state_of(login, number):
    fields = login.run("scontrol", "show", "job", number).split()
    return dict(field.split("=", 1) for field in fields if "=" in field)


def submit(login, *words):
    return login.run(*SOFTEXPOSURE, "launch", "slurm", *words).split()[-1]


def test_a_job_on_two_nodes_saves_and_requeues_at_the_warning_and_saves_when_cancelled(job, hosts, login):
    job.folder = login.folder / AWKWARD
    settings = {"loss.name": "se", "data.val": None, "train.epochs": 10_000, "run.dir": AWKWARD}
    login.variables["SINFO_PARTITION"] = "nowhere"
    number = submit(login, "--nodes=2", "--time=60", "--sbatch=--comment=it's # $HOME", *job.words(settings))
    log = login.folder / f"slurm-{number}.out"

    def output():
        return log.read_text() if log.exists() else ""

    def trains_past(step):
        until(lambda: steps_logged(job.folder) > step or "\nerror:" in output(), output)
        assert steps_logged(job.folder) > step, output()

    trains_past(0)
    assert login.run("squeue", "-h", "-o", "%k") == "it's # $HOME\n"
    (token,) = (path.read_text() for path in login.folder.glob("*.meeting-*/token"))
    for host in hosts:
        (actor,) = host.processes("^ray::SliceActor")
        assert len(actor.cpu_affinity()) == 1
        assert host.processes("raylet .*--static_resource_list=\\S*CPU,1[,. ]")
        assert host.listening(but='"(slurm\\w+|srun)"') - {"127.0.0.1", "::1"} == {host.address}
        assert not host.processes(token)

    login.run("scancel", "--signal=USR1", number)
    until(lambda: state_of(login, number)["JobState"] == "PENDING", output)
    saved = steps_logged(job.folder)
    assert f"Stopped and saved at step {saved}." in output()
    # Slurm would wait two minutes, and refuses a start in the second in which it revoked the last one.
    login.run("scontrol", "update", f"JobId={number}", "StartTime=now+3")
    trains_past(saved)
    assert f"Resuming from step {saved}\n" in output()

    processes = [process for host in hosts for process in host.processes(f"ray|{RANK}")]
    login.run("scancel", number)
    until(lambda: state_of(login, number)["JobState"] == "CANCELLED", output)
    assert f"Stopped and saved at step {steps_logged(job.folder)}." in output()
    assert state_of(login, number)["Restarts"] == "1"
    assert gone(processes)
    assert "Traceback" not in output()
    assert token not in output() + (login.folder / f"{AWKWARD}.sbatch").read_text()
    assert not [*login.folder.glob("*.meeting-*"), *login.folder.glob("hacked")]


def test_a_job_on_one_node_completes_and_a_refusal_is_passed_on(job, login):
    refused = login.start(*SOFTEXPOSURE, "launch", "slurm", "--partition=nowhere", *job.words())
    assert refused.wait() == 2
    assert "Slurm refused" in refused.output() and "nowhere" in refused.output()
    # As from within an interactive job, and with a site's defaults.
    login.variables |= {
        "SLURM_JOB_ID": "99",
        "SLURM_CPU_BIND": "mask_cpu:0x100000",
        "SLURM_MEM_PER_CPU": "9999999",
    }
    login.variables |= {"SBATCH_JOB_NAME": "other", "SBATCH_GPUS": "1", "SBATCH_EXPORT": "ALL"}
    number = submit(login, "--srun=--label", *job.words({"exposure.actors": 0}))
    assert state_of(login, number)["JobName"] == "run"
    until(lambda: state_of(login, number)["JobState"] in ("COMPLETED", "FAILED"))
    assert state_of(login, number)["ExitCode"] == "0:0", (login.folder / f"slurm-{number}.out").read_text()
    assert json.loads((job.folder / "eval.json").read_text())["images"] == 101
    assert "0: mAP" in (login.folder / f"slurm-{number}.out").read_text()


def test_a_dry_run_prints_a_script_with_whole_paths_and_writes_nothing(tmp_path):
    (tmp_path / "job.yaml").write_text("data: {train: my data}\nrun: {dir: runs/a}\n")
    command = [*SOFTEXPOSURE, "launch", "slurm", "job.yaml", "--nodes=4", "--ranks-per-node=8", "--dry-run"]
    script = subprocess.check_output(command, cwd=tmp_path, text=True)
    for text in (
        "--nodes=4\n",
        "--gpus-per-node=8\n",
        "--cpus-per-task=64\n",
        "exposure.actors=32",
        "engine.device=cuda",
    ):
        assert text in script
    assert f"'data.train={tmp_path}/my data'" in script
    assert [path.name for path in tmp_path.iterdir()] == ["job.yaml"]
    subprocess.run(["bash", "-n"], input=script, text=True, check=True)


@pytest.mark.parametrize("option", ["--comment=a\ntouch b", "--comment=a\n", '--comment="', "-N2", "mem=4G"])
def test_an_option_that_could_leave_its_line_is_refused(option):
    with pytest.raises(UserError, match="cannot stand in a job script"):
        slurm.script(Plan.make(["data.train=a", "run.dir=b"], 1, 1, None), [option], 0, False)


def script_with(*options, **more):
    return slurm.script(Plan.make(["data.train=a", "run.dir=b"], 1, 2, None), options, 0, False, **more)


def test_a_request_for_gpus_replaces_ours_and_srun_takes_options_as_text():
    assert "--gpus-per-node" not in script_with("--gres=gpu:a100:2")
    assert "--gpus-per-node=2" in script_with("--gres=scratch:1")
    script = script_with(srun=["--container-image=$(a b)"], python="/in side/python")
    assert " '--container-image=$(a b)' \\\n    '/in side/python' -P" in script


@pytest.mark.parametrize(
    ("short", "enough"), [("3", "5"), ("4:59", "5:00"), ("0:04:00", "0-1"), ("0-0:2", "0")]
)
def test_a_time_limit_that_ends_with_its_warning_is_refused(short, enough):
    assert f"--time={enough}\n" in script_with(f"--time={enough}")
    with pytest.raises(UserError, match="at least 5 minutes"):
        script_with(f"--time={short}")


@pytest.mark.parametrize("stored", ["run/checkpoints/step-000000001.safetensors", "cache/tokens-1/part-0"])
def test_only_a_start_that_has_stored_something_counts_as_advancing(job, tmp_path, stored):
    config, file = job.config({"exposure.cache_dir": tmp_path / "cache"}), tmp_path / stored
    file.parent.mkdir(parents=True)
    file.touch()
    written = file.stat().st_mtime
    assert slurm_task._has_advanced(config, written - 1) and not slurm_task._has_advanced(config, written + 1)
