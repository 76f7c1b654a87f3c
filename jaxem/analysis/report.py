"""The result of `convergence`, and its representations."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from jaxem.core.params import Params
from jaxem.results.batchable import BatchableResult, ScalarOrArray
from jaxem.results.formatting import format_html_table, format_range

VERDICT_MESSAGES = {
    "maximum": "The fit is at a strict local maximum.",
    "boundary": "The fit is at a maximum on the boundary, and (3.24) is compared on that face.",
    "singular": (
        "The observed information is singular: some direction is not identified, or EM "
        "converges sublinearly along it. Try a smaller model."
    ),
    "saddle": "The fit is at a saddle point and not a maximum. Start from another point.",
    "unconverged": (
        "No point with a zero score was found near the fit. Fit for longer, with a smaller tol or "
        "a larger max_steps."
    ),
    "undefined": "The fit failed, or its data are invalid. See its status.",
}

_MAX_LISTED_NAMES = 8


def is_maximum(verdict: np.ndarray) -> np.ndarray:
    """Return whether each verdict is a maximum, in the interior or on the boundary."""
    return np.isin(verdict, ["maximum", "boundary"])


def is_within_tolerance(
    discrepancy: np.ndarray, residual: np.ndarray, rounding_error: np.ndarray
) -> np.ndarray:
    """Return each fit's `Report.agrees`."""
    return (discrepancy < 1e-6 + rounding_error) & (residual < 1e-4 + rounding_error)


@dataclass(frozen=True, repr=False, eq=False)
class Report(BatchableResult):
    """How plain EM converges at a fit. In a batch, every field has a leading axis of datasets.

    Matrices are (P, P) in the data's own units, over the P free parameters in `names`. With
    ``leading=k`` there are k eigenvalues, and the matrices and `missing_by_parameter` are None.

    Attributes:
        rate: the largest modulus of an eigenvalue of `jacobian`.
        discrepancy: the Frobenius norm of `jacobian` minus `missing_fraction`, in coordinates in
            which the complete information is the identity.
        residual: the length of M(θ) - θ in the complete information. With no missing information,
            both sides of (3.24) are 0 even for an incorrect M step, which only this detects.
        agrees: whether `discrepancy` is below 1e-6 and `residual` below 1e-4, up to rounding error.
        moved: the distance from the fit to `params`, in standard errors.
        verdict: "maximum", "boundary", "singular", "saddle", "unconverged" or "undefined".
        params: the refined parameters, at which the report was computed.
        names: the P names of the coordinates. A simplex omits its largest entry, and a covariance
            matrix its upper triangle.
        on_boundary: (P,) a mask of the parameters that are held at a bound.
        eigenvalues: (P,) those of I_c⁻¹ I_m in descending order, ending with a NaN for each
            parameter `on_boundary` and each unidentified direction.
        eigenvectors: (P, P) the corresponding columns, each of unit complete information.
        jacobian_eigenvalues: (P,) the real parts of those of `jacobian`, by descending modulus.
        slowest_direction: (P,) each parameter's relative contribution to the first eigenvector.
        missing_by_parameter: (P,) the fraction of each estimate's variance that is due to the
            missing information.
        jacobian: the Jacobian of the EM map, by automatic differentiation.
        missing_fraction: I_c⁻¹ I_m, with NaN in the rows and columns `on_boundary`.
        complete_information: I_c of (3.25).
        missing_information: I_m of (3.26).
        observed_information: I_c - I_m.
    """

    rate: ScalarOrArray
    discrepancy: ScalarOrArray
    residual: ScalarOrArray
    agrees: ScalarOrArray
    moved: ScalarOrArray
    verdict: ScalarOrArray
    params: Params
    names: list[str] | np.ndarray
    on_boundary: np.ndarray
    eigenvalues: np.ndarray
    eigenvectors: np.ndarray
    jacobian_eigenvalues: np.ndarray
    slowest_direction: np.ndarray
    missing_by_parameter: np.ndarray | None = None
    jacobian: np.ndarray | None = None
    missing_fraction: np.ndarray | None = None
    complete_information: np.ndarray | None = None
    missing_information: np.ndarray | None = None
    observed_information: np.ndarray | None = None

    def __post_init__(self) -> None:
        if not self.batched:
            vars(self).update(names=list(self.names))

    @property
    def _batch_shape(self) -> tuple[int, ...]:
        return np.shape(self.rate)

    @property
    def steps_per_digit(self) -> ScalarOrArray:
        """The number of plain EM steps for each further decimal digit of the parameters."""
        with np.errstate(divide="ignore"):
            return np.where(self.rate > 1 - 1e-6, np.inf, -1 / np.log10(self.rate))[()]

    def __repr__(self) -> str:
        return "\n".join(self._format_batch() if self.batched else self._format_single())

    def _repr_html_(self) -> str:
        if self.batched:
            names = ["verdict", "rate", "steps_per_digit", "discrepancy", "agrees"]
        else:
            names = ["names", "slowest_direction", "missing_by_parameter", "on_boundary"]
        columns = {name: x for name in names if (x := getattr(self, name)) is not None}
        return format_html_table(repr(self), columns)

    def _format_single(self) -> Iterator[str]:
        yield f"{self.verdict}: {VERDICT_MESSAGES[self.verdict]}"
        if self.verdict == "undefined":
            return
        if self.on_boundary.any():
            yield f"  At a bound: {_format_names(np.array(self.names)[self.on_boundary])}."
        speed = f"needs {self.steps_per_digit:,.1f} steps for each further digit"
        if np.isinf(self.steps_per_digit):
            speed = "does not converge linearly here"
        yield f"  The rate is {self.rate:.6f}, so plain EM {speed}."
        if self.eigenvalues[0] > 1e-6:
            order = np.argsort(-self.slowest_direction)[:3]
            contributions = [f"{self.names[i]} ({self.slowest_direction[i]:.0%})" for i in order]
            yield f"  The fraction of missing information is {self.eigenvalues[0]:.2%}"
            yield f"    in the slowest direction, which is mostly {', '.join(contributions)}."
        if self.verdict != "unconverged":
            outcome = "holds" if self.agrees else "FAILS, so the E step or the M step is wrong"
            yield (
                f"  (3.24) {outcome}: discrepancy {self.discrepancy:.1e}, "
                f"|M(θ) - θ| {self.residual:.1e}."
            )
        yield f"  Refinement moved the fit by {self.moved:.1e} standard errors."

    def _format_batch(self) -> Iterator[str]:
        counts = {verdict: np.sum(self.verdict == verdict) for verdict in VERDICT_MESSAGES}
        summary = ", ".join(f"{count:,} {verdict}" for verdict, count in counts.items() if count)
        yield f"Convergence of {len(self):,} fits: {summary}"
        if (is_finite := np.isfinite(self.rate + self.discrepancy)).any():
            yield f"  rate             {format_range(self.rate[is_finite])}"
            yield f"  steps per digit  {format_range(self.steps_per_digit[is_finite])}"
            yield (
                f"  (3.24) holds for {self.agrees.sum():,}; "
                f"the largest discrepancy is {self.discrepancy[is_finite].max():.1e}"
            )


def _format_names(names: np.ndarray) -> str:
    text, omitted_count = ", ".join(names[:_MAX_LISTED_NAMES]), len(names) - _MAX_LISTED_NAMES
    return f"{text} and {omitted_count} more" if omitted_count > 0 else text
