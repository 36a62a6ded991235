"""Memory guards and thread counts keep within the limits of a control group."""

import os

import numpy as np
import pytest

import jaxlogit as jl
from jaxlogit.runtime import resources

VERSIONS = {
    "0::/pod/job": {
        "pod/memory.max": "100000000",
        "pod/job/memory.max": "max",
        "pod/job/cpu.max": "250000 100000",
        "cpu.max": "max 100000",
    },
    "4:memory:/unseen\n2:cpu,cpuacct:/job": {
        "memory/memory.limit_in_bytes": "100000000",
        "cpu/job/cpu.cfs_quota_us": "150000",
        "cpu/job/cpu.cfs_period_us": "50000",
        "cpu/cpu.cfs_quota_us": "-1",
        "cpu/cpu.cfs_period_us": "100000",
    },
}


@pytest.mark.parametrize("memberships", VERSIONS, ids=["version 2", "version 1"])
def test_limits_are_read(memberships, tmp_path, monkeypatch):
    for name, text in {"own": memberships, **VERSIONS[memberships]}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(resources, "_MEMBERSHIPS", tmp_path / "own")
    monkeypatch.setattr(resources, "_GROUPS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    assert resources.n_workers.__wrapped__() == 3
    with pytest.raises(jl.DataError, match=r"has 0\.1 GB"):
        jl.fit(np.eye(4, 2000), [0, 1, 0, 1])
