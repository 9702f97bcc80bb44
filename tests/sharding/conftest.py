import io
import re
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import numpy as np
import pytest
from PIL import Image

from sharding import retries
from sharding.dataset import Dataset
from sharding.importers.csv import shard_csv
from sharding.options import Options


@pytest.fixture
def pictures(tmp_path):
    """Writes a different JPEG for each name, and returns their folder."""

    def write(*names, size=(24, 16), folder="images"):
        for name in names:
            width, height = size
            pixels = np.random.default_rng(list(name.encode())).integers(256, size=(height, width, 3))
            Image.fromarray(pixels.astype(np.uint8)).save(data := io.BytesIO(), "JPEG", quality=95)
            path = tmp_path / folder / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data.getvalue())
        return tmp_path / folder

    return write


@pytest.fixture
def file(tmp_path):
    def write(name, content):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def known():
    """A data set's labels as {image: {class id: +1 or -1}}."""

    def read(location):
        dataset = Dataset.open(location)
        ids = np.arange(len(dataset))
        return {
            name: {dataset.classes[at].id: int(row[at]) for at in np.flatnonzero(row)}
            for name, row in zip(dataset.names(ids), dataset.labels.dense(ids), strict=True)
        }

    return read


@pytest.fixture
def forty(pictures, file):
    """Shards 40 images into about 8 shards, wherever it is told."""
    names = [f"{number}.jpg" for number in range(40)]
    images = pictures(*names)
    rows = "".join(f"{name},{'abc'[at % 3]},{at % 2}\n" for at, name in enumerate(names))
    labels = file("forty.csv", "image,label,value\n" + rows)

    def shard(out, **options):
        return shard_csv(images, labels, out, options=Options(shard_mb=0.015, **options))

    shard.images = images
    shard.originals = lambda dataset, ids: [(images / name).read_bytes() for name in dataset.names(ids)]
    return shard


@pytest.fixture
def quick_retries(monkeypatch):
    monkeypatch.setattr(retries, "WAITS", (0, 0, 0))


class Handler(BaseHTTPRequestHandler):
    """Static files with ranges. Each request for a shard first takes a fault off `server.faults`."""

    def do_GET(self):
        server, url = self.server, urlsplit(self.path)
        path = server.root / unquote(url.path).lstrip("/")
        is_shard = path.suffix == ".tar" and self.command == "GET"
        fault = server.faults.pop(0) if is_shard and server.faults else None
        server.requests += [self.path] * is_shard
        if isinstance(fault, tuple):
            self.send_response(fault[0])
            for name, value in {"Content-Length": "0", **fault[1]}.items():
                self.send_header(name, value)
            return self.end_headers()
        if server.token != url.query or isinstance(fault, int) or not path.is_file():
            return self.send_error(403 if server.token != url.query else fault or 404)
        body, span = path.read_bytes(), re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if span and fault != "no ranges":
            body = body[int(span[1]) : int(span[2]) + 1]
        self.send_response(206 if span and fault != "no ranges" else 200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            server.sent.append(len(body))
            self.wfile.write(body[: len(body) // 2] if fault == "cut" else body)

    do_HEAD = do_GET

    def log_message(self, *_):
        """Keep the tests' output clean."""


@pytest.fixture
def http(tmp_path, quick_retries, monkeypatch):
    """Serves the test's folder on loopback."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler, bind_and_activate=False) as server:
        server.request_queue_size = 64
        server.server_bind()
        server.server_activate()
        server.root, server.faults, server.requests, server.sent, server.token = tmp_path, [], [], [], ""
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="session")
def s3_endpoint():
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    server.stop()


@pytest.fixture
def s3(s3_endpoint, monkeypatch, quick_retries):
    """The URL of a new bucket on loopback."""
    import boto3

    for name, value in {
        "AWS_ENDPOINT_URL": s3_endpoint,
        "AWS_ACCESS_KEY_ID": "test-key",
        "AWS_SECRET_ACCESS_KEY": "test-secret",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "no_proxy": "127.0.0.1",
    }.items():
        monkeypatch.setenv(name, value)
    bucket = f"bucket-{uuid.uuid4().hex}"
    boto3.client("s3").create_bucket(Bucket=bucket)
    return f"s3://{bucket}"
