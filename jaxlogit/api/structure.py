"""From the options that shape a likelihood to the rows that it needs, and then to its family."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxlogit.checks import as_number, require_choice, require_count
from jaxlogit.core.parameters import Parameter
from jaxlogit.data.blocks import Dataset
from jaxlogit.data.chunks import chosen_columns, require_dense, single_trials, weights_of
from jaxlogit.data.further import further_of, main_design
from jaxlogit.data.loss_columns import LossColumn
from jaxlogit.data.sets import Sets, require_nested
from jaxlogit.errors import DataError
from jaxlogit.families import lookup, signatures
from jaxlogit.families.bounds import BoundedTerm
from jaxlogit.families.family import Family, Structure
from jaxlogit.families.mixed import MOST_EFFECTS
from jaxlogit.families.trial_rows import tried_on_rows
from jaxlogit.names import listing, nearest, position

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
    columns: Any = None
    bounds: Any = None
    is_declared: Any = False  # to be a likelihood
    information: Any = None

    def __post_init__(self) -> None:
        name = lookup.name_of(self.loss)
        is_own, is_ordinal = name is None, name in lookup.ORDINAL
        own, ordinal = "a loss of your own", 'loss="ordinal"'
        for option, fits, needs in (
            ("mean", is_own, own),
            ("parameters", is_own, own),
            ("columns", is_own, own),
            ("within", is_own or name == "conditional", f'loss="conditional", or {own}'),
            ("levels", is_ordinal or is_own, f"{ordinal}, or {own}"),
            ("nonparallel", is_ordinal, ordinal),
            ("fixed", name != "softmax", "another loss than softmax"),
            ("bounds", name != "softmax", "another loss than softmax"),
        ):
            if getattr(self, option) is not None and not fits:
                raise DataError(f"{option}= needs {needs}, but the loss is {name or 'custom'}.")
        if name == "conditional" and self.within is None:
            raise DataError('loss="conditional" needs within=, the column of the matched sets.')
        if not (self.mean is None or callable(self.mean)):
            raise DataError(f"mean must be a function of z and the parameters, not {self.mean!r}.")
        if not isinstance(self.is_declared, bool | np.bool_):
            raise DataError(f"likelihood must be True or False, not {self.is_declared!r}.")
        if self.information is not None:
            require_choice(self.information, "information", ("expected", "observed"))
        examples = {"parameters": "'scale': '0 + x'", "fixed": "'x': 0", "bounds": "'x': (0, None)"}
        for option, example in examples.items():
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

    @property
    def _columns(self) -> list[str]:
        columns = [self.columns] if isinstance(self.columns, str) else self.columns
        is_listed = isinstance(columns, Sequence) and all(isinstance(c, str) for c in columns)
        if not (is_listed or columns is None):
            raise DataError("columns must list names of the table's columns, as in ['dose'].")
        return list(columns or ())

    def _require_keywords(self) -> None:
        takes_trials = lookup.takes_trials(self.loss)
        keywords = [*(self.parameters or {}), *self._columns, *["trials"] * takes_trials]
        if twice := [name for name in keywords if keywords.count(name) > 1]:
            raise DataError(f"The loss would get two keywords named {twice[0]!r}. Rename one.")
        if takes_trials and self.levels is not None:
            raise DataError("With trials, y counts the events. Leave out levels=.")
        try:
            inspect.signature(self.loss).bind(0, 0, **dict.fromkeys(keywords))
        except TypeError as error:
            raise DataError(
                f"The loss must take (z, y), and parameters= and columns= by keyword: {error}."
            ) from None
        except ValueError:
            pass  # it has no signature, and tracing will tell

    def reading(self, sparse: bool, random: bool = True) -> dict[str, Any]:
        """The keywords of `prepare`, given whether a sparse X and random effects are allowed."""
        name = lookup.name_of(self.loss)
        further: dict[str, str | None] = {}
        for key, kind in (self.parameters or {}).items():
            further |= {key: kind} if isinstance(kind, str) else dict.fromkeys(kind.names(key))
        columns, has_levels = self._columns, name is None and self.levels is not None
        read = columns if self.mean is None else signatures.keywords_of(self.mean, columns)
        is_ordinal = name in lookup.ORDINAL or has_levels
        is_plain = not (is_ordinal or further or columns or self.bounds) and self.within is None
        is_binary = name in (None, *lookup.BINARY) and not lookup.takes_trials(self.loss)
        return {
            "multiclass": is_ordinal or name == "softmax",
            "within": self.within,
            "needs": {
                "is_ordered": is_ordinal,
                "levels": self.levels,
                "keeps_levels": has_levels,
                "may_be_number": name in (None, "poisson") and not has_levels,
                "is_count": name == "poisson",
                "takes_trials": lookup.takes_trials(self.loss),
                "further": tuple(further.items()),
                "loss_columns": tuple((column, column in read) for column in columns),
                "may_be_random": random and is_binary and is_plain,
                "may_be_sparse": sparse and is_plain,
            },
        }

    def family(self, dataset: Dataset) -> Family:
        name, further, within = (
            lookup.name_of(self.loss),
            further_of(dataset.design),
            dataset.within,
        )
        effects = len(further[0].names) if further and not (self.parameters or self.columns) else 0
        if self.nodes is not None:
            _check_nodes(self.nodes, effects, dataset)
        if within or self.bounds or self.levels is not None or name in lookup.ORDINAL:
            require_dense(dataset, "This model")
        if within:
            _check_groups(dataset, effects)
        if name in lookup.ORDINAL and not dataset.design.intercept:
            raise DataError(
                "An ordinal model's thresholds are its intercepts, so keep the intercept."
            )
        widths, given = {each.prefix: len(each.names) for each in further}, self.parameters or {}
        structure = Structure(
            parameters=tuple((k, widths[k] if isinstance(v, str) else v) for k, v in given.items()),
            data=tuple(each.design for each in further if isinstance(each.design, LossColumn)),
            bounds=self._bounds(dataset),
            likelihood=bool(self.is_declared),
            fixed=self._fixed(),
            within=within,
            effects=effects,
            factors=dataset.factors,
            whitens_groups=effects > 0,
            nodes=self.nodes and int(self.nodes),
            nonparallel=self._nonparallel(dataset),
            takes_trials=lookup.takes_trials(self.loss),
            examples=_examples(dataset, name) if name in (None, "poisson") else (0.0, 1.0),
        )
        if name is None and not effects:
            structure = tried_on_rows(self.loss, self.mean, dataset, structure)
        family = lookup.family_of(self.loss, self.mean, dataset.outcome, structure)
        return family if self.information is None else self._with_information(family)

    def _with_information(self, family: Family) -> Family:
        name, structure = lookup.name_of(self.loss), family.structure
        if name and family.is_canonical and not structure.effects:
            return family  # the two are the same
        has_levels = not (family.outcome.is_number or structure.within or name in lookup.ORDINAL)
        is_known = family.is_likelihood and has_levels
        if self.information == "expected" and not is_known:
            raise DataError(
                "The expected information is known for a likelihood of one row's event or levels=, "
                "and not for ordinal models, groups or numbers. Use information='observed'."
            )
        return family.with_information(self.information)

    def _bounds(self, dataset: Dataset) -> tuple[tuple[str, BoundedTerm], ...]:
        design, found = main_design(dataset.design), {}
        name, nonparallel = lookup.name_of(self.loss), self._nonparallel(dataset)
        for term, bounds in (self.bounds or {}).items():
            if term in (self.parameters or {}):
                raise DataError(
                    f"bounds is for the formula's terms. Bound {term!r} in its Parameter."
                )
            for j in design.terms.get(term) or [position(term, design.names)]:
                is_intercept = j < design.intercept and name in (*lookup.ORDINAL, "conditional")
                if is_intercept or j in nonparallel:
                    raise DataError(
                        f"{term!r} has no one coefficient here. Leave it out of bounds."
                    )
                column = np.arange(len(dataset.design.names)) == j
                values = chosen_columns(next(iter(dataset.blocks)).X, design.intercept, column)
                found[j] = BoundedTerm.of(term, bounds, values)
        return tuple((design.names[j], p) for j, p in sorted(found.items()) if p.is_bounded)

    def _fixed(self) -> tuple[tuple[str, float], ...]:
        """The name of an array stands for each of its entries."""
        found = {}
        for key, value in (self.fixed or {}).items():
            kind = (self.parameters or {}).get(key)
            if not (isinstance(kind, Parameter) and kind.shape):
                found[key] = value
            elif np.shape(value) in ((), kind.shape):
                found.update(zip(kind.names(key), np.full(kind.shape, value).flat, strict=True))
            else:
                raise DataError(f"fixed[{key!r}] must be a number, or have shape {kind.shape}.")
        for key, value in found.items():
            if not np.isfinite(as_number(value)):
                raise DataError(f"fixed[{key!r}] must be a number, not {value!r}.")
        return tuple((key, float(value)) for key, value in found.items())

    def _nonparallel(self, dataset: Dataset) -> tuple[int, ...]:
        if self.nonparallel is None:
            return ()
        chosen = [self.nonparallel] if isinstance(self.nonparallel, str) else self.nonparallel
        terms = dataset.design.terms
        if np.ndim(chosen) != 1:
            raise DataError(f"nonparallel must list terms of the formula, not {chosen!r}.")
        for term in chosen:
            if term not in terms:
                hint = nearest(term, terms) or f" They are {listing(list(terms))}."
                raise DataError(f"nonparallel names {term!r}, which is not a term.{hint}")
        return tuple(sorted({j for term in chosen for j in terms[term]}))


def _check_nodes(nodes: Any, effects: int, dataset: Dataset) -> None:
    if not effects:
        raise DataError("nodes= is for random effects, as in 'y ~ x + (1 | group)'.")
    if len(dataset.factors) > 1:
        raise DataError("With several grouping factors the nodes are chosen. Leave out nodes=.")
    require_count(nodes, "nodes")
    if nodes > (most := min(int(_MOST_NODES ** (1 / effects)), 300)):
        raise DataError(f"nodes can be at most {most} here. Leave it out to have it chosen.")


def _check_groups(dataset: Dataset, effects: int) -> None:
    (block,) = single_trials(dataset.blocks)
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
    if len(dataset.factors) > 1 and block.cluster is not None:
        raise DataError(
            "Clustered errors are not for a model with several grouping factors. Leave out "
            "cluster=, and add that column as a random term, as in (1 | cluster)."
        )
    for cluster in () if block.cluster is None else (block.cluster, *dataset.other_clusters):
        require_nested(block, cluster, "cluster")


def _examples(dataset: Dataset, name: str | None) -> tuple[float, ...]:
    """Outcomes to try a loss on. A saved model keeps them, so they are none of the user's own."""
    examples = (0.0, 1.0)
    if dataset.outcome.is_number:
        examples = _numbers_like(dataset, is_count=name == "poisson")
    if not dataset.within:
        return examples
    sizes = Sets.of(next(iter(single_trials(dataset.blocks)))).sizes
    size = int(min(sizes[sizes > 1], default=1))
    return (examples[-1], *[examples[0]] * (size - 1))


def _numbers_like(dataset: Dataset, is_count: bool) -> tuple[float, ...]:
    least, most, is_whole = np.inf, -np.inf, True
    for block in dataset.blocks:
        if block.size is not None:
            return (0.0, 1.0)
        y = block.y[weights_of(block) > 0]
        least, most = y.min(initial=least), y.max(initial=most)
        is_whole = is_whole and not np.any(y % 1)
    if is_count and least < 0:
        raise DataError(
            f'loss="poisson" is for counts, but {dataset.outcome.name!r} goes down to '
            f"{least:g}. If that stands for a gap, make it NaN."
        )
    if least < 0:
        return (-1.5, 0.25, 2.5)
    if most <= 1:
        return (0.0, 1.0) if is_whole else (0.125, 0.5, 0.75)
    return (float(least > 0), 2.0, 5.0) if is_whole else (0.25, 1.5, 4.5)
