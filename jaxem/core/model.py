"""The base class of every model."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

from jax import Array

from jaxem.core.capabilities import SupportsConjugatePriors, supports
from jaxem.core.data import Data
from jaxem.core.node import Node
from jaxem.core.types import PyTree

if TYPE_CHECKING:
    from jaxem.core.prior import Conjugate

#: The value of the `prior` option.
Prior = Literal["weak"] | Mapping[str, "Conjugate"] | None


class Model(Node):
    """The base class of every model.

    A subclass defines `Params`, `init`, `e_step` and `q`, and optionally `m_step` and `requires`.
    It gets further features by defining the methods of `jaxem.capabilities`.

    Every method receives one dataset. Statistics and log-likelihoods must be sums over rows, each
    multiplied by its weight, because the engine pads datasets and splits them into blocks.

    Attributes:
        Params: the model's subclass of `jaxem.Params`.
        requires: the names of the arrays of `Data` that the model needs, besides `values`.
        accepts: the names of further arrays that it can use.
        unit: the independent unit. It is "row"; "group" or "sequence", whose rows share one weight
            and are ordered as `jaxem.core.groups` describes; or "dataset", for a model whose data
            cannot be padded, weighted or split into blocks.
        restarts: the default number of automatic starts.
        conjugates: the fields that can have a prior of their own. Each maps to the name of its
            class in `jaxem.priors`, or to "" if only `Conjugate` applies.
    """

    Params: ClassVar[Any]
    _prior: ClassVar[Prior] = None

    if TYPE_CHECKING:  # Read-only, so that a subclass may define either an attribute or a property.

        @property
        def requires(self) -> tuple[str, ...]: ...
        @property
        def accepts(self) -> tuple[str, ...]: ...
        @property
        def conjugates(self) -> Mapping[str, str]: ...

    else:
        requires = accepts = ()
        conjugates = {}

    unit: ClassVar[Literal["row", "group", "sequence", "dataset"]] = "row"
    restarts: ClassVar[int] = 1

    def init(self, key: Array, data: Data) -> PyTree:
        """Return starting parameters as ``self.Params``. `key` is a PRNG key."""
        raise NotImplementedError(f"{type(self).__name__} does not define init().")

    def e_step(self, params: PyTree, data: Data) -> tuple[PyTree, Array]:
        """Return the expected statistics, as any pytree, and the log-likelihood with constants."""
        raise NotImplementedError(f"{type(self).__name__} does not define e_step().")

    def q(self, params: PyTree, stats: PyTree, previous: PyTree) -> Array:
        """Return Q(params | previous), the expected log-likelihood of the complete data.

        `stats` are the statistics that `e_step` returned for the parameters `previous`.
        """
        raise NotImplementedError(f"{type(self).__name__} does not define q().")

    def m_step(self, stats: PyTree, previous: PyTree) -> PyTree:
        """Return the parameters that maximize `q`. If this is not defined, Newton's method does."""
        raise NotImplementedError(f"{type(self).__name__} does not define m_step().")

    @property
    def prior(self) -> Prior:
        """The prior that `with_prior` set, or None."""
        return self._prior

    def with_prior(self, prior: Prior) -> Self:
        """Return a copy of the model with a prior.

        Args:
            prior: "weak", a dict from field names to `jaxem.priors`, or None for no prior.
        """
        from jaxem.core.prior import parse_prior  # which imports this module

        if prior is not None and not supports(self, SupportsConjugatePriors):
            raise ValueError(f"{self!r} has no conjugate prior. Define log_prior in a subclass.")
        result = self.replace(_prior=parse_prior(prior, self.conjugates))
        if result._prior is None:  # so that it has the structure of a model that never had one
            del vars(result)["_prior"]
        return result


def is_grouped(model: Model) -> bool:
    """Return whether the independent unit of `model` consists of several rows."""
    return model.unit in ("group", "sequence")
