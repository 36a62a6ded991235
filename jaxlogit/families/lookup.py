"""From the `loss` option to its family."""

import difflib
import functools
import inspect
from dataclasses import replace
from typing import Any

import numpy as np
from jax.tree_util import Partial

from jaxlogit.core import losses
from jaxlogit.core.likelihood import log_probabilities
from jaxlogit.core.traced_objective import ORDINAL
from jaxlogit.data.blocks import Outcome
from jaxlogit.errors import DataError
from jaxlogit.families.binary import Binary, Poisson, log_link
from jaxlogit.families.conditional import Conditional, no_link
from jaxlogit.families.family import Family, Structure
from jaxlogit.families.mixed import Mixed
from jaxlogit.families.ordinal import Ordinal, cumulative_link
from jaxlogit.families.own_mixed import with_random_effects
from jaxlogit.families.population import population_link
from jaxlogit.families.recognition import custom_family
from jaxlogit.families.softmax import Softmax

BINARY = ("logistic", "probit", "cloglog")
NAMES = (*losses.BY_NAME, *ORDINAL, "conditional")
_BUILT_ON = {"ordinal": "logistic", "ordinal_probit": "probit", "conditional": "logistic"}
_EVENTS, _NO_OPTIONS = Outcome("y", (0, 1)), Structure()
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


def family_of(
    loss: Any, mean: Any = None, outcome: Outcome = _EVENTS, structure: Structure = _NO_OPTIONS
) -> Family:
    family = _without_bounds(loss, mean, outcome, structure)
    # The solver's coordinates then bend the loss, and may keep a separated estimate finite.
    return replace(family, is_monotone=False, is_convex=False) if structure.bounds else family


def _without_bounds(loss: Any, mean: Any, outcome: Outcome, structure: Structure) -> Family:
    name = name_of(loss)
    if name is None and structure.effects:
        of_a_row = Structure(likelihood=structure.likelihood)
        return with_random_effects(custom_family(loss, mean, outcome, of_a_row), structure)
    if name is None:
        return custom_family(loss, mean, outcome, structure)
    own: dict[str, Any] = {"given": loss, "outcome": outcome, "structure": structure}
    if name in losses.BY_NAME and not structure.effects:
        return replace(_built_in(name), **own)

    # These are built on a binary loss. No exact test tells whether their estimates are finite.
    binary = _built_in(_BUILT_ON.get(name, name))
    own |= {"loss": binary.loss, "has_odds": binary.has_odds, "is_monotone": False}
    if name in ORDINAL:
        link = Partial(cumulative_link, binary.loss)
        return Ordinal(name=name.replace("_", " "), link=link, **own)
    if name == "conditional":
        return Conditional(name="conditional logistic", link=Partial(no_link), **own)
    return Mixed(name=name, link=population_link(binary.link, structure.effects), **own)


def is_same_loss(a: Family, b: Family) -> bool:
    """Judged by their values, since two functions may share a name, or differ only in that."""
    names = name_of(a.given), name_of(b.given)
    if all(names):
        return names[0] == names[1]
    if a.n_predictors != b.n_predictors:  # a loss may have defaults for its parameters
        return a.given == b.given and 1 in (a.n_predictors, b.n_predictors)
    first, second = (family.probe(np.linspace(-2, 2, 5)) for family in (a, b))
    return first.shape == second.shape and np.allclose(first, second, equal_nan=True)


def require_simple(loss: Any) -> None:
    """For the fronts that take none of the options of `jl.fit` that shape a likelihood."""
    name = name_of(loss)
    if takes_trials(loss) or name not in (None, *losses.BY_NAME):
        what = "A loss that takes trials" if name is None else f"loss={name!r}"
        raise DataError(f"{what} works only in jl.fit.")


@functools.cache
def _built_in(name: str) -> Family:
    if name == "softmax":
        loss = Partial(losses.softmax)
        return Softmax(name, name, loss, Partial(log_probabilities, loss), has_odds=True)
    loss = losses.on_vectors(Partial(losses.BY_NAME[name]), ())
    if name == "poisson":
        traits: dict[str, Any] = {
            "is_likelihood": False,
            "is_monotone": False,
            "is_log_linear": True,
        }
        return Poisson(name, name, loss, Partial(log_link), scale="log", **traits)
    loss = losses.LOGISTIC if name == "logistic" else loss
    return Binary(name, name, loss, Partial(log_probabilities, loss), has_odds=name == "logistic")
