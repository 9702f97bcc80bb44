"""Tables of any layout: one reading needs no flag, and two are both named."""

import csv
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from sharding.classes import Class
from sharding.dataset import Dataset
from sharding.describe import describe
from sharding.errors import UserError
from sharding.importers.class_list import read_classes
from sharding.importers.csv import shard_csv
from sharding.importers.image_names import ImageNames
from sharding.importers.label_table import read_rows
from sharding.options import Reading

TAGS = {
    "a.jpg": {"owl": 1, "elk": 1},
    "b.jpg": {"elk": 1},
    "c.jpg": {"owl": 1, "yak": 1, "elk": 1},
    "d.jpg": {"yak": 1},
}
LONG = [(image, tag) for image, tags in TAGS.items() for tag in tags]


def table(header, rows, **options):
    csv.writer(text := io.StringIO(), **options).writerows([header.split(","), *rows])
    return text.getvalue()


def cells(join, header="image,tags", name=str):
    return table(header, [(name(image), join(list(tags))) for image, tags in TAGS.items()])


ONE_READING = {
    "two columns": table("Bild,Tier", LONG),
    "the image last": table("animal,shot", [row[::-1] for row in LONG], delimiter=";"),
    "title above strange names": "Survey,spring\n\n" + table("Bild,Tier,Wert", [(*row, 1) for row in LONG]),
    "row numbers and a remark": table(
        "id,file,label,remark", [(n, *row, "fine") for n, row in enumerate(LONG)]
    ),
    "a value of another name": table("photo,species,confidence", [(*row, "1.0") for row in LONG]),
    "a note of two lines": table("image,label,value,note", [(*row, 1, "dim,\nblurred") for row in LONG]),
    "a column of remarks": table("Bild,Tier,Remarks", [(*row, "dim") for row in LONG]),
    "inches": "image,label,value,note\n" + "".join(f'{a},{b},1,5" wide\n' for a, b in LONG),
    "spaces": cells(" ".join, name=lambda image: image[0]),
    "commas": cells(", ".join, "shot,animals"),
    "bars": cells("|".join, "Image Index,Finding Labels"),
    "Python lists": cells(repr),
    "JSON lists": cells(json.dumps),
    "NumPy lists": cells(lambda tags: repr(tags).replace(",", "")),
    "bare lists": cells(lambda tags: f"[{', '.join(tags)}]"),
    "fastai": table(
        "fname,labels,is_valid", [(image, " ".join(tags), False) for image, tags in TAGS.items()]
    ),
    "numbered columns": table("image,tag1,tag2,tag3", [(image, *tags) for image, tags in TAGS.items()]),
    "leading folders": cells(";".join, name="survey/images/{}".format),
    "another machine's paths": cells(";".join, name="C:\\Users\\me\\Pictures\\{}".format),
    "wide with other columns": table(
        "Path,Sex,Age,owl,elk,yak",
        [
            (image, "F", 40 + n, *map(tags.get, ("owl", "elk", "yak")))
            for n, (image, tags) in enumerate(TAGS.items())
        ],
    ),
}


@pytest.fixture
def shard(pictures, file, out):
    images = pictures(*TAGS)

    def run(text, classes=None, **reading):
        listed = file("classes.txt", "\n".join(classes)) if classes else None
        return shard_csv(images, file("labels.csv", text), out, listed, reading=Reading(**reading))

    return run


@pytest.mark.parametrize("classes", [None, ["yak", "owl", "elk"]])
@pytest.mark.parametrize("form", ONE_READING)
def test_one_reading_needs_no_flag(shard, out, known, form, classes):
    summary = shard(ONE_READING[form], classes)
    assert known(out) == TAGS and summary.classes == 3


@pytest.mark.parametrize(
    ("text", "flags", "answer", "expected"),
    [
        ("image,tags\na,hot dog\nb,dog\n", "space.*none", {"tag_separator": "none"}, {"hot dog": 1}),
        ("image,tags\na,owl elk\nb,yak\n", "space.*none", {"tag_separator": "space"}, {"owl": 1, "elk": 1}),
        (
            "image,tags\na,hot dog owl\nb,owl\nc,hot dog\n",
            "space.*none",
            {"tag_separator": "none"},
            {"hot dog owl": 1},
        ),
        ('image,label\na,"elk, red"\nb,owl\n', "','.*none", {"tag_separator": "none"}, {"elk, red": 1}),
        ('image,tags\na,"a,b;c"\n', "','.*';'", {"tag_separator": ";"}, {"a,b": 1, "c": 1}),
        (
            "image,label\na,0\nb,1\n",
            "--label-column.*--class-column",
            {"class_columns": ["label"]},
            {"label": -1},
        ),
        ("image,label\na,0\nb,1\n", "--label-column.*--class-column", {"label_columns": ["label"]}, {"0": 1}),
        ("image,label,ok\na,owl,0\n", "--value-column.*--ignore-column", {"value_column": "ok"}, {"owl": -1}),
        (
            "image,label,ok\na,owl,0\n",
            "--value-column.*--ignore-column",
            {"ignore_columns": ["ok"]},
            {"owl": 1},
        ),
        (
            "image,site,sick\na,north,1\n",
            "--class-column.*--label-column",
            {"class_columns": ["sick"]},
            {"sick": 1},
        ),
        ("image,site,kind\na,north,owl\n", "'site'.*'kind'", {"label_columns": ["kind"]}, {"owl": 1}),
        ("left,right,tags\nb.jpg,a.jpg,owl\n", "'left'.*'right'", {"image_column": "right"}, {"owl": 1}),
    ],
)
def test_two_readings_are_both_named(shard, out, known, text, flags, answer, expected):
    with pytest.raises(UserError, match=flags):
        shard(text)
    shard(text, **answer)
    assert known(out)["a.jpg"] == expected


@pytest.mark.parametrize(
    ("text", "classes", "expected"),
    [
        ("image,label\na,hot dog\na,dog\n", None, {"hot dog": 1, "dog": 1}),
        ("image,tags\na,hot dog\nb,dog\n", ["hot dog", "dog"], {"hot dog": 1}),
        ("image,tags\na,owl elk\n", ["owl", "elk"], {"owl": 1, "elk": 1}),
        ("id,attribute_ids\na,13 7\n", None, {"13": 1, "7": 1}),
        ("image,label,logo\na,1,0\nb,0,0\n", None, {"label": 1, "logo": -1}),
        ("image,label,value\na,1,0\n", ["label", "value"], {"label": 1, "value": -1}),
        ('image,labels\na,"[0, 1, 1]"\n', ["owl", "elk", "yak"], {"owl": -1, "elk": 1, "yak": 1}),
    ],
)
def test_what_else_is_known_settles_a_doubt(shard, out, known, text, classes, expected):
    shard(text, classes)
    assert known(out)["a.jpg"] == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('image,label,value,note\na,owl,1,"\nb,owl,1,\nc,elk,1,"\n', "line 2: a quote opens here"),
        ('image,label,value,note\na,owl,1,"two\nlines"\nb,owl,7,\n', "line 4: 'owl' has the value '7'"),
        ("image,label,score\na,owl,0.3\n", "has the value '0.3'"),
        ("a.jpg,owl\nb.jpg,elk\n", "not a header"),
        ("image,tags\na,owl,elk\n", "line 2 has more cells"),
        ("image,tags\na,\"['owl', elk]\"\n", "not a list of names"),
        ('image,labels\na,"[0, 1, 1]"\n', "--classes"),
        ("image,label,value\na,owl," + "x" * 5_000_000, "has the value 'xxx"),
        ("image,label,value\na," + "x" * 5_000_000 + ",1", "past the limit"),
        (b"PK\x03\x04\xff", "workbook"),
    ],
    ids=range(10),
)
def test_a_refusal_is_short_and_names_the_cause(shard, text, message):
    with pytest.raises(UserError, match=message) as caught:
        shard(text)
    assert len(str(caught.value)) < 600


def test_verdicts_in_other_words_are_not_all_taken_for_present(shard):
    with pytest.raises(UserError, match=r"--value-column 'seen'.*--ignore-column"):
        shard("image,label,seen\na,owl,ja\na,elk,nein\n")


@pytest.mark.parametrize("reading", [{"blank": "absent"}, {"exhaustive": True}])
def test_blank_and_minus_one_each_have_a_meaning(shard, out, known, reading):
    text = "Study,Ward,Mass,Scar\na.jpg,1,1.0,\nb.jpg,0,-1.0,0.0\nc.jpg,1,,-1\nd.jpg,1,,\n,,,\n"
    summary = shard(text, ["Mass", "Scar"], minus_one="unknown", **reading)
    assert [known(out)[name] for name in TAGS] == [
        {"Mass": 1, "Scar": -1},
        {"Scar": -1},
        {"Mass": -1},
        {"Mass": -1, "Scar": -1},
    ]
    assert "columns ignored: 'Ward'" in summary.notes


def test_a_misspelt_column_is_not_passed_over(shard):
    with pytest.raises(UserError, match="'fracture', but one named 'fractur'"):
        shard("image,mass,fractur\na,1,1\n", ["mass", "fracture"])


@pytest.mark.parametrize(
    ("choice", "expected"), [("skip", None), ("absent", {"owl": -1, "elk": -1}), ("unknown", {})]
)
def test_images_that_a_list_does_not_name_are_not_taken_for_negatives(shard, out, known, choice, expected):
    text = "image,label\na,owl\nb,elk\n"
    with pytest.raises(UserError, match=r"2 of the 4 images.*--unlisted skip.*--unlisted absent"):
        shard(text, exhaustive=True)
    shard(text, exhaustive=True, unlisted=choice)
    assert known(out)["a.jpg"] == {"owl": 1, "elk": -1} and known(out).get("c.jpg") == expected
    facts = describe(Dataset.open(out))
    assert facts["images_without_rows"] == (0 if choice == "skip" else 2)
    assert facts["positives"] + facts["negatives"] + facts["unknown"] == facts["images"] * facts["classes"]


def test_a_list_of_positives_may_pass_over_a_rare_empty_image(pictures, file, out):
    names = [f"{number}.jpg" for number in range(40)]
    labels = file("l.csv", table("image,label", [(name, "owl") for name in names[1:]]))
    file(f"{pictures(*names).name}/scan.heic", b"")
    summary = shard_csv(pictures(), labels, out, exhaustive=True)
    assert (summary.negatives, summary.without_rows) == (1, 1)
    assert "files passed over as not images (.heic): 1" in summary.notes


def test_another_splits_folder_is_not_stripped(pictures, file, out):
    pictures("a.jpg", folder="train")
    with pytest.raises(UserError, match=r"no image 'train/a\.jpg'"):
        shard_csv(pictures("a.jpg", folder="val"), file("l.csv", "image,label\ntrain/a.jpg,owl\n"), out)


def test_20000_columns(shard):
    header = ",".join(f"class {number}" for number in range(20_000))
    summary = shard(f"file,{header}\na.jpg{',1,0' * 10_000}\n")
    assert (summary.classes, summary.positives, summary.negatives) == (20_000, 10_000, 10_000)


def test_images_and_classes_alone_make_a_data_set(pictures, file, out, known):
    classes = file("c.csv", 'Name,Description\nowl,"a bird, at night"\nelk,\n')
    shard_csv(pictures(*TAGS), None, out, classes)
    assert known(out) == {name: {} for name in TAGS}
    assert Dataset.open(out).classes == [
        Class("owl", "owl", description="a bird, at night"),
        Class("elk", "elk"),
    ]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("tag_id,tag_name\nx,Owl\n", Class("x", "Owl")),
        ("LabelName,Description\nx,Owl\n", Class("x", "Owl")),
        ("description,id,name\na bird,x,Owl\n", Class("x", "Owl", description="a bird")),
        ("Nummer,Tier\n1,Owl\n2,Elk\n", Class("1", "Owl")),
        ("orchid,surname\nx,Owl\n", Class("orchid", "surname")),
    ],
)
def test_headers_of_a_class_table(file, text, expected):
    assert read_classes(file("c.csv", text))[0] == expected


def test_an_open_quote_in_a_class_table_is_refused(file):
    with pytest.raises(UserError, match="line 2: a quote opens"):
        read_classes(file("c.csv", 'id,name\n1,"Owl\n2,Elk\n'))


@pytest.mark.parametrize("paths", [list(TAGS), [None] * 4, ["../x.jpg"] * 4])
def test_hugging_face_parquet(pictures, tmp_path, out, known, paths):
    images, names = pictures(*TAGS), ["yak", "owl", "elk", "sea cow"]
    features = {"img": {"_type": "Image"}, "labels": {"feature": {"names": names}, "_type": "Sequence"}}
    rows = [
        {
            "img": {"bytes": (images / image).read_bytes(), "path": path},
            "labels": list(map(names.index, tags)),
            "box": {"x": 1},
        }
        for (image, tags), path in zip(TAGS.items(), paths, strict=True)
    ]
    (folder := tmp_path / "data").mkdir()
    for part in 0, 1:
        content = pa.Table.from_pylist(
            rows[2 * part :][:2], metadata={"huggingface": json.dumps({"info": {"features": features}})}
        )
        pq.write_table(content, folder / f"train-0000{part}-of-00002.parquet")
    shard_csv(None, folder, out)
    dataset, ids = Dataset.open(out), range(4)
    found = {data: known(out)[name] for data, name in zip(dataset.read(ids), dataset.names(ids), strict=True)}
    assert found == {(images / image).read_bytes(): tags for image, tags in TAGS.items()}
    assert [entry.id for entry in dataset.classes] == names
    pq.write_table(content, folder / "test-00000-of-00001.parquet")
    with pytest.raises(UserError, match="holds the splits"):
        shard_csv(None, folder, tmp_path / "mixed")


def test_a_parquet_list_of_names_and_a_cut_file(pictures, file, tmp_path, out, known):
    pq.write_table(
        pa.table({"file": list(TAGS), "tags": list(map(list, TAGS.values()))}), path := tmp_path / "l.parquet"
    )
    shard_csv(pictures(*TAGS), path, out)
    assert known(out) == TAGS
    with pytest.raises(UserError, match="Check that the file is whole"):
        shard_csv(pictures(), file("cut.parquet", path.read_bytes()[:-20]), tmp_path / "cut")


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(
        st.sets(st.text("ab ,;|'\"\\é[]", min_size=1, max_size=5).map("x{}x".format), max_size=3),
        min_size=1,
        max_size=4,
    ),
    st.sampled_from([repr, json.dumps]),
    st.sampled_from(",;\t"),
)
def test_any_list_of_any_names_comes_back(file, lists, write, separator):
    names = [f"{number}.jpg" for number in range(len(lists))]
    text = table(
        "file,tags", zip(names, (write(sorted(tags)) for tags in lists), strict=True), delimiter=separator
    )
    rows = read_rows(file("l.csv", text), ImageNames(names, "here"), None, Reading()).frame
    assert [set(rows.filter(image=name)["label"]) - {""} for name in names] == lists
