"""A trained model as a folder for stock timm and for ONNX runtimes."""

import copy
import importlib.util
import json
import logging
import shutil
import tempfile
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import nn

from dist_train.evaluation.metrics import logits_of
from dist_train.inference.export_check import check_export
from dist_train.inference.thresholds import Thresholds
from dist_train.inference.trained import TrainedModel
from dist_train.runtime.files import write_json, write_tensors
from sharding import pixels
from sharding.atomic import PARTIAL
from sharding.errors import UserError

FORMAT = "softexposure-export"
VERSION = 2


def export(trained: TrainedModel, out: Path, onnx: bool = True) -> dict[str, float]:
    """Write the new folder `out`. Returns how far each runtime's scores are from those of `trained`."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"{out} exists already. Give --out a new or empty folder.")
    if onnx and not importlib.util.find_spec("onnxscript"):
        raise UserError("Writing ONNX needs `pip install onnx onnxscript`. Install them, or pass --no-onnx.")
    body = copy.deepcopy(trained.network.body).cpu().to(memory_format=torch.contiguous_format)
    description = _describe(trained, body.pretrained_cfg)
    cuts = None
    if stored := Thresholds.load(trained.run):
        description["thresholds"] = [row["threshold"] for row in stored.classes]
        description["thresholds_precision"] = {
            "target": stored.target,
            "expected": stored.precision,
            "low": stored.precision_low,
        }
        cuts = torch.tensor(logits_of(stored.scores(), len(trained.classes)), dtype=torch.float32)
    existed = out.exists()
    out.mkdir(parents=True, exist_ok=True)
    try:
        with tempfile.TemporaryDirectory(PARTIAL, ".", out) as name:
            scratch = Path(name)
            write_tensors(scratch / "model.safetensors", body.state_dict())
            if onnx:
                _write_onnx(body, cuts, description, scratch / "model.onnx")
            shutil.copyfile(pixels.__file__, scratch / "pixels.py")
            write_json(scratch / "config.json", description)
            differences = check_export(trained, scratch)
            for file in sorted(scratch.iterdir(), key=lambda file: file.name == "config.json"):
                file.replace(out / file.name)
    except UserError:
        if not existed:
            out.rmdir()
        raise
    return differences


def _describe(trained: TrainedModel, source: dict[str, Any]) -> dict[str, Any]:
    """timm's config.json. Its transform then resizes the whole image to a square, as we do."""
    size = trained.image_size
    inherited = ("mean", "std", "first_conv", "classifier", "fixed_input_size")
    return {
        "format": FORMAT,
        "version": VERSION,
        "architecture": source["architecture"],
        "num_classes": len(trained.classes),
        "label_names": [entry.id for entry in trained.classes],
        "label_descriptions": {entry.id: entry.name for entry in trained.classes},
        "model_args": trained.architecture.model_args,
        "decoding": vars(trained.decoding),
        "pretrained_cfg": {key: source[key] for key in inherited if key in source}
        | {"input_size": [3, size, size], "interpolation": "bilinear", "crop_mode": "squash", "crop_pct": 1.0}
        | {"num_classes": len(trained.classes), "custom_load": False},
    }


class _WithScores(nn.Module):
    def __init__(self, body: nn.Module, cuts: torch.Tensor | None) -> None:
        super().__init__()
        self.body = body
        self.cuts: torch.Tensor | None
        self.register_buffer("cuts", cuts)

    def forward(self, images: torch.Tensor) -> tuple[torch.Tensor, ...]:
        logits = self.body(images)
        decisions = () if self.cuts is None else (logits >= self.cuts,)
        return logits, logits.sigmoid(), *decisions


def _write_onnx(body: nn.Module, cuts: torch.Tensor | None, description: dict[str, Any], path: Path) -> None:
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass

    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):  # They are about torch's internals.
            program = torch.onnx.export(
                _WithScores(body, cuts).eval(),
                (torch.zeros(2, *description["pretrained_cfg"]["input_size"]),),
                input_names=["images"],
                output_names=["logits", "scores"] + ["decisions"] * (cuts is not None),
                dynamic_shapes=[{0: "batch"}],
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise UserError(
            f"torch cannot turn {description['architecture']} into ONNX ({type(error).__name__}). "
            "Pass --no-onnx."
        ) from None
    assert program
    # Each node would carry a stack trace, with the paths of this machine.
    ClearMetadataAndDocStringPass()(program.model)
    program.model.metadata_props["config.json"] = json.dumps(description)
    program.save(path)
