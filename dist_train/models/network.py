"""A timm model wrapped to take uint8 images, with its precision, its classifier and its frozen stages."""

import itertools
from typing import Any

import torch
from timm.models import group_parameters
from torch import nn

from dist_train.models import int8, pooling
from dist_train.runtime import hardware

AFTER_TRUNK = ("attn_pool.", "fc_norm.", "head.")


class Network(nn.Module):
    """[B, 3, S, S] uint8 images to float32 logits, or to embeddings where it has no classes.

    A ViT with attention pooling also takes the [B, T, D] `tokens` of images in their place.
    """

    scale: torch.Tensor
    shift: torch.Tensor

    def __init__(self, body: Any, precision: torch.dtype) -> None:
        super().__init__()
        self.body = body.to(memory_format=torch.channels_last)
        self.precision = (
            precision if precision.is_floating_point else hardware.fastest_float(torch.device("cpu"))
        )
        self.inference_precision = precision if int8.suits(body) else self.precision
        """Of the copy that `for_inference` makes."""
        self.frozen: list[nn.Module] = []
        mean, std = (torch.tensor(body.pretrained_cfg[key]).view(1, -1, 1, 1) for key in ("mean", "std"))
        self.register_buffer("scale", 1 / (255 * std), persistent=False)
        self.register_buffer("shift", -mean / std, persistent=False)
        for head in self.heads():
            if isinstance(head, nn.Linear):
                head.__class__ = _Float32Linear

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        with hardware.autocast(images.device, self.precision):
            if images.ndim == 3:
                # On a CPU, float16 becomes bfloat16 faster by way of float32.
                tokens = (images.float() if images.is_cpu else images).to(self.precision)
                return self.body.head(self.body.fc_norm(pooling.pool(self.body.attn_pool, tokens))).float()
            return self.body(normalise(images, self.scale, self.shift)).float()

    def tokens(self, images: torch.Tensor) -> torch.Tensor:
        """[B, T, D] float16: what the trunk of a ViT hands to its pooling."""
        with hardware.autocast(images.device, self.precision):
            tokens = self.body.forward_features(normalise(images, self.scale, self.shift))
        return tokens[:, 0 if self.body.pool_include_prefix else self.body.num_prefix_tokens :].half()

    def describe_precision(self) -> str:
        """For the keys of results that are kept."""
        return " and ".join(dict.fromkeys(map(str, (self.inference_precision, self.precision))))

    def trunk(self) -> dict[str, torch.Tensor]:
        """The weights that `tokens` depend on."""
        weights = self.body.state_dict(keep_vars=True)
        return {name: value for name, value in weights.items() if not name.startswith(AFTER_TRUNK)}

    def is_batchnorm_convnet(self) -> bool:
        """Many transformers have a BatchNorm in their stem or their head, so one is not enough."""
        layers = list(self.body.modules())
        return any(isinstance(layer, nn.BatchNorm2d) for layer in layers) and not any(
            isinstance(layer, nn.LayerNorm | nn.GroupNorm) or hasattr(layer, "num_heads") for layer in layers
        )

    def heads(self) -> list[nn.Module]:
        """The classifier, of which distilled models have two."""
        head = self.body.get_classifier()
        return list(head) if isinstance(head, tuple) else [head]

    def last_layers(self) -> dict[str, nn.Linear | nn.Conv2d]:
        """The layers that have a row for each class, by their names in the state dict."""
        last = [
            [layer for layer in head.modules() if isinstance(layer, nn.Linear | nn.Conv2d)][-1]
            for head in self.heads()
        ]
        return {name: layer for name, layer in self.body.named_modules() if layer in last}

    @torch.no_grad()
    def init_head(self, bias: torch.Tensor, weight: torch.Tensor | None = None) -> None:
        """Without a [C, D] `weight`, the classifier answers the [C] `bias` for every image."""
        for last in self.last_layers().values():
            last.weight.zero_() if weight is None else last.weight.copy_(weight)
            if last.bias is not None:
                last.bias.copy_(bias)

    def stages(self) -> list[set[nn.Parameter]]:
        """timm's coarse groups of parameters, from the stem on, without the classifier."""
        groups = group_parameters(self.body, self.body.group_matcher(coarse=True), return_values=True)
        heads = {parameter for head in self.heads() for parameter in head.parameters()}
        stages = [set(groups[number]) - heads for number in sorted(groups)]
        return [stage for stage in stages if any(parameter.ndim > 1 for parameter in stage)]

    def freeze(self, share: float) -> None:
        """Fix the weights and BatchNorm statistics of this share of the stages; the classifier learns."""
        if not share:
            return
        stages = self.stages()
        for parameter in itertools.chain(*stages[: round(share * len(stages))]):
            parameter.requires_grad_(False)
        self.frozen = [
            module
            for module in self.body.modules()
            if hasattr(module, "running_mean") and module.weight is not None
            if not module.weight.requires_grad
        ]
        self.train(self.training)

    def train(self, mode: bool = True) -> "Network":
        super().train(mode)
        for module in self.frozen:
            module.eval()
        return self


def normalise(images: torch.Tensor, scale: torch.Tensor, shift: torch.Tensor) -> torch.Tensor:
    """The [1, 3, 1, 1] factors are laid out along a row, so that a CPU works on rows and not on pixels."""
    scale, shift = (
        factor.expand(-1, -1, -1, images.shape[3]).contiguous(memory_format=torch.channels_last)
        for factor in (scale, shift)
    )
    return images.to(torch.float32, copy=True).mul_(scale).add_(shift)


class _Float32Linear(nn.Linear):
    """bfloat16 logits take so few values that their ties would cost average precision."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        with torch.autocast(input.device.type, enabled=False):
            return super().forward(input.float())
