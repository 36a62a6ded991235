"""Between the caller's point, which may be any pytree, and one flat vector of coordinates."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from jaxlogit.errors import DataError


class WrongShape(Exception):
    """A hand derivative is not laid out as autodiff's is. The message says how it differs."""


class _Leaf(NamedTuple):
    position: int  # among all the leaves of the pytree
    name: str  # its path, which is empty if the point is one array
    values: np.ndarray
    labels: list[str]


class Coordinates:
    """The floating-point leaves of a pytree, in JAX's order. The other leaves stay as they are.

    So does a leaf for which the hand gradient is None, as Equinox's is for a rate of dropout.
    """

    def __init__(self, at: Any, gradient: Callable[[Any], Any] | None) -> None:
        found, self._structure = jax.tree.flatten_with_path(at, is_leaf=_is_array)
        self._given = [leaf for _, leaf in found]
        self.is_one_array = jax.tree_util.treedef_is_leaf(self._structure)
        self._leaves, numeric = [], []
        for position, (path, leaf) in enumerate(found):
            values = np.asarray(leaf)
            name = jax.tree_util.keystr(path, simple=True, separator=".")
            is_float = jnp.issubdtype(values.dtype, jnp.floating)
            if is_float or (self.is_one_array and _is_array(leaf)):
                values = values.astype(float)
                self._leaves.append(_Leaf(position, name, values, _labels(name, leaf, values)))
            if is_float or values.dtype.kind in "iu":
                numeric.append(name)
        self._require_numbers()
        if gradient is not None and not self.is_one_array:
            self._keep_differentiated(gradient(self.point(self.at)))
        moving = {leaf.name for leaf in self._leaves}
        self.held = [name for name in numeric if name not in moving]

    @property
    def at(self) -> np.ndarray:
        return np.concatenate([leaf.values.ravel() for leaf in self._leaves])

    @property
    def labels(self) -> list[str]:
        return [label for leaf in self._leaves for label in leaf.labels]

    def point(self, flat: Any) -> Any:
        """As the caller's functions take it. `flat` may be of NumPy or of JAX."""
        leaves, start = list(self._given), 0
        for leaf in self._leaves:
            stop = start + leaf.values.size
            leaves[leaf.position] = flat[start:stop].reshape(leaf.values.shape)[()]
            start = stop
        return self._structure.unflatten(leaves)

    def flatten(self, derivative: Any, order: int) -> np.ndarray:
        """From the layout of `jax.grad` or `jax.hessian`. That of a pytree may be flat already."""
        if not self.is_one_array and isinstance(derivative, np.ndarray | jax.Array):
            return _block(derivative, [(self.at.size,)] * order, "")
        pairs = self._by_leaf(derivative)
        if order == 1:
            return np.concatenate([_block(part, [a.values.shape], a.name) for a, part in pairs])

        def block(a: _Leaf, b: _Leaf, part: Any) -> np.ndarray:
            return _block(part, [a.values.shape, b.values.shape], a.name and f"{a.name}, {b.name}")

        return np.block([[block(a, *pair) for pair in self._by_leaf(row)] for a, row in pairs])

    def _by_leaf(self, tree: Any) -> list[tuple[_Leaf, Any]]:
        try:
            parts = self._structure.flatten_up_to(tree)
        except (TypeError, ValueError):
            raise WrongShape(
                f"it is {jax.tree.structure(tree)}, where the point is {self._structure}. Give it "
                "the structure that autodiff does, or return one array over all the coordinates."
            ) from None
        return [(leaf, parts[leaf.position]) for leaf in self._leaves]

    def _keep_differentiated(self, gradient: Any) -> None:
        try:
            kept = [leaf for leaf, part in self._by_leaf(gradient) if part is not None]
        except WrongShape:  # either it is flat, or the comparison will report it
            return
        self._leaves = kept or self._leaves

    def _require_numbers(self) -> None:
        if not self._leaves:
            raise DataError(
                "at must be a number, an array, or a pytree that holds floats: write 1.0, not 1. "
                "A class of your own needs jax.tree_util.register_dataclass."
            )
        if self.at.size == 0 or not np.isfinite(self.at).all():
            raise DataError("at must hold at least one number, and no NaN or infinity.")


def _is_array(node: Any) -> bool:
    """A list of numbers is one array. A tuple of arrays, such as (weights, bias), is a pytree."""
    if isinstance(node, tuple):
        return type(node) is tuple and all(isinstance(each, int | float) for each in node)
    try:
        return np.asarray(node).dtype.kind in "biuf"
    except (TypeError, ValueError):
        return False


def _labels(name: str, leaf: Any, values: np.ndarray) -> list[str]:
    if isinstance(leaf, pd.Series):
        within = [repr(label) for label in leaf.index]
    else:
        within = [", ".join(map(str, index)) for index in np.ndindex(values.shape)]
    if not name:
        return [label or "0" for label in within]
    return [f"{name}[{label}]" if label else name for label in within]


def _block(value: Any, shapes: list[tuple[int, ...]], name: str) -> np.ndarray:
    """With one axis for each of `shapes`, which are those of the leaves that it belongs to."""
    try:
        array = np.asarray(value)
    except ValueError:
        raise WrongShape("its parts differ in size, so they make no array.") from None
    if array.dtype.kind not in "biuf":
        raise DataError(f"A hand derivative must be made of real numbers, not {value!r}.")
    needed, sizes = sum(shapes, ()), [int(np.prod(shape)) for shape in shapes]
    if array.shape == needed or array.size == np.prod(sizes) == 1:
        return array.reshape(sizes)
    if array.shape == needed[::-1]:
        hint = "It looks transposed."
    elif array.size == np.prod(sizes):
        hint = "The number of entries is right: reshape it."
    elif len(shapes) == 2 and array.shape == shapes[0]:
        hint = "A Hessian has an entry for each pair of coordinates, and not only its diagonal."
    else:
        hint = "Look for a missing sum, or a column (m, 1) broadcast against a vector (m,)."
    raise WrongShape(f"{array.shape} instead of {needed}{name and f' for {name}'}. {hint}")
