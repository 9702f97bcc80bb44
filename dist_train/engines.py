"""Engines: how ranks share the model, the gradients and the optimiser."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext
from typing import Protocol

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from dist_train import optimiser
from dist_train.batchnorm import RunningStatistics
from dist_train.config import Config
from dist_train.inference import fold_frozen
from dist_train.model import Network
from dist_train.world import World
from dist_train.zero import ZeroEngine
from sharding.errors import UserError

State = dict[str, Tensor]
"""Whole tensors named `model/NAME` and `optimiser/NAME/MOMENT`, the same for any engine and world size."""


class Engine(Protocol):
    def accumulate(self, images: Tensor, loss: Callable[[Tensor], Tensor], last: bool) -> Tensor:
        """Add the gradient of `loss(logits)` and return its value. Gradients are averaged over ranks."""

    def step(self, learning_rate: float) -> Tensor:
        """Update the weights if the gradient is finite, and return whether it was."""

    def weights(self) -> dict[str, Tensor]:
        """The first rank's timm state dict. All ranks call it."""

    def moments(self) -> Iterator[tuple[str, str, Tensor]]:
        """The optimiser's state as parameter name, moment and whole tensor. All ranks run through it."""

    def load_moments(self, name: str, moments: dict[str, Tensor]) -> None:
        """Take over one parameter's `step` and `optimiser.MOMENTS`."""

    def close(self) -> None: ...


class DdpEngine:
    def __init__(self, network: Network, config: Config, world: World) -> None:
        self.network, self.world = network.to(world.device).train(), world
        self.optimiser = optimiser.create(network, config.train)
        self.trained = optimiser.trained(network)
        self.statistics = RunningStatistics(network, world)
        self.parallel = None
        if world.size > 1:
            # DDP sorts its buckets anew after a process's first step, unless it looks for unused parameters.
            # From three ranks on, that changes the order of a sum, and a resumed run would round otherwise.
            fixed_buckets = world.size > 2 and world.device.type == "cpu"
            warnings.filterwarnings("ignore", "find_unused_parameters=True")
            self.parallel = DistributedDataParallel(
                network,
                forward_sync_buffers=False,
                gradient_as_bucket_view=True,
                find_unused_parameters=fixed_buckets,
            )

    def accumulate(self, images: Tensor, loss: Callable[[Tensor], Tensor], last: bool) -> Tensor:
        with self.parallel.no_sync() if self.parallel and not last else nullcontext():
            value = loss((self.parallel or self.network)(images))
            value.backward()
        return value.detach()

    def step(self, learning_rate: float) -> Tensor:
        gradients = [value.grad for value in self.trained.values() if value.grad is not None]
        finite = torch.nn.utils.get_total_norm(gradients).isfinite()
        # The fused kernel skips the update by this flag, so the host need not wait to learn it.
        self.optimiser.found_inf = (~finite).float()  # type: ignore[attr-defined]
        optimiser.set_rate(self.optimiser, learning_rate)
        self.optimiser.step()
        self.optimiser.zero_grad()
        self.statistics.keep_if(finite)
        return finite

    def weights(self) -> dict[str, Tensor]:
        self.statistics.broadcast()
        return self.network.body.state_dict()

    def moments(self) -> Iterator[tuple[str, str, Tensor]]:
        for name, parameter in self.trained.items():
            for moment, tensor in self.optimiser.state[parameter].items():
                yield name, moment, tensor

    def load_moments(self, name: str, moments: dict[str, Tensor]) -> None:
        parameter = self.trained[name]
        # The fused kernel takes each moment to be laid out in memory like its parameter.
        self.optimiser.state[parameter] = {"step": moments["step"].to(parameter.device, copy=True)} | {
            moment: torch.empty_like(parameter).copy_(moments[moment]) for moment in optimiser.MOMENTS
        }

    def close(self) -> None:
        self.parallel = None  # It holds the process group's connections open.


ENGINES: dict[str, Callable[[Network, Config, World], Engine]] = {"ddp": DdpEngine, "deepspeed": ZeroEngine}


@contextmanager
def open_engine(network: Network, config: Config, world: World, state: State) -> Iterator[Engine]:
    """The engine that `config` names, resumed from `state` unless that is empty. `state` is used up."""
    if state:
        network.body.load_state_dict({name: state.pop(f"model/{name}") for name in network.body.state_dict()})
    fold_frozen(network)
    if config.engine.activation_checkpointing:
        try:
            network.body.set_grad_checkpointing(True)
        except (AssertionError, AttributeError, NotImplementedError):
            raise UserError(
                f"{config.model.name} has no activation checkpointing. Lower train.micro_batch_size instead."
            ) from None
    world.barrier()  # Fetching weights may take one rank longer than an engine's first exchange waits.
    with closing(ENGINES[config.engine.name](network, config, world)) as engine:
        for name in optimiser.trained(network):
            if f"optimiser/{name}/step" in state:
                keys = ("step", *optimiser.MOMENTS)
                engine.load_moments(name, {key: state.pop(f"optimiser/{name}/{key}") for key in keys})
        yield engine


def state_of(engine: Engine, world: World) -> State:
    """All that is needed to resume, on the first rank. All ranks call it."""
    state = {f"model/{name}": tensor for name, tensor in engine.weights().items() if world.leads}
    for name, moment, tensor in engine.moments():
        if world.leads:
            state[f"optimiser/{name}/{moment}"] = tensor.cpu()
    return state
