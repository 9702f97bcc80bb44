"""`shard csv` and `relabel` on tables as people save them."""

import unicodedata

import polars as pl
import pytest

from sharding.dataset import Dataset
from sharding.errors import UserError
from sharding.importers.class_list import read_classes
from sharding.importers.csv import shard_csv
from sharding.options import Options, Reading
from sharding.relabel import relabel

HEADER = "image,label,value\n"
CLEAN = HEADER + "a.jpg,cat,1\na.jpg,dog,0\nsub/é.jpg,dog,1\n"
WIDE = "image,cat,dog\na.jpg,1,0\nsub/é.jpg,,1\nb.jpg,,\n"
EXPECTED = {"a.jpg": {"cat": 1, "dog": -1}, "sub/é.jpg": {"dog": 1}, "b.jpg": {}}

SAVED = {
    "clean": CLEAN,
    "byte-order mark": "\ufeff" + CLEAN,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.rstrip(),
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "spaces": CLEAN.replace(",", " , "),
    "quotes": "".join('"' + line.replace(",", '","') + '"\n' for line in CLEAN.splitlines()),
    "other case and order": "Value,IMAGE,note,Label\n1,a.jpg,,cat\n0,a.jpg,x,dog\n1,sub/é.jpg,,dog\n",
    "empty rows": CLEAN.replace("\n", "\n\n,,\n"),
    "separator at the end": CLEAN.replace("1\n", "1,\n"),
    "title": 'Image, by "our team\n\n' + CLEAN,
    "words": CLEAN.replace(",1", ",TRUE").replace(",0", ",FALSE"),
    "decimals": CLEAN.replace(",", ";").replace(";1", ";1,0").replace(";0", ";0.0"),
    "repeated row": CLEAN + "a.jpg,cat,1\n",
    "blank value": CLEAN + "b.jpg,cat,\n",
    "Windows paths": CLEAN.replace("sub/", ".\\sub\\"),
    "no suffixes": CLEAN.replace(".jpg", ""),
    "accents apart": unicodedata.normalize("NFD", CLEAN),
    "wide": WIDE,
    "wide from R": '"","image","cat","dog"\n"1","a.jpg",TRUE,FALSE\n"2","sub/é.jpg",NA,TRUE\n',
    "nan from NumPy": CLEAN + "b.jpg,cat,nan\n",
    "wide from pandas": ",image,cat,dog\n0,a.jpg,1.0,0.0\n1,sub/é.jpg,,1.0\n",
}


@pytest.fixture
def shard(pictures, file, out):
    images = pictures(*EXPECTED)
    return lambda text, **options: shard_csv(images, file("labels.csv", text), out, **options)


@pytest.mark.parametrize("form", SAVED)
def test_every_form_gives_the_clean_result(shard, out, known, form):
    shard(SAVED[form])
    assert known(out) == EXPECTED


@pytest.mark.parametrize("text", [CLEAN, WIDE])
@pytest.mark.parametrize("kind", [pl.Int8, pl.Float32, pl.Boolean])
def test_parquet(pictures, tmp_path, out, known, text, kind):
    frame = pl.read_csv(text.encode()).with_columns(pl.col(pl.Int64).cast(kind))
    frame.with_columns(pl.col(pl.Float32).fill_null(float("nan"))).write_parquet(tmp_path / "l.parquet")
    shard_csv(pictures(*EXPECTED), tmp_path / "l.parquet", out)
    assert known(out) == EXPECTED


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN + "c.jpg,cat,1\n", r"line 5: there is no image 'c.jpg'.*1 missing.*--skip-missing"),
        (WIDE + "c.jpg,,\n", r"line 5: there is no image 'c.jpg'"),
        ("title\n\n" + CLEAN + "\nb.jpg,cats,1\n", r"line 8: unknown class 'cats'. Did you mean 'cat'"),
        (CLEAN + "a.jpg,dog,1\n", r"line 5: 'dog' for a.jpg contradicts .*line 3"),
        (CLEAN + "b.jpg,dog,-1\n", r"line 5: .*--minus-one unknown"),
        (CLEAN + "b.jpg,dog,0.7\n", r"line 5: 'dog' has the value '0.7'"),
        (CLEAN + ",dog,1\n", r"line 5 names no image"),
        (CLEAN + "b.jpg,,1\n", r"line 5 has a value but no label"),
        (CLEAN + "b.jpg,dog,1,0\n", r"line 5 has more cells"),
        (CLEAN + 'b.jpg,"dog,1\nb.jpg,cat,1\n', r"quote"),
        ("image,value\na.jpg,1\n", r"none of labels"),
        ("image,label,value,Value\n", r"more than one column named value"),
        ("image,cat,cat\n", r"more than one column named cat"),
        ("", r"no header"),
        (CLEAN.encode("utf-16"), r"UTF-8"),
        (CLEAN.encode("latin-1"), r"UTF-8"),
    ],
)
def test_a_mistake_names_the_file_the_line_and_the_remedy(shard, file, out, text, message):
    with pytest.raises(UserError, match=rf"labels\.csv.*{message}"):
        shard(text, classes=file("classes.txt", "cat\ndog\n"))
    assert not out.exists()


@pytest.mark.parametrize(("meaning", "expected"), [("absent", {"cat": -1}), ("unknown", {"dog": -1})])
def test_minus_one_means_what_the_user_says(shard, out, known, meaning, expected):
    shard(HEADER + "a.jpg,cat,-1\na.jpg,dog,0\n", reading=Reading(minus_one=meaning))
    assert known(out)["a.jpg"] == expected


def test_exhaustive_labels_and_the_order_of_a_class_list(shard, file, out, known):
    summary = shard(
        CLEAN + "b.jpg,,\n", classes=file("classes.txt", "\ufeffdog\r\n\r\nfish, big\r\ncat"), exhaustive=True
    )
    assert [entry.id for entry in Dataset.open(out).classes] == ["dog", "fish, big", "cat"]
    assert known(out)["a.jpg"] == {"cat": 1, "dog": -1, "fish, big": -1}
    assert (summary.positives, summary.negatives) == (2, 7)


def test_missing_images_can_be_counted(shard, out, known):
    summary = shard(CLEAN + "c.jpg,cat,1\nc.jpg,dog,1\n", options=Options(skip_missing=True))
    assert (summary.missing, summary.dropped, known(out)) == (1, 2, EXPECTED)


def test_what_could_mean_two_things_is_refused(shard, pictures, file):
    with pytest.raises(UserError, match="both 'Cat' and 'cat'"):
        shard(CLEAN + "b.jpg,Cat,1\n")
    with pytest.raises(UserError, match=r"several classes are named 'cat'\. Use an id: 1, 2"):
        shard(CLEAN, classes=file("classes.csv", "id,name\n1,cat\n2,cat\n3,dog\n"))
    with pytest.raises(UserError, match="line 3: 'cat' is also on line 1"):
        shard(CLEAN, classes=file("classes.txt", "cat\ndog\ncat\n"))
    pictures("a.png")
    with pytest.raises(UserError, match="line 2: 'a' fits several images"):
        shard(SAVED["no suffixes"])


@pytest.mark.parametrize("slip", ["hot dog.", "Hot  dog", "hot\xa0dog", "ｈｏｔ dog"])
def test_a_slip_in_a_name_makes_no_second_class(shard, slip):
    with pytest.raises(UserError, match="Spell them alike"):
        shard(HEADER + f"a.jpg,hot dog,1\nb.jpg,{slip},1\n")


def test_accents_in_a_class_list_are_stored_as_in_a_label_file(file):
    assert read_classes(file("c.txt", unicodedata.normalize("NFD", "café\n")))[0].id == "café"


def test_relabel_takes_the_names_in_parquet_as_they_are(shard, out, known, tmp_path):
    shard(HEADER + "a.jpg,'@home,1\na.jpg,@home,0\n")
    pl.DataFrame({"image": ["b.jpg"], "label": ["'@home"], "value": [1]}).write_parquet(
        tmp_path / "l.parquet"
    )
    relabel(out, tmp_path / "l.parquet", tmp_path / "new")
    assert known(tmp_path / "new")["b.jpg"] == {"'@home": 1}


def test_names_with_commas_and_quotes_and_ids_like_numbers_survive(pictures, file, out, known):
    labels = file("l.csv", HEADER + '007,"5"" nail, Tom\'s",1\n1e5,010,0\n')
    shard_csv(pictures("007.jpg", "7.jpg", "1e5.jpg"), labels, out)
    assert known(out) == {"007.jpg": {"5\" nail, Tom's": 1}, "7.jpg": {}, "1e5.jpg": {"010": -1}}


def test_real_class_descriptions(shared):
    folder = shared / "formats" / "openimages"
    boxable = [read_classes(path) for path in folder.glob("class-descriptions-boxable*")]
    assert len(boxable) == 4 and all([c.id for c in found] == [c.id for c in boxable[0]] for found in boxable)
    assert len(boxable[0]) == 601
    for name, count in {"oidv6": 19_994, "oidv7": 20_931, "v3": 19_995}.items():
        assert len(read_classes(folder / f"{name}-class-descriptions.csv")) == count
    assert sum("," in c.name for c in read_classes(folder / "oidv6-class-descriptions.csv")) == 13


def test_relabel_takes_a_filled_in_file_of_suggestions(pictures, file, out, known, tmp_path):
    classes = file("classes.csv", "id,name\n/m/1,=1+1\n/m/2,dog\n")
    labels = file("old.csv", HEADER + "a.jpg,/m/1,1\na.jpg,/m/2,0\n")
    shard_csv(pictures("a.jpg", "-b.jpg"), labels, out, classes)
    answers = "image,label,value,score,reason\n'-b.jpg,'=1+1,1,0.9,\"x, y\"\n'-b.jpg,dog,,0.8,\n"
    answers += "a.jpg,/m/2,1,0.7,\na.jpg,/m/1,1,0.1,\na.jpg,eel,0,,\n"
    summary = relabel(out, file("new.csv", answers), tmp_path / "new", file("more.txt", "eel\n"))
    assert known(tmp_path / "new") == {"a.jpg": {"/m/1": 1, "/m/2": 1, "eel": -1}, "-b.jpg": {"/m/1": 1}}
    assert "2 labels added, 1 corrected, 1 confirmed" in str(summary)
    assert known(out)["a.jpg"] == {"/m/1": 1, "/m/2": -1}
    assert Dataset.open(tmp_path / "new").images_fingerprint == Dataset.open(out).images_fingerprint


def test_relabel_keeps_a_set_exhaustive(shard, file, out, known, tmp_path):
    shard(WIDE, exhaustive=True)
    changes = file("new.csv", HEADER + "a.jpg,cat,0\nb.jpg,dog,1\nb.jpg,cat,0\n")
    assert "0 labels added, 2 corrected, 1 confirmed" in str(relabel(out, changes, tmp_path / "new"))
    assert known(tmp_path / "new")["a.jpg"] == {"cat": -1, "dog": -1}
    assert known(tmp_path / "new")["b.jpg"] == {"cat": -1, "dog": 1}
    assert Dataset.open(tmp_path / "new").labels.exhaustive
    relabel(out, changes, tmp_path / "wider", file("more.txt", "eel\n"))
    assert known(tmp_path / "wider") == known(tmp_path / "new")  # Nobody has asked about eels.
    with pytest.raises(UserError, match="no value filled in"):
        relabel(out, file("blank.csv", HEADER + "a.jpg,cat,\n"), tmp_path / "other")


def test_a_class_list_settles_the_case_of_a_header(shard, file, out, known):
    shard(WIDE.replace("image,cat,dog", "IMAGE,CAT,Dog"), classes=file("classes.txt", "cat\ndog\n"))
    assert known(out) == EXPECTED


@pytest.mark.parametrize(
    "text",
    [
        '1,"a, b"\n2,c\n',
        'Our classes\n\nLabel Name,Display Name,Remarks\n1,"a, b",x\n2,c,\n',
        "class_name;class_id\ra, b;1\rc;2",
    ],
)
def test_forms_of_a_class_table(file, text):
    assert [(c.id, c.name) for c in read_classes(file("c.csv", text))] == [("1", "a, b"), ("2", "c")]


def test_a_title_over_a_class_table_with_no_header_is_not_taken_for_a_class(file):
    with pytest.raises(UserError, match="line 1 lacks an id or a name"):
        read_classes(file("c.csv", "Our classes\n1,a\n"))
