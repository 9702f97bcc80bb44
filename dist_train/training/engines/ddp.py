"""The DistributedDataParallel engine, which also runs a single rank."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import nullcontext

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from dist_train.config.schema import Config
from dist_train.models.network import Network
from dist_train.runtime.world import World
from dist_train.training import optimiser
from dist_train.training.engines.batchnorm import RunningStatistics


class DdpEngine:
    def __init__(self, network: Network, config: Config, world: World) -> None:
        self.network, self.world = network.to(world.device).train(), world
        self.max_grad_norm = config.train.max_grad_norm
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
        norm = torch.nn.utils.get_total_norm(gradients)
        finite = norm.isfinite()
        if self.max_grad_norm:
            torch.nn.utils.clip_grads_with_norm_(self.trained.values(), self.max_grad_norm, norm)
        # The fused kernel skips the update by this flag, so the host need not wait to learn it.
        self.optimiser.found_inf = (~finite).float()  # type: ignore[attr-defined]
        optimiser.set_rate(self.optimiser, learning_rate)
        self.optimiser.step()
        self.optimiser.zero_grad()
        self.statistics.keep_if(finite)
        return norm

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
