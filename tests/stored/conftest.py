import pytest

from jaxlogit.inference.resamples import schemes


@pytest.fixture
def resamples_of_version_0_2(monkeypatch):
    """New bootstraps of stored fits were recorded when a seed drew other resamples."""
    draw = schemes.with_replacement

    def as_then(group, seed, picks_all=True):
        return draw(group, seed, picks_all)

    monkeypatch.setattr(schemes, "with_replacement", as_then)
