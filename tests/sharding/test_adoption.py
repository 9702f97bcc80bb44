import gzip
import io
import json
import os
import tarfile

import numpy as np
import pytest

from sharding.dataset import Dataset
from sharding.errors import UserError
from sharding.importers.webdataset import shard_webdataset
from sharding.options import Options, Reading


@pytest.fixture
def tar(tmp_path, pictures):
    """Writes a tar. A member is its bytes, a JSON value, or None for a picture."""

    def write(name, members):
        (tmp_path / "tars").mkdir(exist_ok=True)
        with tarfile.open(tmp_path / "tars" / name, "w") as archive:
            for member, content in members.items():
                if content is None:
                    content = (pictures(member) / member).read_bytes()
                elif not isinstance(content, bytes):
                    content = json.dumps(content).encode()
                header = tarfile.TarInfo(member)
                header.size = len(content)
                archive.addfile(header, io.BytesIO(content))
        return tmp_path / "tars" / name

    return write


@pytest.fixture
def two(tar):
    first = {"a.json": {"labels": ["cat", "dog"]}, "a.mask.png": None, "a.jpg": None, "text.txt": b"no image"}
    tar("00.tar", first | {"b.jpg": None, "b.json": {"labels": {"cat": False, "dog": None}}})
    return tar("01.tar", {"c.png": None, "c.json": {"labels": "dog", "tags": [3]}, "d.jpg": None}).parent


@pytest.mark.parametrize("place", ["folder", "pattern", "http"])
def test_tars_are_read_where_they_lie(two, out, known, http, tmp_path, place):
    shards = {"folder": two, "pattern": two / "{00..01}.tar", "http": f"{http.url}/tars/{{00..01}}.tar"}[
        place
    ]
    shard_webdataset([shards], out)
    assert known(out) == {
        "a.jpg": {"cat": 1, "dog": 1},
        "b.jpg": {"cat": -1},
        "c.png": {"dog": 1},
        "d.jpg": {},
    }
    dataset, ids = Dataset.open(out), np.arange(4)
    assert dataset.read(ids) == [(tmp_path / "images" / name).read_bytes() for name in dataset.names(ids)]
    assert not list(out.rglob("*.tar"))


def test_labels_from_another_field_or_a_table(two, file, known, tmp_path):
    shard_webdataset([two], tmp_path / "field", label_key="tags")
    shard_webdataset([two], tmp_path / "table", file("l.csv", "image,label,value\nd,eel,0\n"))
    nothing = {"a.jpg": {}, "b.jpg": {}, "c.png": {}, "d.jpg": {}}
    assert known(tmp_path / "field") == nothing | {"c.png": {"3": 1}}
    assert known(tmp_path / "table") == nothing | {"d.jpg": {"eel": -1}}


def test_keys_that_repeat_between_tars_and_unreadable_images(tar, out, known):
    tar("x.tar", {"0.jpg": None, "0.json": {"labels": "cat"}, "1.jpg": b"broken", "2.jpg": None})
    folder = tar("y.tar", {"0.jpg": None, "0.json": {"labels": "dog"}}).parent
    with pytest.raises(UserError, match=r"1\.jpg in .*x\.tar: not an image"):
        shard_webdataset([folder], out)
    assert shard_webdataset([folder], out, options=Options(skip_unreadable=True)).unreadable == 1
    assert known(out) == {"x.tar/0.jpg": {"cat": 1}, "x.tar/2.jpg": {}, "y.tar/0.jpg": {"dog": 1}}
    assert len(set(Dataset.open(out).read(np.arange(3)))) == 2


def test_a_tar_cut_between_members_is_refused(two, out):
    with tarfile.open(two / "01.tar") as archive:
        os.truncate(two / "01.tar", archive.getmember("d.jpg").offset)
    with pytest.raises(UserError, match=r"01\.tar is not a whole"):
        shard_webdataset([two], out)


def test_mistakes(two, tar, file, out):
    for shards, message in [
        (f"pipe:cat {two}/00.tar", "never"),
        (two / "02.tar", "does not exist"),
        (file("x.tgz", b""), "Decompress"),
        (tar("bare.tar", {"a.jpg": None}), "--label-key"),
        (tar("vector.tar", {"a.jpg": None, "a.json": {"labels": [0, 1, 0]}}), "not names or ids"),
        (tar("broken.tar", {"a.jpg": None, "a.json": b"{"}), r"a\.json in .*broken\.tar"),
        (
            tar("odd.tar", {"a.jpg": None, "a.json": {"labels": {"cat": -1}}}),
            r"odd\.tar, a\.jpg.*--minus-one",
        ),
    ]:
        with pytest.raises(UserError, match=message):
            shard_webdataset([shards], out)


def test_real_tars(shared, file, out):
    folder = shared / "formats" / "webdataset"
    with pytest.raises(UserError, match="no readable image"):
        shard_webdataset([folder / "mpdata.tar"], out)
    digits = file("digits.tar", gzip.decompress((folder / "sample.tgz").read_bytes()))
    labels, classes = file("l.csv", "image,label,value\n"), file("c.txt", "cat\n")
    assert shard_webdataset([folder / "image1.tar", digits], out, labels, classes).images == 94
    assert len(Dataset.open(out).read(np.arange(94))) == 94


def test_members_are_paired_wherever_they_lie_and_whatever_dots_they_have(tar, out, known):
    images = {"x 1.0.jpg": "cat", "x 1.1.jpg": "dog", "x.jpg": "cat", "x.v2.jpg": "dog", "y.JPG": "dog"}
    notes = {
        f"{name[:-4]}.json": {"labels": [label], "score": float("nan")} for name, label in images.items()
    }
    members = (
        dict.fromkeys([*images, "y.depth.png"])
        | dict(reversed(notes.items()))
        | {"lost.json": {"labels": "cat"}}
    )
    summary = shard_webdataset([tar("a.tar", members)], out)
    assert known(out) == {name: {label: 1} for name, label in images.items()}
    assert {"members left out for having no image: 1", "further images of a sample, left out: 1"} < set(
        summary.notes
    )


def test_an_image_without_its_labels_is_not_taken_for_a_negative(tar, out, known):
    path = tar(
        "a.tar",
        {
            "a.jpg": None,
            "a.json": {"labels": ["cat"]},
            "b.jpg": None,
            "c.jpg": None,
            "c.json": {"labels": []},
        },
    )
    with pytest.raises(UserError, match=r"1 of the 3 images.*b\.jpg.*--unlisted"):
        shard_webdataset([path], out, reading=Reading(exhaustive=True))
    shard_webdataset([path], out, reading=Reading(exhaustive=True, unlisted="skip"))
    assert known(out) == {"a.jpg": {"cat": 1}, "c.jpg": {"cat": -1}}
    assert len(set(Dataset.open(out).read(np.arange(2)))) == 2


@pytest.mark.parametrize("names", [["0", "1"], ["dog", "cat"]])
def test_cls_members(tar, file, out, known, names):
    path = tar(
        "a.tar",
        {"a.cls": b"1\n", "a.jpg": None, "b.jpg": None, "b.cls": b"0 1", "c.jpg": None, "c.cls": b"-1"},
    )
    shard_webdataset([path], out, classes=file("c.txt", "\n".join(names)) if "cat" in names else None)
    assert known(out) == {"a.jpg": {names[1]: 1}, "b.jpg": dict.fromkeys(names, 1), "c.jpg": {}}
