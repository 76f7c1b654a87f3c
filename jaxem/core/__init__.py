"""EM as pure functions of ``(model, params, data)``, for your own `jit`, `vmap` and `grad`.

They take one dataset, work in JAX's current precision and return pytrees of JAX arrays.
"""

from jaxem.core.data import Data
from jaxem.core.derivatives import Information
from jaxem.core.functions import (
    Gains,
    H,
    Q,
    Result,
    e_step,
    em_step,
    gains,
    information,
    init,
    jacobian,
    log_likelihood,
    m_step,
    run,
)
from jaxem.core.history import History
from jaxem.core.model import Model
from jaxem.core.status import Status

__all__ = [
    "Data",
    "Gains",
    "H",
    "History",
    "Information",
    "Model",
    "Q",
    "Result",
    "Status",
    "e_step",
    "em_step",
    "gains",
    "information",
    "init",
    "jacobian",
    "log_likelihood",
    "m_step",
    "run",
]
