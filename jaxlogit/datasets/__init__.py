"""Small public data sets, as distributed with R and its packages.

>>> birthwt().shape
(189, 10)
"""

from importlib.resources import files

import pandas as pd


def _load(name: str) -> pd.DataFrame:
    with files(__name__).joinpath(f"{name}.csv").open("rb") as file:
        return pd.read_csv(file)


def birthwt() -> pd.DataFrame:
    """Low birth weight. Baystate Medical Center, 1986; Hosmer and Lemeshow (1989); R's MASS."""
    return _load("birthwt")


def esoph() -> pd.DataFrame:
    """Oesophageal cancer: `ncases` out of `n`. Breslow and Day (1980); R's datasets."""
    return _load("esoph")


def endometrial() -> pd.DataFrame:
    """Tumour grade, separated by `NV`. Heinze and Schemper (2002); R's brglm2."""
    return _load("endometrial")


def sex2() -> pd.DataFrame:
    """Urinary tract infection, separated by `dia`. Foxman et al. (1997); R's logistf."""
    return _load("sex2")


def housing() -> pd.DataFrame:
    """Three levels of satisfaction, with counts in `Freq`. Madsen (1976); R's MASS."""
    return _load("housing")


def bacteria() -> pd.DataFrame:
    """Repeated tests of each child (`ID`). Menzies School of Health Research; R's MASS."""
    return _load("bacteria")


def wine() -> pd.DataFrame:
    """Bitterness, rated from 1 to 5 by nine judges. Randall (1989); R's ordinal."""
    return _load("wine")


def infert() -> pd.DataFrame:
    """Infertility, matched by `stratum`. Trichopoulos et al. (1976); R's datasets."""
    return _load("infert")


def toenail() -> pd.DataFrame:
    """Infection at up to seven visits of each patient (`ID`). De Backer et al. (1998); R's mice."""
    return _load("toenail")


def cbpp() -> pd.DataFrame:
    """Pleuropneumonia in herds: `incidence` out of `size`. Lesnoff et al. (2004); R's lme4."""
    return _load("cbpp")


def immunisation() -> pd.DataFrame:
    """Children in mothers (`mom`) in communities. Rodríguez and Goldman (2001); R's mlmRev."""
    return _load("immunisation")


def aggression() -> pd.DataFrame:
    """People (`id`) crossed with questions (`item`). De Boeck and Wilson (2004); R's lme4."""
    return _load("aggression")


def litters() -> pd.DataFrame:
    """Rat fetuses: `dead` out of `size`. Shepard, Mackler and Finch (1980); R's VGAM."""
    return _load("litters")


def pima_train() -> pd.DataFrame:
    """Diabetes. US National Institute of Diabetes and Digestive and Kidney Diseases; R's MASS."""
    return _load("pima_train")


def pima_test() -> pd.DataFrame:
    """The held-out rows that go with `pima_train`."""
    return _load("pima_test")


def schools() -> pd.DataFrame:
    """Two samples of schools, "stratified" by `stype` and "clustered" by `dnum`, with weights `pw`.

    California Department of Education; `apistrat` and `apiclus1` of R's survey.
    """
    return _load("schools")
