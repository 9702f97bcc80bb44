import os
import time

import numpy as np
import pytest
import torch

from sharding import stores
from sharding.dataset import Dataset
from sharding.errors import UserError
from sharding.importers.folders import shard_folders
from sharding.masks import mask
from sharding.order import Order, window_for
from sharding.storage import Location, redact
from sharding.stream import Augmentation, Loader

EVERY = np.arange(40)


@pytest.fixture
def served(forty, http, tmp_path):
    forty(tmp_path / "a set")
    return f"{http.url}/a%20set"


@pytest.fixture
def large(pictures, http, out):
    """200 images of 20 kB."""
    shard_folders(pictures(*(f"a/{n}.jpg" for n in range(200)), size=(128, 128), folder="large"), out)
    return f"{http.url}/out"


def disk_use(folder):
    return sum(path.stat().st_blocks * 512 for path in folder.rglob("*.shard"))


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("https://me:secret@host:8080/set?token=secret", "https://host:8080/set"),
        ("s3://KEY:12/se+cret@bucket/set", "s3://bucket/set"),
        ("https://secret@host/set", "https://host/set"),
        ("https://me:se@cret@host/set", "https://host/set"),
        ("http://host:80/set@v2", "http://host:80/set@v2"),
        ("/data/what?/me@home", "/data/what?/me@home"),
    ],
)
def test_redact(url, shown):
    assert redact(url) == shown


def test_adjacent_images_share_a_request(served, http, forty):
    dataset = Dataset.open(served)
    dataset.check_shards()
    assert dataset.read(EVERY[::-1]) == forty.originals(dataset, EVERY[::-1])
    assert len(http.requests) == len(dataset.manifest.images.shards)


def test_a_cut_stream_or_a_busy_server_loses_and_repeats_nothing(served, http, forty):
    dataset = Dataset.open(served)
    http.faults += ["cut", 503, "cut"]
    assert dataset.read(EVERY) == forty.originals(dataset, EVERY)
    assert not http.faults


@pytest.mark.parametrize(
    ("fault", "attempts", "message"),
    [
        ("cut", 4, "Check"),
        (503, 4, "503"),
        (403, 1, "403"),
        (404, 1, "is missing"),
        ("no ranges", 1, "range"),
    ],
)
def test_a_lasting_fault_names_the_shard_after_bounded_retries(served, http, fault, attempts, message):
    http.faults += [fault] * 20
    with pytest.raises(UserError, match=rf"000000\.tar.*{message}"):
        Dataset.open(served).read(EVERY[:2])
    assert len(http.requests) == attempts


def test_credentials_are_used_but_never_shown_or_stored(served, http, forty, out):
    http.token = "token=secret"
    url = served.replace("//", "//me:secret@") + "?token=secret"
    dataset = Dataset.open(url)
    assert dataset.read(EVERY) == forty.originals(dataset, EVERY)
    shown = [dataset.location, repr(dataset.folder), str(mask(url, out, "single-positive"))]
    for fault in 500, 403, 404:
        http.faults[:] = [fault] * 9
        with pytest.raises(UserError) as caught:
            dataset.read(EVERY[:1])
        shown.append(str(caught.value))
    assert "secret" not in "".join(shown) + (out / "manifest.json").read_text()


def test_a_damaged_remote_table_is_refused(served, tmp_path):
    table = tmp_path / "a set/labels/positive_classes.npy"
    table.write_bytes(table.read_bytes()[:-1] + b"\x01")
    with pytest.raises(UserError, match=r"positive_classes\.npy differs"):
        Dataset.open(served)


def test_http_is_not_written_to(http, forty):
    with pytest.raises(UserError, match="read-only"):
        forty(f"{http.url}/new")


def test_the_cache_serves_any_window_and_repairs_itself(served, http, forty, tmp_path):
    dataset = Dataset.open(served, str(tmp_path / "cache"))
    dataset.read(EVERY[::2])
    assert dataset.read(EVERY) == forty.originals(dataset, EVERY)
    http.requests.clear()
    assert Dataset.open(served, str(tmp_path / "cache")).read(EVERY[3:30]) == dataset.read(EVERY)[3:30]
    assert not http.requests
    next((tmp_path / "cache").rglob("*.shard")).write_bytes(b"damaged")
    assert dataset.read(EVERY) == forty.originals(dataset, EVERY)
    assert len(http.requests) == 1


def test_the_cache_keeps_to_its_cap_and_evicts_only_idle_data_sets(large, served, http, tmp_path):
    cache, cap = tmp_path / "cache", 1e6

    def downloaded(url):
        dataset = Dataset.open(url, str(cache), cap / 1e9)
        http.sent.clear()
        for ids in np.array_split(np.arange(len(dataset)), len(dataset) // 2):
            dataset.read(ids)
        assert disk_use(cache) <= cap
        return sum(http.sent)

    first, second = downloaded(large), downloaded(large)
    assert first - second > 0.8 * cap
    downloaded(served)
    assert downloaded(large) == second
    for path in cache.rglob("*.shard"):
        os.utime(path, (0, time.time() - 7200))
    downloaded(served)
    assert downloaded(served) == 0


def test_a_node_downloads_little_more_than_its_share(large, http, out, monkeypatch):
    size = sum(path.stat().st_size for path in out.rglob("*") if path.is_file())
    seen = []
    for node in range(4):
        monkeypatch.setenv("SOFTEXPOSURE_CACHE", str(out.parent / f"node {node}"))
        http.sent.clear()
        dataset = Dataset.open(large)
        order = Order(len(dataset), 8, seed=0, window=window_for(dataset.mean_image_bytes))
        loader = Loader(dataset, 16, torch.device("cpu"), workers=2 * (node == 0))
        slots, steps = range(2 * node, 2 * node + 2), range(order.steps_per_epoch)
        seen += [
            at for b in loader.train(order, steps, slots, Augmentation(1, False)) for at in b.ids[b.real]
        ]
        assert 0.9 * size / 4 < sum(http.sent) <= 1.25 * size / 4
    assert sorted(seen) == list(range(200))


def test_writing_to_s3_masking_there_and_reading_in_forked_workers(forty, s3, out, known):
    url = s3.replace("//", "//key:se%2Fcret@")
    summary = forty(f"{url}/full")
    forty(out)
    assert known(f"{s3}/full") == known(out)
    mask(f"{url}/full", f"{url}/single", "single-positive")
    assert "cret" not in f"{summary}{Location.parse(f'{s3}/single/manifest.json').read()}"
    remote, local = (
        torch.cat(
            [
                b.images
                for b in Loader(Dataset.open(at), 16, torch.device("cpu"), n).scan([range(20), range(20, 40)])
            ]
        )
        for at, n in [(f"{s3}/single", 2), (out, 0)]
    )
    assert torch.equal(remote, local)
    with pytest.raises(UserError, match="already holds"):
        forty(f"{s3}/full")


def test_s3_faults_are_named(forty, s3, file):
    forty(f"{s3}/set")
    dataset = Dataset.open(f"{s3}/set")
    with (dataset.folder / "shards/000000.tar").create() as scratch:
        scratch.write_bytes(b"short")
    (dataset.folder / "shards/000001.tar").remove()
    for action, message in [
        (dataset.check_shards, r"000000\.tar has 5 bytes"),
        (lambda: dataset.read(EVERY[:2]), r"000000\.tar.*shorter"),
        (lambda: dataset.read(EVERY[dataset.manifest.images.shards[0].images :]), r"000001\.tar is missing"),
        (lambda: Dataset.open(f"{s3}/other"), "is not a data set"),
        (lambda: forty(f"{s3}-mistyped/set"), "cannot write"),
    ]:
        with pytest.raises(UserError, match=message):
            action()


def test_the_instance_metadata_lookup_is_off_unless_asked_for(s3, monkeypatch):
    monkeypatch.delenv("AWS_EC2_METADATA_DISABLED")
    stores.client.__wrapped__("s3", s3, "", 0)  # makes the client, which connects to nothing yet
    assert os.environ["AWS_EC2_METADATA_DISABLED"] == "true"


def test_any_fsspec_store_holds_a_data_set(forty, out, known, tmp_path):
    url = f"memory://{tmp_path.name}/set"
    forty(url)
    forty(out)
    assert known(url) == known(out)
    assert Dataset.open(url).read(EVERY) == Dataset.open(out).read(EVERY)


@pytest.mark.parametrize("store", ["s3", "http"])
def test_training_from_a_store_gives_the_local_result_and_leaks_nothing(
    job, drawn, tmp_path, request, capfd, store
):
    if store == "s3":
        from sharding.importers.csv import shard_csv

        url = request.getfixturevalue("s3").replace("//", "//key:hush@") + "/full"
        shard_csv(
            drawn.source / "images", drawn.source / "labels.csv", url, drawn.source / "classes.txt", True
        )
    else:
        server = request.getfixturevalue("http")
        server.root, server.token, server.faults = drawn.full.parent, "token=hush", [None, "cut", 503]
        url = f"{server.url}/full?token=hush"
    job.train({"data.train": url, "data.val": url, "train.epochs": 1})
    shown = "".join(capfd.readouterr()).encode()
    assert not any(
        b"hush" in data for data in [shown, *(p.read_bytes() for p in tmp_path.rglob("*") if p.is_file())]
    )
    job.train({"data.train": drawn.full, "data.val": None, "train.epochs": 1, "run.dir": tmp_path / "local"})
    torch.testing.assert_close(job.weights(), job.weights(tmp_path / "local"), rtol=0, atol=0)
