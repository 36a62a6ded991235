"""`read_table` against pandas, on clean files in memory. A gain above 1 is faster than pandas."""

import io

import numpy as np
import pandas as pd

import jaxlogit as jl
from benchmarks.measure import duration, fastest, ratio


def mixed(n_rows, n_columns):
    """Measurements, counts, flags and labels, in the proportions of a typical study."""
    rng = np.random.default_rng(0)
    kinds = [
        lambda: rng.normal(size=n_rows).round(4),
        lambda: rng.integers(0, 2, n_rows),
        lambda: rng.gamma(2, 30, n_rows).round(1),
        lambda: rng.integers(18, 90, n_rows),
        lambda: rng.choice(["north", "south", "east", "west"], n_rows),
    ]
    return pd.DataFrame({f"x{j}": kinds[j % len(kinds)]() for j in range(n_columns)})


def floats(n_rows, n_columns):
    values = np.random.default_rng(0).normal(size=(n_rows, n_columns))
    return pd.DataFrame(values).add_prefix("x")


def with_gaps(frame):
    return frame.mask(np.random.default_rng(0).random(frame.shape) < 0.03)


def compare(content, read_with_pandas):
    ours = fastest(lambda: jl.read_table(io.BytesIO(content)), seconds=1.0)
    peer = fastest(lambda: read_with_pandas(io.BytesIO(content)), seconds=1.0)
    table = jl.read_table(io.BytesIO(content)).reset_index(drop=True)
    pd.testing.assert_frame_equal(table, read_with_pandas(io.BytesIO(content)))
    return {"jaxlogit": duration(ours), "pandas": duration(peer), "gain": ratio(peer, ours)}


def csv(frame, **options):
    return compare(frame.to_csv(index=False, **options).encode(), pd.read_csv)


def excel(frame):
    buffer = io.BytesIO()
    frame.to_excel(buffer, index=False)
    return compare(buffer.getvalue(), pd.read_excel)


CASES = {
    "CSV, 1,000,000 × 10, mixed": lambda: csv(mixed(1_000_000, 10)),
    "CSV, 200,000 × 10, floats": lambda: csv(floats(200_000, 10)),
    "CSV, 400,000 × 6, three decimals": lambda: csv(floats(400_000, 6).round(3)),
    "CSV, 400,000 × 6, three decimals with final zeros": lambda: csv(
        floats(400_000, 6), float_format="%.3f"
    ),
    "CSV, 400,000 × 6, mixed with gaps": lambda: csv(with_gaps(mixed(400_000, 6))),
    "CSV, 20 × 3,000, mixed": lambda: csv(mixed(20, 3000)),
    "CSV, 20 × 3,000, floats": lambda: csv(floats(20, 3000)),
    "CSV, 1,000 × 3,000, mixed": lambda: csv(mixed(1000, 3000)),
    "Excel, 10,000 × 10, mixed": lambda: excel(mixed(10_000, 10)),
}
