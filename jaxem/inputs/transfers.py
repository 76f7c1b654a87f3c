"""The only module that copies arrays between the host and a device."""

from collections.abc import Callable
from typing import TypeGuard, TypeVar

import jax
import numpy as np
from jax import Array, Device

from jaxem.core.types import PyTree

T = TypeVar("T")

HOST_PLATFORM = "cpu"


def is_jax_array(leaf: object) -> TypeGuard[Array]:
    return type(leaf) is not np.ndarray and isinstance(leaf, Array)  # the first test is faster


def upload(tree: T, device: Device) -> T:
    """Return `tree` with its arrays and floats on `device`. Other leaves are unchanged."""

    def is_elsewhere(leaf: object) -> bool:
        if isinstance(leaf, Array):
            return leaf.devices() != {device}
        return isinstance(leaf, np.ndarray | np.number | np.bool_ | float)

    return _convert_leaves(lambda arrays: jax.device_put(arrays, device), is_elsewhere, tree)


def download(tree: object) -> PyTree:
    """Return `tree` with its JAX arrays as read-only NumPy arrays. On a CPU nothing is copied."""

    def convert_arrays(arrays: list[object]) -> list[object]:
        # `device_get` overlaps its copies, but takes twice as long where there is none to make.
        return jax.device_get(arrays) if find_device(arrays[0]) else list(map(np.asarray, arrays))

    return _convert_leaves(convert_arrays, is_jax_array, tree)


def find_device(tree: object) -> Device | None:
    """Return the device of the first array in `tree` that is outside the host's memory, or None."""
    for leaf in jax.tree.leaves(tree):
        if is_jax_array(leaf) and not isinstance(leaf, jax.core.Tracer):
            device = min(leaf.devices(), key=lambda device: device.id)
            if device.platform != HOST_PLATFORM:
                return device
    return None


def _convert_leaves(
    convert: Callable[[list[object]], list[object]], is_selected: Callable[[object], bool], tree: T
) -> T:
    """Convert the selected leaves in one call, so that their transfers overlap."""
    leaves, structure = jax.tree.flatten(tree)
    if not (indices := [i for i, leaf in enumerate(leaves) if is_selected(leaf)]):
        return tree
    for i, array in zip(indices, convert([leaves[i] for i in indices]), strict=True):
        leaves[i] = array
    return jax.tree.unflatten(structure, leaves)
