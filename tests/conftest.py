import jax
import pytest


@pytest.fixture
def float64():
    """For tests that call JAX themselves. `jl.fit` needs no such setting."""
    with jax.enable_x64(True):
        yield
