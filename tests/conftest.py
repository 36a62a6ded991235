import gc
import os

import pytest

# Each worker has one core, and a second BLAS thread would only spin on the other's.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

# JAX keeps millions of small objects alive, and searching them for cycles finds little.
gc.set_threshold(200_000, 50, 100)


@pytest.fixture
def float64():
    """For tests that call JAX themselves. `jl.fit` needs no such setting."""
    import jax

    with jax.enable_x64(True):
        yield
