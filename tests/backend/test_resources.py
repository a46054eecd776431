"""The limits of cgroups, read from trees like those that Linux shows."""

from aeppl_sigma.backend.resources import cpu_quotas, memory_quotas

import pytest

VERSION_2 = (
    "0::/jobs/7/step",
    ["/ {}/all rw shared:9 - cgroup2 cgroup2 rw"],
    {
        "all/jobs/cpu.max": "800000 100000",
        "all/jobs/7/cpu.max": "250000 100000",
        "all/jobs/7/memory.max": "4096",
        "all/jobs/7/step/cpu.max": "max 100000",
        "all/jobs/7/step/memory.max": "max",
        "all/jobs/8/memory.max": "1",
    },
)
VERSION_1_IN_A_CONTAINER = (
    "4:memory:/box/job\n3:cpuset:/\n2:cpu,cpuacct:/box/job\n0::/",
    [
        "/box {}/cpu rw - cgroup cgroup rw,cpu,cpuacct",
        "/box {}/memory rw - cgroup cgroup rw,memory",
        "/ {}/unified rw - cgroup2 cgroup2 rw",
    ],
    {
        "cpu/cpu.cfs_quota_us": "300000",
        "cpu/cpu.cfs_period_us": "100000",
        "cpu/job/cpu.cfs_quota_us": "-1",
        "cpu/job/cpu.cfs_period_us": "100000",
        "memory/memory.limit_in_bytes": "9223372036854771712",
        "memory/job/memory.limit_in_bytes": "4096",
    },
)


@pytest.mark.parametrize(("groups", "mounts", "files"), [VERSION_2, VERSION_1_IN_A_CONTAINER])
def test_the_tightest_limit_above_the_process_is_found(tmp_path, groups, mounts, files):
    table = "\n".join(f"30 20 0:26 {mount.format(tmp_path)}" for mount in mounts)
    for name, text in {"cgroup": groups, "mountinfo": table, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert (min(cpu_quotas(tmp_path)), min(memory_quotas(tmp_path))) == (3, 4096)


def test_a_system_without_cgroups_has_no_quotas(tmp_path):
    assert [*cpu_quotas(tmp_path), *memory_quotas(tmp_path)] == []
