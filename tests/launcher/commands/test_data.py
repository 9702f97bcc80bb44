"""Each data command, and each recipe from annotations to mAP."""

import csv
import json
import shutil
import subprocess
import sys
from collections import defaultdict

import pytest
from typer.testing import CliRunner

from dist_train.config.parsing import parse
from dist_train.training.jobs import train
from launcher.cli import app


def run(*words):
    return CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)


def inspect(dataset):
    return json.loads(run("inspect", dataset, "--json", "--verify").stdout)


@pytest.fixture
def truth(drawn):
    """The classes, and those present in each of 48 drawn images."""
    present = defaultdict(list)
    for row in csv.DictReader((drawn.source / "labels.csv").read_text().splitlines()):
        present[row["image"]] += [row["label"]] * (row["value"] == "1")
    images = {name: labels for name, labels in present.items() if labels}
    return (drawn.source / "classes.txt").read_text().splitlines(), dict(list(images.items())[:48])


def download(recipe, folder, source, classes, present):
    """Lay the images out like the real data set, and return the rest of the `shard` command."""
    for name, labels in present.items():
        target = folder / "images" / (labels[0] if recipe == "cifar100" else "train2017")
        target.mkdir(parents=True, exist_ok=True)
        shutil.copy(source / "images" / name, target)
    ids = {name: 3 * sorted(classes).index(name) + 1 for name in classes}
    absent = {name: [c for c in classes if c not in labels][::2] for name, labels in present.items()}
    if recipe == "cifar100":
        text = "label,parent\n" + "".join(f"{name},group {ids[name] % 2}\n" for name in classes)
    elif recipe == "openimages":
        text = "ImageID,Source,LabelName,Confidence\n" + "".join(
            f"{name.rpartition('.')[0]},verification,/m/{ids[label]},{value}\n"
            for value, rows in enumerate([absent, present])
            for name, labels in rows.items()
            for label in labels
        )
    else:
        images, annotations = [], []
        for number, (name, labels) in enumerate(present.items()):
            parts = [{"image_id": number, "category_id": ids[label]} for label in labels]
            annotations += [{"image_id": number, "segments_info": parts}] if "panoptic" in recipe else parts
            federated = {
                "coco_url": f"http://images.example/train2017/{name}",
                "neg_category_ids": [ids[c] for c in absent[name]],
            }
            images.append({"id": number} | (federated if recipe == "lvis" else {"file_name": name}))
        categories = [{"id": ids[name], "name": name} for name in classes]
        text = json.dumps({"images": images, "annotations": annotations, "categories": categories})
    (folder / "annotations").write_text(text)
    command, flag = ("folders", "--parents") if recipe == "cifar100" else (recipe, "--labels")
    return command, "--images", folder / "images", flag, folder / "annotations"


@pytest.mark.parametrize("recipe", ["openimages", "lvis", "coco", "coco-panoptic", "cifar100"])
def test_from_a_download_to_map(recipe, job, drawn, truth, tmp_path):
    classes, present = truth
    for split, order in ("T", classes), ("V", classes[::-1]):
        words = download(recipe, tmp_path / f"download {split}", drawn.source, order, present)
        assert "48 written, 0 missing, 0 unreadable" in run("shard", *words, "--out", tmp_path / split).stdout
    assert inspect(tmp_path / "T")["positives"] == (
        96 if recipe == "cifar100" else sum(map(len, present.values()))
    )
    train(
        parse(
            [
                recipe,
                *job.words({"data.train": tmp_path / "T", "data.val": tmp_path / "V", "train.epochs": 1}),
            ]
        )
    )
    result = json.loads((job.folder / "eval.json").read_text())
    assert result["images"] == 48 and result["classes_scored"] > 2 and 0 < result["map"] <= 100


def test_shard_mask_relabel_adopt_and_inspect(drawn, tmp_path):
    labels = drawn.source / "labels.csv"
    full, masked, mended, adopted = (tmp_path / name for name in "abcd")
    run(
        "shard",
        "csv",
        "--images",
        drawn.source / "images",
        "--labels",
        labels,
        "--exhaustive",
        "--out",
        full,
        "--shard-mb",
        0.2,
    )
    run("mask", full, "--protocol", "per-class", "--per-class", 3, "--out", masked)
    run("relabel", masked, "--labels", labels, "--out", mended)
    tars = sorted(full.glob("shards/*.tar"))
    run("shard", "webdataset", "--shards", *tars, "--label-key", "name", "--out", adopted)
    a, b, c, d = map(inspect, (full, masked, mended, adopted))
    assert a["images"] == 203 and a["positives"] + a["negatives"] == 203 * a["classes"]
    assert b["positives"] == b["negatives"] == 3 * a["classes"]
    assert c["positives"] == a["positives"]
    assert d["shards"] == len(tars) > 1
    assert len({facts["images_fingerprint"] for facts in (a, b, c, d)}) == 1
    assert a["rarest"][0]["name"] in run("inspect", full).stdout


def test_a_mistake_is_one_line_without_a_traceback(drawn, tmp_path):
    words = ["--images", drawn.source / "images", "--labels", tmp_path / "no.csv", "--out", tmp_path / "out"]
    done = subprocess.run(
        [sys.executable, "-m", "launcher", "shard", "csv", *words], capture_output=True, text=True
    )
    assert done.returncode == 2
    assert (
        done.stderr == f"error: cannot read {tmp_path}/no.csv: No such file or directory. Check the path.\n"
    )
