import io
import json
import os
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from sharding import tars
from sharding.dataset import Dataset
from sharding.errors import UserError
from sharding.importers.folders import shard_folders
from sharding.options import Options
from sharding.output import claim


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def interrupt(forty, monkeypatch):
    """Shards until Ctrl-C comes in the fourth shard."""
    write = tars._write_shard

    def stop(folder, plan, number, *rest):
        if number == 3:
            raise KeyboardInterrupt
        return write(folder, plan, number, *rest)

    def run(out):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(tars, "_write_shard", stop)
            forty(out)

    return run


def test_stock_webdataset_reads_the_shards_and_finds_no_labels(pictures, out):
    import webdataset

    names = ["a/x.v1.2.jpg", "b/x.v1.2.jpg", "a/with space.jpg", "a/Füße 猫.jpg", "a/" + "long" * 50 + ".jpg"]
    images = pictures(*names)
    shard_folders(images, out)
    samples = list(webdataset.WebDataset(str(out / "shards/000000.tar"), shardshuffle=False))
    stored = {sample["json"]: sample["jpg"] for sample in samples}
    assert stored == {json.dumps({"name": name}).encode(): (images / name).read_bytes() for name in names}
    assert sorted(Dataset.open(out).names(np.arange(5))) == sorted(names)


def test_folders_sorted_by_class_are_mixed(pictures, out):
    shard_folders(pictures(*(f"{cls}/{number}.jpg" for cls in "abcd" for number in range(25))), out)
    classes = Dataset.open(out).labels.positives.classes
    assert (np.diff(classes) != 0).mean() > 0.6


def test_the_fingerprint_follows_the_images_alone(forty, pictures, tmp_path):
    for name, options in {"a": Options(), "b": Options(shard_mb=0.001), "c": Options(max_side=16)}.items():
        shard_folders(pictures("x/1.jpg", "x/2.jpg", folder="two"), tmp_path / name, options=options)
    a, b, shrunk = (Dataset.open(tmp_path / name) for name in "abc")
    assert a.images_fingerprint == b.images_fingerprint != shrunk.images_fingerprint
    assert Image.open(io.BytesIO(shrunk.read(np.arange(1))[0])).size == (16, 11)


def test_an_interrupted_run_is_no_data_set_and_goes_on_to_the_same_bytes(forty, interrupt, out, tmp_path):
    interrupt(out)
    with pytest.raises(UserError, match="interrupted"):
        Dataset.open(out)
    inode = (out / "shards/000002.tar").stat().st_ino
    assert "interrupted run: 3" in str(forty(out))
    assert (out / "shards/000002.tar").stat().st_ino == inode
    forty(tmp_path / "unbroken")
    assert contents(out) == contents(tmp_path / "unbroken")


@pytest.mark.parametrize("change", ["image", "shard", "options", "fewer images"])
def test_shards_that_are_out_of_date_are_written_again(forty, interrupt, out, tmp_path, change):
    interrupt(out)
    options = {"image": {}, "shard": {}, "options": {"max_side": 16}, "fewer images": {"skip_missing": True}}[
        change
    ]
    if change == "shard":
        os.truncate(out / "shards/000001.tar", 1024)
    for path in sorted(forty.images.iterdir())[2:]:
        if change == "image":
            path.write_bytes((forty.images / "0.jpg").read_bytes())
        elif change == "fewer images":
            path.unlink()
    forty(out, **options)
    forty(tmp_path / "unbroken", **options)
    assert contents(out) == contents(tmp_path / "unbroken")


def test_a_killed_run_goes_on(forty, out, tmp_path):
    code = """
import os, pathlib, sys
from sharding.importers.csv import shard_csv
from sharding.options import Options
replace = pathlib.Path.replace
pathlib.Path.replace = lambda old, new: os.kill(os.getpid(), 9) if "4.tar" in new.name else replace(old, new)
shard_csv(*sys.argv[1:], options=Options(shard_mb=0.015))
"""
    assert subprocess.call([sys.executable, "-c", code, forty.images, tmp_path / "forty.csv", out]) == -9
    assert "interrupted run: 4" in str(forty(out))
    forty(tmp_path / "unbroken")
    assert contents(out) == contents(tmp_path / "unbroken")


def test_an_interrupted_upload_goes_on(forty, interrupt, s3):
    interrupt(f"{s3}/set")
    assert "interrupted run: 3" in str(forty(f"{s3}/set"))
    dataset = Dataset.open(f"{s3}/set")
    assert dataset.folder.children() == ["index", "labels", "manifest.json", "shards"]
    assert dataset.read(np.arange(40)) == forty.originals(dataset, np.arange(40))


def test_an_unreadable_image_stops_the_run_or_is_counted(forty, out, known):
    (forty.images / "7.jpg").write_text("not found")
    with pytest.raises(UserError, match=r"7\.jpg: not an image.*--skip-unreadable"):
        forty(out)
    summary = forty(out, skip_unreadable=True)
    assert (summary.images, summary.unreadable, summary.dropped) == (39, 1, 1)
    assert (out / "unreadable.txt").read_text() == "7.jpg\n"
    assert known(out) == {f"{n}.jpg": {"abc"[n % 3]: 1 if n % 2 else -1} for n in range(40) if n != 7}
    dataset = Dataset.open(out)
    assert dataset.read(np.arange(39)) == forty.originals(dataset, np.arange(39))


def test_nothing_is_overwritten(forty, out, tmp_path):
    forty(out)
    before = contents(tmp_path)
    for place, message in [
        (out, "already holds a data set"),
        (forty.images, "holds other files"),
        (tmp_path / "forty.csv", "is a file"),
        (tmp_path / "forty.csv" / "below", "cannot"),
    ]:
        with pytest.raises(UserError, match=message):
            forty(place)
    assert contents(tmp_path) == before


def test_a_second_writer_is_refused(forty, out):
    with claim(out), pytest.raises(UserError, match="another run is writing"):
        forty(out)
    assert not out.exists()
