import shutil

import pytest
from typer.testing import CliRunner

from launcher.cli import app
from launcher.cluster import weights
from sharding.errors import UserError


@pytest.mark.parametrize("missing", ["open_clip_model.safetensors", "tokenizer.json"])
def test_a_missing_file_of_the_model_is_found_before_the_queue(job, siglip, tmp_path, missing):
    copy = shutil.copytree(siglip["model.name"].partition(":")[2], tmp_path / "model")
    changes = siglip | dict.fromkeys(["model.name", "exposure.backbone"], f"local-dir:{copy}")
    assert weights.fetch(job.config(changes)) == [f"local-dir:{copy}"]
    (copy / missing).unlink()
    for cluster in "slurm", "ray":
        refusal = CliRunner().invoke(app, ["launch", cluster, *job.words(changes)]).exception
        assert isinstance(refusal, UserError) and f"Cannot get {missing}" in str(refusal)
    assert not list(tmp_path.glob("*.sbatch"))


def test_a_backbone_that_the_job_would_not_load_is_not_asked_for(job, drawn, tmp_path):
    gone = {"exposure.weights": tmp_path / "gone"}
    for changes in {"loss.name": "ne"}, {"data.train": drawn.full}:
        assert weights.fetch(job.config(gone | changes)) == ["test_resnet"]
    with pytest.raises(UserError, match="gone does not exist"):
        weights.fetch(job.config(gone))
