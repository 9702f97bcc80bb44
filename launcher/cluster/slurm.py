"""Writing a Slurm job script, and submitting it."""

import itertools
import os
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
LEAST_SECONDS = WARNING_SECONDS + 120
"""The shortest time limit. Slurm may send the warning a minute early."""
GPU_REQUEST = re.compile(r"--gpus(-per-\w+)?=|--(gres|tres-per-task)=.*\bgpu\b")
RIVALS = ("SBATCH_GPUS", "SBATCH_CPUS_PER_GPU", "SBATCH_ARRAY_INX", "SBATCH_NO_REQUEUE")
"""Variables that no option of ours overrides, and that would change the job's shape."""
CLIENT_VARIABLES = ("SLURM_CONF", "SLURM_CLUSTERS", "SLURM_JWT")
SCRIPT = """\
#!/bin/bash
{options}
cd {folder} || exit

# The nodes leave their addresses and Ray's token in this folder, which only you can read.
meeting=$(mktemp -d {meeting}) || exit
trap 'rm -rf "$meeting"' EXIT

# Each node listens on its address that leads to one of the first two. A site may hide them from sinfo.
unset "${{!SINFO_@}}" "${{!SQUEUE_@}}" "${{!SCANCEL_@}}"
for name in $(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 2); do
    address=$(sinfo -h -a -N -o %o -n "$name" 2>/dev/null | head -n 1)
    echo "${{address:-$name}}"
done >"$meeting/peers"

# One task a node. Each starts its part of Ray on free ports, then torchrun, and passes signals on.
trap 'scancel --signal=USR1 "$SLURM_JOB_ID"' USR1
trap : TERM
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit=0 --wait={wait} --export=ALL{srun} \\
    {task} --meeting "$meeting" \\
    {settings} &
step=$!
while kill -0 "$step" 2>/dev/null; do wait "$step"; done
wait "$step"
status=$?
trap '' TERM  # Requeueing sends one, which would cut the cleaning up short.

# The ranks have saved at a signal. Go on later, unless the job was cancelled or is requeued already.
if [ -e "$meeting/stopped" ] && [ ! -e "$meeting/stalled" ] &&
    [ "$(squeue -h -j "$SLURM_JOB_ID" -o %T)" = RUNNING ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
"""


def script(
    plan: Plan,
    extra: Sequence[str],
    restarts: int,
    all_interfaces: bool,
    srun: Sequence[str] = (),
    python: str | None = None,
) -> str:
    """`extra` are options for sbatch and `srun` for srun. They come last, and so override ours."""
    _check_time(extra)
    for option in srun:
        _directive(option)
    own_request = plan.gpus and not any(map(GPU_REQUEST.match, extra))
    run: Path = plan.settings["run.dir"]
    options = [
        f"--job-name={re.sub(r'[^A-Za-z0-9_.-]', '_', run.name)}",
        f"--nodes={plan.nodes}",
        "--ntasks-per-node=1",
        f"--cpus-per-task={plan.cpus}",
        *([f"--gpus-per-node={plan.gpus}"] if own_request else []),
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
    task[0] = python or task[0]
    return SCRIPT.format(
        srun="".join(f" {shlex.quote(option)}" for option in srun),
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
    # SBATCH_* variables override a script's lines, and only the command line overrides them.
    lines = itertools.takewhile(lambda line: line.startswith("#SBATCH "), text.split("\n")[1:])
    command = ["sbatch", "--parsable", *(shlex.split(line)[1] for line in lines), str(path)]
    done = subprocess.run(command, capture_output=True, text=True, env=_environment())
    if done.returncode:
        reason = " ".join(done.stderr.replace("sbatch: error:", "").split())
        raise UserError(f"Slurm refused {path}: {reason}\nCorrect the options, and submit again.")
    print(f"Submitted {path} as job {done.stdout.strip().partition(';')[0]}")


def _environment() -> dict[str, str]:
    """The user's, without what describes the job that they may be in, which srun would take for options."""
    inside = "SLURM_JOB_ID" in os.environ
    return {
        name: value
        for name, value in os.environ.items()
        if not (inside and name.startswith("SLURM_") and not name.startswith(CLIENT_VARIABLES))
        and not name.startswith(RIVALS)
        and not (name == "SBATCH_GRES" and "gpu" in value)
    }


def _check_time(options: Sequence[str]) -> None:
    limits = [option.removeprefix("--time=") for option in options if option.startswith("--time=")]
    if not limits or not (parts := re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", limits[-1])):
        return
    numbers = list(map(int, parts[2].split(":")))
    units = (3600, 60, 1) if parts[1] or len(numbers) == 3 else (60, 1)
    seconds = 86_400 * int(parts[1] or 0) + sum(n * unit for n, unit in zip(numbers, units, strict=False))
    if 0 < seconds < LEAST_SECONDS:
        raise UserError(
            f"--time={limits[-1]} is too short, since a job stops {WARNING_SECONDS} seconds before "
            f"its limit. Give at least {LEAST_SECONDS // 60} minutes."
        )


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
