"""A model bound to one dataset: the EM map, as functions of the flat parameters alone."""

import math
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxem.core import hooks, maximization
from jaxem.core.batching import any_in_batch, map_in_batches
from jaxem.core.blocks import get_row_width, split_into_blocks
from jaxem.core.capabilities import SupportsExpandedStep, require_capability
from jaxem.core.data import Data
from jaxem.core.model import Model
from jaxem.core.node import Node
from jaxem.core.params import Layout, Params
from jaxem.core.prior import (
    compute_log_prior,
    compute_prior_q,
    compute_prior_statistics,
    resolve_prior,
)
from jaxem.core.rows import normalize_rows
from jaxem.core.spec import resolve_model
from jaxem.core.types import PyTree
from jaxem.core.units import Units


class Derivatives(NamedTuple):
    """A scalar function's value, (size,) gradient, and (m, size) Hessian-vector products."""

    value: Array
    gradient: Array
    products: Array


class Problem(Node):
    """The EM map of a model and a dataset. A subclass defines how to sum over the rows.

    A `point` is a flat vector of parameters in the working `units`.
    """

    model: Model
    layout: Layout
    units: Units

    def sum_over_rows(self, point: Array) -> tuple[PyTree, Array]:
        """Return the statistics and the log-likelihood of the data, without the prior."""
        raise NotImplementedError

    def differentiate_rows(self, point: Array, directions: Array) -> Derivatives:
        """Differentiate the log-likelihood, and multiply its Hessian by (m, size) `directions`."""
        raise NotImplementedError

    def get_term_magnitude(self) -> Array:
        """Return the order of magnitude of the terms that cancel in the log-likelihood."""
        raise NotImplementedError

    def _get_statistics_function(self) -> Callable[[Params], PyTree] | None:
        """Return the `e_step` argument of the model's `expanded_step`."""
        return None

    def e_step(self, point: Array) -> tuple[PyTree, Array]:
        """Return the statistics and the objective, both including the prior."""
        stats, log_likelihood = self.sum_over_rows(point)
        if (prior := self.units.prior) is not None:
            prior_stats = compute_prior_statistics(self.model, prior, self.layout.unflatten(point))
            stats = jax.tree.map(jnp.add, stats, prior_stats)
        return stats, log_likelihood + self.log_prior(point)

    def m_step(self, stats: PyTree, previous: Array) -> Array:
        return maximization.m_step(self.model, self.layout, stats, previous)

    def expanded_step(self, stats: PyTree, previous: Array) -> Array:
        params = require_capability(self.model, SupportsExpandedStep).expanded_step(
            stats, self.layout.unflatten(previous), self._get_statistics_function()
        )
        return self.layout.flatten(params).astype(previous.dtype)

    def em_step(self, point: Array) -> Array:
        return self.m_step(self.e_step(point)[0], point)

    def q(self, point: Array, stats: PyTree, previous: Array) -> Array:
        """Return Q plus the log prior."""
        model, prior, params = self.model, self.units.prior, self.layout.unflatten(point)
        q = model.q(params, stats, self.layout.unflatten(previous))
        q += hooks.compute_custom_log_prior(model, params)
        return q if prior is None else q - compute_prior_q(model, prior, prior.center)

    def log_prior(self, point: Array) -> Array:
        return compute_log_prior(self.model, self.units.prior, self.layout.unflatten(point))

    def objective(self, point: Array) -> Array:
        return self.e_step(point)[1]

    def differentiate(self, point: Array, directions: Array) -> Derivatives:
        """Return `differentiate_rows` for the objective."""
        prior = _differentiate(self.log_prior, point, directions, len(directions))
        return jax.tree.map(jnp.add, self.differentiate_rows(point, directions), prior)

    def compute_slope(self, point: Array, stats: PyTree, direction: Array) -> Array:
        """Return the objective's derivative along `direction`. Q gives it without reading rows."""
        if not resolve_model(self.model).has_q:
            return jax.jvp(self.objective, (point,), (direction,))[1]
        return jax.jvp(lambda x: self.q(x, stats, point), (point,), (direction,))[1]

    def estimate_rounding_error(self, point: Array) -> Array:
        return hooks.estimate_rounding_error(self.model, self.layout.unflatten(point), self.units)

    def to_original(self, point: Array) -> Array:
        """Convert flat parameters from the working units to the data's own."""
        return convert_point(self.model, self.layout, point, self.units.inverse())

    def to_original_objective(self, objective: Array) -> Array:
        """Convert an objective from the working units to the data's own."""
        return objective + self.units.objective_offset

    def to_working(self, point: Array) -> Array:
        """Convert flat parameters from the data's own units to the working ones."""
        return convert_point(self.model, self.layout, point, self.units)


class DatasetProblem(Problem):
    """A problem that holds its rows, in the working units and split into `blocks`.

    Under `shard_map`, `axis_name` names the devices that hold the other rows.
    """

    blocks: Data
    axis_name: str | None = None

    @classmethod
    def from_standardized(
        cls, model: Model, data: Data, units: Units, layout: Layout, cache_features: bool = True
    ) -> "DatasetProblem":
        """Bind `model` to normalized rows that are already in `units`."""
        blocks = split_into_blocks(model, layout, data)
        if cache_features and not _is_completeness_unknown(model, data):
            features = jax.vmap(partial(hooks.compute_features, model))(blocks)
            # Over many blocks, features much wider than the data cost more to read than to compute.
            max_bytes = min(4 * _count_bytes(blocks), data.kernel_config.resident_bytes)
            if len(blocks.weights) == 1 or _count_bytes(features) <= max_bytes:
                blocks = replace(blocks, _features=features)
        return cls(model, layout, units, blocks)

    @classmethod
    def from_original(
        cls, model: Model, data: Data, layout: Layout, preserved_rows: Array | bool = False
    ) -> "DatasetProblem":
        """Bind `model` to `data` in their own units. `preserved_rows` is not filled."""
        data = normalize_rows(model, data, preserved_rows=preserved_rows)
        units = Units(prior=resolve_prior(model, data, Units()))
        return cls.from_standardized(model, data, units, layout)

    @property
    def block_elements(self) -> int:
        """The size of the largest array in the E step of one block."""
        block = jax.tree.map(lambda array: array[0], replace(self.blocks, _features=None))
        row_width = get_row_width(self.model, self.layout, block)
        return max(len(block.weights) * row_width, self.layout.size)

    def choose_batch_size(self, direction_count: int) -> int:
        """Return how many of `direction_count` directional derivatives to compute at once."""
        max_size = max(16 * self.blocks.kernel_config.block_elements // self.block_elements, 1)
        batch_count = max(math.ceil(direction_count / max_size), 1)
        return max(math.ceil(direction_count / batch_count), 1)

    def differentiate_rows(self, point: Array, directions: Array) -> Derivatives:
        local = self.replace(axis_name=None)
        batch_size = self.choose_batch_size(len(directions))
        return self._sum_over_devices(
            _differentiate(lambda x: local.sum_over_rows(x)[1], point, directions, batch_size)
        )

    def sum_over_rows(self, point: Array) -> tuple[PyTree, Array]:
        params = self.layout.unflatten(point)

        def sum_block(block: Data) -> tuple[PyTree, Array]:
            if not _is_completeness_unknown(self.model, block):
                return self.model.e_step(params, block)
            return jax.lax.cond(
                any_in_batch(jnp.isnan(block.values).any()),
                lambda x: self.model.e_step(x, replace(block, complete=False)),
                lambda x: self.model.e_step(x, replace(block, complete=True)),
                params,
            )

        first_block = jax.tree.map(lambda array: array[0], self.blocks)
        if len(self.blocks.weights) == 1:
            return self._sum_over_devices(sum_block(first_block))

        def add_block(total: PyTree, block: Data) -> tuple[PyTree, None]:
            # Rematerializing each block keeps a gradient's memory independent of the row count.
            return jax.tree.map(jnp.add, total, jax.checkpoint(sum_block)(block)), None

        zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(sum_block, first_block))
        return self._sum_over_devices(jax.lax.scan(add_block, zeros, self.blocks)[0])

    def get_term_magnitude(self) -> Array:
        # A sample of the blocks suffices, and a second loop over all would make XLA copy them.
        stride = -(-len(self.blocks.weights) // 64)
        sample = jax.tree.map(lambda array: array[::stride], replace(self.blocks, _features=None))
        magnitudes = jax.vmap(partial(hooks.get_term_magnitude, self.model))(sample)
        return self._sum_over_devices(magnitudes.sum() * stride)

    def _get_statistics_function(self) -> Callable[[Params], PyTree]:
        return lambda params: self.e_step(self.layout.flatten(params))[0]

    def _sum_over_devices(self, sums: PyTree) -> PyTree:
        if self.axis_name is None:
            return sums
        flat_sums, unravel = ravel_pytree(sums)
        return unravel(jax.lax.psum(flat_sums, self.axis_name))


class PresummedProblem(Problem):
    """A problem whose statistics were computed in advance, at the one point to be evaluated."""

    sums: tuple[PyTree, Array]
    term_magnitude: Array

    def sum_over_rows(self, point: Array) -> tuple[PyTree, Array]:
        return self.sums

    def get_term_magnitude(self) -> Array:
        return self.term_magnitude


def convert_point(model: Model, layout: Layout, point: Array, units: Units) -> Array:
    """Apply the model's `convert` to flat parameters."""
    return layout.flatten(hooks.convert_params(model, layout.unflatten(point), units))


def _differentiate(
    function: Callable[[Array], Array], point: Array, directions: Array, batch_size: int
) -> Derivatives:
    """Return the derivatives of `function` at `point`, or NaN if JAX cannot compute them."""
    evaluate = jax.value_and_grad(lambda x: function(x).astype(x.dtype))

    def multiply_hessian(direction: Array) -> Derivatives:
        (value, gradient), (_, product) = jax.jvp(evaluate, (point,), (direction,))
        return Derivatives(value, gradient, product)

    try:
        if not len(directions):
            return Derivatives(*evaluate(point), directions)
        padded = jnp.pad(directions, [(0, -len(directions) % batch_size), (0, 0)])
        values, gradients, products = map_in_batches(multiply_hessian, padded, batch_size)
    except (ValueError, NotImplementedError) as error:
        warnings.warn(
            f"Convergence is not verified, because the likelihood has no derivative: {error} "
            "Make e_step differentiable, or pass stop='residual'.",
            stacklevel=1,
        )
        return Derivatives(point.sum() * jnp.nan, point * jnp.nan, directions * jnp.nan)
    return Derivatives(values[0], gradients[0], products[: len(directions)])


def _count_bytes(tree: object) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def _is_completeness_unknown(model: Model, data: Data) -> bool:
    """Traced data can be checked for NaN only when the compiled program runs."""
    return data.complete is None and resolve_model(model).has_complete_data_variant
