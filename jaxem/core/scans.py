"""Recursions along a sequence, parallel in time when the sequence is long."""

import math
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxem.core.kernel_config import DEFAULT_KERNEL_CONFIG, KernelConfig

State = TypeVar("State")
Inputs = TypeVar("Inputs")
Outputs = TypeVar("Outputs")
Summary = TypeVar("Summary")

MIN_CHUNKED_STEPS = 2048


def scan_in_chunks(
    step: Callable[[State, Inputs], tuple[State, Outputs]],
    initial_state: State,
    inputs: Inputs,
    summarize_chunk: Callable[[Inputs], Summary],
    apply_summary: Callable[[State, Summary], State],
    summary_cost: int,
    config: KernelConfig,
    reverse: bool = False,
) -> Outputs:
    """Return the outputs of ``lax.scan(step, initial_state, inputs, reverse=reverse)``.

    One step of one sequence is too little work for any device, so T steps are split into √T chunks.
    All chunks are summarized in parallel, `apply_summary` finds the state at which each begins, and
    then all are scanned in parallel. That is faster only while `summary_cost`, the operations that
    a summary adds to a step, is small. With `reverse`, the last step must ignore its input state.
    """
    scan = partial(jax.lax.scan, reverse=reverse, unroll=config.scan_unroll)
    step_count = len(jax.tree.leaves(inputs)[0])
    if step_count < MIN_CHUNKED_STEPS or summary_cost > config.scan_step_overhead:
        return scan(step, initial_state, inputs)[1]

    def split_into_chunks(array: Array) -> Array:
        length = math.isqrt(step_count) | 1  # a stride of a power of 2 would thrash the cache
        array = jnp.pad(array, [(0, -step_count % length)] + [(0, 0)] * (array.ndim - 1), "edge")
        return array.reshape(-1, length, *array.shape[1:])

    chunks = jax.tree.map(split_into_chunks, inputs)
    summaries = jax.vmap(summarize_chunk)(chunks)
    _, chunk_states = scan(
        lambda state, summary: (apply_summary(state, summary), state), initial_state, summaries
    )
    _, outputs = jax.vmap(partial(scan, step))(chunk_states, chunks)
    return jax.tree.map(lambda array: array.reshape(-1, *array.shape[2:])[:step_count], outputs)


def follow_pointers(
    pointers: Array, config: KernelConfig = DEFAULT_KERNEL_CONFIG, reverse: bool = False
) -> Array:
    """Return the path ``s[t] = pointers[t, s[t - 1]]``, with ``s[t + 1]`` if `reverse` is set.

    The row of the (steps, k) `pointers` at which the path begins must be constant.
    """
    k = pointers.shape[1]

    def step(state: Array, row: Array) -> tuple[Array, Array]:
        return row[state], row[state]

    def summarize_chunk(chunk: Array) -> Array:
        return jax.lax.scan(step, jnp.arange(k, dtype=pointers.dtype), chunk, reverse=reverse)[0]

    def apply_summary(state: Array, row: Array) -> Array:
        return row[state]

    initial_state = jnp.zeros((), pointers.dtype)
    return scan_in_chunks(
        step, initial_state, pointers, summarize_chunk, apply_summary, k, config, reverse
    )
