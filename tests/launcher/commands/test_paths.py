"""Odd paths and files end in a line that names the cause."""

import sys

import pytest

from launcher.cli import main


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("inspect ~nobody-at-all/set", "no such user"),
        ("evaluate ~nobody-at-all/run --data set", "no such user"),
        ("train data.train=set data.cache_dir=~nobody-at-all/cache", "no such user"),
        ("inspect loop", "leads back to itself"),
        ("shard csv --images . --labels loop --out set", "leads back to itself"),
        ("shard folders --images . --out loop/set", "leads back to itself"),
        ("train deep.yaml", "nested too deeply"),
        ("train long.yaml", "train.epochs cannot be"),
    ],
)
def test_no_traceback(words, cause, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "loop").symlink_to("loop")
    (tmp_path / "deep.yaml").write_text("a: " + "{a: " * 5000)
    (tmp_path / "long.yaml").write_text("train: {epochs: " + "x" * 50_000 + "}")
    monkeypatch.setattr(sys, "argv", ["softexposure", *words.split()])
    with pytest.raises(SystemExit, match="2"):
        main()
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line and len(line) < 500
