import gc
import os
import shutil
import tempfile

import pytest

# Each worker has one core, and a second BLAS thread would only spin on the other's.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

# JAX keeps millions of small objects alive, and searching them for cycles finds little.
gc.set_threshold(200_000, 50, 100)


def pytest_configure(config):
    """The workers, and the processes that tests start, share what any of them compiles."""
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        folder = os.environ["JAX_COMPILATION_CACHE_DIR"] = tempfile.mkdtemp()
        os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))


@pytest.fixture
def float64():
    """For tests that call JAX themselves. `jl.fit` needs no such setting."""
    import jax

    with jax.enable_x64(True):
        yield


@pytest.fixture
def quick_compiles():
    """For a test that compiles losses of its own, which takes far longer than running them.

    Programs outlive a test, so this is not for one that compiles the built-in models.
    """
    import jax

    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)
