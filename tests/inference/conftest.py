import pytest
from support import BIRTHWT

import jaxlogit as jl


@pytest.fixture(scope="session")
def births():
    return jl.datasets.birthwt()


@pytest.fixture(scope="session")
def birth_fit(births):
    return jl.fit(BIRTHWT, births)


@pytest.fixture(scope="session")
def birth_bootstrap(birth_fit):
    return birth_fit.bootstrap(4000, seed=1)
