import math
import os

import pytest

from feedline import linux
from feedline.engine.cpus import cpu_share


@pytest.mark.parametrize(
    ("membership", "files", "quota"),
    [
        ("0::/", {"cpu.max": "250000 100000\n"}, 2.5),
        ("0::/job/step", {"job/cpu.max": "400000 100000\n", "job/step/cpu.max": "max 100000\n"}, 4),
        (
            "2:memory:/a\n1:cpu,cpuacct:/a",
            {"cpu/a/cpu.cfs_quota_us": "50000\n", "cpu/a/cpu.cfs_period_us": "100000"},
            0.5,
        ),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, math.inf),
    ],
)
def test_the_tightest_cgroup_sets_the_quota(tmp_path, membership, files, quota):
    for name, text in {**files, "membership": membership}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert linux.cpu_quota(tmp_path, tmp_path / "membership") == quota


@pytest.mark.parametrize(
    ("variable", "allowed", "quota", "share"),
    [
        ("LOCAL_WORLD_SIZE", 64, math.inf, 16),
        ("LOCAL_WORLD_SIZE", 32, 8, 2),
        ("LOCAL_WORLD_SIZE", 2, math.inf, 1),
        ("SLURM_NTASKS_PER_NODE", 64, math.inf, 16),
        ("SLURM_NTASKS_PER_NODE", 16, math.inf, 16),
    ],
)
def test_four_local_ranks_share_the_cpus(monkeypatch, variable, allowed, quota, share):
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(allowed)), raising=False)
    monkeypatch.setattr(linux, "cpu_quota", lambda: quota)
    monkeypatch.setenv(variable, "4")
    assert cpu_share() == share
