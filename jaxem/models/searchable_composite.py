"""The starts and moves with which the engine searches for a composite model's best maximum."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxem.core.blocks import map_rows
from jaxem.core.capabilities import SupportsMisfit, available_if, require_capability
from jaxem.core.data import Data
from jaxem.core.params import Params
from jaxem.families.family import Family
from jaxem.families.kmeans import apply_labels
from jaxem.models.combination import combine_mapped
from jaxem.models.components import HomogeneousComponents
from jaxem.models.composite import Composite, all_families_support
from jaxem.models.partitions import Splitter, remove_group


def _is_homogeneous(model: Composite) -> bool:
    return isinstance(model.components, HomogeneousComponents)


class SearchableComposite(Composite):
    """A composite model that starts from (k, rows) weights, which assign rows to components."""

    restarts = 4

    @abstractmethod
    def estimate_proportions(self, data: Data, groups: Array, index: Array | int) -> list[Array]:
        """Return the `proportion_fields` of start `index`, for the (k, rows) weights `groups`."""

    def get_times(self, data: Data) -> Array | None:
        """Return each row's position in its sequence from 0 to 1, or None if rows have no order."""
        return None

    def propose_start(self, key: Array, data: Data, index: Array) -> Params:
        splitter = self._make_splitter(self.components.select_start_rows(key, data))
        return self.start_from_groups(key, data, splitter.divide_rows(key, self.k, index), index)

    def propose_move(self, key: Array, params: Params, data: Data, index: Array) -> Params:
        """Merge one component into the others and split another (Ueda et al., 2000), or perturb."""
        groups = self._make_splitter(data).move_rows(key, *self.assign_rows(params, data), index)
        return self.start_from_groups(key, data, groups, index)

    @available_if(partial(all_families_support, protocol=SupportsMisfit))
    def measure_misfit(self, params: Params, data: Data) -> Array:
        """Return the mean over the components, each of which is tested on its own rows."""

        def measure_component(family: Family, component: Params, weights: Array) -> Array:
            measure = require_capability(family, SupportsMisfit).measure_misfit
            return measure(component, replace(data, weights=weights))

        groups, _ = self.assign_rows(params, data)
        misfits = self._map_to_array(measure_component, self.get_component_params(params), groups)
        return combine_mapped(SupportsMisfit, misfits, jnp.mean)

    def complete_start(
        self, start: Params, data: Data, insert_given: Callable[[Params], Params]
    ) -> Params:
        """Refit the other fields to the responsibilities that the given ones imply."""
        start = insert_given(start)
        groups, _ = self.assign_rows(start, data)
        refitted = insert_given(self.start_from_groups(jax.random.key(0), data, groups, 0))
        return jax.tree.map(partial(jnp.where, jnp.isfinite(groups).all()), refitted, start)

    @available_if(_is_homogeneous)
    def get_nesting(self) -> tuple[Self, int]:
        return self.replace(components=self.components.replace(k=1)), self.k

    @available_if(_is_homogeneous)
    def resize_fit(
        self, key: Array, source: "SearchableComposite", params: Params, data: Data, index: Array
    ) -> Params:
        groups, log_densities = source.assign_rows(params, data)
        if source.k > self.k:
            groups = remove_group(groups, log_densities, index)
        else:
            groups = self._make_splitter(data).add_group(key, groups, index)
        return self.start_from_groups(key, data, groups, index)

    @available_if(_is_homogeneous)
    def embed_fit(self, source: "SearchableComposite", params: Params) -> Params:
        """Divide the largest component into identical parts."""
        largest = source.compute_occupancy(params, jnp.asarray(1e6)).argmax()
        indices, extra_count = jnp.arange(self.k), self.k - source.k
        order = indices - jnp.clip(indices - largest, 0, extra_count)
        shares = jnp.where(order == largest, 1 / (extra_count + 1), 1)
        repeated = source.relabel(params, order)
        proportions = {name: getattr(repeated, name) for name in self.proportion_fields}
        return repeated.replace(
            **{name: x * jnp.broadcast_to(shares, x.shape) for name, x in proportions.items()}
        )

    def assign_rows(self, params: Params, data: Data) -> tuple[Array, Array]:
        """Return the (k, rows) weighted responsibilities, and the components' log-densities."""

        def evaluate_rows(params: Params, block: Data) -> tuple[Array, Array]:
            log_densities, _ = self.compute_component_densities(params, block)
            return self.compute_responsibilities(params, block).T, log_densities.T

        results = map_rows(self, params, data, evaluate_rows)
        responsibilities, log_densities = (
            jnp.where(data.weights[None] > 0, x.T, 0) for x in results
        )
        return responsibilities * data.weights[None], log_densities

    def start_from_groups(
        self, key: Array, data: Data, groups: Array, index: Array | int
    ) -> Params:
        """Return a start in which each component has the location and the scale of its group."""
        groups = apply_labels(groups, data.weights, data.labels)
        # A little of every row keeps a small group's scale positive, and its support complete.
        sizes = groups.sum(1) / groups.sum() + 1e-6
        smoothing = 0.05 if self.components.leading_family.measure == "discrete" else 1e-3
        groups += smoothing * sizes[:, None] * data.weights[None]
        components = self.components.start_from_groups(key, data, groups)
        proportions = self.estimate_proportions(data, groups, index)
        return self.make_params(proportions, components, sizes / sizes.sum())

    def _make_splitter(self, data: Data) -> Splitter:
        return Splitter(self.components.leading_family, data, self.get_times(data))
