"""The optional methods that a family has as a component, and calls of them with their defaults."""

from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array

from jaxem.core.capabilities import Combination, capability, supports
from jaxem.core.data import Data
from jaxem.core.params import Params
from jaxem.core.units import Units
from jaxem.families import kmeans
from jaxem.families.family import Family


class Imputed(NamedTuple):
    """The posterior of each cell's true value, given its row.

    Attributes:
        values: (rows, columns) means.
        variances: (rows, columns) variances, which are 0 for cells that were observed exactly.
    """

    values: Array
    variances: Array

    @classmethod
    def from_missing(cls, data: Data, values: Array, variances: Array) -> "Imputed":
        """Use `values` and `variances` for the missing cells of `data` only."""
        is_missing = jnp.isnan(data.values)
        return cls(jnp.where(is_missing, values, data.values), jnp.where(is_missing, variances, 0))


@capability(Combination.MAP)
class SupportsCellPosterior(Protocol):
    def impute(self, params: Params, data: Data) -> Imputed:
        """Return the posterior of the cells, which a mixture's `posterior` then includes."""


@capability(Combination.PER_FIELD)
class SupportsSharedFields(Protocol):
    @property
    def shared_fields(self) -> tuple[str, ...]:
        """The fields that all components share. Their M steps are averaged by weight."""


@capability(Combination.FIRST)
class SupportsClusteringPoints(Protocol):
    def get_clustering_points(self, data: Data) -> Array:
        """Return the rows as (coordinates, rows) points for k-means, independent of the units."""


@capability(Combination.FIRST)
class SupportsPartitioning(Protocol):
    def partition_rows(self, key: Array, data: Data, k: int, is_first_start: bool) -> Array:
        """Return the (k, rows) weights that `start` receives. A labeled row is in its own group."""


@capability(Combination.MAXIMUM)
class SupportsSpuriousComponents(Protocol):
    def find_spurious_components(self, components: Params, counts: Array) -> Array:
        """Return a (k,) mask of the components that are far narrower than the rest, on few rows.

        `components` has a leading axis of k components, and `counts` their expected row counts.
        """


@capability(Combination.MAP)
class SupportsSortKey(Protocol):
    def get_sort_key(self, params: Params) -> Array:
        """Return the number by which components are sorted. The default is the first entry."""


def get_shared_fields(family: Family) -> tuple[str, ...]:
    return family.shared_fields if supports(family, SupportsSharedFields) else ()


def standardize_points(family: Family, data: Data) -> Array:
    """Return the (columns, rows) standardized values, with 0 for missing ones."""
    units = Units.standard(data, family.symmetries | {"shift", "scale"})
    return jnp.nan_to_num(units.apply(data).values.T)


def get_clustering_points(family: Family, data: Data) -> Array:
    if supports(family, SupportsClusteringPoints):
        return family.get_clustering_points(data)
    return standardize_points(family, data)


def partition_by_kmeans(
    family: Family, key: Array, data: Data, k: int, is_first_start: bool
) -> Array:
    points = get_clustering_points(family, data)
    return kmeans.partition_points(key, points, data.weights, data.labels, k, is_first_start)


def partition_rows(family: Family, key: Array, data: Data, k: int, is_first_start: bool) -> Array:
    if supports(family, SupportsPartitioning):
        return family.partition_rows(key, data, k, is_first_start)
    return partition_by_kmeans(family, key, data, k, is_first_start)


def find_spurious_components(family: Family, components: Params, counts: Array) -> Array:
    if supports(family, SupportsSpuriousComponents):
        return family.find_spurious_components(components, counts)
    return jnp.zeros(len(counts), bool)


def get_sort_key(family: Family, params: Params) -> Array:
    if supports(family, SupportsSortKey):
        return family.get_sort_key(params)
    return jnp.ravel(jax.tree.leaves(params)[0])[0]
