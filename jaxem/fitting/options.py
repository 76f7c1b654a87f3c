"""The options of a fit, and the validation of keyword arguments."""

import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from functools import wraps
from numbers import Integral, Real
from os import PathLike
from typing import Any, ParamSpec, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from jaxem.core.accelerators import Accelerator
from jaxem.core.fixed import FixedOption
from jaxem.core.loop import DEFAULT_MAX_STEPS, DEFAULT_TOL
from jaxem.core.model import Prior
from jaxem.core.params import ParamsLike
from jaxem.core.stopping import StoppingRule
from jaxem.inputs.arrays import reject_tracers
from jaxem.runtime.device_profile import DevicesOption
from jaxem.runtime.fused_programs import KernelOption, validate_kernel_option

P = ParamSpec("P")
R = TypeVar("R")

MAX_SEED = 2**63 - 1
_DTYPES = (float, "float64", "float32", np.float64, np.float32, np.dtype("f8"), np.dtype("f4"))


@dataclass(frozen=True, kw_only=True)
class FitOptions:
    """The validated keyword arguments of `jaxem.fit`, which documents them."""

    init: ParamsLike | None = None
    restarts: int | None = None
    seed: int = 0
    tol: float = DEFAULT_TOL
    max_steps: int = DEFAULT_MAX_STEPS
    accelerator: Accelerator | str | None = "auto"
    stop: StoppingRule | str = "gap"
    fixed: FixedOption = None
    prior: Prior = None
    history: bool = False
    dtype: DTypeLike = "float64"
    devices: DevicesOption = None
    kernel: KernelOption = "auto"
    checkpoint: str | PathLike[str] | None = None
    progress: bool | None = None

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any]) -> "FitOptions":
        """Collect the options among a public function's `arguments`, which are its `locals()`."""
        return cls(**{name: arguments[name] for name in OPTION_NAMES if name in arguments})

    def override(self, overrides: Mapping[str, Any]) -> "FitOptions":
        """Return a copy with the options in a user's dict."""
        for name in overrides.keys() - OPTION_NAMES:
            raise _make_unknown_option_error(name, OPTION_NAMES)
        return replace(self, **overrides)

    def __post_init__(self) -> None:
        reject_tracers(list(vars(self).values()), "An option")
        if self.restarts is not None:
            require_integer("restarts", self.restarts, 1)
        require_integer("seed", self.seed, 0, MAX_SEED)
        require_integer("max_steps", self.max_steps, 0)
        if not isinstance(self.tol, Real) or not 0 <= float(self.tol) < math.inf:
            raise ValueError(f"tol must be a finite number, 0 or more, not {self.tol!r}.")
        if not isinstance(self.checkpoint, str | PathLike | None):
            raise TypeError(f"checkpoint must be the path of a directory, not {self.checkpoint!r}.")
        validate_kernel_option(self.kernel)
        if not any(self.dtype is dtype or self.dtype == dtype for dtype in _DTYPES):
            raise ValueError(f"dtype must be float64 or float32, not {self.dtype!r}.")


OPTION_NAMES = [field.name for field in fields(FitOptions)]


def validate_keywords(**reasons: str) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Make a function's error for an unknown keyword list its options.

    `reasons` explains, by name, why the function lacks an option that `jaxem.fit` has.
    """

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        parameters = inspect.signature(function).parameters
        options = [name for name, x in parameters.items() if x.default is not x.empty]

        @wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> R:
            for name in kwargs.keys() - parameters.keys():
                if name in reasons:
                    raise TypeError(f"{function.__name__} takes no {name}: {reasons[name]}.")
                raise _make_unknown_option_error(name, options)
            return function(*args, **kwargs)

        return call

    return decorate


def _make_unknown_option_error(name: str, options: list[str]) -> TypeError:
    return TypeError(f"{name!r} is not an option. The options are {', '.join(options)}.")


def require_integer(name: str, value: object, minimum: int, maximum: int = 2**31 - 2) -> None:
    is_integer = isinstance(value, Integral) and not isinstance(value, bool)
    if not is_integer or not minimum <= value <= maximum:  # type: ignore[operator]
        raise ValueError(f"{name} must be an integer from {minimum} to {maximum:,}, not {value!r}.")
