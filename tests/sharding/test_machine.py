from sharding.machine import cache_root, cores


def test_an_empty_variable_counts_as_unset(monkeypatch, tmp_path):
    allowed = cores()
    for name in ("XDG_CACHE_HOME", "SOFTEXPOSURE_CACHE", "SLURM_CPUS_PER_TASK"):
        monkeypatch.setenv(name, "")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert (cache_root(None), cores()) == (tmp_path / ".cache" / "softexposure", allowed)


def test_slurms_allowance_limits_the_cores(monkeypatch):
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "1")
    assert cores() == 1
