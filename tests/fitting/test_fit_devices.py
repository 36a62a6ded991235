"""Several devices, and several processes, give the results of one."""

import socket
import subprocess
import sys

import jax
import numpy as np
import pytest
from support import simulate

import jaxlogit as jl

pytestmark = pytest.mark.slow

WORKER = """
import sys
import jax
import numpy as np

folder, n_devices, n_processes, rank, address = sys.argv[1:]
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", int(n_devices))
if int(n_processes) > 1:
    jax.distributed.initialize(
        address, int(n_processes), int(rank), coordinator_bind_address=address,
        cluster_detection_method="deactivate",
    )
import jaxlogit as jl

data, devices = np.load(f"{folder}/data.npz"), jax.devices()
assert len(devices) == int(n_devices) * int(n_processes)
X, y = data["X"], data["y"]
fit = jl.fit(X, y, devices=devices)
resamples = fit.bootstrap(40, seed=1, devices=devices).coef
try:
    jl.fit(X, np.maximum(y, X[:, 2]), devices=devices)
except jl.SeparationError as error:
    np.savez(f"{folder}/{rank}.npz", coef=fit.coef, se=fit.se, boot=resamples, terms=error.terms)
"""


@pytest.mark.parametrize(("n_devices", "n_processes"), [(3, 1), (1, 2)])
def test_sharded_fit_and_bootstrap(tmp_path, n_devices, n_processes):
    X, y = simulate(200, 3)
    X[:, 2], y[:4] = np.arange(200) < 4, [0, 1, 0, 1]  # so rare that some resamples separate
    np.savez(tmp_path / "data.npz", X=X, y=y)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [sys.executable, "-c", WORKER, str(tmp_path), str(n_devices), str(n_processes)]
    workers = [subprocess.Popen([*command, str(i), address]) for i in range(n_processes)]
    try:
        fit = jl.fit(X, y)
        resamples = fit.bootstrap(40, seed=1).coef
        assert [worker.wait(timeout=300) for worker in workers] == [0] * n_processes
    finally:
        for worker in workers:
            worker.kill()
    assert np.isinf(resamples["x2"]).any()
    for rank in range(n_processes):
        result = np.load(tmp_path / f"{rank}.npz")
        np.testing.assert_allclose(result["coef"], fit.coef, rtol=1e-10)
        np.testing.assert_allclose(result["se"], fit.se, rtol=1e-10)
        np.testing.assert_allclose(result["boot"], resamples, rtol=0, atol=1e-4 * fit.se.min())
        assert list(result["terms"]) == ["x2"]


def test_devices_must_be_distinct_devices():
    for devices in ([], 2, "cpu", ["cpu"], jax.devices()[:1] * 2):
        with pytest.raises(jl.DataError, match=r"jax\.devices\(\)"):
            jl.fit(*simulate(200, 3), devices=devices)
