import json
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import jsonschema
import yaml

ROOT = Path(__file__).parents[3]


def test_the_cluster_file_fits_rays_schema():
    schema = metadata.distribution("ray").locate_file("ray/autoscaler/ray-schema.json")
    cluster = yaml.safe_load((ROOT / "examples" / "ray-cluster.yaml").read_text())
    jsonschema.validate(cluster, json.loads(schema.read_text()))
    assert cluster["auth_mode"] == "token"
    assert cluster["head_node_type"] in cluster["available_node_types"]


def test_the_dockerfile_passes_its_linter():
    """Its rules want a pinned base and pinned packages, and object if the last user is root."""
    done = subprocess.run(
        [Path(sys.executable).with_name("hadolint"), ROOT / "Dockerfile"], capture_output=True, text=True
    )
    assert (done.returncode, done.stdout) == (0, "")
    assert "\nUSER 1000\n" in (ROOT / "Dockerfile").read_text()
