"""From the `loss` option to its family."""

from dataclasses import replace
from typing import Any

from jax.tree_util import Partial

from jaxlogit.core import losses
from jaxlogit.core.likelihood import log_probabilities
from jaxlogit.errors import DataError
from jaxlogit.families.binary import Binary
from jaxlogit.families.custom import custom_family
from jaxlogit.families.family import Family
from jaxlogit.families.softmax import Softmax
from jaxlogit.names import nearest


def _built_in(kind: type[Family], name: str, has_odds: bool) -> Family:
    loss = Partial(losses.BY_NAME[name])
    loss = losses.on_vectors(loss, ()) if kind.has_event else loss
    return kind(name, name, loss, Partial(log_probabilities, loss), has_odds=has_odds)


_BY_NAME = {
    "logistic": _built_in(Binary, "logistic", has_odds=True),
    "softmax": _built_in(Softmax, "softmax", has_odds=True),
    "probit": _built_in(Binary, "probit", has_odds=False),
    "cloglog": _built_in(Binary, "cloglog", has_odds=False),
}


def family_of(loss: Any) -> Family:
    if isinstance(loss, str) and loss in _BY_NAME:
        return _BY_NAME[loss]
    for name, function in losses.BY_NAME.items():
        if loss is function:
            return replace(_BY_NAME[name], given=loss)
    if not callable(loss):
        raise DataError(
            f"loss must be a function (z, y) -> scalar or one of {', '.join(_BY_NAME)}, "
            f"not {loss!r}.{nearest(loss, _BY_NAME)}"
        )
    return custom_family(loss)
