import re

import jax
import numpy as np
import pytest
from support import simulate

import jaxlogit as jl
from jaxlogit.core import linear

pytestmark = pytest.mark.usefixtures("float64")


@pytest.mark.parametrize("size", [1, 5, linear.SMALL + 1])
def test_batches_match_numpy(size):
    rng = np.random.default_rng(size)
    rows, rhs = rng.normal(size=(3, 40, size)), rng.normal(size=(3, size))
    matrices = rows.swapaxes(1, 2) @ rows

    def everything(matrix, rhs):
        factor = linear.cholesky(matrix)
        return factor, linear.cho_solve(factor, rhs), jax.grad(linear.log_determinant)(matrix)

    factors, solutions, inverses = jax.jit(jax.vmap(everything))(matrices, rhs)
    np.testing.assert_allclose(factors, np.linalg.cholesky(matrices), atol=1e-13)
    np.testing.assert_allclose(inverses, np.linalg.inv(matrices), atol=1e-13)
    np.testing.assert_allclose(solutions, np.linalg.solve(matrices, rhs[..., None])[..., 0])


def test_only_the_indefinite_member_of_a_batch_is_nan():
    factors = jax.vmap(linear.cholesky)(np.array([[[1.0, 2], [2, 1]], [[4, 0], [0, 9]]]))
    assert np.isnan(factors[0]).any()
    np.testing.assert_allclose(factors[1], np.diag([2, 3]))


@pytest.mark.parametrize("count", [3, 50])
def test_an_indefinite_member_of_a_numpy_batch_spoils_only_itself(count):
    rng = np.random.default_rng(count)
    rows, rhs = rng.normal(size=(count, 40, 4)), rng.normal(size=(count, 4))
    matrices = rows.mT @ rows
    matrices[0, 2, 2] = -1
    solutions = linear.cho_solve(linear.cholesky(matrices), rhs)
    roots = linear.inverse_root(matrices)
    assert np.isnan(solutions[0]).all()
    assert np.isnan(roots[0].diagonal()).all()
    np.testing.assert_allclose(np.vecdot(matrices, solutions[:, None])[1:], rhs[1:])
    np.testing.assert_allclose((roots @ roots.mT)[1:], np.linalg.inv(matrices[1:]))
    assert not np.tril(roots[1:], -1).any()


def test_a_batch_of_firth_fits_makes_no_batched_lapack_call():
    """Two such calls at once can deadlock."""
    X, y = simulate(60, linear.SMALL + 1)
    batched = jax.vmap(lambda y: jl.core.solve(X, y, penalty=jl.Firth()).coef)
    program = jax.jit(batched).lower(np.stack([y] * 7)).as_text()
    calls = re.findall(r"lapack_d(?:potrf|trsm).*", program)
    assert calls
    assert not [call for call in calls if "tensor<7x" in call]
