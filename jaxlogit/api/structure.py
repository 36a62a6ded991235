"""From the options that shape a likelihood to the rows that it needs, and then to its family."""

import inspect
import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxlogit.checks import require_count
from jaxlogit.core.parameters import Parameter
from jaxlogit.data.blocks import Block, Dataset
from jaxlogit.data.chunks import require_dense, single_trials, weights_of
from jaxlogit.data.further import MultiPredictorDesign, main_design
from jaxlogit.data.groups import require_nested
from jaxlogit.errors import DataError
from jaxlogit.families import lookup
from jaxlogit.families.family import Family
from jaxlogit.families.joint import Sets, Structure, group_numbers
from jaxlogit.families.mixed import MOST_EFFECTS
from jaxlogit.names import listing, nearest

_MOST_NODES = 25_000  # over all the effects


@dataclass(frozen=True)
class Likelihood:
    loss: Any
    mean: Any = None
    parameters: Any = None
    fixed: Any = None
    within: Any = None
    levels: Any = None
    nonparallel: Any = None
    nodes: Any = None

    def __post_init__(self) -> None:
        name = lookup.name_of(self.loss)
        is_own, is_ordinal = name is None, name in lookup.ORDINAL
        own, ordinal = "a loss of your own", 'loss="ordinal"'
        for option, fits, needs in (
            ("mean", is_own, own),
            ("parameters", is_own, own),
            ("within", is_own or name == "conditional", f'loss="conditional", or {own}'),
            ("levels", is_ordinal, ordinal),
            ("nonparallel", is_ordinal, ordinal),
            ("fixed", name != "softmax", "another loss than softmax"),
        ):
            if getattr(self, option) is not None and not fits:
                raise DataError(f"{option}= needs {needs}, but the loss is {name or 'custom'}.")
        if name == "conditional" and self.within is None:
            raise DataError('loss="conditional" needs within=, the column of the matched sets.')
        if not (self.mean is None or callable(self.mean)):
            raise DataError(f"mean must be a function of z and the parameters, not {self.mean!r}.")
        for option, example in (("parameters", "'log_scale': '0 + x'"), ("fixed", "'x': 0")):
            if not isinstance(getattr(self, option), Mapping | None):
                raise DataError(f"{option} must be a dict by name, as in {{{example}}}.")
        for key, kind in (self.parameters or {}).items():
            if not (isinstance(key, str) and isinstance(kind, str | Parameter)) or key == "trials":
                raise DataError(
                    f"parameters[{key!r}] must be a formula such as '0 + x', or a "
                    "jl.Parameter(init, bounds), under the name of a keyword of the loss."
                )
        if is_own:
            self._require_keywords()

    def _require_keywords(self) -> None:
        keywords = [*(self.parameters or {}), *["trials"] * lookup.takes_trials(self.loss)]
        try:
            inspect.signature(self.loss).bind(0, 0, **dict.fromkeys(keywords))
        except TypeError as error:
            raise DataError(
                f"The loss must take (z, y), and each of parameters= by keyword: {error}."
            ) from None
        except ValueError:
            pass  # it has no signature, and tracing will tell

    def reading(self, sparse: bool) -> dict[str, Any]:
        """The keywords of `prepare`. `sparse` says whether the other options allow a sparse X."""
        name = lookup.name_of(self.loss)
        is_plain = name in (*lookup.BINARY, "softmax") and not self.fixed
        is_ordinal = name in lookup.ORDINAL
        further = {k: v if isinstance(v, str) else None for k, v in (self.parameters or {}).items()}
        return {
            "multiclass": is_ordinal or name == "softmax",
            "within": self.within,
            "needs": {
                "is_ordered": is_ordinal,
                "levels": self.levels,
                "may_be_number": name in (None, "poisson"),
                "takes_trials": lookup.takes_trials(self.loss),
                "further": tuple(further.items()),
                "may_be_random": name in lookup.BINARY,
                "may_be_sparse": sparse and is_plain,
            },
        }

    def family(self, dataset: Dataset) -> Family:
        return lookup.structured_family(
            self.loss, self.mean, dataset.outcome, self._structure(dataset)
        )

    def _structure(self, dataset: Dataset) -> Structure | None:
        name, takes_trials = lookup.name_of(self.loss), lookup.takes_trials(self.loss)
        design, within, is_ordinal = dataset.design, dataset.within, name in lookup.ORDINAL
        further = design.further if isinstance(design, MultiPredictorDesign) else ()
        effects = len(further[0].names) if further and not self.parameters else 0
        if self.nodes is not None:
            _check_nodes(self.nodes, effects)
        is_binary = not (is_ordinal or takes_trials or dataset.outcome.is_number)
        if is_binary and not (further or within or self.fixed):
            return None

        require_dense(dataset, "This model")
        block: Block = next(iter(single_trials(dataset.blocks)))
        if within:
            _check_groups(dataset, block, effects)
        if name == "poisson" and block.y.min() < 0:
            raise DataError(
                f'loss="poisson" is for counts, but {dataset.outcome.name!r} goes down to '
                f"{block.y.min():g}. If that stands for a gap, make it NaN."
            )
        if is_ordinal and not design.intercept:
            raise DataError(
                "An ordinal model's thresholds are its intercepts, so keep the intercept."
            )
        given = zip((self.parameters or {}).items(), further, strict=False)
        parameters = tuple(
            (k, v if isinstance(v, Parameter) else len(f.names)) for (k, v), f in given
        )
        fixed = tuple(self.fixed.items()) if self.fixed else ()
        for key, value in fixed:
            if not (isinstance(value, numbers.Real) and np.isfinite(float(value))):
                raise DataError(f"fixed[{key!r}] must be a number, not {value!r}.")
        return Structure(
            design.names,
            design.intercept,
            len(main_design(design).names),
            parameters,
            tuple((key, float(value)) for key, value in fixed),
            within,
            effects,
            self.nodes and int(self.nodes),
            self._nonparallel(dataset),
            takes_trials,
            _examples(block) if name in (None, "poisson") else (0.0, 1.0),
        )

    def _nonparallel(self, dataset: Dataset) -> tuple[int, ...]:
        chosen, terms = self.nonparallel, dataset.design.terms
        chosen = [chosen] if isinstance(chosen, str) else [] if chosen is None else chosen
        if np.ndim(chosen) != 1:
            raise DataError(f"nonparallel must list terms of the formula, not {chosen!r}.")
        for term in chosen:
            if term not in terms:
                hint = nearest(term, terms) or f" They are {listing(list(terms))}."
                raise DataError(f"nonparallel names {term!r}, which is not a term.{hint}")
        return tuple(sorted({j for term in chosen for j in terms[term]}))


def _check_nodes(nodes: Any, effects: int) -> None:
    if not effects:
        raise DataError("nodes= is for random effects, as in 'y ~ x + (1 | group)'.")
    require_count(nodes, "nodes")
    if nodes > (most := min(int(_MOST_NODES ** (1 / effects)), 300)):
        raise DataError(f"nodes can be at most {most} here. Leave it out to have it chosen.")


def _check_groups(dataset: Dataset, block: Block, effects: int) -> None:
    if effects > MOST_EFFECTS:
        raise DataError(
            f"Each group has {effects} random effects, and quadrature can take {MOST_EFFECTS}: "
            "an intercept and two slopes. Leave out some slopes."
        )
    if dataset.weight_kind == "sampling" or dataset.strata is not None:
        raise DataError(
            f"The likelihood is of whole groups of {dataset.within}, so it cannot weight rows as a "
            "survey does. Leave out the survey's design, or fit the rows with cluster=."
        )
    if block.cluster is not None:
        require_nested(block, block.cluster, "cluster")


def _examples(block: Block) -> tuple[float, ...]:
    """Outcomes to try a loss on. A saved model keeps them, so they are none of the user's own."""
    if block.group is not None and group_numbers(block).max() >= 0:
        sizes = Sets.of(block).sizes
        size = int(min(sizes[sizes > 1], default=1))
        low, *_, high = _examples(block._replace(group=None))
        return (high, *[low] * (size - 1))
    y = block.y[weights_of(block) > 0]
    if np.isin(y, (0, 1)).all() or block.size is not None:
        return (0.0, 1.0)
    if y.min() < 0:
        return (-1.5, 0.25, 2.5)
    if y.max() <= 1:
        return (0.125, 0.5, 0.75)
    return (float(y.min() > 0), 2.0, 5.0) if np.all(y % 1 == 0) else (0.25, 1.5, 4.5)
