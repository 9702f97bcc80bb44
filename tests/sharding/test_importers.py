import csv
import io
import json
import tarfile

import numpy as np
import pytest
from PIL import Image

from sharding.classes import match
from sharding.dataset import Dataset
from sharding.errors import UserError
from sharding.importers.coco import read_coco, shard_coco
from sharding.importers.folders import shard_folders
from sharding.importers.openimages import Extras, read_openimages, shard_openimages
from sharding.options import Options

HEADER = "ImageID,Source,LabelName,Confidence\n"


def by_name(found):
    values = found.labels.dense(np.arange(len(found.names)))
    return {
        name: {found.classes[at].id: row[at] for at in np.flatnonzero(row)}
        for name, row in zip(found.names, values, strict=True)
    }


def test_openimages_keeps_what_is_verified_and_counts_the_rest(pictures, file, out, known):
    rows = """0001e59500000000,verification,/m/a,1.0
0001e59500000000,crowdsource-verification,/m/a,0
0001e59500000000,crowdsource-verification,/m/b,0.0
0001e59500000000,machine,/m/c,1.0
0002,verification,/m/a,1
0002,verification,/m/a,0
0002,verification,/m/c,1
0002,verification,/m/b,0.5
0002,verification,/m/rare,1
gone,verification,/m/a,1
gone,verification,/m/b,1
"""
    extras = Extras(
        file("ids.txt", "/m/a\n/m/b\n/m/c\n"), file("names.csv", '/m/a,Bat\n/m/b,Bat\n/m/c,"A, b"\n')
    )
    images = pictures("train_0/0001e59500000000.jpg", "0002.jpg", "of-another-split.jpg")
    summary = shard_openimages(images, file("l.csv", HEADER + rows), out, extras)
    assert known(out) == {"train_0/0001e59500000000.jpg": {"/m/a": 1, "/m/b": -1}, "0002.jpg": {"/m/c": 1}}
    assert [entry.name for entry in Dataset.open(out).classes] == ["Bat", "Bat", "A, b"]
    assert (summary.images, summary.missing, summary.dropped, summary.conflicts) == (2, 1, 8, 2)
    assert summary.positives + summary.negatives + summary.dropped == len(rows.splitlines())


def test_the_hierarchy_implies_along_subcategories_only(file):
    def node(name, *children, **parts):
        return {"LabelName": name, "Subcategory": list(children), **parts}

    dog = node("dog", node("pug"), Part=[node("tail")])
    tree = file("tree.json", json.dumps(node("root", node("animal", dog, node("cat")), node("pet", dog))))
    rows = "a,,pug,1\nb,,animal,0\nc,,tail,1\nd,,animal,0\nd,,pug,1\n"
    extras = Extras(file("ids.txt", "root\nanimal\npet\ndog\ncat\ntail\n"), hierarchy=tree)
    found = read_openimages(file("l.csv", HEADER + rows), [f"{name}.jpg" for name in "abcd"], extras)
    assert by_name(found) == {
        "a.jpg": {"dog": 1, "animal": 1, "pet": 1},
        "b.jpg": {"animal": -1, "dog": -1, "cat": -1},
        "c.jpg": {"tail": 1},
        "d.jpg": {"animal": -1, "cat": -1, "pet": 1},
    }
    assert found.summary.conflicts == 2


def test_rotation_is_counter_clockwise(pictures, file, out):
    images = pictures("a.jpg", "b.jpg")
    bright_right = np.tile(np.repeat(np.array([0, 255], np.uint8), 16), (16, 1))
    Image.fromarray(bright_right).save(images / "a.jpg")
    extras = Extras(rotations=file("list.csv", 'ImageID,Title,Rotation\na,"x,\ny",90.0\nb,,\nc,,180\n'))
    shard_openimages(images, file("l.csv", HEADER + "a,,/m/a,1\nb,,/m/a,1\n"), out, extras)
    dataset = Dataset.open(out)
    stored = dict(zip(dataset.names(np.arange(2)), dataset.read(np.arange(2)), strict=True))
    turned = np.asarray(Image.open(io.BytesIO(stored["a.jpg"])))
    assert turned.shape == (32, 16, 3) and turned[:12].min() > 240 and turned[20:].max() < 15
    assert stored["b.jpg"] == (images / "b.jpg").read_bytes()


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("a,verification,/m/a,1\na,verification,/m/", "line 3 needs .* cut short"),
        ("a,machine,/m/a,0.9\n", "human-verified"),
        ("z,verification,/m/a,1\n", "same split"),
        ("a,verification,/m/a,1\nb,verification,/m/a,1\n", "line 3: several files"),
    ],
)
def test_openimages_mistakes(file, rows, message):
    with pytest.raises(UserError, match=message):
        read_openimages(file("l.csv", HEADER + rows), ["a.jpg", "x/b.jpg", "y/b.jpg"], Extras())


@pytest.mark.parametrize(
    "name", ["oidv7-val-annotations-human-imagelabels", "v3-annotations-human", "v3-test-annotations-bbox"]
)
def test_real_openimages_rows(shared, name):
    path = shared / "formats" / "openimages" / f"{name}.quoted.csv"
    expected = {}
    for row in csv.DictReader(path.read_text().splitlines()):
        expected.setdefault(row["ImageID"] + ".jpg", {})[row["LabelName"]] = 2 * float(row["Confidence"]) - 1
    assert by_name(read_openimages(path, list(expected), Extras())) == expected


def test_the_real_hierarchy(shared, file):
    folder = shared / "formats" / "openimages"
    extras = Extras(
        folder / "class-descriptions-boxable.csv", hierarchy=folder / "bbox_labels_600_hierarchy.json"
    )
    found = read_openimages(file("l.csv", HEADER + "a,verification,/m/0bt9lr,1\n"), ["a.jpg"], extras)
    assert {found.classes[at].name for at in found.labels.positives.classes} == {
        "Dog",
        "Carnivore",
        "Mammal",
        "Animal",
    }


def lvis(**changes):
    def image(number, folder, negatives, partly=()):
        url = f"http://images.example/{folder}/{number}.jpg"
        return {
            "id": number,
            "coco_url": url,
            "neg_category_ids": negatives,
            "not_exhaustive_category_ids": partly,
        }

    return json.dumps(
        {
            "images": [image(1, "train2017", [9], [5]), image(2, "val2017", [5, 7]), image(3, "val2017", [])],
            "categories": [
                {"id": n, "name": f"thing {n}", "frequency": f} for n, f in zip((9, 5, 7), "rcf", strict=True)
            ],
            "annotations": [{"image_id": i, "category_id": c} for i, c in [(1, 5), (1, 5), (2, 7)]],
        }
        | changes
    )


def test_lvis_v1_finds_images_in_both_folders(pictures, file, out, known):
    images = pictures("train2017/1.jpg", "val2017/2.jpg", "val2017/3.jpg", "train2017/4.jpg")
    summary = shard_coco(images, file("l.json", "\ufeff" + lvis()), out, "lvis")
    assert known(out) == {
        "train2017/1.jpg": {"5": 1, "9": -1},
        "val2017/2.jpg": {"5": -1, "7": 1},
        "val2017/3.jpg": {},
    }
    assert [entry.frequency for entry in Dataset.open(out).classes] == ["r", "c", "f"]
    assert summary.conflicts == 1


def test_missing_lvis_images_are_an_error_with_a_count(file):
    path, files = file("l.json", lvis()), ["2.jpg", "3.jpg", "other/1.jpg"]
    with pytest.raises(UserError, match=r"1 of 3 images are missing, such as train2017/1\.jpg"):
        read_coco(path, "lvis", files)
    found = read_coco(path, "lvis", files, file("some.txt", "thing 7\n9\n"), Options(skip_missing=True))
    assert by_name(found) == {"2.jpg": {"7": 1}, "3.jpg": {}}
    assert (found.summary.missing, found.summary.dropped) == (1, 3)


@pytest.mark.parametrize(
    ("text", "flavour", "message"),
    [
        (lvis(), "coco", "Use `shard lvis`"),
        (lvis(images=[{"id": 1}]), "lvis", "Use `shard coco`"),
        (lvis(), "coco-panoptic", "segments_info"),
        (lvis()[:-9], "lvis", "truncated"),
        (lvis(annotations=[{"image_id": 1, "category_id": 6}]), "lvis", "category id 6, which is not listed"),
        (lvis(annotations=[{"image_id": 1}]), "lvis", r"annotations\[0\]"),
        (lvis(categories=[{"id": 1, "name": "x"}] * 2), "lvis", "id 1 is listed twice"),
    ],
    ids=range(7),
)
def test_json_mistakes(file, text, flavour, message):
    with pytest.raises(UserError, match=rf"l\.json.*{message}"):
        read_coco(file("l.json", text), flavour, ["1.jpg", "2.jpg", "3.jpg"])


@pytest.mark.parametrize(
    ("name", "flavour", "classes"),
    [
        ("lvis/lvis_val_100", "lvis", 1230),
        ("coco/instances_val2014_100", "coco", 80),
        ("coco/panoptic_examples", "coco-panoptic", 133),
    ],
)
def test_real_json_agrees_with_a_literal_reading(shared, name, flavour, classes):
    path = shared / "formats" / f"{name}.json"
    content = json.loads(path.read_text())
    every = [category["id"] for category in content["categories"]]
    expected = {i["id"]: {str(c): -1 for c in i.get("neg_category_ids", every)} for i in content["images"]}
    for annotation in content["annotations"]:
        for part in annotation.get("segments_info", [annotation]):
            expected[annotation["image_id"]][str(part["category_id"])] = 1
    found = read_coco(path, flavour, [image["file_name"] for image in content["images"]])
    assert len(found.classes) == classes
    assert by_name(found) == {image["file_name"]: expected[image["id"]] for image in content["images"]}


def test_the_two_releases_of_lvis_are_not_mixed(shared, file):
    folder = shared / "formats" / "lvis"
    old, new = (
        json.loads((folder / f"{name}.json").read_text())
        for name in ("lvis_val_100", "lvis_v1_train_cat_info")
    )
    files = ["1.jpg", "2.jpg", "3.jpg"]
    lists = [
        read_coco(file("l.json", lvis(categories=c)), "lvis", files).classes for c in (old["categories"], new)
    ]
    with pytest.raises(UserError, match="same ids for different things"):
        match(*lists)


def test_folders_with_parents(pictures, file, out, known):
    images = pictures("oak/1.png", "oak/old/1.png", "rock/1.png")
    with pytest.raises(UserError, match="does not list the folder 'rock'"):
        shard_folders(images, out, file("p.csv", "label,parent\noak,tree\nRock,\n"))
    shard_folders(images, out, file("p.csv", "label,parent\noak,tree\ntree,plant\nrock,\n"))
    oak = {"oak": 1, "tree": 1, "plant": 1, "rock": -1}
    assert known(out) == {
        "oak/1.png": oak,
        "oak/old/1.png": oak,
        "rock/1.png": {c: -v for c, v in oak.items()},
    }


@pytest.mark.parametrize(
    ("row", "message"), [("dog,Animal", "both 'Animal' and 'animal'"), ("dog,animal,pet", "line 3 has more")]
)
def test_a_slip_in_the_parents_makes_no_false_negative(pictures, file, out, row, message):
    parents = file("parents.csv", f"label,parent\ncat,animal\n{row}\n")
    with pytest.raises(UserError, match=message):
        shard_folders(pictures("cat/a.jpg", "dog/b.jpg"), out, parents)


def test_an_image_outside_the_class_folders_is_refused(pictures, out):
    with pytest.raises(UserError, match=r"loose\.jpg is in no class's folder"):
        shard_folders(pictures("oak/1.png", "loose.jpg"), out)


def test_real_cifar(shared, tmp_path, out):
    with tarfile.open(shared / "cifar100.tar.gz") as tar:
        tar.extractall(tmp_path, (m for m in tar if "cifar100/train/" not in m.name), filter="data")
    summary = shard_folders(tmp_path / "cifar100/test", out, tmp_path / "cifar100/superclasses.csv")
    assert (summary.images, summary.classes, summary.positives) == (2000, 120, 4000)
