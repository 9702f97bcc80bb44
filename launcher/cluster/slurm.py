"""Writing a Slurm job script, and submitting it."""

import re
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from launcher.cluster import children
from launcher.cluster.plan import Plan
from sharding.atomic import atomic
from sharding.errors import UserError

WARNING_SECONDS = 180
"""How long before its time limit a job is told to save."""
OPTION = re.compile(r"(--[a-z][a-z-]*)(?:=([^\"\\\x00-\x1f]+))?")
SCRIPT = """\
#!/bin/bash
{options}
cd {folder} || exit

# The nodes leave their addresses and Ray's token in this folder, which only you can read.
meeting=$(mktemp -d {meeting}) || exit
trap 'rm -rf "$meeting"' EXIT

# One task a node. Each starts its part of Ray on free ports, then torchrun, and passes signals on.
trap 'scancel --signal=USR1 "$SLURM_JOB_ID"' USR1
trap : TERM
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit=0 --wait={wait} \\
    {task} --meeting "$meeting" \\
    {settings} &
step=$!
while kill -0 "$step" 2>/dev/null; do wait "$step"; done
wait "$step"
status=$?
trap '' TERM  # Requeueing sends one, which would cut the cleaning up short.

# The ranks have saved at a signal. Go on later, unless the job was cancelled or is requeued already.
if [ -e "$meeting/stopped" ] && [ "$(squeue -h -j "$SLURM_JOB_ID" -o %T)" = RUNNING ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
"""


def script(plan: Plan, extra: Sequence[str], restarts: int, all_interfaces: bool) -> str:
    """`extra` are options for sbatch, which come last and so override ours."""
    run: Path = plan.settings["run.dir"]
    options = [
        f"--job-name={re.sub(r'[^A-Za-z0-9_.-]', '_', run.name)}",
        f"--nodes={plan.nodes}",
        "--ntasks-per-node=1",
        f"--cpus-per-task={plan.cpus}",
        *([f"--gpus-per-node={plan.gpus}"] if plan.gpus else []),
        f"--signal=USR1@{WARNING_SECONDS}",
        "--requeue",
        "--open-mode=append",
        *extra,
    ]
    task = children.python(
        "launcher.cluster.slurm_task",
        f"--ranks={plan.ranks}",
        f"--gpus={plan.gpus}",
        f"--restarts={restarts}",
    )
    return SCRIPT.format(
        options="\n".join(map(_directive, options)),
        folder=shlex.quote(str(Path.cwd())),
        meeting=shlex.quote(f"{run}.meeting-XXXXXX"),
        wait=WARNING_SECONDS,
        task=shlex.join(task + ["--all-interfaces"] * all_interfaces),
        settings=" \\\n    ".join(map(shlex.quote, plan.words())),
    )


def submit(plan: Plan, text: str) -> None:
    if not shutil.which("sbatch"):
        raise UserError("sbatch is not on the PATH. Run this on a Slurm login node, or add --dry-run.")
    path = Path(f"{plan.settings['run.dir']}.sbatch")
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic(path) as scratch:
        scratch.touch(0o600)  # A data set's URL may hold a password.
        scratch.write_text(text, errors="surrogateescape")
    done = subprocess.run(["sbatch", "--parsable", path], capture_output=True, text=True)
    if done.returncode:
        reason = " ".join(done.stderr.replace("sbatch: error:", "").split())
        raise UserError(f"Slurm refused {path}: {reason}\nCorrect the options, and submit again.")
    print(f"Submitted {path} as job {done.stdout.strip().partition(';')[0]}")


def _directive(option: str) -> str:
    parts = OPTION.fullmatch(option)
    if not parts:
        raise UserError(
            f"{option!r} cannot stand in a job script. "
            "Write --name or --name=value, without double quotes, backslashes or line breaks."
        )
    name, value = parts.groups()
    if value and shlex.quote(value) != value:
        return f'#SBATCH {name}="{value}"'
    return f"#SBATCH {option}"
