"""A frozen ViT's matrix products in 8-bit integers, through oneDNN, on x86 CPUs.

Weights have a scale for each output and inputs one for each token, so nothing is calibrated on data, and an
image's result does not depend on the others in its batch.
"""

from typing import Any

import torch
from timm.models.vision_transformer import Block
from torch import Tensor, nn

from dist_train.models import pooling

MOST_WEIGHT = 63
"""AVX2 adds two products in 16 bits, which larger weights would overflow."""
ZERO, ZERO_AFTER_GELU = 128, 24
"""The byte that stands for 0. GELU's outputs are never far below it."""
WIDEST = 768
"""Outliers grow with a transformer's size (Dettmers et al., 2022), and no wider one has been measured."""
PLAIN_OUTPUT = None, 1.0, 0, torch.float32, "none", (), ""
"""For oneDNN: no bias, no scale or zero, float32 and no activation."""


def suits(body: Any) -> bool:
    """Whether `body` is a ViT like SigLIP's, whose blocks are the plain ones that `quantise` knows."""
    return (
        pooling.has_attention_pool(body)
        and body.embed_dim <= WIDEST
        and all(
            type(block) is Block
            and isinstance(block.norm1, nn.LayerNorm)
            and "GELU" in type(block.mlp.act).__name__
            and sum(isinstance(layer, nn.Linear) for layer in block.modules()) == 4
            for block in body.blocks
        )
    )


@torch.no_grad()
def quantise(body: Any, rest: torch.dtype) -> None:
    """Replace the linear layers in the blocks of a timm ViT. It can then only run without gradients."""
    for block in body.blocks:
        attention, mlp = block.attn, block.mlp
        attention.fused_attn = rest == torch.float32  # In bfloat16, oneDNN's plain products are faster.
        _smooth(block.norm1, attention.qkv)
        _smooth(block.norm2, mlp.fc1)
        attention.qkv, attention.proj = _Linear(attention.qkv, ZERO), _Linear(attention.proj, ZERO)
        mlp.fc1, mlp.fc2 = _Linear(mlp.fc1, ZERO), _Linear(mlp.fc2, ZERO_AFTER_GELU)


def _smooth(norm: nn.LayerNorm, layer: nn.Linear) -> None:
    """SmoothQuant (Xiao et al., 2023): move half of each channel's size from the input to the weights."""
    inputs, weights = norm.weight.hypot(norm.bias), layer.weight.square().mean(0).sqrt()
    factors = ((inputs + 1e-6) / (weights + 1e-6)).sqrt()
    norm.weight.div_(factors)
    norm.bias.div_(factors)
    layer.weight.mul_(factors)


class _Linear(nn.Module):
    def __init__(self, layer: nn.Linear, zero: int) -> None:
        super().__init__()
        self.zero, self.offset = zero, torch.full([layer.in_features], zero - 128.0)
        self.bias = torch.zeros(layer.out_features) if layer.bias is None else layer.bias.data
        steps = layer.weight.abs().amax(1) / MOST_WEIGHT + 1e-12
        levels = (layer.weight / steps[:, None]).round_().to(torch.int8)
        zeros = torch.zeros(layer.out_features, dtype=torch.long)
        self.weights = torch.ops.onednn.qlinear_prepack(levels, None), steps, zeros

    def forward(self, input: Tensor) -> Tensor:
        """It overwrites `input`, which a block never reads again."""
        input = input.float()
        step = torch.maximum(input.amax(-1, True) / (255 - self.zero), input.amin(-1, True) / -self.zero)
        signed = torch.addcmul(self.offset, input, 1 / step.clamp_(min=1e-12), out=input).round_().char()
        levels = signed.view(torch.uint8).bitwise_xor_(128)  # torch has SIMD code for char(), but not byte().
        sums = torch.ops.onednn.qlinear_pointwise(levels, 1.0, self.zero, *self.weights, *PLAIN_OUTPUT)
        return torch.addcmul(self.bias, sums, step, out=sums)
