"""Stores that fail for a while, throttle, redirect or want a proxy."""

import json
import socket
import tarfile
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import numpy as np
import pytest

from sharding import retries, stores
from sharding.dataset import Dataset
from sharding.errors import FAULT, Fault, reported
from sharding.importers.webdataset import shard_webdataset
from sharding.storage import Location

WAITS = retries.WAITS
FIRST = np.arange(2)


@pytest.fixture
def dataset(forty, http, out):
    forty(out)
    return Dataset.open(f"{http.url}/out")


@pytest.fixture
def waits(http, monkeypatch):
    """The seconds that each retry has waited, by the real schedule, on a clock that takes no time."""
    waited = []
    monkeypatch.setattr(retries, "WAITS", WAITS)
    monkeypatch.setattr(retries, "time", SimpleNamespace(monotonic=lambda: sum(waited), time=time.time))
    monkeypatch.setattr(retries, "HURRY", SimpleNamespace(wait=waited.append, is_set=lambda: False))
    return waited


def test_an_outage_of_over_ten_minutes_is_waited_out(dataset, http, forty, waits):
    http.faults += [503, "cut", 500, 429] * 7
    assert dataset.read(FIRST) == forty.originals(dataset, FIRST)
    assert sum(waits) > 660


def test_when_patience_ends_it_is_a_fault(dataset, http, waits, capsys):
    http.faults += [503] * 100
    with pytest.raises(SystemExit) as ended, reported():
        dataset.read(FIRST)
    assert ended.value.code == FAULT and sum(waits) == pytest.approx(retries.PATIENCE)
    assert "000000.tar: HTTP 503" in capsys.readouterr().err


@pytest.mark.parametrize("header", [{"Retry-After": "200"}, {"RateLimit": '"resolvers";r=0;t=200'}])
def test_a_servers_wish_to_wait_is_heeded(dataset, http, waits, header):
    http.faults += [(429, header)]
    dataset.read(FIRST)
    assert len(waits) == 1 and 200 <= waits[0] <= 240


def test_an_address_that_has_never_answered_is_given_up_soon(waits):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(Fault, match="its address"):
            Dataset.open(f"http://127.0.0.1:{closed.getsockname()[1]}/set")
    assert 5 < sum(waits) < 10


def test_a_bug_is_neither_retried_nor_disguised(dataset, waits, monkeypatch):
    monkeypatch.setattr(stores, "read_range", lambda *_: len(5))
    with pytest.raises(TypeError):
        dataset.read(FIRST)
    assert not waits


@pytest.fixture
def hub(http, tmp_path):
    """Sends each request for a file on to `http`, with its current token, as the Hugging Face Hub does."""
    (tmp_path / "a.tar").write_bytes(b"0123456789")
    asked = []

    class Redirect(BaseHTTPRequestHandler):
        def do_GET(self):
            api = self.path.startswith("/api/")
            body = json.dumps({"id": "me/set"}).encode() * api
            asked.extend([self.path] * (not api))
            self.send_response(200 if api else 302)
            self.send_header("Location", f"{http.url.replace('127.0.0.1', 'localhost')}/a.tar?{http.token}")
            for name in "X-Repo-Commit", "X-Linked-Etag", "X-Linked-Size":
                self.send_header(name, "10")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        do_HEAD = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Redirect) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield SimpleNamespace(url=f"http://127.0.0.1:{server.server_port}", asked=asked)
        server.shutdown()


@pytest.mark.parametrize("protocol", ["http", "hf"])
def test_a_hub_is_asked_once_a_file_until_its_link_expires(hub, http, monkeypatch, protocol):
    monkeypatch.setenv("no_proxy", "127.0.0.1,localhost")
    monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", hub.url)
    template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    file = Location.parse(f"{hub.url}/a.tar" if protocol == "http" else "hf://datasets/me/set/a.tar")
    for links, http.token in enumerate(["signed=1", "signed=2"], 1):
        assert b"".join(file.read_range(at, at + 2) for at in range(0, 10, 2)) == b"0123456789"
        assert len(hub.asked) == links


def test_a_proxy_from_the_environment_is_used(http, tmp_path, monkeypatch):
    (tmp_path / "a").write_text("found")
    monkeypatch.setenv("http_proxy", http.url)
    monkeypatch.setenv("no_proxy", "elsewhere")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert Location.parse(f"http://127.0.0.1:{closed.getsockname()[1]}/a").read() == b"found"


@pytest.mark.parametrize("path", ["refs%2Fconvert/a%20b", "100%25/%252F"])
def test_an_escaped_slash_stays_escaped(path):
    assert str(Location.parse(f"https://host/{path}") / "5%.tar") == f"https://host/{path}/5%25.tar"


def test_shards_behind_a_signed_url_can_be_read_after_their_import(dataset, http, out, tmp_path, file):
    http.token = "signature=secret"
    with tarfile.open(out / "shards/000000.tar") as tar:
        labels = file("one.csv", f"image,label,value\n{next(n for n in tar.getnames() if '.jpg' in n)},a,1\n")
    shard_webdataset([f"{http.url}/out/shards/000000.tar?{http.token}"], tmp_path / "imported", labels)
    assert Dataset.open(tmp_path / "imported").read(FIRST) == Dataset.open(out).read(FIRST)
    assert "secret" not in (tmp_path / "imported/manifest.json").read_text()


def test_an_empty_s3_folder_takes_a_data_set(s3, forty):
    import boto3

    boto3.client("s3").put_object(Bucket=s3.removeprefix("s3://"), Key="made/")
    assert forty(f"{s3}/made").images == 40


def test_a_public_bucket_needs_no_credentials(s3, monkeypatch, tmp_path):
    import boto3

    boto3.client("s3").put_object(Bucket=s3.removeprefix("s3://"), Key="a", Body=b"open", ACL="public-read")
    for name in "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY":
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert Location.parse(f"{s3}/a").read() == b"open"
