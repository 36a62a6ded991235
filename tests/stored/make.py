"""Add the current formats' fixtures: `PYTHONPATH=tests python tests/stored/make.py`."""

import contextlib
import json
import lzma
import pickle
import tempfile
import warnings
from pathlib import Path
from unittest import mock

import likelihoods as own
import numpy as np
import optax
import pandas as pd
from scipy import sparse
from scipy.special import expit
from stored.questions import KEPT, PARQUET, READ, SOLVED, labels, lay_out, new_rows, numbers
from support import cauchit, quartic

import jaxlogit as jl
from jaxlogit.sklearn import LogisticRegression
from jaxlogit.storage import PICKLE_FORMAT, saving

HERE = Path(__file__).resolve().parent
N = 120
ROW = np.arange(N)
RNG = np.random.default_rng(0)


def simulate(rng):
    """Values are rounded, so that they compress."""
    x, u = np.round(8 * rng.normal(size=(2, N))) / 8
    arm, group = rng.integers(0, 2, N), ROW // 6
    z, effects = x - u / 2 + arm / 2 - 0.3, rng.normal(size=(2, N))[:, group]
    y, trials = (rng.logistic(size=N) < z) * 1, rng.integers(2, 9, N)
    colour = rng.choice(["red", "green", "blue"], N)
    day = pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(0, 1000, N), "D")
    outcomes = {
        "y": y,
        "word": np.where(y, "yes", "no"),
        "ym": (rng.logistic(size=N) < z + 1.5 * effects[0] + 1.5 * effects[1] * x) * 1,
        "yl": (rng.random(N) < 0.12 + 0.76 * expit(3 * z)) * 1,
        "grade": np.digitize(z + rng.logistic(size=N), [-1, 0.3, 1.5]),
        "kind": rng.choice(["p", "q", "r"], N),
        "count": rng.poisson(np.exp(z / 2)),
        "size": np.ceil(8 * rng.gamma(3, np.exp(z / 3) / 3)) / 8,
        "k": rng.binomial(trials, rng.beta(3 * expit(z), 3 * expit(-z))),
    }
    design = {"n": trials, "group": group, "site": ROW // 40, "total": 30, "w": 1 + ROW % 3}
    awkward = {
        "off": (ROW % 5 - 2) / 4,
        "twice": 2 * x,
        "gap": np.where(ROW % 13 == 7, np.nan, u),
        "year": 1990 + rng.integers(0, 30, N),
        "stamp": 1.7e9 + 3600 * u,
        "rare": np.isin(ROW, [*ROW[y == 1][:3], ROW[y == 0][0]]) * 1,
        "sure": np.isin(ROW, ROW[y == 1][:5]) * 1,
    }
    types = {
        "colour": colour,
        "object": pd.Series(colour, dtype=object),
        "string": pd.array(colour, "string"),
        "arrow": pd.array(colour, "string[pyarrow]"),
        "category": pd.Categorical(colour, ["red", "green", "blue", "unused"], ordered=True),
        "Int": pd.array(np.where(ROW == 11, None, trials), "Int64"),
        "Float": pd.array(u, "Float64"),
        "boolean": pd.array(ROW % 4 == 0, "boolean"),
        "day": day,
        "zoned": day.tz_localize("Europe/Paris"),
        "wave": pd.to_datetime(np.where(ROW % 2, "2020-03-01", "2021-03-01")),
    }
    return pd.DataFrame({"x": x, "u": u, "arm": arm} | outcomes | design | awkward | types)


DATA = simulate(RNG)
X = DATA[["x", "u", "arm"]].to_numpy(float)
WIDE = RNG.integers(-1, 2, (40, 280)).astype(float)
MANY = RNG.integers(-1, 2, (N, 26)) / 4
LEVELS = pd.DataFrame(
    {
        "y": np.arange(4200) // 105 % 2,
        "x": RNG.integers(-2, 3, 4200),
        "level": [f"l{row % 105}" for row in range(4200)],
    }
)

TERMS = "x + arm + colour"
BINARY, COUNTS, GRADES, KINDS = (f"{y} ~ {TERMS}" for y in ("y", "count", "grade", "kind"))
MIXED = "ym ~ x + arm + (1 | group)"
FIXED, RIDGE = {"fixed": {"x": 0.5}}, {"penalty": jl.L2(0.02)}
POISSON, ORDINAL, SOFTMAX = ({"loss": loss} for loss in ("poisson", "ordinal", "softmax"))
MATCHED = {"loss": "conditional", "within": "group"}
LAPSING = {"loss": own.lapsing, "parameters": {"lapse": jl.Parameter(0.05, (0, 0.4))}}
BOUNDED = LAPSING | {"parameters": {"lapse": jl.Parameter(0.01, (0, 0.02))}}
SURVEY = {"sampling_weights": "w", "cluster": "group", "strata": "site", "fpc": "total"}
FOCAL = jl.losses.focal(2)

# A formula for DATA, or the two arguments of `fit`; then its options.
FITS = {
    "logistic": (BINARY, {}),
    "no intercept": (f"y ~ 0 + {TERMS}", {}),
    "probit": (BINARY, {"loss": "probit"}),
    "cloglog": (BINARY, {"loss": "cloglog"}),
    "softmax": (KINDS, SOFTMAX | {"reference": "q"}),
    "softmax ridge": (KINDS, SOFTMAX | RIDGE),
    "softmax lasso": (KINDS, SOFTMAX | {"penalty": jl.L1(0.01)}),
    "risk ratios": (BINARY, POISSON),
    "counts": (COUNTS, POISSON),
    "counts, model errors": (COUNTS, POISSON | {"cov": "model", "offset": "off"}),
    "counts, ridge": (COUNTS, POISSON | RIDGE),
    "counts, clusters": (COUNTS, POISSON | {"cluster": "group", "freq_weights": "w"}),
    "counts, fixed": (COUNTS, POISSON | FIXED),
    "counts, redundant": (f"{COUNTS} + twice", POISSON),
    "fixed slope": (BINARY, FIXED),
    "fixed intercept": (BINARY, {"fixed": {"Intercept": 0.2}}),
    "fixed, clusters": (BINARY, FIXED | {"cluster": "group"}),
    "fixed, trials": (f"k ~ {TERMS}", FIXED | {"trials": "n"}),
    "fixed, ridge": (BINARY, FIXED | RIDGE),
    "fixed, probit": (BINARY, FIXED | {"loss": "probit"}),
    "fixed, custom loss": (BINARY, FIXED | {"loss": cauchit}),
    "ordinal": (GRADES, ORDINAL),
    "ordinal, probit": (GRADES, {"loss": "ordinal_probit"}),
    "ordinal, nonparallel": (GRADES, ORDINAL | {"nonparallel": ["arm"]}),
    "ordinal, levels": (KINDS, ORDINAL | {"levels": ["r", "p", "q"], "cluster": "group"}),
    "ordinal, fixed": (GRADES, ORDINAL | FIXED),
    "ordinal, ridge": (GRADES, ORDINAL | RIDGE),
    "conditional": (BINARY, MATCHED),
    "conditional, constant term": (f"{BINARY} + site", MATCHED),
    "mixed": (MIXED, {}),
    "mixed, nodes": (MIXED, {"nodes": 1}),
    "mixed, slope": ("ym ~ x + arm + (1 + x | group)", {"nodes": 5}),
    "mixed, zero variance": ("boolean ~ x + arm + (1 | group)", {}),
    "custom loss": (BINARY, {"loss": cauchit}),
    "focal": (BINARY, {"loss": FOCAL}),
    "parameter": ("yl ~ x + u + arm", LAPSING),
    "parameter, mean": ("yl ~ x + u + arm", LAPSING | {"mean": own.without_lapses}),
    "parameter, fixed": ("yl ~ x + u + arm", LAPSING | {"fixed": {"lapse": 0.05}}),
    "parameter on its bound": ("yl ~ x + u + arm", BOUNDED),
    "formula parameter": (
        BINARY,
        {"loss": own.heteroskedastic, "parameters": {"log_scale": "0 + u"}},
    ),
    "loss of trials": (f"k ~ {TERMS}", {"loss": own.binomial, "trials": "n"}),
    "beta-binomial": (
        f"k ~ {TERMS}",
        {"loss": own.beta_binomial, "trials": "n", "parameters": {"log_precision": "1"}},
    ),
    "numeric outcome": (f"size ~ {TERMS}", {"loss": own.gamma}),
    "density": (
        f"size ~ {TERMS}",
        {"loss": own.normal, "parameters": {"log_sd": jl.Parameter()}, "cov": "model"},
    ),
    "within": (
        "ym ~ x + arm",
        {"loss": own.two_classes, "within": "group", "parameters": {"gap": jl.Parameter(1.0)}},
    ),
    "ridge": (BINARY, RIDGE),
    "lasso": (BINARY, {"penalty": jl.L1(0.02)}),
    "elastic net": (BINARY, {"penalty": jl.ElasticNet(0.03, 0.5, standardize=True)}),
    "firth": (f"{BINARY} + sure", {"penalty": jl.Firth()}),
    "custom penalty": (BINARY, {"penalty": quartic}),
    "offset": (BINARY, {"offset": "off"}),
    "trials": (f"k ~ {TERMS}", {"trials": "n"}),
    "trials, robust": (f"k ~ {TERMS}", {"trials": "n", "cov": "HC3"}),
    "frequencies": (BINARY, {"freq_weights": "w"}),
    "sampling weights": (BINARY, {"sampling_weights": "w"}),
    "clusters": (BINARY, {"cluster": "group"}),
    "survey": (BINARY, SURVEY | {"subset": "u > -1.5"}),
    "many robust errors": ((MANY, DATA.y), {"cluster": ROW // 2}),
    "redundant": (f"{BINARY} + twice", {}),
    "incomplete": (f"{BINARY} + gap", {}),
    "timestamps": (f"{BINARY} + stamp", {}),
    "powers of a year": ("y ~ x + arm + year + I(year**2) + I(year**3)", {}),
    "rare": (f"{BINARY} + rare", {}),
    "transforms": ("y ~ x + bs(u, df=3) + scale(year) + arm * cut(n, 2)", {}),
    "text": ("word ~ x + arm + object", {"event": "no"}),
    "string": ("y ~ x + arm + string", {}),
    "arrow": ("y ~ x + arm + arrow", {}),
    "category": ("y ~ x + arm + category", {}),
    "nullable": ("y ~ x + arm + Int + Float + boolean", {}),
    "dates": ("y ~ x + arm + I(day.dt.year - 2020) + I(zoned.dt.month) + C(wave)", {}),
    "optax": (BINARY, {"solver": optax.adam(0.05)}),
    "profiled": (BINARY, {}),
    "profiled by term": (BINARY, {}),
    "profiled counts": (COUNTS, POISSON | {"cov": "model"}),
    "profiled ordinal by term": (GRADES, ORDINAL),
    "arrays": ((X, DATA.y.to_numpy()), {}),
    "sparse": ((sparse.csr_array(X), DATA.y), {}),
    "wide ridge": ((WIDE, DATA.y[:40]), {"penalty": jl.L2(1.0)}),
    "wide softmax ridge": ((WIDE[:, :90], DATA.kind[:40]), SOFTMAX | {"penalty": jl.L2(1.0)}),
    "wide lasso": ((WIDE, DATA.y[:40]), {"penalty": jl.L1(0.1)}),
    "many levels": (("y ~ x + level", LEVELS), {}),
}
ASKED_BEFORE = {
    "profiled": "profile",
    "profiled counts": "profile",
    "profiled by term": "profile of x",
    "profiled ordinal by term": "profile of x",
}
RESAMPLED = [
    *("logistic", "rare", "softmax", "lasso", "firth", "clusters", "survey", "trials", "redundant"),
    *("counts", "fixed slope", "ordinal", "conditional", "mixed", "parameter", "numeric outcome"),
]
SCHEMES = {
    "parametric": {"kind": "parametric"},
    "bayesian": {"kind": "bayesian"},
    "strata": {"strata": "y"},
    "by cluster": {"cluster": "group"},
}
OPTIONS = {
    "L1": {"penalty": jl.L1(0.01, standardize=True)},
    "L2": {"penalty": jl.L2(np.array([0.01, 0.1]))},
    "ElasticNet": {"penalty": jl.ElasticNet(0.02, 0.3)},
    "Firth": {"penalty": jl.Firth()},
    "Parameter": BOUNDED,
    "focal loss": {"loss": FOCAL},
    "label smoothing": {"loss": jl.losses.label_smoothing(0.1)},
}


def results():
    """Each name, with its result and some new rows for it."""
    rows, fits = DATA[:6], {}
    lay_out(DATA[["y", "x", "u", "arm", "colour", "group"]].to_parquet())
    with mock.patch.object(Path, "absolute", lambda path: path):  # keep the file's path relative
        files = jl.ParquetFiles(PARQUET, chunk_rows=50)
    streams = {
        "stream": ((BINARY, files), {}),
        "stream, clusters": ((BINARY, files), {"cluster": "group"}),
    }
    for name, (given, options) in (FITS | streams).items():
        model, data = (given, DATA) if isinstance(given, str) else given
        fits[name] = jl.fit(model, data, **options)
        if name in ASKED_BEFORE:
            KEPT[ASKED_BEFORE[name]](fits[name], None)
        source = model if not isinstance(model, str) else DATA if data is files else data
        yield name, fits[name], source[:6]

    fit = fits["logistic"]
    for name in RESAMPLED:
        yield f"bootstrap: {name}", fits[name].bootstrap(24), rows
    for name, options in SCHEMES.items():
        yield f"bootstrap: {name}", fit.bootstrap(24, **options), rows
    yield "bootstrap: indices", fit.bootstrap(indices=RNG.integers(0, N, (24, N))), rows
    yield "bootstrap: mixed, parametric", fits["mixed"].bootstrap(24, kind="parametric"), rows

    tables = [DATA.assign(u=DATA.gap.fillna(guess)) for guess in (-1, 0, 1)]
    for name, (y, options) in {
        "logistic": ("y", {}),
        "counts": ("count", POISSON),
        "ordinal": ("grade", ORDINAL),
    }.items():
        pooled = jl.pool([jl.fit(f"{y} ~ x + u + arm", table, **options) for table in tables])
        yield f"pooled: {name}", pooled, rows

    yield "path", jl.fit_path(BINARY, DATA, alphas=4), rows
    yield "path: softmax", jl.fit_path(KINDS, DATA, alphas=3, l1_ratio=0, cv=None, **SOFTMAX), rows
    yield "many", jl.fit_many("y ~ x + arm", DATA, by="colour"), None
    yield "many: separated", jl.fit_many("y ~ x", DATA, by="group"), None
    yield "statistic", jl.bootstrap(lambda d: d[["x", "u"]].mean(), DATA, 24, cluster="group"), None
    yield "summary", fit.summary(), None
    yield "table", jl.odds_ratio_table(BINARY, DATA), None
    yield "risks", fit.risks("colour"), None
    yield "influence", jl.fit("y ~ x", DATA[:30]).influence(leave_one_out=True), None
    yield "evaluation", jl.evaluate(DATA.word, fit.predict_proba()), None
    yield (
        "derivatives",
        jl.check_derivatives(quartic, np.ones(3), gradient=lambda b: 0.06 * b),
        None,
    )
    yield "estimator", LogisticRegression().fit(DATA[["x", "u"]], DATA.word), rows[["x", "u"]]
    yield "estimator: softmax", LogisticRegression(l1_ratio=0.5).fit(X, DATA.kind), X[:6]
    yield "files", files, None
    for name, option in OPTIONS.items():
        yield name, option, DATA[["yl", "x", "u"]]


def plain(rows):
    if not isinstance(rows, pd.DataFrame):
        return rows.toarray() if sparse.issparse(rows) else rows
    return {
        name: [
            None if pd.isna(v) else v.to_pydatetime() if isinstance(v, pd.Timestamp) else v
            for v in column.tolist()
        ]
        for name, column in rows.items()
    }


def answers(result, questions, new):
    """A question that this result cannot answer is left out."""
    found = {}
    for name, ask in questions.items():
        with contextlib.suppress(jl.DataError, jl.ConvergenceError):
            if (answer := ask(result, new)) is not None:
                found[name] = {"numbers": numbers(answer), "labels": labels(answer)}
    return found


def as_pickle(result, rows):
    kind = "option" if isinstance(result, dict) else type(result).__name__
    entry = {"kind": kind, "pickle": pickle.dumps(result), "new": plain(rows)}
    opened, new = pickle.loads(entry["pickle"]), new_rows(entry)
    solved = SOLVED.get(kind, {})
    if kind == "Fit" and result.coef.size > 24:  # these would refit it once for each coefficient
        solved = {name: solved[name] for name in ("fitted", "refits")}
    return entry | {
        "printed": "" if kind == "option" else str(opened),
        "read": answers(opened, READ.get(kind, {}), new),
        "solved": answers(opened, solved, new),
    }


def as_model(name, fit, entry):
    options = FITS.get(name, (None, {}))[1]
    functions = {key: options[key] for key in ("loss", "mean") if callable(options.get(key))}
    fit.save("model.json", groups="random effects" in entry["read"])
    opened = jl.load("model.json", **functions)
    found = answers(opened, READ["Fit"] | KEPT, new_rows(entry))
    return {
        "file": Path("model.json").read_text("utf-8"),
        "functions": {
            key: "focal" if each is FOCAL else each.__name__ for key, each in functions.items()
        },
        "printed": str(opened),
        "read": {key: each | {"numbers": each["numbers"].tolist()} for key, each in found.items()},
    }


def add(name, contents):
    if (HERE / name).exists():
        print(f"{name} exists, and is left as it is.")
    else:
        (HERE / name).write_bytes(lzma.compress(contents, preset=9 | lzma.PRESET_EXTREME))


def main():
    warnings.simplefilter("ignore", jl.DataWarning)
    entries, models = {}, {}
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for name, result, rows in results():
            entries[name] = as_pickle(result, rows)
            if type(result) is jl.Fit:
                models[name] = as_model(name, result, entries[name])
        stored = {"entries": entries, "parquet": PARQUET.read_bytes()}
    add(f"format_{PICKLE_FORMAT}_every_kind.pickle.xz", pickle.dumps(stored))
    add(f"model_{saving.VERSION}_every_kind.json.xz", json.dumps(models).encode())


if __name__ == "__main__":
    main()
