import json
import runpy
import subprocess
import sys

import numpy as np
import polars as pl
import pytest
import timm
import torch
from PIL import Image

from dist_train import load_run
from dist_train.inference import export
from sharding.errors import UserError

STOCK = """
import json, sys
sys.modules.update(dist_train=None, sharding=None, launcher=None)
import onnxruntime, timm, torch
from PIL import Image

folder, *files = sys.argv[1:]
model = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
images = torch.stack([transform(Image.open(file).convert("RGB")) for file in files])
session = onnxruntime.InferenceSession(f"{folder}/model.onnx")
(scores,) = session.run(["scores"], {"images": images.numpy()})
(single,) = session.run(["scores"], {"images": images[:1].numpy()})
names = model.pretrained_cfg["label_descriptions"]
classes = [[label, names[label]] for label in model.pretrained_cfg["label_names"]]
print(json.dumps([classes, model(images).sigmoid().tolist(), scores.tolist(), single.tolist()]))
"""


def test_stock_timm_and_onnx_runtime_get_the_scores_of_predict(learnt, command, tmp_path):
    files = [tmp_path / f"{number}.png" for number in range(5)]
    for file, source in zip(files, sorted(learnt.images.iterdir()), strict=False):
        Image.open(source).resize((120, 70)).save(file)
    command("export", learnt.run, "--out", tmp_path / "model")
    command("predict", learnt.run, *files, "--top-k", 0, "--out", tmp_path / "scores.parquet")
    printed = subprocess.check_output([sys.executable, "-c", STOCK, tmp_path / "model", *files], timeout=600)
    classes, by_timm, by_onnx, single = json.loads(printed)
    assert list(map(tuple, classes)) == learnt.classes
    scores = {(a, b): score for a, b, score, _ in pl.read_parquet(tmp_path / "scores.parquet").rows()}
    expected = [[scores[str(file), label] for label, _ in classes] for file in files]
    np.testing.assert_allclose(
        by_timm, expected, atol=2e-3
    )  # Pillow and torch round a few pixels differently.
    np.testing.assert_allclose(by_onnx + single, by_timm + by_timm[:1], atol=1e-5)
    contents = {file.name: file.read_bytes() for file in (tmp_path / "model").iterdir()}
    assert set(contents) == {"config.json", "model.safetensors", "model.onnx", "pixels.py"}
    assert json.loads(contents["config.json"])["version"] == 2
    assert not any(b"site-packages" in content for content in contents.values())


def test_a_transformer_keeps_its_image_size_and_normalisation(job, command, tmp_path):
    job.train({"model.name": "test_vit", "loss.name": "fe", "train.epochs": 1, "data.val": None})
    command("export", job.folder, "--out", tmp_path / "model", "--no-onnx")
    stock = timm.create_model(f"local-dir:{tmp_path / 'model'}", pretrained=True).eval()
    config = timm.data.resolve_model_data_config(stock)
    pixels = torch.randint(256, (2, *config["input_size"]), dtype=torch.uint8)
    mean, std = (torch.tensor(config[key]).view(3, 1, 1) for key in ("mean", "std"))
    ours = load_run(job.folder, {"engine.precision": "float32", "engine.device": "cpu"})
    torch.testing.assert_close(stock((pixels / 255 - mean) / std), ours.logits(pixels), atol=1e-4, rtol=0)


def test_a_folder_with_files_is_left_alone(learnt, command, tmp_path):
    (tmp_path / "config.json").write_text("mine")
    with pytest.raises(UserError, match="exists already"):
        command("export", learnt.run, "--out", tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_the_exports_own_reader_follows_the_runs_rules(job, command, tmp_path):
    rng, images = np.random.default_rng(0), tmp_path / "images"
    images.mkdir()
    for name, peak in ("bright.png", 4095), ("dim.png", 900):
        Image.fromarray(rng.integers(peak, size=(40, 40), dtype=np.uint16)).save(images / name)
    (turned := Image.Exif())[0x0112] = 6
    for name, size in ("photo.jpg", (100, 150)), ("large.jpg", (1100, 700)):
        Image.fromarray(rng.integers(256, size=(40, 40, 3), dtype=np.uint8)).resize(size).save(
            images / name, exif=turned
        )
    (tmp_path / "l.csv").write_text("image,label\nbright.png,mass\nphoto.jpg,scar\n")
    command("shard", "csv", "--images", images, "--labels", tmp_path / "l.csv", "--out", tmp_path / "set")
    job.train({"loss.name": "fe", "data.train": tmp_path / "set", "data.val": None})
    assert "under timm" in command("export", job.folder, "--out", tmp_path / "model", "--no-onnx").stdout
    load_image, trained = runpy.run_path(tmp_path / "model/pixels.py")["load_image"], load_run(job.folder)
    for file in images.iterdir():
        theirs = np.asarray(load_image(file).resize((32, 32), Image.Resampling.BILINEAR), int)
        assert np.abs(theirs - trained.read(file)).max() <= 2, file.name
    assert trained.read(images / "dim.png").mean() == pytest.approx(255 * 450 / 4095, abs=2)


def test_an_export_that_is_another_model_is_not_written(learnt, command, tmp_path, monkeypatch):
    describe, other = export._describe, {"model_args": {"act_layer": "tanh"}}
    monkeypatch.setattr(export, "_describe", lambda *given: describe(*given) | other)
    with pytest.raises(UserError, match="failed its check"):
        command("export", learnt.run, "--out", tmp_path / "model", "--no-onnx")
    assert not (tmp_path / "model").exists()


def test_a_model_from_a_folder_keeps_its_arguments(job, command, tmp_path):
    (folder := tmp_path / "source").mkdir()
    described = {"architecture": "test_resnet", "model_args": {"act_layer": "tanh"}, "pretrained_cfg": {}}
    (folder / "config.json").write_text(json.dumps(described))
    job.train({"model.name": f"local-dir:{folder}", "loss.name": "fe", "train.epochs": 1, "data.val": None})
    command("export", job.folder, "--out", tmp_path / "model", "--no-onnx")
    assert json.loads((tmp_path / "model/config.json").read_text())["model_args"]["act_layer"] == "tanh"
