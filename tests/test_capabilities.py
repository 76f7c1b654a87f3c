"""Every capability declares a combination rule, and composite models apply it to their families."""

import inspect
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxem.core import capabilities
from jaxem.core.capabilities import COMBINATIONS, MEMBER_NAMES, Combination
from jaxem.core.data import Data
from jaxem.core.domains import Real
from jaxem.core.model import Model
from jaxem.core.params import Params
from jaxem.core.prior import PseudoObservations
from jaxem.core.spec import resolve_model
from jaxem.core.units import Units
from jaxem.families import capabilities as family_capabilities
from jaxem.families.family import Family
from jaxem.models.combination import combine, combine_fields, combine_mapped
from jaxem.models.hidden_markov import HiddenMarkov
from jaxem.models.mixture import Mixture

# With these means, rows 0 and 1 belong to component 0, and rows 2 and 3 to component 1.
MEANS = np.array([[10.0], [30.0]])
VALUES = np.array([[9.0], [11.0], [29.0], [31.0]])
DATA = Data(VALUES, np.ones(4), groups=np.zeros(4, "int32"))
ROW_MASK = np.array([True, False, False, False])


class Sums(NamedTuple):
    weight: jax.Array
    total: jax.Array


class MinimalFamily(Family):
    """A normal distribution of variance 1, with no optional method."""

    class Params(Params):
        mean: Real

    def infer(self, params, data):
        return -0.5 * (data.values[:, 0] - params.mean[0]) ** 2, None

    def statistics(self, params, data, weights, latent):
        return Sums(weights.sum(), weights @ data.values)

    def q(self, params, stats, previous):
        return (params.mean * stats.total - 0.5 * stats.weight * params.mean**2).sum()

    def start(self, data, groups):
        return self.Params(groups @ data.values / groups.sum(1, keepdims=True))


def make_family(**members):
    return type("ProbeFamily", (MinimalFamily,), members)()


class Probe(NamedTuple):
    """Builds two-component models of one class, from one family or from a list of two."""

    model_class: type
    is_list: bool

    def make_model(self, **members):
        family = make_family(**members)
        return self.model_class([family, family]) if self.is_list else self.model_class(family, 2)

    def make_params(self, model, means=MEANS):
        proportions = {"weights": [0.5] * 2, "initial": [0.5] * 2, "transition": [[0.5] * 2] * 2}
        fields = [proportions[name] for name in model.proportion_fields]
        fields += list(means) if self.is_list else [means]
        return model.Params(*map(jnp.asarray, fields))

    def make_case(self, **members):
        model = self.make_model(**members)
        return model, self.make_params(model)

    @property
    def field_names(self):
        return ("mean_0", "mean_1") if self.is_list else ("mean",)

    def get_means(self, params):
        return np.ravel([getattr(params, name) for name in self.field_names])


#: For each inherited capability, a function that asserts that a composite uses the family's member.
ASSERTIONS = {}


def register_assertion(member_name):
    def register(assertion):
        ASSERTIONS[member_name] = assertion
        return assertion

    return register


def yield_probe_rule(self, data):
    yield ROW_MASK, "probe rule"


@register_assertion("check")
def assert_inherits_value_checks(probe):
    ((mask, message),) = probe.make_model(check=yield_probe_rule).check(DATA)
    assert_array_equal(mask, ROW_MASK)
    assert message.endswith("probe rule")


@register_assertion("check_arrays")
def assert_inherits_array_checks(probe):
    rules = probe.make_model(check_arrays=yield_probe_rule).check_arrays(DATA)
    assert [message for _, message in rules] == ["probe rule"] * len(probe.field_names)


@register_assertion("check_estimable")
def assert_inherits_estimability_checks(probe):
    rules = probe.make_model(check_estimable=yield_probe_rule).check_estimable(DATA)
    assert [message for _, message in rules] == ["probe rule"] * len(probe.field_names)


@register_assertion("diagnose")
def assert_inherits_diagnosis(probe):
    assert probe.make_model().diagnose(DATA) is None
    assert probe.make_model(diagnose=lambda self, data: "probe").diagnose(DATA).message == "probe"


@register_assertion("n_columns")
def assert_inherits_column_count(probe):
    model, params = probe.make_case(n_columns=lambda self, params: int(params.mean.max()))
    assert model.n_columns(params) == 30


@register_assertion("imputes_missing_values")
def assert_inherits_missing_value_terms(probe):
    assert not probe.make_model().imputes_missing_values
    assert probe.make_model(imputes_missing_values=True).imputes_missing_values


@register_assertion("is_monotone")
def assert_inherits_monotonicity(probe):
    assert probe.make_model().is_monotone
    assert not probe.make_model(is_monotone=False).is_monotone


@register_assertion("constants")
def assert_inherits_constants(probe):
    model = probe.make_model(constants={"mean": True})
    assert model.constants == dict.fromkeys(probe.field_names, True)


@register_assertion("known")
def assert_inherits_known_values(probe):
    assert probe.make_model(known={"mean": 7.0}).known == dict.fromkeys(probe.field_names, 7.0)


@register_assertion("column_axes")
def assert_inherits_column_axes(probe):
    model = probe.make_model(column_axes={"mean": ("values",)})
    assert model.column_axes == dict.fromkeys(probe.field_names, ("values",))


@register_assertion("separable_fields")
def assert_inherits_separable_fields(probe):
    assert probe.make_model(separable_fields=("mean",)).separable_fields == probe.field_names


@register_assertion("with_fixed_entries")
def assert_inherits_fixed_entries(probe):
    model = probe.make_model(
        fixed=None, with_fixed_entries=lambda self, masks: self.replace(fixed=tuple(masks))
    )
    model = model.with_fixed_entries({probe.field_names[-1]: np.array(True)})
    expected = [(), ("mean",)] if probe.is_list else [("mean",)]
    assert [family.fixed for family in model.components.families] == expected


@register_assertion("unidentified")
def assert_inherits_unidentified_directions(probe):
    model, params = probe.make_case(unidentified=lambda self, params: [params])
    directions = [probe.get_means(direction) for direction in model.unidentified(params)]
    assert_array_equal(directions, [[10, 0], [0, 30]])


@register_assertion("log_prior")
def assert_inherits_log_prior(probe):
    model, params = probe.make_case(log_prior=lambda self, params: -2 * params.mean.sum())
    assert model.log_prior(params) == -2 * (10 + 30)


@register_assertion("imagine")
def assert_inherits_conjugate_priors(probe):
    model, params = probe.make_case(imagine=lambda self, prior, _: prior.rows.mean * 2)
    prior = PseudoObservations(params, params, model.components.pack([None, None]))
    assert_array_equal(model.imagine(prior, params).components, [[20], [60]])


@register_assertion("weak_prior")
def assert_inherits_weak_prior(probe):
    def weak_prior(self, data, k=1):
        return PseudoObservations.from_center(self.Params(jnp.array([7.0])), mean=1 / k)

    prior = probe.make_model(weak_prior=weak_prior).weak_prior(DATA)
    assert_array_equal(probe.get_means(prior.center), [7, 7])
    assert_array_equal(probe.get_means(prior.rows), [0.5, 0.5])


@register_assertion("convert")
def assert_inherits_unit_conversion(probe):
    model, params = probe.make_case(
        convert=lambda self, x, units: self.Params(x.mean - units.shift)
    )
    assert_array_equal(probe.get_means(model.convert(params, Units(shift=4.0))), [6, 26])


@register_assertion("rounding")
def assert_inherits_rounding_error(probe):
    model, params = probe.make_case(rounding=lambda self, params, units: params.mean[0] / 100)
    assert_allclose(model.rounding(params, Units()), 0.3, rtol=1e-6)


@register_assertion("measure_misfit")
def assert_inherits_misfit(probe):
    model, params = probe.make_case(
        measure_misfit=lambda self, params, data: data.weights @ data.values[:, 0]
    )
    assert_allclose(model.measure_misfit(params, DATA), (20 + 60) / 2, rtol=1e-6)


@register_assertion("get_term_magnitude")
def assert_inherits_term_magnitude(probe):
    model = probe.make_model(get_term_magnitude=lambda self, data: jnp.sum(data.values))
    assert model.get_term_magnitude(DATA) == 80


@register_assertion("features")
def assert_inherits_features(probe):
    features = probe.make_model(features=lambda self, data: 7).features(DATA)
    assert features == ((7, 7) if probe.is_list else 7)


@register_assertion("quick")
def assert_inherits_fast_variant(probe):
    model = probe.make_model(sizes=None, quick=lambda self, d, k=1: self.replace(sizes=(d, k)))
    expected = [(5, 1), (5, 1)] if probe.is_list else [(5, 2)]
    assert [family.sizes for family in model.quick(5).components.families] == expected


@register_assertion("sort")
def assert_inherits_sorting(probe):
    model, params = probe.make_case(sort=lambda self, x, final: self.Params(x.mean + final.mean))
    assert_array_equal(probe.get_means(jax.jit(model.sort)(params, params)), [20, 60])


@register_assertion("align")
def assert_inherits_alignment(probe):
    def align(self, params, final, reference, fixed):
        return self.Params(jnp.where(fixed.mean, params.mean, final.mean + reference.mean))

    model, params = probe.make_case(align=align)
    fixed = jax.tree.map(lambda x: x > 20, params)
    assert_array_equal(probe.get_means(model.align(params, params, params, fixed)), [20, 30])
    assert not hasattr(probe.make_model(), "align")


@register_assertion("sample")
def assert_inherits_sampling(probe):
    model, params = probe.make_case(sample=lambda self, key, x, n: jnp.tile(x.mean + 1, (n, 1)))
    rows = jax.jit(model.sample, static_argnums=2)(jax.random.key(0), params, 32)
    assert_array_equal(np.unique(rows), [11, 31])


@register_assertion("draw_missing")
def assert_inherits_imputation(probe):
    model, params = probe.make_case(draw_missing=lambda self, key, x, _: jnp.tile(x.mean, (4, 1)))
    draws = jax.jit(model.draw_missing)(jax.random.key(0), params, DATA)
    assert_array_equal(draws[:, 0], [10, 10, 30, 30])


@register_assertion("impute")
def assert_inherits_cell_posterior(probe):
    def impute(self, params, data):
        means = jnp.tile(params.mean, (4, 1))
        return family_capabilities.Imputed(means, 2 * means)

    model, params = probe.make_case(impute=impute)
    posterior = jax.jit(model.posterior)(params, DATA)
    assert_allclose(posterior.values[:, 0], [10, 10, 30, 30])
    assert_allclose(posterior.variances[:, 0], [20, 20, 60, 60])


@register_assertion("shared_fields")
def assert_inherits_shared_fields(probe):
    members = {
        "shared_fields": ("mean",),
        "m_step": lambda self, stats, previous: self.Params(stats.total / stats.weight),
    }
    if probe.is_list:
        with pytest.raises(ValueError, match="shares mean between components"):
            probe.make_model(**members)
        return
    model = probe.make_model(**members)
    params = probe.make_params(model, MEANS[0])
    data = Data(VALUES, DATA.weights, groups=DATA.groups, labels=np.array([0.0, 1, 1, 1]))
    step = jax.jit(lambda params, data: model.m_step(model.e_step(params, data)[0], params))
    assert_allclose(step(params, data).mean, [(9 + 11 + 29 + 31) / 4], rtol=1e-6)


@register_assertion("get_clustering_points")
def assert_inherits_clustering_points(probe):
    model = probe.make_model(get_clustering_points=lambda *_: jnp.array([[0.0, 1, 0, 1]]))
    start = jax.jit(model.init)(jax.random.key(0), DATA)
    assert_allclose(np.sort(probe.get_means(start)), [(9 + 29) / 2, (11 + 31) / 2])


@register_assertion("partition_rows")
def assert_inherits_partitioning(probe):
    model = probe.make_model(partition_rows=lambda *_: jnp.array([[0.0, 0, 0, 1], [1, 0, 1, 0]]))
    start = jax.jit(model.init)(jax.random.key(0), DATA)
    assert_allclose(probe.get_means(start), [31, (9 + 29) / 2])


@register_assertion("find_spurious_components")
def assert_inherits_spurious_components(probe):
    def find_spurious_components(self, components, counts):
        return counts < components.mean[:, 0]

    model, params = probe.make_case(find_spurious_components=find_spurious_components)
    is_thin = jax.jit(model.is_thin)
    assert is_thin(params, 40.0)  # each component has 20 rows, and only one has a larger mean
    assert not is_thin(params, 80.0)


@register_assertion("get_sort_key")
def assert_inherits_sort_key(probe):
    model, params = probe.make_case(get_sort_key=lambda self, params: -params.mean[0] / 10)
    assert_allclose(jax.jit(model.mismatch)(params, params, DATA), [[0, 4], [4, 0]], atol=1e-5)
    expected = [10, 30] if probe.is_list else [30, 10]  # a list keeps its order
    assert_array_equal(probe.get_means(jax.jit(model.sort)(params, params)), expected)


INHERITED_MEMBERS = [
    MEMBER_NAMES[protocol]
    for protocol, rule in COMBINATIONS.items()
    if rule is not Combination.NOT_INHERITED
]
COMPOSITE_CLASSES = [Mixture, HiddenMarkov]


@pytest.mark.parametrize("module", [capabilities, family_capabilities], ids=["core", "families"])
def test_every_protocol_declares_combination(module):
    protocols = [
        member
        for _, member in inspect.getmembers(module, inspect.isclass)
        if member.__module__ == module.__name__ and getattr(member, "_is_protocol", False)
    ]
    assert protocols
    assert [protocol for protocol in protocols if protocol not in COMBINATIONS] == []


def test_every_inherited_capability_has_assertion():
    assert sorted(ASSERTIONS) == sorted(INHERITED_MEMBERS)


@pytest.mark.parametrize("is_list", [False, True], ids=["one family", "list"])
@pytest.mark.parametrize("model_class", COMPOSITE_CLASSES)
@pytest.mark.parametrize("member_name", INHERITED_MEMBERS)
def test_composite_inherits_capability(member_name, model_class, is_list):
    ASSERTIONS[member_name](Probe(model_class, is_list))


@pytest.mark.parametrize("model_class", COMPOSITE_CLASSES)
def test_list_combines_families_with_different_capabilities(model_class):
    family = make_family(
        log_prior=lambda self, params: -params.mean.sum(),
        get_term_magnitude=lambda self, data: jnp.array(9.0),
        diagnose=lambda self, data: "probe",
        check=yield_probe_rule,
        constants={"mean": True},
        imputes_missing_values=True,
        is_monotone=False,
    )
    model = model_class([MinimalFamily(), family])
    assert model.log_prior(Probe(model_class, is_list=True).make_params(model)) == -30
    assert model.get_term_magnitude(DATA) == 9  # the default is the row count, 4
    assert model.diagnose(DATA).message == "probe"
    assert not any(mask.any() for mask, _ in model.check(DATA))  # component 0 supports every row
    assert model.constants == {"mean_1": True}
    assert not model.imputes_missing_values
    assert not model.is_monotone


@pytest.mark.parametrize("model_class", COMPOSITE_CLASSES)
@pytest.mark.parametrize("method_name", ["m_step", "imagine", "draw_missing"])
def test_method_is_available_only_if_every_family_defines_it(model_class, method_name):
    family = make_family(**{method_name: lambda *_: None})
    assert hasattr(model_class(family, 2), method_name)
    assert not hasattr(model_class([family, MinimalFamily()]), method_name)


def test_minimal_mixture_lacks_conditional_methods():
    model = Mixture(MinimalFamily(), 2)
    assert not resolve_model(model).has_m_step
    assert not hasattr(model, "log_prior")
    assert not hasattr(model, "condense")
    assert hasattr(Mixture(make_family(measure="discrete"), 2), "condense")


@pytest.mark.parametrize(
    ("members", "expected"), [({}, 1), ({"log_prior": lambda self, params: params.mean[0]}, 41)]
)
def test_subclass_can_extend_log_prior_with_super(members, expected):
    class PenalizedMixture(Mixture):
        def log_prior(self, params):
            return super().log_prior(params) + 1

    model, params = Probe(PenalizedMixture, is_list=False).make_case(**members)
    assert model.log_prior(params) == expected


def test_combination_functions_reject_protocol_with_other_rule():
    with pytest.raises(TypeError, match="SupportsPrediction declares NOT_INHERITED"):
        combine(capabilities.SupportsPrediction, [])
    with pytest.raises(TypeError, match="SupportsLogPrior declares SUM"):
        combine_mapped(capabilities.SupportsLogPrior, [], tuple)
    with pytest.raises(TypeError, match="SupportsLogPrior declares SUM"):
        combine_fields(capabilities.SupportsLogPrior, [], [])


def test_model_has_at_most_15_public_members():
    names = {*dir(Model), *inspect.get_annotations(Model)}
    assert len([name for name in names if not name.startswith("_")]) <= 15
