"""Pascal VOC, Label Studio and CVAT."""

import json

import pytest
from typer.testing import CliRunner

from launcher.cli import app
from sharding.errors import UserError


@pytest.fixture
def shard(pictures, out, known):
    def run(kind, labels, *flags):
        words = [
            "shard",
            kind,
            "--images",
            pictures("a.jpg", "b b.jpg", "c.jpg"),
            "--labels",
            labels,
            "--out",
            out,
            *flags,
        ]
        result = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return known(out)

    return run


def test_voc_lists(shard, file, tmp_path):
    file("owl_val.txt", "a  1\r\nb b -1\r\n"), file("sea_cow_val.txt", "a  0\nb b  1\n")
    file("owl_trainval.txt", "c 1\n"), file("val.txt", "a\nb b\n")
    with pytest.raises(UserError, match=r"\['trainval', 'val'\]. Pick one with --split"):
        shard("voc", tmp_path)
    assert shard("voc", tmp_path, "--split", "val") == {
        "a.jpg": {"owl": 1},
        "b b.jpg": {"owl": -1, "sea_cow": 1},
    }


def test_voc_objects(shard, file, tmp_path):
    one = "<object><name>{}</name><difficult>{}</difficult><part><name>foot</name></part></object>".format
    file("a.xml", f"<annotation>{one('owl', 1)}{one('owl', 0)}{one('elk', 1)}</annotation>")
    file("c.xml", "<annotation/>")
    assert shard("voc", tmp_path) == {"a.jpg": {"owl": 1}, "c.jpg": {"owl": -1, "elk": -1}}


CVAT = """<?xml version="1.0" encoding="utf-8"?><annotations><meta><task><labels>
<label><name>owl</name></label><label><name>elk</name></label><label><name>R&amp;D</name></label>
</labels></task></meta>
<image name="a.jpg"><tag label="owl"/><box label="elk"/><box label="elk"/></image>
<image name="b b.jpg"><polygon label="elk"/></image><image name="c.jpg"/></annotations>"""


def test_cvat(shard, file):
    with pytest.raises(UserError, match=r"such as c\.jpg.*--unlisted"):
        shard("cvat", file("l.xml", CVAT), "--exhaustive")
    assert shard("cvat", file("l.xml", CVAT), "--exhaustive", "--unlisted", "unknown") == {
        "a.jpg": {"owl": 1, "elk": 1, "R&D": -1},
        "b b.jpg": {"owl": -1, "elk": 1, "R&D": -1},
        "c.jpg": {},
    }


@pytest.mark.parametrize(
    ("kind", "text", "message"),
    [
        ("cvat", '<!DOCTYPE a [<!ENTITY x "y">]><annotations>&x;</annotations>', "entities"),
        ("cvat", CVAT[:-30], "line 5"),
        ("cvat", "<annotations><track/></annotations>", "video"),
        ("label-studio", "[" * 100_000, "Label Studio"),
        ("label-studio", '[{"data": {"text": "hello"}}]', "task 1 names 0 image files"),
        ("label-studio", '[{"image": "a.jpg", "choice": "owl", "site": "north"}]', "--label-key"),
    ],
    ids=range(6),
)
def test_other_files_are_refused(shard, file, kind, text, message):
    with pytest.raises(UserError, match=message):
        shard(kind, file("labels", text))


def answer(*choices, **more):
    return {"result": [{"from_name": "animals", "value": {"choices": list(choices)}}], **more}


def test_label_studio(shard, file):
    question = {
        "result": [
            {"from_name": "wet", "value": {"choices": ["Yes"]}},
            {"value": {"rectanglelabels": ["elk"]}},
        ]
    }
    tasks = [
        {
            "data": {"image": "/data/upload/3/0a1b2c3d-a.jpg"},
            "annotations": [answer("owl", "elk"), answer("owl")],
        },
        {"data": {"url": "/data/local-files/?d=images/b%20b.jpg"}, "annotations": [question]},
        {
            "data": {"image": "c.jpg"},
            "annotations": [answer(was_cancelled=True)],
            "predictions": [answer("yak")],
        },
    ]
    assert shard("label-studio", file("l.json", json.dumps(tasks)), "--exhaustive", "--unlisted", "skip") == {
        "a.jpg": {"owl": 1, "wet": -1},
        "b b.jpg": {"owl": -1, "elk": 1, "wet": 1},
    }


def test_label_studio_minimal(shard, file):
    tasks = [
        {
            "id": 1,
            "image": "s3://bucket/photos/a.jpg",
            "choice": {"choices": ["owl", "elk"]},
            "annotator": "me",
        },
        {"id": 2, "image": "s3://bucket/photos/c.jpg", "choice": "owl", "created_at": "2024"},
    ]
    expected = {"a.jpg": {"owl": 1, "elk": 1}, "b b.jpg": {}, "c.jpg": {"owl": 1}}
    assert shard("label-studio", file("l.json", json.dumps(tasks))) == expected
