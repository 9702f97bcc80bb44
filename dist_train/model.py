"""timm models that take uint8 images."""

import difflib
import inspect
import itertools
from pathlib import Path
from typing import Any

import timm
import torch
from timm.models import group_parameters, load_state_dict
from torch import nn

from dist_train import hardware
from dist_train.run import weights_file
from sharding.errors import UserError


class Network(nn.Module):
    """[B, 3, S, S] uint8 images to float32 logits, or to embeddings where it has no classes."""

    scale: torch.Tensor
    shift: torch.Tensor

    def __init__(self, body: Any, precision: torch.dtype) -> None:
        super().__init__()
        self.body = body.to(memory_format=torch.channels_last)
        self.precision = precision
        self.frozen: list[nn.Module] = []
        mean, std = (torch.tensor(body.pretrained_cfg[key]).view(1, -1, 1, 1) for key in ("mean", "std"))
        self.register_buffer("scale", 1 / (255 * std), persistent=False)
        self.register_buffer("shift", -mean / std, persistent=False)
        for head in self.heads():
            if isinstance(head, nn.Linear):
                head.__class__ = _Float32Linear

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        with hardware.autocast(images.device, self.precision):
            return self.body(normalise(images, self.scale, self.shift)).float()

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
    def start_at(self, logits: torch.Tensor) -> None:
        """Make the classifier answer [C] `logits` for every image."""
        for last in self.last_layers().values():
            last.weight.zero_()
            if last.bias is not None:
                last.bias.copy_(logits)

    def freeze(self, share: float) -> None:
        """Fix the weights and BatchNorm statistics of this share of the stages; the classifier learns."""
        if not share:
            return
        groups = group_parameters(self.body, self.body.group_matcher(coarse=True), return_values=True)
        heads = {parameter for head in self.heads() for parameter in head.parameters()}
        stages = [set(groups[number]) - heads for number in sorted(groups)]
        stages = [stage for stage in stages if any(parameter.ndim > 1 for parameter in stage)]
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


def create(
    name: str,
    classes: int,
    image_size: int,
    precision: torch.dtype,
    *,
    pretrained: bool,
    weights: str | None = None,
) -> Network:
    """A timm model with a new classifier, or with none if `classes` is 0. `weights` is a file or a run."""
    file = weights_file(weights) if weights else None
    body = _build(name, pretrained and not file, num_classes=classes, **size_arguments(name, image_size))
    if file:
        _load_backbone(body, name, file)
    return Network(body, precision)


def size_arguments(name: str, image_size: int) -> dict[str, int]:
    """What timm must be told to build the model for images of this size."""
    known = _describe(name)
    return {"img_size": image_size} if known and known.fixed_input_size else {}


def _load_backbone(body: Any, name: str, file: Path) -> None:
    """All but the classifier. timm's own loading passes over missing layers whenever that is replaced."""
    classifiers = body.pretrained_cfg.get("classifier") or ()
    heads = tuple(f"{head}." for head in ([classifiers] if isinstance(classifiers, str) else classifiers))
    # A family's filter translates other projects' layer names, and resamples position embeddings.
    translate = getattr(inspect.getmodule(body), "checkpoint_filter_fn", lambda state, _: state)
    try:
        state = translate(load_state_dict(str(file), weights_only=True), body)
        state = {key: value for key, value in state.items() if not key.startswith(heads)}
        missing, extra = body.load_state_dict(state, strict=False)
        # Without a classifier, some models drop the layers beside it too.
        beside = tuple(head.partition(".")[0] for head in heads)
        if wrong := [key for key in missing if not key.startswith(heads)]:
            raise ValueError(f"it lacks {wrong[0]}")
        if wrong := [key for key in extra if not key.startswith(beside)]:
            raise ValueError(f"the model has no {wrong[0]}")
    except Exception as error:  # The file readers and torch each raise their own kinds.
        raise UserError(
            f"Cannot load weights into {name}: {_cause(error)}\n"
            f"Check that {file} holds weights of that model."
        ) from None


def _cause(error: Exception) -> str:
    return " ".join(str(error).split())[:200]


def _build(name: str, pretrained: bool, **options: Any) -> Any:
    _describe(name)
    try:
        return timm.create_model(name, pretrained=pretrained, **options)
    except Exception as error:  # The hub, the file readers and torch each raise their own kinds.
        remedy = "Pretrained weights need huggingface.co once, or model.weights and exposure.weights."
        raise UserError(f"Cannot build the model {name}: {_cause(error)}\n{remedy}") from None


def has_batchnorm(name: str) -> bool:
    with torch.device("meta"):
        body = _build(name, pretrained=False)
    return any(isinstance(module, nn.BatchNorm2d) for module in body.modules())


def _describe(name: str) -> Any:
    """timm's description of a model's weights, or None for a name such as `hf-hub:owner/model`."""
    if ":" in name:
        return None
    if not timm.is_model(name) or ("." in name and name not in timm.list_pretrained()):
        close = difflib.get_close_matches(name, timm.list_pretrained() + timm.list_models(), 3, 0.4)
        remedy = f"Did you mean {' or '.join(close)}?" if close else "timm.list_pretrained() lists them."
        raise UserError(f"timm has no model {name}. {remedy}")
    return timm.get_pretrained_cfg(name)


def inference_batch(device: torch.device, image_size: int = 224) -> int:
    """A CPU is fastest while a batch's activations stay in its cache."""
    return 128 if device.type == "cuda" else min(max(16 * 224**2 // image_size**2, 16), 128)
