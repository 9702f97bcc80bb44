"""Engines: how ranks share the model, the gradients and the optimiser."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Protocol

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from dist_train import optimiser
from dist_train.config import Config
from dist_train.model import Network
from dist_train.world import World

State = dict[str, Tensor]
"""Whole tensors named `model/NAME` and `optimiser/NAME/MOMENT`, the same for any engine and world size."""


class Engine(Protocol):
    def accumulate(self, images: Tensor, loss: Callable[[Tensor], Tensor], last: bool) -> Tensor:
        """Add the gradient of `loss(logits)` and return its value. Gradients are averaged over ranks."""

    def step(self, learning_rate: float) -> Tensor:
        """Update the weights if the gradient is finite, and return whether it was."""

    def weights(self) -> dict[str, Tensor]:
        """The first rank's timm state dict. All ranks call it."""

    def state(self) -> State:
        """All that is needed to resume, whole on the first rank. All ranks call it."""

    def load(self, state: State) -> None: ...


class DdpEngine:
    def __init__(self, network: Network, config: Config, world: World) -> None:
        self.network, self.world = network.to(world.device).train(), world
        self.optimiser = optimiser.create(network, config.train)
        self.trained = {name: value for name, value in network.body.named_parameters() if value.requires_grad}
        self.parallel = None
        if world.size > 1:
            self.parallel = DistributedDataParallel(
                network, forward_sync_buffers=False, gradient_as_bucket_view=True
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
        return finite

    def weights(self) -> dict[str, Tensor]:
        # Training never reads BatchNorm's running statistics, so ranks exchange them only now.
        for buffer in self.network.body.buffers():
            self.world.broadcast(buffer)
        return self.network.body.state_dict()

    def state(self) -> State:
        state = {f"model/{name}": tensor for name, tensor in self.weights().items()}
        for name, parameter in self.trained.items():
            for moment, tensor in self.optimiser.state[parameter].items():
                state[f"optimiser/{name}/{moment}"] = tensor
        return state

    def load(self, state: State) -> None:
        body = self.network.body
        body.load_state_dict({name: state[f"model/{name}"] for name in body.state_dict()})
        for name, parameter in self.trained.items():
            if (step := state.get(f"optimiser/{name}/step")) is not None:
                # The fused kernel takes each moment to be laid out in memory like its parameter.
                self.optimiser.state[parameter] = {"step": step.to(parameter.device, copy=True)} | {
                    moment: torch.empty_like(parameter).copy_(state[f"optimiser/{name}/{moment}"])
                    for moment in optimiser.MOMENTS
                }


ENGINES: dict[str, Callable[[Network, Config, World], Engine]] = {"ddp": DdpEngine}
