"""How a fit ended."""

from enum import IntEnum

import numpy as np
from numpy.typing import ArrayLike

# States of a run that no `Fit` has.
RUNNING = -1
NEEDS_PRECISION = -2  # a fast variant or float32 has reached the limit of its precision
NEEDS_NEWTON = -3  # the run is slow, or its convergence has to be verified
DIVERGED = -4  # reported as MAX_STEPS, with `DIVERGENCE_ADVICE`


class Status(IntEnum):
    """How a fit ended. A batch holds these as integers: ``fits.status == Status.CONVERGED``."""

    CONVERGED = 0
    MAX_STEPS = 1
    DEGENERATE = 2
    LIKELIHOOD_FELL = 3
    NON_FINITE = 4
    INVALID_DATA = 5

    def __str__(self) -> str:
        return self.name

    @property
    def advice(self) -> str:
        """The meaning of the status, and its remedy."""
        return _ADVICE[self]


USABLE_STATUSES = (Status.CONVERGED, Status.MAX_STEPS)


def has_usable_estimate(status: ArrayLike) -> np.ndarray:
    """Return whether each fit ended without a failure: as CONVERGED or as MAX_STEPS."""
    return np.logical_or(*(np.equal(status, usable) for usable in USABLE_STATUSES))


DIVERGENCE_ADVICE = (
    "The likelihood keeps rising as parameters tend to infinite values, so it has no maximum. "
    "Use a smaller model, or fix more parameters."
)
_ADVICE = {
    Status.CONVERGED: "The stopping rule was met.",
    Status.MAX_STEPS: (
        "The fit reached max_steps. Raise max_steps, or continue with init=fit.params."
    ),
    Status.DEGENERATE: (
        "A component collapsed or became empty. Use prior='weak', fewer components, a simpler "
        "covariance, more restarts or another init."
    ),
    Status.LIKELIHOOD_FELL: (
        "A plain EM step lowered the likelihood, so the model's e_step or m_step is incorrect."
    ),
    Status.NON_FINITE: (
        "The likelihood or a parameter was not finite. Pass an init under which every row has a "
        "positive density."
    ),
    Status.INVALID_DATA: "The model cannot be fitted to these data.",
}
