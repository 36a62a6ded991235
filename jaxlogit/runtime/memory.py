"""Quick refusals of work that could not finish or could not mean anything."""

from jaxlogit.errors import DataError
from jaxlogit.runtime.resources import total_memory

MAX_LEVELS = 100_000  # the Hessian of such a factor alone would take 80 GB
_FEW_LEVELS = 20
_IDENTIFIER_SHARE = 0.8
_ALWAYS_FITS = 2**26


def require_memory(n_bytes: float, what: str, remedy: str) -> None:
    """Refuse `what`, the subject of a sentence, if it exceeds the memory at hand."""
    if n_bytes < _ALWAYS_FITS:
        return
    total = total_memory()
    if n_bytes > total:
        raise DataError(
            f"{what[:1].upper()}{what[1:]} would need {n_bytes / 1e9:,.1f} GB, "
            f"and this machine has {total / 1e9:,.1f} GB of memory. {remedy}"
        )


def refuse_identifier(name: str, n_levels: int, n_observations: float, remedy: str) -> None:
    """Refuse a category with about one level for each observation.

    Observations count trials and frequency weights, so a table with one row for each level passes.
    """
    if n_levels > MAX_LEVELS:
        raise DataError(
            f"{name!r} has more than {MAX_LEVELS:,} different values, so it looks like an "
            f"identifier or a measurement, not a category. {remedy}"
        )
    if n_levels > max(_FEW_LEVELS, _IDENTIFIER_SHARE * n_observations):
        raise DataError(
            f"{name!r} has {n_levels:,} different values in {n_observations:,.0f} rows, so it "
            f"looks like an identifier or a measurement, not a category. {remedy}"
        )
