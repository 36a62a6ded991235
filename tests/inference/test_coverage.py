"""A small seeded run of benchmarks/coverage.py, on designs where the plain methods fail."""

import runpy
from pathlib import Path

import pytest

coverage = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/coverage.py"))["coverage"]


@pytest.mark.parametrize(
    "design, plain",
    [
        ("10 clusters, half treated", "HC0"),
        ("weights with trials, 4 rows", "HC0"),
        ("joint test, 4 arms of 5 clusters", "HC0"),
        ("15 strata of 2 clusters", "percentile"),
        ("AUC 0.9, 10 events in 100", "DeLong"),
    ],
)
@pytest.mark.slow
def test_the_default_covers_where_the_plain_method_does_not(design, plain):
    shares, _ = coverage(design, 100)
    (default,) = (share for name, share in shares.items() if name.startswith("**"))
    assert default >= 0.9 > shares[plain]  # 0.9 is over two standard errors below 0.95
