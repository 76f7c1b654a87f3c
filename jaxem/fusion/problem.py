"""The EM map with a fused E step."""

from typing import cast

from jax import Array

from jaxem.core.capabilities import SupportsExpandedStep, supports
from jaxem.core.data import Data
from jaxem.core.model import Model
from jaxem.core.params import Params
from jaxem.core.problem import Problem
from jaxem.core.spec import resolve_model
from jaxem.core.stopping import STOPPING_RULES, StoppingRule
from jaxem.fusion.program import FusedProgram


def call_e_step(model: Model, params: Params, data: Data) -> tuple[object, Array]:
    return model.e_step(params, data)


def can_fuse_loop(model: Model, stop: StoppingRule) -> bool:
    """Return whether the loop never differentiates the E step, as a kernel has no derivative."""
    has_built_in_rule = type(stop) in STOPPING_RULES.values()
    is_expanded = supports(model, SupportsExpandedStep)
    return has_built_in_rule and resolve_model(model).has_q and not is_expanded


class FusedProblem(Problem):
    """One dataset of a `vmap` over `DATASET_AXIS`. `table` holds the rows of all the datasets."""

    program: FusedProgram
    table: Array
    row_count: int
    term_magnitude: Array

    def sum_over_rows(self, point: Array) -> tuple[object, Array]:
        sums = self.program.run(self.model, point, self.table, self.row_count)
        return cast(tuple[object, Array], sums)

    def get_term_magnitude(self) -> Array:
        return self.term_magnitude
