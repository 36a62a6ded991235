"""Write the current formats' fixtures: `PYTHONPATH=tests python tests/stored/make.py`."""

import pickle
from pathlib import Path

import numpy as np
from likelihoods import lapsing

import jaxlogit as jl
from jaxlogit import datasets
from jaxlogit.storage import PICKLE_FORMAT, saving

BIRTHS = datasets.birthwt()
LAPSE = {"lapse": jl.Parameter(0.02, bounds=(0, 0.5))}
SAVED = {
    "transforms": ("low ~ bs(age, df=3) + scale(lwt) + race + I(ptl > ptl.mean())", BIRTHS, {}),
    "clusters": ("low ~ ns(age, df=2) + cut(lwt, 2)", BIRTHS, {"cluster": "lwt"}),
    "firth": ("HG ~ NV + PI", datasets.endometrial(), {"penalty": jl.Firth()}),
    "trials": ("ncases ~ alcgp", datasets.esoph(), {"trials": "n", "loss": "probit"}),
    "ordinal": ("rating ~ temp + contact", datasets.wine(), {"loss": "ordinal"}),
    "conditional": (
        "case ~ induced",
        datasets.infert(),
        {"loss": "conditional", "within": "stratum"},
    ),
    "mixed": ("incidence ~ C(period) + (1 | herd)", datasets.cbpp(), {"trials": "size"}),
    "parameter": ("type ~ glu", datasets.pima_train(), {"loss": lapsing, "parameters": LAPSE}),
}


def main():
    here = Path(__file__).parent
    models = here / f"model_{saving.VERSION}"
    models.mkdir(exist_ok=True)
    results, predictions = {}, {}
    for name, (formula, data, options) in SAVED.items():
        results[name] = fit = jl.fit(formula, data, **options)
        fit.save(models / f"{name}.json")
        expected = None if name == "conditional" else np.asarray(fit.predict_proba(data[:9]))
        predictions[name] = data[:9].to_dict("list"), expected
    results |= {
        "focal": jl.fit(BIRTHS[["age", "lwt"]], BIRTHS.low, loss=jl.losses.focal()),
        "bootstrap": jl.fit("race ~ age + ht", BIRTHS, loss="softmax").bootstrap(40),
        "path": jl.fit_path("low ~ age + lwt + smoke", BIRTHS, alphas=4),
        "many": jl.fit_many("low ~ smoke", BIRTHS, by="race"),
    }
    stored = {
        "printed": {name: repr(result) for name, result in results.items()},
        "results": results,
        "predictions": predictions,
        "resamples": results["transforms"].bootstrap(8).coef.to_numpy(),
    }
    (here / f"format_{PICKLE_FORMAT}.pickle").write_bytes(pickle.dumps(stored))


if __name__ == "__main__":
    main()
