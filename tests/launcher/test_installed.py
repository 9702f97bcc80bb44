"""The package as users install it, run far from the checkout."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_installed_package_runs_the_main_job_from_a_recipe(job, drawn, tmp_path, source):
    copy, venv = tmp_path / "copy", tmp_path / "venv"
    for name in ("sharding", "dist_train", "launcher", "configs"):
        shutil.copytree(ROOT / name, copy / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, copy)
    if source == "wheel":
        run(sys.executable, "-m", "build", "--wheel", "--no-isolation", copy)
        (target,) = (copy / "dist").glob("*.whl")
    else:
        git = ["git", "-C", copy, "-c", "user.name=test", "-c", "user.email=test@example.com"]
        for words in (["init"], ["add", "."], ["commit", "-m", "Test", "--no-gpg-sign"]):
            run(*git, *words)
        target = f"git+{copy.as_uri()}"
    # The new environment borrows this one's libraries, but not its link to the checkout.
    run(sys.executable, "-m", "venv", "--without-pip", venv)
    (packages,) = venv.glob("lib/python*/site-packages")
    (packages / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    pip = [venv / "bin/python", "-m", "pip", "install", "--ignore-installed", "--no-index"]
    run(*pip, "--no-deps", "--no-build-isolation", target)
    shutil.rmtree(copy)

    options = {"cwd": tmp_path, "env": {k: v for k, v in os.environ.items() if k != "PYTHONPATH"}}
    assert str(venv) in run(
        venv / "bin/python", "-c", "import dist_train; print(dist_train.__file__)", **options
    )
    program, images, labels = venv / "bin/softexposure", drawn.source / "images", drawn.source / "labels.csv"
    run(program, "shard", "csv", "--images", images, "--labels", labels, "--out", "T", **options)
    run(program, "train", "coco", *job.words({"data.train": "T"}), **options)
    assert json.loads((job.folder / "eval.json").read_text())["images"] == 101
    assert (packages / "launcher/cluster/binding.c").exists() and not (packages / "configs").exists()


def test_a_users_own_modules_neither_hide_ours_nor_are_hidden(job, tmp_path):
    (tmp_path / "configs").mkdir()
    (tmp_path / "configs" / "mine.py").write_text("print('mine')")
    for name in ("sharding", "launcher"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('the wrong module')")
    words = job.words({"loss.name": "se", "exposure.actors": 1, "train.epochs": 1})
    assert "mAP" in run(sys.executable, "-m", "dist_train", "coco", *words, cwd=tmp_path)
    assert run(sys.executable, "-c", "import configs.mine", cwd=tmp_path) == "mine\n"
    command = [sys.executable, "-c", "from dist_train import load_run"]
    assert "sharding.py hides" in subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stderr
