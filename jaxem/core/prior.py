"""Conjugate priors, as pseudo-observations whose statistics are added to those of the E step.

A model's own M step and Q therefore apply unchanged. The log prior is the Q of the
pseudo-observations minus its value at their `center`, which makes it independent of the units.
"""

from collections.abc import Mapping
from numbers import Real
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from jaxem.core import hooks
from jaxem.core.capabilities import (
    SupportsConjugatePriors,
    SupportsWeakPrior,
    require_capability,
    supports,
)
from jaxem.core.data import Data
from jaxem.core.model import Model, Prior
from jaxem.core.node import Node
from jaxem.core.params import Layout, Params
from jaxem.core.types import NumpyOrJaxArray, PyTree
from jaxem.core.units import Units


class PseudoObservations(NamedTuple):
    """A conjugate prior for all parameters, as rows that are added to the data.

    Attributes:
        center: the parameters from which the rows are drawn, which are the prior's mode.
        rows: shaped like `center`: the number of rows that inform each entry.
        context: anything else that the model needs to know of the rows, such as their covariates.
    """

    center: PyTree
    rows: PyTree
    context: PyTree = None

    @classmethod
    def from_center(
        cls,
        center: Params,
        context: PyTree = None,
        default_rows: float = 1,
        **rows: float | NumpyOrJaxArray,
    ) -> "PseudoObservations":
        """Give the fields named in `rows` that many rows, and the other fields `default_rows`."""
        counts = {
            name: jnp.full_like(value, rows.get(name, default_rows))
            for name, value in center.as_dict().items()
        }
        return cls(center, center.replace(**counts), context)


class Conjugate(Node):
    """A conjugate prior for one field, equivalent to `rows` further rows with the value `mode`.

    Args:
        mode: the prior's mode, which is broadcast to the shape of the field.
        rows: the prior's weight, as a number of rows.
    """

    name: ClassVar[str] = ""

    def __init__(self, mode: ArrayLike, rows: float) -> None:
        if not isinstance(rows, Real | Array) or np.ndim(rows):
            raise TypeError(f"rows must be one number, not {rows!r}.")
        self.mode: NumpyOrJaxArray = parse_hyperparameter("mode", mode)
        self.rows: NumpyOrJaxArray = parse_hyperparameter("rows", rows, minimum=0)

    def get_mode_and_rows(self, shape: tuple[int, ...]) -> tuple[NumpyOrJaxArray, NumpyOrJaxArray]:
        """Return the mode and the number of rows, for a field of this shape."""
        return self.mode, self.rows


def parse_hyperparameter(name: str, value: ArrayLike, minimum: float = -np.inf) -> NumpyOrJaxArray:
    """Convert a prior's argument to an array, and validate it unless it is being traced."""
    if isinstance(value, jax.core.Tracer):
        return value
    array = np.array(value, float)
    if not (np.isfinite(array) & (array >= minimum)).all():
        bound = f", and {minimum:g} or more for the prior to have a mode" * (minimum > -np.inf)
        raise ValueError(f"{name} must be finite{bound}, not {value!r}.")
    return array


def parse_prior(prior: Prior, conjugates: Mapping[str, str]) -> Prior:
    """Validate the `prior` option against a model's `conjugates`."""
    if prior is None or (isinstance(prior, str) and prior == "weak"):
        return prior
    if not isinstance(prior, Mapping) or not all(isinstance(x, Conjugate) for x in prior.values()):
        raise TypeError('prior must be "weak", or a dict from field names to jaxem.priors.')
    for name, field_prior in prior.items():
        if name not in conjugates:
            raise ValueError(
                f"prior has {name!r}, but only {list(conjugates)} support a conjugate prior."
            )
        if field_prior.name not in ("", conjugates[name]):
            raise ValueError(
                f"{field_prior.name} is not conjugate to {name!r}. "
                f"Use {conjugates[name] or 'Conjugate'}."
            )
    return dict(prior) or None


def get_field_priors(model: Model) -> Mapping[str, Conjugate]:
    """Return the priors that the user gave to single fields."""
    return model.prior if isinstance(model.prior, Mapping) else {}


def validate_prior(model: Model, layout: Layout) -> None:
    """Raise ValueError for a prior whose shape or mode does not match its field."""
    shapes = dict(zip(layout.field_names, layout.shapes, strict=True))
    for name, field_prior in get_field_priors(model).items():
        shape, domain = shapes[name], layout.params_type.domains[name]
        try:
            mode, rows = (np.broadcast_to(x, shape) for x in field_prior.get_mode_and_rows(shape))
        except ValueError:
            raise ValueError(f"prior[{name!r}] must broadcast to the shape {shape}.") from None
        if rows.all() and not domain.is_valid(mode).all():
            raise ValueError(f"The mode of prior[{name!r}] must be {domain.requirement}.")


def make_default_weak_prior(model: Model, data: Data) -> PseudoObservations:
    """Return one pseudo-observation from the model's automatic start."""
    return PseudoObservations.from_center(model.init(jax.random.key(0), data))


def make_weak_prior(model: Model, data: Data, k: int | None = None) -> PseudoObservations:
    """Return the weak prior of `model`. `k` is the number of components, if it is one of them."""
    if not supports(model, SupportsWeakPrior):
        return make_default_weak_prior(model, data)
    return model.weak_prior(data) if k is None else model.weak_prior(data, k)


def resolve_prior(model: Model, data: Data, units: Units) -> PseudoObservations | None:
    """Return the model's prior for `data`, which are in `units`."""
    if model.prior is None:
        return None
    weak_prior = make_weak_prior(model, data)
    if model.prior == "weak":
        return weak_prior
    center, rows = hooks.convert_params(model, weak_prior.center, units.inverse()).as_dict(), {}
    for name, field_prior in get_field_priors(model).items():
        mode, rows[name] = field_prior.get_mode_and_rows(center[name].shape)
        center[name] = jnp.where(rows[name] > 0, mode, center[name])
    working_center = hooks.convert_params(model, model.Params(**center), units)
    return PseudoObservations.from_center(working_center, weak_prior.context, 0, **rows)


def compute_prior_statistics(model: Model, prior: PseudoObservations, previous: Params) -> PyTree:
    return require_capability(model, SupportsConjugatePriors).imagine(prior, previous)


def compute_prior_q(model: Model, prior: PseudoObservations, params: Params) -> Array:
    return model.q(params, compute_prior_statistics(model, prior, prior.center), prior.center)


def compute_log_prior(model: Model, prior: PseudoObservations | None, params: Params) -> Array:
    log_prior = jnp.asarray(hooks.compute_custom_log_prior(model, params), float)
    if prior is None:
        return log_prior
    at_center = compute_prior_q(model, prior, prior.center)
    return log_prior + compute_prior_q(model, prior, params) - at_center


def shrink_toward_prior(prior: PseudoObservations | None, start: Params) -> Params:
    """Move an automatic start off any boundary at which the prior has no density."""

    def shrink_field(x: Array, center: Array, rows: Array) -> Array:
        return jnp.where(rows > 0, jnp.where(jnp.isfinite(x), x + 1e-3 * (center - x), center), x)

    return start if prior is None else jax.tree.map(shrink_field, start, prior.center, prior.rows)
