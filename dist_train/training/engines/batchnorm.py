"""Keeping BatchNorm's running statistics finite and equal across ranks, which no optimiser does."""

import torch
from torch import Tensor

from dist_train.models.network import Network
from dist_train.runtime.world import World


class RunningStatistics:
    def __init__(self, network: Network, world: World) -> None:
        self.world = world
        self.buffers = [
            buffer
            for module in network.modules()
            for name, buffer in module.named_buffers(recurse=False)
            if module.training and name in ("running_mean", "running_var")
        ]
        self.sizes = [len(buffer) for buffer in self.buffers]
        self.kept = torch.cat(self.buffers) if self.buffers else torch.empty(0)

    def keep_if(self, finite: Tensor) -> None:
        """Take back what a skipped step did to them, without making the host wait for the device."""
        if self.buffers:
            now = torch.cat(self.buffers)
            self._set(torch.where(finite & now.isfinite().all(), now, self.kept))

    def broadcast(self) -> None:
        """Give all ranks the first one's. Training never reads them, so this waits for saving or scoring."""
        if self.buffers:
            self._set(self.world.broadcast(self.kept))

    def _set(self, values: Tensor) -> None:
        self.kept = values
        torch._foreach_copy_(self.buffers, values.split(self.sizes))
