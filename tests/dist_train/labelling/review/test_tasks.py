"""The tools' exports are simulated here, from the tasks that we write."""

import io
import json
from xml.etree import ElementTree
from zipfile import ZipFile

import polars as pl
import pytest
from PIL import Image

from dist_train.labelling.review import cvat_tasks, label_studio_tasks
from sharding.errors import UserError


@pytest.fixture
def tasks(command, odd, tmp_path):
    def write(tool, file=odd.audit):
        command("tasks", file, "--data", odd.data, "--tool", tool, "--out", tmp_path / tool)
        return tmp_path / tool

    return write


@pytest.fixture
def values(command, odd, sheets, tmp_path):
    """The audit's values once an export is put into it. Nothing else may have changed."""

    def fill(export):
        command("answers", odd.audit, "--export", export, "--out", tmp_path / "filled.csv", "--overwrite")
        rows = sheets.read(tmp_path / "filled.csv")
        assert [row | {"value": ""} for row in rows] == sheets.read(odd.audit)
        return [row["value"] for row in rows]

    return fill


def chose(word, **more):
    return {"result": [{"from_name": "answer", "value": {"choices": [word]}}], **more}


def exported(folder, *annotations):
    tasks = [task for file in sorted(folder.glob("tasks-*.json")) for task in json.loads(file.read_text())]
    done = [task | {"annotations": own} for task, own in zip(tasks, annotations, strict=False)]
    (folder / "export.json").write_text(json.dumps(done))
    return folder / "export.json"


def test_label_studio(tasks, odd, relabelled, values, monkeypatch):
    monkeypatch.setattr(label_studio_tasks, "FILE_BYTES", 1)
    folder = tasks("label-studio")
    assert len(list(folder.glob("tasks-*.json"))) == 4
    disputed = [chose("Yes"), chose("No")]
    cancelled = chose("Yes", was_cancelled=True)
    export = exported(
        folder, [chose("Yes"), chose("Cannot tell")], [chose("No"), cancelled], disputed, disputed
    )
    assert "0.8765" not in export.read_text()
    assert relabelled(export) == {odd.pairs[1]: 1, odd.pairs[0]: -1}
    assert values(export) == ["0", "1", "", "", "0"]

    minimal = [task["data"] | {"answer": "No"} for task in json.loads(export.read_text())[1:]]
    export.write_text(json.dumps(minimal))
    assert values(export) == ["0", "", "0", "0", "0"]


def test_cvat(tasks, odd, relabelled, values):
    folder = tasks("cvat")
    labels = json.loads((folder / "labels.json").read_text())
    assert [label["name"] for label in labels] == [odd.markup, "=1+1", "owl"]
    tree = ElementTree.parse(folder / "annotations.xml")
    frames = tree.findall("image")
    with ZipFile(folder / "images.zip") as archive:
        sizes = [
            (name, *map(str, Image.open(io.BytesIO(archive.read(name))).size)) for name in archive.namelist()
        ]
    assert sorted(sizes) == [(frame.get("name"), frame.get("width"), frame.get("height")) for frame in frames]
    with pytest.raises(UserError, match="once there are answers"):
        relabelled(folder / "annotations.xml")

    for frame, word in zip(frames, ["yes", "no"], strict=False):
        frame.find("tag/attribute[@name='answer']").text = word
    frames[2].remove(frames[2][0])
    ElementTree.SubElement(frames[3], "tag", label="owl")
    with ZipFile(export := folder / "export.zip", "w") as archive:
        archive.writestr("annotations.xml", ElementTree.tostring(tree.getroot()))
    assert relabelled(export) == {odd.pairs[1]: 1, odd.pairs[0]: -1}
    assert values(export) == ["0", "1", "", "", "0"]


def test_cvat_labels_are_short_and_distinct():
    names = cvat_tasks._label_names({0: "crane", 1: "crane", 2: "x" * 70, 3: "x" * 71, 4: "a\x01b"})
    assert list(names.values()) == ["crane", "crane (2)", "x" * 64, "x" * 56 + " (2)", "a b"]


def test_parquet_keeps_its_types_and_earlier_answers(tasks, command, tmp_path):
    frame = pl.DataFrame({"image": ["known.png", "=2+2.png"], "label": "=1+1", "probability": [1 / 3, 1e-9]})
    frame = frame.with_columns(value=pl.Series([0, None], dtype=pl.Int8))
    frame.write_parquet(file := tmp_path / "audit.parquet")
    export = exported(tasks("label-studio", file), [chose("Yes")])
    command("answers", file, "--export", export, "--out", tmp_path / "filled.parquet")
    filled = pl.read_parquet(tmp_path / "filled.parquet")
    assert filled.schema == frame.schema
    assert filled.equals(frame.with_columns(pl.col("value").fill_null(1)))


def test_other_projects_add_what_they_state_and_withdraw_nothing(relabelled, values, tmp_path):
    def owl(word):
        return {"result": [{"from_name": "owl", "value": {"choices": [word]}}]}

    studio = [
        {"data": {"image": "/data/upload/1/0a1b2c3d-known.png"}, "annotations": [owl("Yes"), owl("No")]},
        {"data": {"image": "turned.jpg"}, "annotations": [owl("No")]},
    ]
    (export := tmp_path / "project.json").write_text(json.dumps(studio))
    assert relabelled(export) == {("turned.jpg", "owl"): -1}
    cvat = '<annotations><image name="known.png"><tag label="=1+1"/></image></annotations>'
    (export := tmp_path / "annotations.xml").write_text(cvat)
    assert relabelled(export) == {("known.png", "=1+1"): 1}
    with pytest.raises(UserError, match="has no checks from"):  # Positives alone would bias an audit.
        values(export)


def test_mistakes_are_named(tasks, command, odd, values, tmp_path):
    export = exported(tasks("label-studio"), [chose("Yes")])
    with pytest.raises(UserError, match="exists already"):
        tasks("label-studio")
    with pytest.raises(UserError, match="not a table"):
        command("relabel", odd.data, "--labels", export, "--blank", "absent", "--out", tmp_path / "out")
    other = odd.write(tmp_path / "other.csv", [odd.header, odd.rows[0]])
    with pytest.raises(UserError, match="task 1 asks about '007'"):
        command("answers", other, "--export", export, "--out", tmp_path / "out.csv")
    with pytest.raises(UserError, match="no answer of yes or no"):
        values(exported(export.parent, [chose("Cannot tell")]))
    with pytest.raises(UserError, match=r"no archive with a readable annotations\.xml"):
        values(tasks("cvat") / "images.zip")
    annotations = tmp_path / "cvat/annotations.xml"
    annotations.write_text(annotations.read_text().replace('"007"]', '"007"]y'))
    with pytest.raises(UserError, match=r"check-00000\.jpg.*has been edited"):
        values(annotations)
