"""The base class of families."""

from typing import TYPE_CHECKING, ClassVar, Literal

import jax
import jax.numpy as jnp
from jax import Array

from jaxem.core.data import Data
from jaxem.core.model import Model
from jaxem.core.types import PyTree
from jaxem.core.units import Units


class Family(Model):
    """A model of one row, which can be fitted alone or used as a component.

    A subclass defines `Params`, `infer`, `statistics`, `q` and `start`, and optionally `m_step`.
    All except `start` are written for one component. `jaxem.capabilities` lists further methods.

    Attributes:
        measure: "continuous", "discrete" or "atom". A mixture cannot combine the first two.
        symmetries: the changes of units that `convert` supports. See `Units.standard`.
    """

    measure: ClassVar[Literal["continuous", "discrete", "atom"]] = "continuous"
    has_complete_data_variant = True

    if TYPE_CHECKING:  # Read-only, so that a subclass may define either an attribute or a property.

        @property
        def symmetries(self) -> frozenset[str]: ...

    else:
        symmetries = frozenset()

    def infer(self, params: PyTree, data: Data) -> tuple[Array, PyTree]:
        """Return the (rows,) log-densities, and what `statistics` needs of the latent variables.

        A row outside the support has a log-density of -inf. The second result is any pytree with
        the rows on its last axes, or None.
        """
        raise NotImplementedError(f"{type(self).__name__} does not define infer().")

    def statistics(self, params: PyTree, data: Data, weights: Array, latent: PyTree) -> PyTree:
        """Return the expected statistics as a named tuple of sums over the rows.

        Args:
            params: the parameters of the E step.
            data: the dataset. Use `weights` in place of its own weights.
            weights: (rows,) weights of this component. Their sum is the result's field `weight`.
            latent: the second result of `infer`.
        """
        raise NotImplementedError(f"{type(self).__name__} does not define statistics().")

    def start(self, data: Data, groups: Array) -> PyTree:
        """Return parameters with a leading axis of groups, from (groups, rows) weights."""
        raise NotImplementedError(f"{type(self).__name__} does not define start().")

    # The methods of a model, derived from those above.

    def init(self, key: Array, data: Data) -> PyTree:
        return jax.tree.map(lambda field: field[0], self.start(data, data.weights[None]))

    def e_step(self, params: PyTree, data: Data) -> tuple[PyTree, Array]:
        log_density, latent = self.infer(params, data)
        stats = self.statistics(params, data, data.weights, latent)
        return stats, (data.weights * log_density).sum()

    def log_density(self, params: PyTree, data: Data) -> Array:
        return self.infer(params, data)[0]

    def units(self, data: Data) -> Units:
        return Units.standard(data, self.symmetries) if self.symmetries else Units()

    def n_columns(self, params: PyTree) -> int:
        return jnp.shape(next(iter(params.as_dict().values())))[-1]
