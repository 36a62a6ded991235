"""Write the fixtures of the current formats: `python tests/stored/make.py`, once for each format."""

import pickle
from pathlib import Path

import jaxlogit as jl
from jaxlogit.storage import PICKLE_FORMAT, saving


def main():
    here, births = Path(__file__).parent, jl.datasets.birthwt()
    fit = jl.fit("low ~ bs(age, df=3) + scale(lwt) + race + I(ptl > ptl.mean())", births)
    results = {
        "transforms": fit,
        "firth": jl.fit("HG ~ NV + PI", jl.datasets.endometrial(), penalty=jl.Firth()),
        "trials": jl.fit("ncases ~ alcgp", jl.datasets.esoph(), trials="n", loss="probit"),
        "focal": jl.fit(births[["age", "lwt"]], births.low, loss=jl.losses.focal()),
        "bootstrap": jl.fit("race ~ age + ht", births, loss="softmax").bootstrap(40),
        "path": jl.fit_path("low ~ age + lwt + smoke", births, alphas=4),
        "many": jl.fit_many("low ~ smoke", births, by="race"),
    }
    stored = {
        "printed": {name: repr(result) for name, result in results.items()},
        "results": results,
        "intervals": fit.predict_interval(births[:9]).to_numpy(),
        "resamples": fit.bootstrap(8).coef.to_numpy(),
    }
    (here / f"format_{PICKLE_FORMAT}.pickle").write_bytes(pickle.dumps(stored))
    fit.save(here / f"model_{saving.VERSION}.json")


if __name__ == "__main__":
    main()
