"""A user's loss, penalty and prior, which are traced again on loading.

By then a function may read another value from a global, so some of its values are stored with it.
"""

from dataclasses import replace
from typing import Any, cast

import numpy as np

from jaxlogit.data.blocks import Outcome
from jaxlogit.errors import DataError
from jaxlogit.families.family import Family, Structure
from jaxlogit.families.lookup import NAMES, family_of, name_of
from jaxlogit.fitting.model import CustomPenalty, Model
from jaxlogit.fitting.priors import with_prior
from jaxlogit.fitting.specification import custom_penalty
from jaxlogit.runtime.precision import in_float64
from jaxlogit.storage.values import newer

_Z = np.concatenate([np.linspace(-5, 5, 21), [-30, -15, -8, 8, 15, 30]]) + 0.0123
# Far out, a plainly written loss keeps few digits, and not the same ones on every machine.
_TOLERANCE = np.where(np.abs(_Z) < 6, 1e-8, 1e-2)
_TRAITS = (
    *("name", "is_likelihood", "has_odds", "is_monotone", "is_convex", "is_log_linear"),
    *("scale", "mean_range", "has_mean"),
)


def loss_values(family: Family) -> np.ndarray:
    """As outcomes × points, and then any values of the user's mean."""
    values = np.atleast_2d(family.probe(_Z))
    if family.mean is None:
        return values
    return np.vstack([values, family.probe_mean(_Z)])


def family_parts(family: Family) -> tuple:
    """What was found out about a user's loss is kept, since rounding could tip it elsewhere."""
    traits, values = {}, None
    if name_of(family.given) is None:
        traits, values = {name: getattr(family, name) for name in _TRAITS}, loss_values(family)
    return family.given, family.outcome, family.structure, traits, values, family.mean


def traced_family(
    loss: Any, outcome: Outcome, structure: Structure, traits: dict, values: Any, mean: Any
) -> Family:
    if isinstance(loss, str) and loss not in NAMES:
        raise newer(f"loss {loss!r}")
    if unknown := sorted(traits.keys() - set(_TRAITS)):
        raise newer(f"family's {unknown[0]!r}")
    family = family_of(loss, mean, outcome, structure)
    if values is not None:
        require_same_loss(family, values)
    return family if name_of(loss) else replace(family, **traits)


def require_same_loss(family: Family, values: np.ndarray) -> None:
    if not _agree(loss_values(family), values, _TOLERANCE):
        raise _changed("loss")


@in_float64
def probe(loss: Any, earlier: np.ndarray | None = None) -> np.ndarray | None:
    """A custom loss's values, checked against any earlier ones: the estimator keeps no family."""
    if isinstance(loss, str):
        return None
    family = family_of(loss)
    if earlier is None:
        return loss_values(family)
    require_same_loss(family, earlier)
    return earlier


def _penalty_values(penalty: Any, size: int) -> np.ndarray:
    points = np.outer([0.01, 0.3, -1, 10], np.cos(np.arange(size) + 0.5))
    return np.array([float(penalty.traced(point)) for point in points])


def with_probed_penalty(model: Model) -> Model:
    """Some values of a custom penalty take the place of its traced program."""
    penalty = model.penalty
    if not isinstance(penalty, CustomPenalty) or penalty.traced is None:
        return model
    return replace(model, penalty=penalty._replace(traced=_penalty_values(penalty, model.size)))


def traced_model(**parts: Any) -> Model:
    model = Model(**parts | {"family": parts["family"].on(parts["design"])})
    if (prior := model.prior) is not None and prior.given is not None:
        model = with_prior(model, prior.given)
        if not _agree(cast(Any, model.prior).values, prior.values, 1e-8):
            raise _changed("prior")
    stored = model.penalty
    if not isinstance(stored, CustomPenalty) or stored.given is None:
        return model
    penalty, _ = custom_penalty(stored.given, model.family)
    if not _agree(_penalty_values(penalty, model.size), stored.traced, 1e-8):
        raise _changed("penalty")
    return replace(model, penalty=penalty)


def _agree(found: np.ndarray, stored: Any, tolerance: Any) -> bool:
    """Wherever a value was stored."""
    return bool(np.all(np.isclose(found, stored, tolerance, 1e-14) | np.isnan(stored)))


def _changed(role: str) -> DataError:
    return DataError(
        f"The {role} gives other values than when the model was fitted. Use the same function, "
        "with the same values of any globals that it reads, or fit the model again."
    )
