"""Operations on pytrees of arrays that share a leading axis."""

from collections.abc import Sequence
from typing import TypeVar

import jax
import numpy as np

T = TypeVar("T")

ArrayIndex = int | np.integer | slice | np.ndarray | jax.Array | tuple[int | slice, ...] | None


def index_tree(tree: T, index: ArrayIndex) -> T:
    return jax.tree.map(lambda array: array[index], tree)


def concatenate_trees(trees: Sequence[T]) -> T:
    return jax.tree.map(lambda *arrays: arrays[0].__array_namespace__().concatenate(arrays), *trees)


def stack_trees(trees: Sequence[T]) -> T:
    return jax.tree.map(lambda *arrays: np.stack(arrays), *trees)


def assign_tree(target: object, index: ArrayIndex, source: object) -> None:
    """Set ``leaf[index]`` in each leaf of `target` to the matching leaf of `source`."""
    for array, values in zip(jax.tree.leaves(target), jax.tree.leaves(source), strict=True):
        array[index] = values


def to_slice(indices: np.ndarray) -> slice | np.ndarray:
    """Return consecutive `indices` as a slice, which indexes without a copy."""
    is_consecutive = (indices[1:] - indices[:-1] == 1).all()
    return slice(indices[0], indices[-1] + 1) if is_consecutive else indices
