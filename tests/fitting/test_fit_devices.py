"""Several devices, and several processes, give the results of one."""

import socket
import subprocess
import sys

import jax
import numpy as np
import pytest
from support import simulate

import jaxlogit as jl
from jaxlogit.fitting import tiled_refits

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


@pytest.mark.parametrize(
    ("of_fit", "of_bootstrap"),
    [
        ({}, {}),
        ({"penalty": jl.L2(0.01), "cluster": np.arange(3000) // 7}, {}),
        ({"freq_weights": np.arange(3000) % 3}, {"strata": np.arange(3000) % 4}),
    ],
    ids=["rows", "clusters", "strata"],
)
def test_counts_never_leave_the_device(monkeypatch, of_fit, of_bootstrap):
    X, y = simulate(3000, 4)
    fit, sent, returned = jl.fit(X, y, **of_fit), [], []
    expected = fit.bootstrap(600, **of_bootstrap).coef

    def counting(function, sizes):
        def counted(tree, *rest):
            sizes.append(sum(np.asarray(leaf).nbytes for leaf in jax.tree.leaves(tree)))
            return function(tree, *rest)

        return counted

    monkeypatch.setattr(tiled_refits, "shard", counting(tiled_refits.shard, sent))
    monkeypatch.setattr(tiled_refits, "fetch", counting(tiled_refits.fetch, returned))
    with jax.transfer_guard_device_to_device("disallow"):
        found = fit.bootstrap(600, devices=jax.devices()[:1], **of_bootstrap).coef
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4 * expected.std().min())
    assert sum(sent) < 4 * X.nbytes  # the counts alone would be 19 times X
    assert returned == [found.to_numpy().nbytes + 2 * 600]


def test_weights_that_are_drawn_on_the_host_are_sent():
    X, y = simulate(300, 2)
    y[::3] = 2
    fit = jl.fit(X, y, loss="softmax")
    found = fit.bootstrap(50, kind="bayesian", devices=jax.devices()[:1], batch_size=20).coef
    expected = fit.bootstrap(50, kind="bayesian").coef
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4 * expected.std().min())


DEFAULT_DEVICE = """
from types import SimpleNamespace
import jax
import numpy as np

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 2)
import jaxlogit as jl
from jaxlogit.runtime import devices, tiles

first, second = jax.devices()
program, used = tiles._program, set()

def watched(*key):
    def run(*arguments):
        results = program(*key)(*arguments)
        used.update(*(leaf.devices() for leaf in jax.tree.leaves(results)))
        return results
    return run

tiles._program = watched
X = np.random.default_rng(0).normal(size=(300, 2))
y = np.arange(300) % 2
with jax.default_device(second):
    jl.fit(X, y).bootstrap(600).conf_int()
assert used == {second}, used

# Now the second device stands in for a GPU that is JAX's default.
used.clear()
gpu = SimpleNamespace(platform="gpu")
devices._default_device = lambda: first if jax.default_device.value is first else gpu
with jax.default_device(second):
    jl.fit(X, y).bootstrap(600).conf_int()
    with devices.pinned_to_host():
        assert devices.chosen_accelerator() is gpu
assert used == {first}, used
with jax.default_device(first):
    assert devices.chosen_accelerator() is None
"""


def test_small_work_stays_on_a_cpu_and_the_default_device_is_respected():
    subprocess.run([sys.executable, "-c", DEFAULT_DEVICE], check=True, timeout=300)


def test_devices_must_be_distinct_devices():
    for devices in ([], 2, "cpu", ["cpu"], jax.devices()[:1] * 2):
        with pytest.raises(jl.DataError, match=r"jax\.devices\(\)"):
            jl.fit(*simulate(200, 3), devices=devices)
