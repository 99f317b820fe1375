import math

import pytest

from feedline import linux


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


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
    write(tmp_path, {**files, "membership": membership})
    assert linux.cpu_quota(tmp_path, tmp_path / "membership") == quota


@pytest.mark.parametrize(
    ("membership", "files", "free"),
    [
        ("0::/", {}, 700 * 1024),
        (
            "0::/job/step",
            {
                "job/memory.max": "1000\n",
                "job/memory.current": "800\n",
                "job/memory.stat": "file 350\ninactive_file 200\nactive_file 100\n",
                "job/step/memory.max": "max\n",
            },
            400,
        ),
        (
            "4:memory:/a",
            {
                "memory/a/memory.limit_in_bytes": "1000",
                "memory/a/memory.usage_in_bytes": "990",
                "memory/a/memory.stat": "total_inactive_file 10\ntotal_active_file 0\n",
            },
            -80,
        ),
    ],
)
def test_the_tightest_limit_sets_the_free_memory(tmp_path, membership, files, free):
    write(tmp_path, {**files, "membership": membership, "meminfo": "MemTotal: 1000 kB\nMemAvailable: 800 kB\n"})
    assert linux.free_memory(tmp_path, tmp_path / "membership", tmp_path / "meminfo") == free
