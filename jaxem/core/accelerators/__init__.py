"""Methods that reach EM's fixed point in fewer evaluations."""

from jaxem.core.accelerators.anderson import Anderson
from jaxem.core.accelerators.base import Accelerator
from jaxem.core.accelerators.quasi_newton import QuasiNewton
from jaxem.core.accelerators.squarem import Squarem
from jaxem.core.capabilities import SupportsOwnAccelerator, supports
from jaxem.core.model import Model
from jaxem.core.node import resolve_option
from jaxem.core.params import Layout

__all__ = ["Accelerator", "Anderson", "QuasiNewton", "Squarem", "resolve_accelerator"]

ACCELERATORS = {"squarem": Squarem, "anderson": Anderson, "quasi-newton": QuasiNewton}


def resolve_accelerator(
    option: Accelerator | str | None, model: Model, layout: Layout
) -> Accelerator | None:
    if option is None:
        return None
    factories = {"auto": lambda: _choose_default_accelerator(model, layout)} | ACCELERATORS
    return resolve_option("accelerator", option, Accelerator, factories)


def _choose_default_accelerator(model: Model, layout: Layout) -> Accelerator:
    if supports(model, SupportsOwnAccelerator):
        return model.accelerator(layout.unflatten(layout.free)) or Squarem()
    return Squarem()
