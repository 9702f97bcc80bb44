"""Building timm models by name, and loading their weights."""

import copy
import difflib
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import timm
import torch
from timm.models import get_model_args, load_state_dict
from torch import Tensor

from dist_train.models import vision_language
from dist_train.models.network import Network
from sharding.errors import UserError


@dataclass(frozen=True)
class Architecture:
    """All that timm needs to build a model again, wherever it came from."""

    name: str
    model_args: dict[str, Any]
    pretrained_cfg: dict[str, Any]

    @classmethod
    def of(cls, network: Network) -> Self:
        config, arguments = network.body.pretrained_cfg, get_model_args(network.body)
        kept = ("mean", "std", "first_conv", "classifier", "fixed_input_size", "input_size")
        return cls(
            config["architecture"],
            {key: value for key, value in arguments.items() if key != "num_classes"},
            {key: config[key] for key in kept if key in config},
        )

    def build(self, classes: int, precision: torch.dtype) -> Network:
        """For weights that are still to be loaded."""
        arguments = self.model_args | {"num_classes": classes, "pretrained_cfg": self.pretrained_cfg}
        build = _build_blank if self.name.startswith("vit_") and "siglip" in self.name else _build
        return Network(build(self.name, **arguments), precision)


def create(
    name: str,
    classes: int,
    image_size: int,
    precision: torch.dtype,
    *,
    pretrained: bool,
    weights: Path | None = None,
) -> Network:
    """A timm model with a new classifier, or with none if `classes` is 0.

    Of a vision-language model, it is the image tower.
    """
    paired = vision_language.find(name)
    arguments = _arguments(name, paired, image_size)
    arguments["num_classes"] = classes
    build = _build_blank if paired and (pretrained or weights) else _build
    body = build(pretrained=pretrained and not (weights or paired), **arguments)
    if weights:
        _load_backbone(body, name, weights, lambda: load_state_dict(str(weights), weights_only=True))
    elif paired and pretrained:
        file = paired.file(vision_language.WEIGHTS)
        _load_backbone(body, name, file, lambda: paired.weights("visual.trunk."))
    return Network(body, precision)


def outline(name: str, image_size: int) -> Network:
    """The model on the meta device, which has its layers and shapes but takes no time or memory."""
    arguments = _arguments(name, vision_language.find(name), image_size)
    with torch.device("meta"):
        return Network(_build(**arguments), torch.float32)


def check_input(network: Network, name: str, image_size: int, batch_size: int) -> None:
    """Refuse a model that cannot take such batches, by trying one image. Its state stays as it is."""
    training = network.training
    trial = copy.deepcopy(network) if training and batch_size == 1 else network.eval()
    try:
        with torch.no_grad(), torch.random.fork_rng([]):
            trial.body(torch.zeros(1, 3, image_size, image_size))
    except (AssertionError, RuntimeError, ValueError) as error:
        if "more than 1 value per channel" in str(error):
            raise UserError(
                f"{name} cannot train on one image of {image_size} px at a time, because of its BatchNorm. "
                "Raise train.batch_size or train.micro_batch_size."
            ) from None
        raise UserError(
            f"{name} cannot take images of {image_size} px ({first_words(error)}). Set another image_size."
        ) from None
    network.train(training)


def _arguments(name: str, paired: vision_language.VisionLanguageModel | None, size: int) -> dict[str, Any]:
    if paired:
        return paired.timm_arguments() | {"img_size": size}
    if ":" not in name and (not timm.is_model(name) or ("." in name and name not in timm.list_pretrained())):
        close = difflib.get_close_matches(name, timm.list_pretrained() + timm.list_models(), 3, 0.4)
        remedy = f"Did you mean {' or '.join(close)}?" if close else "timm.list_pretrained() lists them."
        raise UserError(f"timm has no model {name}. {remedy}")
    with torch.device("meta"):
        fixed = _build(name).pretrained_cfg.get("fixed_input_size")
    return {"model_name": name} | ({"img_size": size} if fixed else {})


def _build(model_name: str, **arguments: Any) -> Any:
    try:
        return timm.create_model(model_name, **arguments)
    except Exception as error:  # The hub, the file readers and torch each raise their own kinds.
        remedy = "Check its files, and the image size."
        if type(error).__module__.startswith(("huggingface_hub", "httpx")):
            remedy = "It needs huggingface.co once. Without a network, give a copy as local-dir:FOLDER."
        raise UserError(f"Cannot build the model {model_name}: {first_words(error)}\n{remedy}") from None


def _build_blank(model_name: str, **arguments: Any) -> Any:
    """A SigLIP tower with weights of 0, since drawing random ones takes seconds. It has no other state."""
    with torch.device("meta"):
        body = _build(model_name, **arguments)
    zeros = {name: torch.zeros(weight.shape) for name, weight in body.state_dict().items()}
    body.load_state_dict(zeros, assign=True)
    return body


def _load_backbone(body: Any, name: str, file: Path, read: Callable[[], dict[str, Tensor]]) -> None:
    """All but the classifier. timm's own loading passes over missing layers whenever that is replaced."""
    classifiers = body.pretrained_cfg.get("classifier") or ()
    heads = tuple(f"{head}." for head in ([classifiers] if isinstance(classifiers, str) else classifiers))
    # A family's filter translates other projects' layer names, and resamples position embeddings.
    translate = getattr(inspect.getmodule(body), "checkpoint_filter_fn", lambda state, _: state)
    try:
        state = translate(read(), body)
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
            f"Cannot load weights into {name}: {first_words(error)}\n"
            f"Check that {file} holds weights of that model."
        ) from None


def first_words(error: Exception) -> str:
    return " ".join(str(error).split())[:200]
