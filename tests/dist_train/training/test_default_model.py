"""The default recipe, with a tiny vision-language model of random weights."""

import json
import shutil
import signal

import numpy as np
import pytest
import timm
import torch

from dist_train import load_run
from dist_train.config.parsing import configure
from dist_train.exposure.names import embed_names
from dist_train.inference.export import export
from dist_train.models import vision_language
from dist_train.runtime.world import World
from dist_train.training import jobs
from dist_train.training.context import resolve
from sharding.classes import Class
from sharding.dataset import Dataset
from sharding.errors import UserError
from sharding.images import decode
from sharding.importers.csv import shard_csv
from sharding.masks import mask
from tests.support.plants import divide_all_parameters, same_bits, stop_after, together

FLOAT32 = {"engine.precision": "float32"}


def test_only_pooling_and_classifier_learn_and_each_image_is_read_once(job, siglip, device, monkeypatch):
    read, original = [], Dataset.read
    monkeypatch.setattr(Dataset, "read", lambda self, ids: read.extend(ids) or original(self, ids))
    job.train(siglip | {"engine.device": device.type, "train.epochs": 3})
    load_run(job.folder).evaluate(job.values["data.val"])
    assert len(read) <= 203 + 101
    start = jobs.new_network(job.config(siglip), Dataset.open(job.values["data.train"]), torch.float32)
    changed = {
        name for name, value in start.body.state_dict().items() if not value.equal(job.weights()[name])
    }
    assert {name.split(".")[0] for name in changed} == {"attn_pool", "head"}


def test_the_shipped_model_is_plain_timm_and_needs_no_source(job, siglip, drawn, tmp_path):
    source = shutil.copytree(siglip["model.name"].partition(":")[2], tmp_path / "source")
    settings = siglip | FLOAT32 | dict.fromkeys(["model.name", "exposure.backbone"], f"local-dir:{source}")
    result = job.train(settings)
    shutil.rmtree(source)
    trained = load_run(job.folder, {"exposure.cache_dir": tmp_path / "empty"})
    assert trained.evaluate(drawn.val).summary["map"] == pytest.approx(result["map"], abs=0.1)
    assert job.train(settings) == result
    export(trained, tmp_path / "export", onnx=False)
    stock = timm.create_model(f"local-dir:{tmp_path / 'export'}", pretrained=True).eval()
    files = sorted((drawn.source / "images").iterdir())[:8]
    pixels = torch.tensor(np.stack([decode(file.read_bytes(), 64) for file in files])).permute(0, 3, 1, 2)
    assert stock.pretrained_cfg["mean"] == [0.4] * 3
    scores = stock((pixels / 255 - 0.4) / 0.3).sigmoid().detach().numpy()
    np.testing.assert_allclose(scores, trained.predict(files), atol=1e-4)


def test_two_ranks_resume_to_the_same_bits_under_zero(job, siglip, start, tmp_path):
    settings = siglip | {"engine.name": "deepspeed", "engine.zero_stage": 3, "data.val": None}
    start(settings | {"run.dir": tmp_path / "unbroken"}, 2, divide_all_parameters).finish()
    stopped = start(settings, 2, together(divide_all_parameters, stop_after(5)))
    assert stopped.wait() == [128 + signal.SIGTERM] * 2, stopped.output()
    assert "Embedding" not in start(settings, 2, divide_all_parameters).finish()
    assert same_bits(job.folder, tmp_path / "unbroken")


def test_ranks_share_the_stage_and_reach_one_ranks_result(job, siglip, start, tmp_path):
    settings = siglip | {"train.pairing": 0, "data.val": None} | FLOAT32
    job.train(settings)
    output = start(
        settings | {"run.dir": tmp_path / "two", "exposure.cache_dir": tmp_path / "own"}, 2
    ).finish()
    assert "Embedding 128 images on each rank" in output
    curves = [[row["loss"] for row in job.metrics(folder)] for folder in (job.folder, tmp_path / "two")]
    assert curves[0] == pytest.approx(curves[1], rel=0.01)


def test_a_set_without_labels_trains_from_its_names_or_is_refused(job, siglip, drawn, tmp_path):
    (tmp_path / "none.csv").write_text("image,label,value\n")
    shard_csv(drawn.source / "images", tmp_path / "none.csv", tmp_path / "none", drawn.source / "classes.txt")
    settings = siglip | {"data.train": tmp_path / "none"}
    for change in ({"exposure.names": False}, {"loss.name": "fe"}, {"exposure.backbone": "test_resnet"}):
        with pytest.raises(UserError, match="no positive label"):
            job.train(settings | change)
    job.train(settings)
    estimates = json.loads((job.folder / "exposure.json").read_text())
    assert estimates["known_positives"] == 0 and estimates["undetermined"]
    assert estimates["constants"]["whole_share"] > 0


@pytest.mark.parametrize(
    "change", [{"model.frozen": 0}, {"model.name": "test_resnet", "model.pretrained": False}]
)
def test_the_backbone_is_fine_tuned_or_distilled(job, siglip, device, change):
    job.train(siglip | change | {"engine.device": device.type, "data.val": None})
    config = load_run(job.folder).config
    assert (config.data.flip, config.train.pairing) == (True, 0)
    assert all(np.isfinite(row["loss"]) for row in job.metrics())


def test_training_again_on_other_labels_embeds_nothing(job, siglip, drawn, tmp_path, capsys):
    jobs.index(job.config(siglip))
    mask(drawn.full, tmp_path / "other", "positives", keep=0.3)
    capsys.readouterr()
    job.train(siglip | {"data.train": tmp_path / "other"})
    assert "Embedding" not in capsys.readouterr().out


def test_a_description_is_read_beside_the_name(siglip):
    model = vision_language.find(siglip["exposure.backbone"])
    classes = [
        Class("1", "Red_Disc"),
        Class("2", "red disc"),
        Class("3", "ring"),
        Class("4", "red disc", None, "ring"),
    ]
    spelt, plain, ring, described = embed_names(model, classes, World())
    assert torch.equal(spelt, plain) and not torch.allclose(plain, ring, atol=0.01)
    torch.testing.assert_close(described, (plain + ring) / 2, atol=0.01, rtol=0)


@pytest.mark.parametrize(
    ("settings", "images", "ranks", "expected"),
    [
        ({"model.name": "resnet18"}, 5000, 1, (0.8, 32, 3e-3)),
        ({"model.name": "resnet18", "model.frozen": 0}, 5000, 1, (0, 32, 5e-4)),
        ({"model.name": "resnet18", "model.pretrained": False}, 5000, 1, (0, 32, 3e-3)),
        ({"model.name": "resnet18"}, 5000, 8, (0.8, 128, 6e-3)),
        ({"model.name": "resnet18"}, 9_000_000, 64, (0, 4096, 1e-3)),
        ({"model.name": "vit_tiny_patch16_224"}, 5000, 1, (0.8, 32, 1.5e-4)),
        ({"model.name": "mobilevit_xxs"}, 5000, 1, (0.8, 32, 1.5e-4)),
        ({"model.name": "levit_128s"}, 5000, 1, (0.8, 32, 1.5e-4)),
        ({"model.name": "vit_base_patch16_siglip_224"}, 5000, 1, (0.93, 32, 3e-4)),
        ({"model.name": "vit_base_patch16_siglip_224", "model.frozen": 0}, 5000, 1, (0, 32, 2.5e-5)),
        ({"model.name": "vit_base_patch16_siglip_224"}, 100_000, 1, (0.4, 256, 5e-5)),
    ],
)
def test_the_recipe_suits_the_model_the_set_and_the_ranks(settings, images, ranks, expected):
    config = resolve(configure(settings), images, ranks)
    assert (config.model.frozen, config.train.batch_size, config.train.learning_rate) == pytest.approx(
        expected
    )


@pytest.mark.parametrize(("images", "epochs"), [(100, 20), (1500, 6), (5000, 3), (20_000, 2), (20_001, 10)])
def test_the_pooling_takes_fewer_epochs_on_more_images(images, epochs):
    assert resolve(configure({"model.name": "vit_base_patch16_siglip_224"}), images).train.epochs == epochs


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model.name": "densenet121", "data.image_size": 16}, "densenet121 cannot take images of 16 px"),
        ({"train.batch_size": 1}, "cannot train on one image"),
    ],
)
def test_a_model_that_cannot_take_the_batches_is_refused_before_embedding(job, capsys, change, message):
    with pytest.raises(UserError, match=message):
        job.train(change)
    assert "Embedding" not in capsys.readouterr().out


def test_siglip_2_learns_photos_from_the_class_names_alone(shared, tmp_path):
    coco, photos = shared / "coco", tmp_path / "photos"
    photos.mkdir()
    names = {shutil.copy(file, photos) and file.name for file in sorted((coco / "val").iterdir())[:40]}
    header, *rows = (coco / "val.full.csv").read_text().splitlines()
    for name, kept in (("none", []), ("full", [row for row in rows if row.split(",")[0] in names])):
        (tmp_path / f"{name}.csv").write_text("\n".join([header, *kept]))
        shard_csv(photos, tmp_path / f"{name}.csv", tmp_path / name, coco / "classes.txt", bool(kept))
    places = {"data.train": tmp_path / "none", "data.val": tmp_path / "full", "run.dir": tmp_path / "run"}
    assert jobs.train(configure(places))["map"] > 60
