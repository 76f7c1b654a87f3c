"""The Gaussian mixture, with scikit-learn's parameter names."""

from typing import cast

from jaxem.core.params import Params, make_params_type
from jaxem.families.gaussian import Gaussian
from jaxem.models.mixture import Mixture


class GaussianMixture(Mixture):
    """``Mixture(Gaussian(covariance), k)``, with the parameters named as in scikit-learn.

    Args:
        k: the number of components.
        covariance: "full", "tied", "diag" or "spherical".

    Parameter fields:
        weights: (k,) mixing weights.
        means: (k, d).
        covariances: (k, d, d) if "full", (d, d) if "tied", (k, d) if "diag", (k,) if "spherical".
    """

    def __init__(self, k: int, covariance: str = "full") -> None:
        super().__init__(Gaussian(covariance), k)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.k}, covariance={self.get_arguments()['covariance']!r})"

    def get_arguments(self) -> dict[str, object]:
        return {"k": self.k, "covariance": cast(Gaussian, self.components.families[0]).covariance}

    @property
    def Params(self) -> type[Params]:
        domains = super().Params.domains.values()
        return make_params_type(*zip(("weights", "means", "covariances"), domains, strict=True))
