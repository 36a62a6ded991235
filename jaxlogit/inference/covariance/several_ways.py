"""Errors that allow for clusters of several kinds, such as subjects and items.

Two rows may be correlated if they share a cluster of any kind. Adding each kind's sandwich counts
some pairs twice, so those of the kinds' intersections are taken away again (Cameron, Gelbach and
Miller, 2011).
"""

import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from jaxlogit.data.blocks import Dataset
from jaxlogit.data.crossed import pasted
from jaxlogit.inference.covariance.sandwich import root_of_larger
from jaxlogit.inference.covariance.satterthwaite import Satterthwaite


class FewestDegrees(NamedTuple):
    """The least degrees of freedom that any one kind of cluster gives."""

    ways: tuple[Satterthwaite, ...]

    @property
    def description(self) -> str:
        return "the least of their Bell and McCaffrey's df"

    def df(self, contrasts: np.ndarray) -> np.ndarray:
        return np.min([way.df(contrasts) for way in self.ways], axis=0)

    def joint(self, contrasts: np.ndarray, root: np.ndarray) -> tuple[np.ndarray, float, float]:
        tests = [way.joint(contrasts, root) for way in self.ways]
        return tests[np.argmin([df for *_, df in tests])]


def combined(
    data: Dataset, bread: np.ndarray, one_way: Callable[[Dataset], tuple[np.ndarray, Any]]
) -> tuple[np.ndarray, FewestDegrees | None]:
    """From the covariance root and the degrees of freedom that `one_way` gives for one kind.

    `bread` is the root of the model's own covariance.
    """
    (block,), whitening = data.blocks, np.linalg.pinv(bread, rtol=1e-15)
    ways, meat, singles = (block.cluster, *data.other_clusters), 0.0, []
    for count in range(1, len(ways) + 1):
        for chosen in itertools.combinations(ways, count):
            codes = pasted(chosen)
            blocks = (block._replace(cluster=codes),)
            own = replace(data, blocks=blocks, n_clusters=int(codes.max()) + 1, other_clusters=())
            root, source = one_way(own)
            root = root @ whitening
            meat = meat + (-1) ** (count - 1) * root.T @ root
            singles += [(root, source)] * (count == 1)

    # A difference of estimates can be too small, or negative, so each kind's own is a floor.
    # The plain sandwich stays as R has it, unless that is no covariance at all.
    sources = tuple(source for _, source in singles if source is not None)
    sizes, axes = np.linalg.eigh(meat)
    root = (axes * np.sqrt(np.maximum(sizes, 0))).T
    if sources or sizes[0] < -1e-9 * sizes[-1]:
        for floor, _ in singles:
            root = root_of_larger(root, floor)
    return root @ bread, FewestDegrees(sources) if sources else None
