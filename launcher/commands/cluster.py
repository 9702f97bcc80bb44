"""Commands that start and check jobs on clusters."""

from pathlib import Path
from typing import Annotated

import typer

from launcher.commands.train import Settings

launch = typer.Typer(help="Train on a Ray or Slurm cluster.", no_args_is_help=True)

Nodes = Annotated[int, typer.Option(min=1, max=4096, help="Nodes to train on.")]
RanksPerNode = Annotated[
    int, typer.Option(min=1, max=256, help="Ranks on each node. Each takes a GPU, unless engine.device=cpu.")
]
CpusPerRank = Annotated[
    int | None, typer.Option(min=1, max=1024, help="Cores for each rank. Default: 8 with a GPU, else 1.")
]
Restarts = Annotated[int, typer.Option(min=0, help="How often to start again after a rank or node fails.")]
AllInterfaces = Annotated[
    bool,
    typer.Option("--all-interfaces", help="Let Ray listen on every interface, which needs no C compiler."),
]


@launch.command("ray")
def launch_ray(
    settings: Settings = None,
    nodes: Nodes = 1,
    ranks_per_node: RanksPerNode = 1,
    cpus_per_rank: CpusPerRank = None,
    restarts: Restarts = 3,
) -> None:
    """Run ranks and pool on the Ray cluster that this host belongs to: exposure.ray_address=HOST:PORT."""
    from dist_train.config.parsing import configure
    from launcher.cluster import on_ray, weights
    from launcher.cluster.plan import Plan

    plan = Plan.make(settings or [], nodes, ranks_per_node, cpus_per_rank)
    weights.fetch(configure(plan.settings))
    raise typer.Exit(on_ray.launch(plan, restarts))


@launch.command("slurm")
def launch_slurm(
    settings: Settings = None,
    nodes: Nodes = 1,
    ranks_per_node: RanksPerNode = 1,
    cpus_per_rank: CpusPerRank = None,
    restarts: Restarts = 3,
    partition: Annotated[str | None, typer.Option(help="The Slurm partition.")] = None,
    time: Annotated[
        str | None, typer.Option(help="Time limit. Before it, the job saves and requeues.")
    ] = None,
    sbatch: Annotated[
        list[str] | None, typer.Option(help="Another sbatch option, as in --sbatch=--mem=200G. Repeatable.")
    ] = None,
    srun: Annotated[
        list[str] | None,
        typer.Option(help="An srun option, as in --srun=--container-image=NAME. Repeatable."),
    ] = None,
    python: Annotated[
        str | None, typer.Option(help="The nodes' Python, as in a container. Default: this one.")
    ] = None,
    all_interfaces: AllInterfaces = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only print the job script.")] = False,
) -> None:
    """Write a job script beside the run folder and submit it."""
    from dist_train.config.parsing import configure
    from launcher.cluster import slurm
    from launcher.cluster.plan import Plan

    plan = Plan.make(settings or [], nodes, ranks_per_node, cpus_per_rank)
    named = [f"--{name}={value}" for name, value in (("partition", partition), ("time", time)) if value]
    script = slurm.script(plan, [*named, *(sbatch or [])], restarts, all_interfaces, srun or [], python)
    if dry_run:
        print(script, end="")
    else:
        from launcher.cluster import weights

        weights.fetch(configure(plan.settings))
        slurm.submit(plan, script)


def ray_node(
    bind: Annotated[str, typer.Option(metavar="ADDRESS", help="This host's address, to listen on.")],
    token_file: Annotated[
        Path, typer.Option(help="The cluster's token. A head writes one if there is none.")
    ],
    join: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="The head to join. Without it, be the head.")
    ] = None,
    all_interfaces: AllInterfaces = False,
) -> None:
    """Run this host's node of a Ray cluster, for the pool or for `launch ray`, until interrupted."""
    from launcher.cluster.ray_node import serve

    serve(bind, join, token_file, all_interfaces)


def doctor(settings: Settings = None) -> None:
    """Check versions, devices, shared memory, storage, weights and the pool, for such a job."""
    from dist_train.config.parsing import parse
    from launcher.commands.doctor import examine

    raise typer.Exit(0 if examine(parse(settings or [])) else 1)
