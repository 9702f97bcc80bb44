import subprocess
import sys

import pytest


def test_help_imports_nothing_heavy():
    code = (
        "import sys, launcher.cli; print({'torch', 'numpy', 'polars', 'ray', 'pydantic'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.parametrize("start", [["launcher", "train"], ["dist_train"]])
def test_a_mistake_is_one_line_and_a_failing_status(start):
    done = subprocess.run([sys.executable, "-m", *start, "train.epoch=3"], capture_output=True, text=True)
    assert done.returncode == 2
    assert done.stderr == "error: the command line: there is no key train.epoch. Did you mean train.epochs?\n"


def test_training_needs_neither_ray_faiss_nor_polars(job):
    code = """
import sys
sys.modules.update(ray=None, faiss=None, polars=None, deepspeed=None, typer=None)
from dist_train.__main__ import main
main()
"""
    done = subprocess.run([sys.executable, "-c", code, *job.words()], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert (job.folder / "eval.json").exists()
