import csv
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from dist_train.config.parsing import configure
from dist_train.training.jobs import train
from launcher.cli import app
from launcher.drawings import CLASSES, draw_set
from sharding.importers.csv import shard_csv
from sharding.masks import mask

AWKWARD = [
    ("=1+1", "=SUM(A1)"),
    ("</script><script>window.pwned=1</script>", "<img src=http://127.0.0.1:9/x onerror=window.pwned=1>"),
    ("/m/01", 'Jack, the "big" one\'s'),
    ("/m/02", "twin"),
    ("/m/03", "twin"),
    ("-007", "{{ 7 * 7 }} $x^$ 猫"),
    ("'@home", "+plus"),
]


@pytest.fixture(scope="session")
def learnt(tiny, tmp_path_factory):
    """A finished run on 150 drawn images whose files and classes have awkward names. Do not change it."""
    folder = tmp_path_factory.mktemp("learnt")
    draw_set(folder, 150, 3)
    classes = AWKWARD + [(name, name) for name in CLASSES[len(AWKWARD) :]]
    ids = {name: entry[0] for name, entry in zip(CLASSES, classes, strict=True)}
    for file in list((folder / "images").iterdir()):
        file.rename(file.with_name(f'=<b>"{file.name}'))
    truth = {(f'=<b>"{row["image"]}', ids[row["label"]]) for row in read_rows(folder / "labels.csv")}
    write_rows(folder / "labels.csv", [{"image": a, "label": b, "value": 1} for a, b in sorted(truth)])
    write_rows(folder / "classes.csv", [{"id": a, "name": b} for a, b in classes])
    shard_csv(folder / "images", folder / "labels.csv", folder / "full", folder / "classes.csv", True)
    mask(folder / "full", folder / "partial", "paper", keep=0.5)
    mask(folder / "full", folder / "val", "random", keep=0.6)
    settings = tiny | {
        "data.train": folder / "partial",
        "data.val": folder / "val",
        "exposure.cache_dir": folder / "cache",
        "engine.precision": "float32",
        "train.epochs": 14,
        "train.validate_every_epochs": 7,
        "run.dir": folder / "run",
    }
    train(configure(settings))
    places = {name: folder / name for name in ("run", "images", "full", "partial", "val")}
    return SimpleNamespace(**places, settings=settings, classes=classes, truth=truth)


@pytest.fixture
def command():
    """Runs `softexposure` in this process. A UserError is raised."""

    def run(*words):
        result = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result

    return run


@pytest.fixture
def sheets():
    return SimpleNamespace(read=read_rows, write=write_rows)


def read_rows(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def write_rows(path, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
