import shutil

import numpy as np
import timm
import torch
from safetensors.torch import load_file, save_file

from dist_train.exposure import extraction
from dist_train.exposure.embeddings import EMBEDDINGS, Embeddings
from dist_train.runtime.world import World
from launcher.drawings import draw_set
from sharding.dataset import Dataset
from sharding.images import decode
from sharding.importers.csv import shard_csv


def embed(job, changes=None, device=None):
    config = job.config(changes)
    return extraction.embed(Dataset.open(config.data.train), config, World(device or torch.device("cpu")))


def test_embeddings_are_the_backbones(job, drawn, device):
    backbone = timm.create_model("test_resnet").eval()
    backbone.load_state_dict(load_file(job.values["exposure.weights"]))
    backbone.reset_classifier(0)
    ids = np.arange(203)
    pixels = torch.tensor(np.stack([decode(data, 32) for data in Dataset.open(drawn.full).read(ids)])) / 255
    mean, std = (torch.tensor(backbone.pretrained_cfg[key]) for key in ("mean", "std"))
    expected = backbone(((pixels - mean) / std).permute(0, 3, 1, 2)).detach()
    expected = torch.nn.functional.normalize(expected - expected.mean(0))

    found = Embeddings(embed(job, device=device), True, torch.device("cpu")).vectors(ids)

    assert (found * expected).sum(1).min() > 0.99


def test_masks_share_embeddings_and_whatever_changes_them_does_not(job, drawn, tmp_path):
    folder = embed(job)
    written = (folder / EMBEDDINGS).stat().st_mtime_ns
    assert embed(job, {"data.train": drawn.full, "data.image_size": 64}) == folder
    assert (folder / EMBEDDINGS).stat().st_mtime_ns == written

    weights, file = load_file(job.values["exposure.weights"]), tmp_path / "weights.safetensors"
    others = [embed(job, {"data.train": drawn.val}), embed(job, {"exposure.image_size": 48})]
    for _ in range(2):  # The same path, with other content.
        weights["bn1.bias"] += 1
        save_file(weights, file)
        others.append(embed(job, {"exposure.weights": file}))
    assert len({folder, *others}) == 5


def test_only_new_images_are_embedded(job, drawn, tmp_path, capsys):
    images = shutil.copytree(drawn.source / "images", tmp_path / "images")
    draw_set(tmp_path / "more", 5, 7)
    for number, file in enumerate(sorted((tmp_path / "more/images").iterdir())):
        file.rename(images / f"00{number}50-new.jpg")
    shard_csv(images, drawn.source / "labels.csv", tmp_path / "grown")
    embed(job)
    capsys.readouterr()
    grown = np.load(embed(job, {"data.train": tmp_path / "grown"}) / EMBEDDINGS)
    assert "Embedding 5 images" in capsys.readouterr().out
    afresh = embed(job, {"data.train": tmp_path / "grown", "exposure.cache_dir": tmp_path / "empty"})
    np.testing.assert_allclose(grown, np.load(afresh / EMBEDDINGS), atol=0.01 * np.abs(grown).max())
