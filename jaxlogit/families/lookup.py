"""From the `loss` option to its family."""

import difflib
import functools
import inspect
from dataclasses import replace
from typing import Any

from jax.tree_util import Partial

from jaxlogit.core import losses
from jaxlogit.core.likelihood import log_probabilities
from jaxlogit.core.traced_objective import ORDINAL
from jaxlogit.data.blocks import Outcome
from jaxlogit.errors import DataError
from jaxlogit.families.binary import Binary
from jaxlogit.families.conditional import Conditional, no_link
from jaxlogit.families.custom import custom_family
from jaxlogit.families.family import Family
from jaxlogit.families.general import general_family
from jaxlogit.families.joint import Structure
from jaxlogit.families.mixed import Mixed, population_link
from jaxlogit.families.ordinal import Ordinal, cumulative_link
from jaxlogit.families.softmax import Softmax

BINARY = ("logistic", "probit", "cloglog")
NAMES = (*losses.BY_NAME, *ORDINAL, "conditional")
_SYNONYMS = {
    **dict.fromkeys(["logit", "binomial", "log_loss", "cross_entropy"], "logistic"),
    **dict.fromkeys(["multinomial", "multinom"], "softmax"),
    **dict.fromkeys(["ordinal_logit", "polr", "clm"], "ordinal"),
    "clogit": "conditional",
}


def name_of(loss: Any) -> str | None:
    """The name of a built-in loss, however it was given, or None for a user's function."""
    if isinstance(loss, str) and loss in NAMES:
        return loss
    if not callable(loss):
        raise DataError(
            f"loss must be a function (z, y) -> scalar or one of {', '.join(NAMES)}, "
            f"not {loss!r}.{_suggestion(str(loss))}"
        )
    known = {**losses.BY_NAME, "conditional": losses.conditional}
    return next((name for name, function in known.items() if loss is function), None)


def _suggestion(name: str) -> str:
    """Only a synonym or a slip of the keys: a name that is merely similar is another model."""
    if name.lower() == "log":
        return " A log link gives risk ratios: for those, use risks() after a logistic fit."
    known = {each: each for each in NAMES} | _SYNONYMS
    spellings = [each for each in known if each[0] == name[:1].lower()]  # loglog is not cloglog
    close = difflib.get_close_matches(name.lower(), spellings, n=1, cutoff=0.83)
    return f" Did you mean {known[close[0]]!r}?" if close else ""


def takes_trials(loss: Any) -> bool:
    try:
        return callable(loss) and "trials" in inspect.signature(loss).parameters
    except ValueError:  # some compiled functions have no signature
        return False


def family_of(loss: Any, mean: Any = None) -> Family:
    """For a model whose predictors share one X."""
    name = name_of(loss)
    if name is None and not takes_trials(loss):
        return custom_family(loss, mean)
    if name not in losses.BY_NAME:
        what = "A loss that takes trials" if name is None else f"loss={name!r}"
        raise DataError(f"{what} works only in jl.fit.")
    return _built_in(name) if loss == name else replace(_built_in(name), given=loss)


def structured_family(
    loss: Any, mean: Any, outcome: Outcome, structure: Structure | None
) -> Family:
    name = name_of(loss)
    if structure is None:
        return family_of(loss, mean).of(outcome)
    shared = {"outcome": outcome, "structure": structure, "is_monotone": False}
    if name in ORDINAL:
        binary = _built_in(ORDINAL[name].__name__)
        link, title = Partial(cumulative_link, binary.loss), name.replace("_", " ")
        return Ordinal(loss, title, binary.loss, link, has_odds=binary.has_odds, **shared)
    if name == "conditional":
        binary, title = _built_in("logistic"), "conditional logistic"
        return Conditional(
            loss, title, binary.loss, Partial(no_link), has_odds=True, has_mean=False, **shared
        )
    if structure.effects:
        binary = _built_in(name)
        link = population_link(binary.loss)
        return Mixed(loss, binary.name, binary.loss, link, has_odds=binary.has_odds, **shared)
    return general_family(loss, losses.BY_NAME[name] if name else loss, mean, outcome, structure)


@functools.cache
def _built_in(name: str) -> Family:
    if name == "poisson":
        return replace(custom_family(losses.poisson), given=name)
    kind, loss = Binary if name in BINARY else Softmax, Partial(losses.BY_NAME[name])
    loss = losses.on_vectors(loss, ()) if kind.has_event else loss
    loss = losses.LOGISTIC if name == "logistic" else loss
    has_odds = name in ("logistic", "softmax")
    return kind(name, name, loss, Partial(log_probabilities, loss), has_odds=has_odds)
