"""The base class of families with no free parameters, and the parsing of their settings."""

from collections.abc import Mapping
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from jaxem.core import hooks
from jaxem.core.data import Data
from jaxem.core.params import Params
from jaxem.core.prior import PseudoObservations, make_default_weak_prior
from jaxem.families.counts import sum_finite_terms
from jaxem.families.family import Family


class ConstantStatistics(NamedTuple):
    """Weighted sums of 1 and of the log-density."""

    weight: Array
    log_density: Array


class ConstantFamily(Family):
    """A family whose fields are never fitted.

    Its weight in a mixture may reach 0 without making the fit degenerate.
    """

    accepts = ("exposure", "trials")

    def statistics(
        self, params: Params, data: Data, weights: Array, latent: None
    ) -> ConstantStatistics:
        log_density = self.log_density(params, data)  # (rows,)
        return ConstantStatistics(weights.sum(), sum_finite_terms(log_density, weights))

    def m_step(self, stats: ConstantStatistics, previous: Params) -> Params:
        return previous

    def q(self, params: Params, stats: ConstantStatistics, previous: Params) -> Array:
        return stats.log_density

    # Priors

    def imagine(self, prior: PseudoObservations, previous: Params) -> ConstantStatistics:
        return ConstantStatistics(jnp.zeros(()), jnp.zeros(()))

    def weak_prior(self, data: Data, k: int = 1) -> PseudoObservations:
        center = make_default_weak_prior(self, data).center
        return PseudoObservations.from_center(center, default_rows=0)

    # Using a fit

    draw_missing = hooks.simulate_values

    # Fields

    @property
    def constants(self) -> Mapping[str, bool]:
        return dict.fromkeys(self.Params.domains, True)

    @property
    def column_axes(self) -> Mapping[str, tuple[str, ...]]:
        return dict.fromkeys(self.Params.domains, ("values",))

    def n_columns(self, params: Params) -> int:
        values = [*params.as_dict().values(), *hooks.get_known_values(self).values()]
        return max((np.shape(value) or (1,))[-1] for value in values)


def parse_setting(name: str, value: ArrayLike) -> np.ndarray:
    """Convert a constructor argument that must be one finite number, or one for each column."""
    array = np.array(value)
    if array.dtype.kind not in "biuf" or array.ndim > 1 or not np.isfinite(array).all():
        raise ValueError(f"{name} must be a finite number, or one for each column, not {value!r}.")
    return array.astype(float)


def align_setting(name: str, setting: np.ndarray, data: Data) -> np.ndarray:
    """Return `setting` with axes that broadcast against `data.values`, or raise ValueError."""
    if np.size(setting) not in (1, column_count := data.values.shape[-1]):
        raise ValueError(
            f"{name} has {np.size(setting)} entries for {column_count} columns. "
            "Pass one for each column."
        )
    return setting[(None,) * (data.values.ndim - 1)] if np.ndim(setting) else setting
