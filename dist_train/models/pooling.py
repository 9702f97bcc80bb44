"""A ViT's attention pooling (`global_pool="map"`; Lee et al., 2019), over an image or over its regions."""

import math
from typing import Any

import torch
from timm.layers import AttentionPoolLatent
from timm.models import VisionTransformer
from torch import Tensor

REGIONS_A_SIDE = 7


def has_attention_pool(body: Any) -> bool:
    """Whether `body` is a ViT like SigLIP's, whose head pools the tokens by attention."""
    return type(body) is VisionTransformer and isinstance(body.attn_pool, AttentionPoolLatent)


def pool(layer: Any, tokens: Tensor) -> Tensor:
    """`layer(tokens)`, from [B, T, D] to [B, D], at a small part of the cost.

    The one query is the same for every image. So it can be carried back through the key projection, and the
    tokens can be averaged before the value projection instead of after it.
    """
    heads, width = layer.num_heads, tokens.shape[-1]
    keys, values = layer.kv.weight.view(2, heads, -1, width)
    queries = (layer.q(layer.latent).view(heads, 1, -1) @ keys)[:, 0] * layer.scale
    averages = (tokens @ queries.T).mT.float().softmax(-1) @ tokens
    attended = (averages.transpose(0, 1) @ values.mT).transpose(0, 1).flatten(1) + layer.kv.bias[width:]
    pooled = layer.proj(attended).float()
    return pooled + layer.mlp(layer.norm(pooled))


def pool_regions(layer: Any, tokens: Tensor) -> Tensor:
    """[B, R, D]: the layer applied to each region of a grid of up to 7 × 7, as if it were a whole image."""
    images, side = len(tokens), math.isqrt(tokens.shape[1])
    tokens = tokens[:, -(side**2) :]  # Any class or register tokens come first.
    count = min(REGIONS_A_SIDE, side)
    span = math.ceil(side / count)  # Regions overlap where they do not divide the side.
    lines = torch.linspace(0, side - span, count, device=tokens.device).round().long()
    lines = lines[:, None] + torch.arange(span, device=tokens.device)
    members = (side * lines[:, None, :, None] + lines[None, :, None, :]).view(count**2, span**2)
    return pool(layer, tokens[:, members].flatten(0, 1)).view(images, count**2, -1)
