"""What the loop asks of an engine, and opening the one that the config names."""

import importlib.util
import shutil
import sysconfig
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from dist_train.config.schema import Config, EngineConfig
from dist_train.models.folding import fold_frozen
from dist_train.models.network import Network
from dist_train.runtime.world import World
from dist_train.training import optimiser
from dist_train.training.engines.ddp import DdpEngine
from dist_train.training.engines.loss_scaling import LossScale
from dist_train.training.engines.zero import ZeroEngine
from sharding.errors import UserError

WORTH_COMPILING = 1_000_000
"""Images for one GPU: several minutes of training, against about one of compiling."""
State = dict[str, Tensor]
"""Whole tensors named `model/NAME` and `optimiser/NAME/MOMENT`, the same for any engine and world size."""


class Engine(Protocol):
    def accumulate(self, images: Tensor, loss: Callable[[Tensor], Tensor], last: bool) -> Tensor:
        """Add the gradient of `loss(logits)` and return its value. Gradients are averaged over ranks."""

    def step(self, learning_rate: float) -> Tensor:
        """Return the gradient's norm before clipping. Unless that is finite, no weight changes."""

    def weights(self) -> dict[str, Tensor]:
        """The main rank's timm state dict. All ranks call it."""

    def moments(self) -> Iterator[tuple[str, str, Tensor]]:
        """The optimiser's state as parameter name, moment and whole tensor. All ranks run through it."""

    def load_moments(self, name: str, moments: dict[str, Tensor]) -> None:
        """Take over one parameter's `step` and `optimiser.MOMENTS`."""

    def close(self) -> None: ...


class ScaledEngine:
    """Any engine, with loss scaling."""

    def __init__(self, engine: Engine, scale: LossScale) -> None:
        self.engine, self.scale = engine, scale
        self.weights, self.load_moments, self.close = engine.weights, engine.load_moments, engine.close

    def accumulate(self, images: Tensor, loss: Callable[[Tensor], Tensor], last: bool) -> Tensor:
        return self.engine.accumulate(images, self.scale.apply(loss), last)

    def step(self, learning_rate: float) -> Tensor:
        norm = self.engine.step(learning_rate)
        self.scale.update(norm.isfinite())
        return norm

    def moments(self) -> Iterator[tuple[str, str, Tensor]]:
        yield from self.engine.moments()
        yield "loss", "scale", self.scale.state


ENGINES: dict[str, Callable[[Network, Config, World], Engine]] = {"ddp": DdpEngine, "deepspeed": ZeroEngine}


@contextmanager
def open_engine(network: Network, config: Config, world: World, state: State) -> Iterator[Engine]:
    """The engine that `config` names, with the optimiser's moments in `state`, which is used up."""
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
        if network.precision != torch.float16:
            yield engine
            return
        parameters, saved = optimiser.trained(network).values(), state.pop("optimiser/loss/scale", None)
        yield ScaledEngine(engine, LossScale(parameters, world.device, saved))


def state_of(engine: Engine, world: World) -> State:
    """All that is needed to resume, on the main rank. All ranks call it."""
    state = {f"model/{name}": tensor for name, tensor in engine.weights().items() if world.is_main}
    for name, moment, tensor in engine.moments():
        if world.is_main:
            state[f"optimiser/{name}/{moment}"] = tensor.cpu()
    return state


def choose_compile(device: torch.device, engine: EngineConfig, images: int) -> bool:
    """For a rank that will see so many images. Kernels' launchers are built with gcc and Python's headers."""
    # Debian's own scheme points to /usr/local, where its headers are not.
    folders = sysconfig.get_path("include"), sysconfig.get_path("include", "posix_prefix")
    headers = any(Path(folder, "Python.h").exists() for folder in folders)
    if engine.compile and not headers:
        raise UserError(
            "engine.compile=true needs Python's headers. Install them (python3-dev), or leave it out."
        )
    if engine.compile is not None:
        return engine.compile
    able = bool(headers and importlib.util.find_spec("triton") and shutil.which("gcc"))
    return able and device.type == "cuda" and engine.name == "ddp" and images >= WORTH_COMPILING
