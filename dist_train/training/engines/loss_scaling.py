"""Dynamic loss scaling (Micikevicius et al., 2018), without which small gradients vanish in float16."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

FIRST_SCALE = 2.0**10
GROWTH_STEPS = 2000
"""After so many finite steps in a row, the scale doubles. A step that is not finite halves it."""


class LossScale:
    """Each parameter's gradient is unscaled as it arrives, so an engine only ever sees true gradients.

    torch's GradScaler unscales through the optimiser, whose gradients ZeRO has taken away by then.
    """

    def __init__(self, parameters: Iterable[Tensor], device: torch.device, state: Tensor | None) -> None:
        self.state = (torch.tensor([FIRST_SCALE, 0]) if state is None else state).to(device, copy=True)
        """The scale, and the finite steps since it changed."""
        for parameter in parameters:
            parameter.register_hook(lambda gradient: gradient / self.state[0])

    def apply(self, loss: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
        """`loss` with the same value, and a scaled gradient."""

        def scaled(logits: Tensor) -> Tensor:
            logits.register_hook(lambda gradient: gradient * self.state[0])
            return loss(logits)

        return scaled

    def update(self, finite: Tensor) -> None:
        """On the device, so that the host need not wait for it."""
        scale, streak = self.state[0], (self.state[1] + 1) * finite
        scale = torch.where(finite, scale * (1 + (streak == GROWTH_STEPS)), scale / 2)
        self.state = torch.stack([scale, streak % GROWTH_STEPS])
