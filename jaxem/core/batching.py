"""Helpers for `vmap`."""

from collections.abc import Callable
from typing import TypeVar

import jax
from jax import Array

R = TypeVar("R")


def map_in_batches(function: Callable[..., R], items: object, batch_size: int) -> R:
    """Map `function` over a leading axis whose length is a multiple of `batch_size`.

    This is ``jax.lax.map(..., batch_size=...)``, which fails if a result has an axis of length 0.
    """
    batches = jax.tree.map(
        lambda x: x.reshape(len(x) // batch_size, batch_size, *x.shape[1:]), items
    )
    results = jax.lax.map(jax.vmap(function), batches)
    return jax.tree.map(lambda x: x.reshape(len(x) * batch_size, *x.shape[2:]), results)


@jax.custom_batching.custom_vmap
def any_in_batch(flag: Array) -> Array:
    """Return `flag`, or under `vmap` whether any element's `flag` is set.

    The result is not batched, so a `lax.cond` on it runs only one branch.
    """
    return flag


@any_in_batch.def_vmap
def _reduce_over_batch(size: int, is_batched: list[bool], flag: Array) -> tuple[Array, bool]:
    return any_in_batch(flag.any()), False
