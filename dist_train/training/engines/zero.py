"""The DeepSpeed engine, for ZeRO stages 1 to 3 (Rajbhandari et al., 2020). The only module that imports it.

Weights stay float32 and the network applies autocast itself, as under DDP. DeepSpeed's half-precision
modes would cast BatchNorm too, and its checkpoints would tie a run to one number of ranks.
"""

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from dist_train.config.schema import Config
from dist_train.models.network import Network
from dist_train.runtime import host
from dist_train.runtime.environment import environment
from dist_train.runtime.rendezvous import backend_for
from dist_train.runtime.world import World
from dist_train.training import optimiser
from dist_train.training.engines.batchnorm import RunningStatistics
from sharding.errors import UserError

BUCKET = 25_000_000
"""Gradient entries that are exchanged at once. DeepSpeed's default reserves 2 GB."""
KEPT_WHOLE = 100_000
"""Stage 3 keeps parameters with fewer entries on every rank."""


class ZeroEngine:
    def __init__(self, network: Network, config: Config, world: World) -> None:
        self.deepspeed = deepspeed = _import_deepspeed(world.device)
        self.world, self.stage, self.stack = world, config.engine.zero_stage, ExitStack()
        # ZeRO lays parameters end to end in their logical order.
        self.network = network.to(world.device).to(memory_format=torch.contiguous_format).train()
        self.optimiser = optimiser.create(network, config.train)
        self.trained = optimiser.trained(network)
        self._prepare_group(timedelta(seconds=config.engine.timeout_seconds))
        bucket = min(BUCKET, sum(parameter.numel() for parameter in network.parameters()))
        settings = {
            "train_micro_batch_size_per_gpu": config.train.micro_batch_size,
            "managed_gradient_accumulation": False,
            "gradient_clipping": config.train.max_grad_norm or 0.0,
            "zero_optimization": {
                "stage": self.stage,
                "reduce_bucket_size": bucket,
                "stage3_param_persistence_threshold": KEPT_WHOLE,
            },
        }
        self.engine, self.zero, _, _ = deepspeed.initialize(
            model=network, optimizer=self.optimiser, config=settings, dist_init_required=False
        )
        self.stack.callback(self.engine.destroy)
        self.statistics = RunningStatistics(network, world)
        self._create_moments()

    def accumulate(self, images: Tensor, loss: Callable[[Tensor], Tensor], last: bool) -> Tensor:
        value = loss(self.engine(images))
        self.engine.backward(value)
        return value.detach()

    def step(self, learning_rate: float) -> Tensor:
        optimiser.set_rate(self.optimiser, learning_rate)
        self.engine.step()
        found = self.engine.get_global_grad_norm() if self.engine.was_step_applied() else torch.nan
        norm = torch.as_tensor(found, dtype=torch.float32, device=self.world.device)
        self.statistics.keep_if(norm.isfinite())
        return norm

    def weights(self) -> dict[str, Tensor]:
        self.statistics.broadcast()
        weights = {}
        for name, tensor in self.network.body.state_dict(keep_vars=True).items():
            # One at a time and to the host, because the whole model need not fit on a device.
            with self.deepspeed.zero.GatheredParameters([tensor]):
                weights[name] = tensor.detach().to("cpu", copy=True)
        return weights

    def moments(self) -> Iterator[tuple[str, str, Tensor]]:
        step = next(iter(self.optimiser.state.values()))["step"]
        for name, parameter in self.trained.items():
            yield name, "step", step.clone()
            for moment in optimiser.MOMENTS:
                yield (
                    name,
                    moment,
                    self.deepspeed.utils.safe_get_full_optimizer_state(parameter, moment).clone(),
                )

    def load_moments(self, name: str, moments: dict[str, Tensor]) -> None:
        parameter, fragments = self.trained[name], self.deepspeed.utils
        for state in self.optimiser.state.values():
            state["step"].copy_(moments["step"])
        for moment in optimiser.MOMENTS:
            whole = moments[moment].flatten()
            if self.stage < 3:
                fragments.safe_set_full_optimizer_state(parameter, whole, moment)
            else:
                # Setting the whole fails where the number of ranks does not divide it.
                own = fragments.safe_get_local_optimizer_state(parameter, moment).numel()
                padded = torch.nn.functional.pad(whole, (0, own * self.world.size - len(whole)))
                fragments.safe_set_local_optimizer_state(
                    parameter, padded.split(own)[self.world.rank], moment
                )

    def close(self) -> None:
        self.stack.close()

    def _prepare_group(self, timeout: timedelta) -> None:
        device = self.world.device
        variables = {"LOCAL_RANK": str(device.index or 0)}
        if self.world.size == 1:
            variables |= dict.fromkeys(["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"], host.LOOPBACK)
        self.stack.enter_context(environment(**variables))
        if self.world.size == 1:
            dist.init_process_group(backend_for(device), None, timeout, 1, 0, dist.HashStore())
            self.stack.callback(dist.destroy_process_group)
        # DeepSpeed would make this group without our time-out, and keep it for the process's next job.
        groups = self.deepspeed.utils.groups
        self.stack.callback(setattr, groups, "_WORLD_GROUP", groups._WORLD_GROUP)
        groups._WORLD_GROUP = dist.new_group(timeout=timeout)

    def _create_moments(self) -> None:
        """AdamW makes them in its first step, which is too late to load them."""
        zero = self.zero
        for flat in (
            zero.fp32_partitioned_groups_flat if self.stage == 3 else zero.single_partition_of_fp32_groups
        ):
            zeros = {moment: torch.zeros_like(flat) for moment in optimiser.MOMENTS}
            self.optimiser.state[flat] = {"step": flat.new_zeros(())} | zeros
        if self.stage < 3:
            zero._lazy_init_hp_params_optimizer_state()


def _import_deepspeed(device: torch.device) -> Any:
    os.environ["DS_ACCELERATOR"] = device.type
    try:
        import deepspeed
    except ImportError:
        raise UserError(
            "DeepSpeed is not installed. Install the package's `deepspeed` extra, or set engine.name=ddp."
        ) from None
    # We use none of its native operators. Probing and building them takes a compiler or the CUDA toolkit.
    deepspeed.ops.__compatible_ops__ = {}
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
    return deepspeed
