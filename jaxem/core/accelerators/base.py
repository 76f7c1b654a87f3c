"""The base class of accelerators."""

from jax import Array

from jaxem.core.node import Node
from jaxem.core.step import Step
from jaxem.core.types import PyTree


class Accelerator(Node):
    """Proposes the next point at which to evaluate the EM map.

    The loop applies the safeguard. It rejects a proposal that leaves the domain or lowers the
    objective. After two consecutive rejections it takes a plain step from the last accepted point,
    whatever `propose` returns. An accelerator can therefore waste evaluations, but cannot make the
    objective fall.
    """

    def init(self, size: int) -> PyTree:
        """Return the initial state, as a pytree of arrays, for parameters with `size` entries."""
        return ()

    def propose(self, state: PyTree, step: Step) -> tuple[Array, PyTree]:
        """Return the next (size,) point and state. For a plain step, use ``step.plain_step``."""
        raise NotImplementedError
