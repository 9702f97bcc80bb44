import contextlib
import os
import pty
import re
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from launcher.cli import app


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


def test_help_lists_the_commands_in_the_order_of_use_and_version_works():
    text = CliRunner().invoke(app, ["--help"]).output
    places = [
        text.index(f"│ {name} ") for name in ("demo", "shard", "train", "evaluate", "predict", "suggest")
    ]
    assert places == sorted(places)
    assert re.fullmatch(r"softexposure \d+\.\d+\.\d+\n", CliRunner().invoke(app, ["--version"]).output)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_terminal_shows_progress_and_the_time_left(job, ranks):
    reader, terminal = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    with subprocess.Popen(job.command(ranks=ranks), stdout=terminal, stderr=terminal, env=environment):
        os.close(terminal)
        shown = b""
        with contextlib.suppress(OSError):  # Linux ends a terminal's output with EIO.
            while chunk := os.read(reader, 1 << 16):
                shown += chunk
    for stage in ("Embedding", "Training"):
        assert re.search(rf"{stage} [^\r\n]*━[^\r\n]*\d:\d\d:\d\d", shown.decode())
    assert "mAP" in shown.decode()
