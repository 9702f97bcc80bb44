"""Building timm models by name, and loading their weights."""

import difflib
import inspect
from pathlib import Path
from typing import Any

import timm
import torch
from timm.models import load_state_dict
from torch import nn

from dist_train.models.network import Network
from sharding.errors import UserError


def create(
    name: str,
    classes: int,
    image_size: int,
    precision: torch.dtype,
    *,
    pretrained: bool,
    weights: Path | None = None,
) -> Network:
    """A timm model with a new classifier, or with none if `classes` is 0."""
    body = _build(name, pretrained and not weights, num_classes=classes, **size_arguments(name, image_size))
    if weights:
        _load_backbone(body, name, weights)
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
