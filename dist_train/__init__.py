"""Training and using models. The names here are the Python API; docs/python.md describes them."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dist_train.own_loop import ExposureLookup, LabelledImages, PartialLabelLoss
    from dist_train.trained import TrainedModel, load_run

__all__ = ["ExposureLookup", "LabelledImages", "PartialLabelLoss", "TrainedModel", "load_run"]


def __getattr__(name: str) -> Any:
    """Import on first use, because `--help` must not wait for torch."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = "trained" if name in ("TrainedModel", "load_run") else "own_loop"
    return getattr(importlib.import_module(f"{__name__}.{module}"), name)
