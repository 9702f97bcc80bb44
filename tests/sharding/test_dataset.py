import json
import pickle
import shutil
import subprocess
import sys

import numpy as np
import pytest

from sharding.dataset import Dataset
from sharding.describe import verify
from sharding.errors import UserError
from sharding.masks import mask


@pytest.fixture
def dataset(forty, out):
    forty(out)
    return Dataset.open(out)


def test_images_come_back_unchanged_in_the_order_asked(dataset, forty):
    assert len(dataset.manifest.images.shards) > 4
    for ids in np.arange(40), np.array([39, 3, 4, 3, 0, 20, 21]), np.array([], int):
        assert dataset.read(ids) == forty.originals(dataset, ids)
    assert dataset.mean_image_bytes == np.mean([path.stat().st_size for path in forty.images.iterdir()])
    with pytest.raises(IndexError):
        dataset.read(np.array([-1]))


def test_it_pickles_by_location(dataset):
    assert len(pickled := pickle.dumps(dataset)) < 600
    assert pickle.loads(pickled).read(np.arange(3)) == dataset.read(np.arange(3))


def test_reading_needs_no_polars_pillow_or_torch(dataset):
    code = """
import sys
sys.modules.update(polars=None, PIL=None, torch=None, fsspec=None, msgspec=None)
from sharding.dataset import Dataset
print(len(Dataset.open(sys.argv[1]).read([0, 1])))
"""
    assert subprocess.check_output([sys.executable, "-c", code, dataset.location], text=True) == "2\n"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.unlink(), "is missing"),
        (lambda path: path.write_bytes(path.read_bytes()[:2048]), "has 2,048 bytes"),
        (lambda path: path.write_bytes(path.read_bytes().replace(b"JFIF", b"JFIG")), "has changed"),
    ],
)
def test_a_damaged_shard_is_named(dataset, out, damage, message):
    damage(out / "shards/000002.tar")
    for action in lambda: dataset.read(np.arange(40)), lambda: verify(dataset):
        with pytest.raises(UserError, match=f"000002.tar {message}"):
            action()


def test_a_changed_table_is_found_at_start_up(dataset, out):
    table = out / "labels/positive_classes.npy"
    table.write_bytes(table.read_bytes()[:-1] + b"\x01")
    with pytest.raises(UserError, match=r"positive_classes\.npy differs"):
        Dataset.open(out).check_shards()


def test_what_is_not_a_data_set_of_ours_is_refused(dataset, out, tmp_path):
    manifest = out / "manifest.json"
    newer = json.dumps(json.loads(manifest.read_text()) | {"version": 3})
    for content, message in (newer, "Upgrade"), (newer[:50], "damaged"), ("[]", "damaged"):
        manifest.write_text(content)
        with pytest.raises(UserError, match=message):
            Dataset.open(out)
    with pytest.raises(UserError, match="is not a data set"):
        Dataset.open(tmp_path)


def test_a_mask_shares_the_images_and_moves_with_its_source(forty, tmp_path):
    forty(tmp_path / "a/full")
    mask(tmp_path / "a/full", tmp_path / "a/half", "random", keep=0.5)
    mask(tmp_path / "a/half", tmp_path / "a/deep/less", "single-positive")
    shutil.rmtree(tmp_path / "a/half")
    (tmp_path / "a").rename(tmp_path / "b")
    full, less = Dataset.open(tmp_path / "b/full"), Dataset.open(tmp_path / "b/deep/less")
    assert {path.name for path in (tmp_path / "b/deep/less").iterdir()} == {"labels", "manifest.json"}
    assert less.read(np.arange(40)) == full.read(np.arange(40))
    assert less.images_fingerprint == full.images_fingerprint
    assert less.labels_fingerprint != full.labels_fingerprint
    shutil.rmtree(tmp_path / "b/full")
    with pytest.raises(UserError, match="needs its source"):
        Dataset.open(less.location)
