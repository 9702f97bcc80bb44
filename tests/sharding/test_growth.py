"""merge, split, labels and relabel, and the duplicates that they look out for."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from typer.testing import CliRunner

from launcher.cli import app
from sharding import overlay as overlay_module
from sharding.classes import Class, match, unite
from sharding.dataset import Dataset
from sharding.describe import describe, verify
from sharding.errors import UserError
from sharding.importers.csv import shard_csv
from sharding.importers.folders import shard_folders
from sharding.labels import LabelTable, row_blocks
from sharding.masks import mask
from sharding.merge import merge
from sharding.overlay import Layer, overlay
from sharding.relabel import relabel
from sharding.split import hold_out, split


def run(*words):
    result = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.fixture
def make(pictures, file, tmp_path):
    """A data set from a table whose first column names its images. A picture depends only on its name."""

    def shard(name, text, exhaustive=False, classes=None, copies=()):
        images = pictures(*{row.split(",")[0] for row in text.splitlines()[1:]}, folder=f"{name}-images")
        for source, target in copies:
            shutil.copy(pictures(source, folder="originals") / source, images / target)
        shard_csv(
            images, file("l.csv", text), tmp_path / name, classes and file("c.csv", classes), exhaustive
        )
        return tmp_path / name

    return shard


def test_merge_keeps_unasked_labels_unknown_and_settles_conflicts(make, out, known):
    old = make("old", "image,owl,elk\na.jpg,1,0\nb.jpg,0,1\n", exhaustive=True)
    new = make("new", "image,elk,yak\nb.jpg,0,1\na.jpg,1,\n", copies=[("z.jpg", "a.jpg")])
    summary = merge([old, new], out)
    assert known(out) == {
        "a.jpg": {"owl": 1, "elk": -1},
        "b.jpg": {"owl": -1, "yak": 1},
        "new/a.jpg": {"elk": 1},
    }
    assert (summary.conflicts, summary.dropped) == (1, 2)
    verify(Dataset.open(out))
    assert not list(out.rglob("*.tar"))


def test_merged_exhaustive_sets_stay_so_until_they_disagree(make, tmp_path, known):
    sets = [
        make(f"set{n}", f"image,owl,elk\n{row}\n", True)
        for n, row in enumerate(["a.jpg,1,0", "b.jpg,1,1", "a.jpg,1,1"])
    ]
    merge([*sets[:2], sets[0]], tmp_path / "agreed")
    merge(sets, tmp_path / "disputed")
    assert Dataset.open(tmp_path / "agreed").labels.exhaustive
    assert known(tmp_path / "disputed") == {"a.jpg": {"owl": 1}, "b.jpg": {"owl": 1, "elk": 1}}


def test_merge_matches_renumbered_classes_by_name_and_keeps_descriptions(make, out, known):
    old = make("old", "image,label\na.jpg,owl\n", classes="id,name,description\n1,owl,a bird\n2,elk,\n")
    new = make(
        "new", "image,label\nb.jpg,owl\nc.jpg,yak\n", classes="id,name,description\n1,yak,an ox\n3,owl,\n"
    )
    merge([old, new], out)
    assert known(out) == {"a.jpg": {"1": 1}, "b.jpg": {"1": 1}, "c.jpg": {"yak": 1}}
    assert [entry.description for entry in Dataset.open(out).classes] == ["a bird", None, "an ox"]


def test_a_version_1_set_splits_and_merges_back(tmp_path, out, known):
    source = Path(__file__).parents[1] / "released/v1/masked"
    run("split", source, "--val-share", 0.25, "--out-train", tmp_path / "t", "--out-val", tmp_path / "v")
    assert (len(known(tmp_path / "t")), len(known(tmp_path / "v"))) == (18, 6)
    run("merge", tmp_path / "v", tmp_path / "t", "--out", out)
    assert known(out) == known(source)
    verify(Dataset.open(out))
    with pytest.raises(UserError, match="overlap"):
        split(source, tmp_path / "same", tmp_path / "same")


@pytest.mark.parametrize("derive", ["mask", "relabel", "split"])
def test_a_source_that_was_sharded_again_is_noticed_on_opening(make, file, out, tmp_path, derive):
    text = "image,owl,elk\na.jpg,1,0\nb.jpg,0,1\n"
    source = make("source", text)
    if derive == "mask":
        mask(source, out, "single-positive")
    elif derive == "relabel":
        relabel(source, file("more.csv", text), out)
    else:
        split(source, out, tmp_path / "val")
    shutil.rmtree(source)
    make("source", text, copies=[("a.jpg", "b.jpg"), ("b.jpg", "a.jpg")])
    with pytest.raises(UserError, match=r"sharded again|written anew"):
        Dataset.open(out)


def test_duplicates_are_counted_and_listed(make):
    text = "image,owl,elk\na.jpg,1,\nb.jpg,0,\nc.jpg,1,\nd.jpg,,1\ne.jpg,0,0\n"
    location = make("set", text, copies=[("a.jpg", "b.jpg"), ("c.jpg", "d.jpg")])
    facts = describe(Dataset.open(location))
    assert (facts["duplicates"], facts["contradicting_duplicates"]) == (2, 1)
    rows = sorted(row[2:] for row in (location / "duplicates.csv").read_text().splitlines()[1:])
    assert rows == ["a.jpg,1", "b.jpg,1", "c.jpg,0", "d.jpg,0"]


def test_an_image_in_two_class_folders_has_both_classes(pictures, out, known):
    images = pictures("owl/a.jpg", "elk/b.jpg", "yak/c.jpg")
    shutil.copy(images / "owl/a.jpg", images / "elk/copy.jpg")
    shard_folders(images, out)
    assert known(out)["owl/a.jpg"] == known(out)["elk/copy.jpg"] == {"owl": 1, "elk": 1, "yak": -1}
    assert known(out)["elk/b.jpg"] == {"owl": -1, "elk": 1, "yak": -1}


@pytest.mark.parametrize("exhaustive", [False, True])
def test_relabel_withdraws_a_label(make, file, out, known, exhaustive):
    source = make("set", "image,owl,elk\na.jpg,1,0\nb.jpg,0,1\n", exhaustive)
    summary = relabel(
        source, file("new.csv", "image,label,value\na.jpg,owl,unknown\na.jpg,elk,\nb.jpg,owl,?\n"), out
    )
    assert known(out) == {"a.jpg": {"elk": -1}, "b.jpg": {"elk": 1}}
    assert "labels made unknown: 2" in summary.notes


def test_relabel_passes_over_no_new_column(make, file, out, known):
    source, more = make("set", "image,owl,elk\na.jpg,1,0\n"), file("new.csv", "image,owl,yak\na.jpg,0,1e0\n")
    with pytest.raises(UserError, match=r"'yak' is no class.*--classes"):
        relabel(source, more, out)
    relabel(source, more, out, file("new.txt", "yak"))
    assert known(out) == {"a.jpg": {"owl": -1, "elk": -1, "yak": 1}}


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
@pytest.mark.parametrize("exhaustive", [False, True])
def test_labels_writes_what_shard_reads(make, tmp_path, out, known, suffix, exhaustive):
    classes = 'id,name,description\n/m/1,=owl,"a bird, at night"\n007,elk,\n'
    source = make("set", "image,/m/1,007\n=a.jpg,1,0\nb.jpg,,\nc.jpg,,1\n", exhaustive, classes)
    table, listed = tmp_path / f"out.{suffix}", tmp_path / "classes-out.csv"
    run("labels", source, "--out", table, "--classes-out", listed)
    assert suffix == "parquet" or "'=a.jpg,/m/1,1,'=owl\n" in table.read_text()
    shard_csv(tmp_path / "set-images", table, out, listed)
    assert known(out) == known(source)
    assert Dataset.open(out).classes[0].description == "a bird, at night"


@given(st.data(), st.integers(1, 5), st.integers(1, 4))
def test_an_overlay_is_that_of_dense_tables(data, height, width):
    layers, votes = [], np.zeros((3, 2, height, width), bool)
    for _ in range(data.draw(st.integers(1, 3))):
        rows = np.array(data.draw(st.lists(st.integers(0, height - 1), min_size=1, max_size=4)))
        classes = np.array(data.draw(st.lists(st.integers(0, width - 1), min_size=1, unique=True)))
        values = data.draw(arrays(np.int8, (len(rows), len(classes)), elements=st.integers(-1, 1)))
        layer = Layer(
            LabelTable.from_dense(values, data.draw(st.booleans())),
            data.draw(st.integers(0, 2)),
            rows,
            classes,
        )
        for (row, cls), value in np.ndenumerate(layer.labels.dense(np.arange(len(rows)))):
            votes[layer.rank, int(value > 0), rows[row], classes[cls]] |= value != 0
        layers.append(layer)
    expected = np.zeros((height, width), int)
    for against, in_favour in votes[::-1]:
        expected = np.where(against | in_favour, in_favour.astype(int) - against, expected)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(overlay_module, "row_blocks", lambda lengths: row_blocks(lengths, 6))
        settled = overlay(layers, height, width)
    assert np.array_equal(settled.labels.dense(np.arange(height)), expected)
    assert settled.conflicts == votes.any(0).all(0).sum()


def test_too_many_implied_negatives_are_refused_at_once():
    table = LabelTable.from_dense(np.zeros((1000, 1), np.int8), exhaustive=True)
    with pytest.raises(UserError, match="past the limit"):
        overlay([Layer(LabelTable(table.positives, table.negatives, 2_000_000, True))], 1000, 2_000_000)


@given(st.integers(0, 10_000), st.sampled_from([0.1, 0.2, 0.5]))
def test_a_split_has_its_size_keeps_copies_together_and_spreads_rare_classes(seed, share):
    rng, first = np.random.default_rng(seed), np.arange(300)
    first[280:] = rng.integers(280, size=20)
    values = np.zeros((300, 20), np.int8)
    for cls, count in enumerate([1, 1, 2, 2, 2, 2, 3, 3, 4, 5, 6, 8, 10, 20, 30, 50, 80, 100, 150, 200]):
        values[rng.choice(280, count, replace=False), cls] = 1
    held = hold_out(LabelTable.from_dense(values[first]), first, share, seed)
    assert np.array_equal(held, held[first]) and held.sum() == round(300 * share)
    assert values[first][~held].any(0).all() and values[first][held].any(0)[2:].all()


@given(st.permutations(["owl", "elk", "yak", "emu", "cod"]), st.integers(1, 5))
def test_classes_numbered_anew_are_matched_by_name(names, count):
    known = [Class(str(at), name) for at, name in enumerate(sorted(names))]
    other = [Class(str(at), name.title()) for at, name in enumerate(names[:count])]
    assert [known[at].name for at in match(other, known)] == names[:count]
    assert unite(known, other)[0] == known


def test_one_name_that_differs_is_refused_unless_the_id_is_universal():
    same = [Class(str(at), f"thing {at}") for at in range(9)]
    with pytest.raises(UserError, match="9 is 'owl' in one and 'elk' in the other"):
        match([*same, Class("9", "owl")], [*same, Class("9", "elk")])
    with pytest.raises(UserError, match="several classes have that name"):
        match([Class("7", "bat")], [Class("1", "bat"), Class("2", "bat")])
    assert match([Class("/m/01", "Aeroplane")], [Class("/m/01", "Airplane")]).tolist() == [0]
