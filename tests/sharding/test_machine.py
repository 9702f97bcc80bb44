import pytest

from sharding.machine import _quota, cache_root, cores


def test_an_empty_variable_counts_as_unset(monkeypatch, tmp_path):
    allowed = cores()
    for name in ("XDG_CACHE_HOME", "SOFTEXPOSURE_CACHE", "SLURM_CPUS_PER_TASK"):
        monkeypatch.setenv(name, "")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert (cache_root(None), cores()) == (tmp_path / ".cache" / "softexposure", allowed)


def test_slurms_allowance_limits_the_cores(monkeypatch):
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "1")
    assert cores() == 1


@pytest.mark.parametrize(
    ("member", "files", "expected"),
    [
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/pod/job", {"pod/cpu.max": "200000 100000", "pod/job/cpu.max": "max 100000"}, 2),
        ("0::/", {"cpu.max": "max 100000"}, None),
        ("4:cpu,cpuacct:/docker/1", {"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, 1),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, None),
    ],
)
def test_a_containers_quota_is_found(tmp_path, member, files, expected):
    for name, text in (files | {"cgroup": member}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert _quota(tmp_path, tmp_path / "cgroup") == expected
