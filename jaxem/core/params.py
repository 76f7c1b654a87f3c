"""A model's parameters as named fields, and as one flat vector."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from typing import (
    Annotated,
    Any,
    ClassVar,
    NamedTuple,
    Self,
    dataclass_transform,
    get_args,
    get_type_hints,
)

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from jaxem.core.domains import Domain
from jaxem.core.types import NumpyOrJaxArray


@dataclass_transform(frozen_default=True)
class Params:
    """The base class of every ``model.Params``: a frozen pytree whose fields declare domains.

        class Params(jaxem.Params):
            mean: jaxem.Real
            variance: jaxem.Positive

    Values are stored as they are given. An omitted field is None, which in an `init` requests
    an automatic start.
    """

    domains: ClassVar[dict[str, Domain]] = {}

    def __init_subclass__(cls) -> None:
        hints = get_type_hints(cls, include_extras=True)
        del hints["domains"]
        cls.domains = {name: _get_domain(name, hint) for name, hint in hints.items()}
        for name in cls.domains:
            setattr(cls, name, None)
        dataclass(cls, frozen=True, eq=False)
        jax.tree_util.register_dataclass(cls, list(cls.domains), [])

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"No parameter is named {name!r}. There are {list(self.domains)}.")

    def __reduce__(self) -> tuple[object, ...]:
        values = tuple(self.as_dict().values())
        if type(self).__module__ == __name__:  # pickle cannot import a class made at run time
            return _unpickle_params, (tuple(self.domains.items()), values), vars(self)
        return type(self), values, vars(self)

    def as_dict(self) -> dict[str, Any]:
        """Return the fields by name."""
        return {name: getattr(self, name) for name in self.domains}

    def replace(self, **fields: object) -> Self:
        """Return a copy in which the named fields have new values."""
        result = type(self)(**(self.as_dict() | fields))
        vars(result).update(vars(self) | vars(result))  # keeps the labels that a fit attaches
        return result


#: Parameters as a user passes them: a ``model.Params``, or a dict of its fields.
ParamsLike = Params | Mapping[str, ArrayLike | None]


def _get_domain(name: str, hint: object) -> Domain:
    for argument in get_args(hint):
        if isinstance(argument, Domain):
            return argument
    raise TypeError(
        f"The parameter {name!r} has no domain. Annotate it as jaxem.Real, Positive, "
        "NonNegative, Probability, Simplex or Covariance."
    )


@cache
def make_params_type(*fields: tuple[str, Domain]) -> type[Params]:
    """Return the `Params` class with these fields, for a model whose settings determine them."""
    hints = {name: Annotated[Array, domain] for name, domain in fields}
    return type("Params", (Params,), {"__annotations__": hints, "__module__": __name__})


def _unpickle_params(fields: tuple[tuple[str, Domain], ...], values: tuple[object, ...]) -> Params:
    return make_params_type(*fields)(*values)


def is_in_domain(params: Params) -> Array:
    """Return whether every field meets the inequalities of its domain."""
    results = [jnp.all(d.contains(getattr(params, name))) for name, d in params.domains.items()]
    return jnp.stack(results).all()


class FieldLayout(NamedTuple):
    """The position of one field in the flat vector. `free` is a mask in the field's shape."""

    name: str
    domain: Domain
    free: np.ndarray
    indices: slice

    def extract(self, vector: Array) -> Array:
        return vector[self.indices].reshape(self.free.shape)


@jax.tree_util.register_static
@dataclass(frozen=True)
class Layout:
    """The position of each field of a `Params` in a flat vector of all its entries.

    Attributes:
        params_type: the subclass of `Params`.
        shapes: the shape of each field.
        fixed: the bytes of a (size,) mask of the fixed entries, or no bytes if none is fixed.
        n_unidentified: the number of directions along which the likelihood is constant.
    """

    params_type: type[Params]
    shapes: tuple[tuple[int, ...], ...]
    fixed: bytes = b""
    n_unidentified: int = 0

    @classmethod
    def from_params(cls, params: Params) -> "Layout":
        return cls(type(params), tuple(np.shape(value) for value in params.as_dict().values()))

    def __reduce__(self) -> tuple[object, ...]:
        # An instance from `make_params_type` can be pickled, but its class cannot.
        return _unpickle_layout, (self.params_type(), self.shapes, self.fixed, self.n_unidentified)

    @property
    def field_names(self) -> list[str]:
        return list(self.params_type.domains)

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes))

    @property
    def free(self) -> np.ndarray:
        """A (size,) mask of the entries that a fit may change."""
        return ~np.frombuffer(self.fixed, bool) if self.fixed else np.ones(self.size, bool)

    @property
    def n_coordinates(self) -> int:
        """The number of free entries, minus those that a sum or a symmetry implies."""
        return sum(field.domain.count_coordinates(field.free) for field in self.iterate_fields())

    @property
    def bounds(self) -> np.ndarray:
        """The (2, size) lower and upper bounds of the entries."""
        fields = self.iterate_fields()
        bounds = [np.full((x.free.size, 2), (x.domain.lower, x.domain.upper)) for x in fields]
        return np.concatenate(bounds).T

    def iterate_fields(self) -> Iterator[FieldLayout]:
        start, free = 0, self.free
        for (name, domain), shape in zip(
            self.params_type.domains.items(), self.shapes, strict=True
        ):
            indices = slice(start, start + math.prod(shape))
            yield FieldLayout(name, domain, free[indices].reshape(shape), indices)
            start = indices.stop

    def flatten(self, params: Params) -> Array:
        return jnp.concatenate([jnp.ravel(value) for value in params.as_dict().values()])

    def unflatten(self, vector: NumpyOrJaxArray) -> Params:
        """Return the fields of a (..., size) array. Leading axes are kept."""
        leading_shape = vector.shape[:-1]
        fields = self.iterate_fields()
        return self.params_type(
            *(vector[..., x.indices].reshape(leading_shape + x.free.shape) for x in fields)
        )

    def project(self, point: Array) -> Array:
        """Restore the sums and symmetries that rounding has perturbed."""
        fields = [x.domain.project(x.extract(point), x.free) for x in self.iterate_fields()]
        return jnp.concatenate([field.ravel() for field in fields])

    def move_inside(self, point: Array, margin: float) -> Array:
        """Apply `Domain.move_inside` to the free entries."""
        moved = [x.domain.move_inside(point[x.indices], margin) for x in self.iterate_fields()]
        return self.project(jnp.where(self.free, jnp.concatenate(moved), point))

    def retract(self, point: Array, displacement: Array) -> Array:
        """Apply `Domain.retract` to every field."""
        fields = self.iterate_fields()
        moved = [x.domain.retract(point[x.indices], displacement[x.indices]) for x in fields]
        return self.project(jnp.concatenate(moved))


def _unpickle_layout(
    example: Params, shapes: tuple[tuple[int, ...], ...], fixed: bytes, n_unidentified: int
) -> Layout:
    return Layout(type(example), shapes, fixed, n_unidentified)
