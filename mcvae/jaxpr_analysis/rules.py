"""The allowlist: what each primitive preserves. Nothing is proved about any other primitive."""

import enum
from typing import NamedTuple

from jax.extend.core import JaxprEqn

from mcvae.jaxpr_analysis import axis_maps
from mcvae.jaxpr_analysis.axis_maps import AxisMap, make_axis_map, map_elementwise, remove_axes


class Continuity(enum.Enum):
    """How a primitive's floating-point outputs depend on its floating-point operands."""

    LINEAR = enum.auto()  # Continuously, and an infinite operand gives no finite output.
    CONTINUOUS = enum.auto()
    THRESHOLD = enum.auto()  # Through the sign of a difference, where two branches may meet.
    STEP = enum.auto()
    UNPROVED = enum.auto()


class Rule(NamedTuple):
    """The rule of a primitive. The proofs of independence and causality use `map_axis`."""

    map_axis: AxisMap
    continuity: Continuity


CUSTOM_DERIVATIVES = frozenset({"custom_jvp_call", "custom_vjp_call"})
CALLS = CUSTOM_DERIVATIVES | {"jit", "closed_call", "eval_jaxpr", "remat2", "xla_metadata_call"}
CALLBACKS = frozenset({"pure_callback", "io_callback"})
BRANCH_CUTS = frozenset(  # These are continuous on the reals, but not on the complex plane.
    "acos acosh asin asinh atan atanh log log1p log2 pow rsqrt sqrt".split()  # noqa: SIM905
)
CUMULATIVE = frozenset({"cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp"})
IDENTITIES = frozenset(
    {"convert_element_type", "copy", "name", "pvary", "reduce_precision", "reshard", "stage"}
    | {"sharding_constraint", "stop_gradient"}
)


def _make_rules(names: str, map_axis: AxisMap, continuity: Continuity) -> dict[str, Rule]:
    return dict.fromkeys(names.split(), Rule(map_axis, continuity))


def _map_reduction(eqn: JaxprEqn, operand: int, axis: int) -> int | None:
    return remove_axes(axis, eqn.params["axes"])


_LINEAR, _CONTINUOUS, _THRESHOLD, _STEP, _UNPROVED = Continuity
_map_along_axis = make_axis_map(lambda params, rank: [params["axis"] % rank])
_map_matrices = make_axis_map(lambda params, rank: [rank - 2, rank - 1])

RULES: dict[str, Rule] = {
    **_make_rules(" ".join(IDENTITIES), map_elementwise, _LINEAR),
    **_make_rules("add add_any sub neg mul fma fmuladd select_n", map_elementwise, _LINEAR),
    "mcvae_strong_zero_mul": Rule(map_elementwise, _LINEAR),
    **_make_rules(
        """abs acos acosh acospi asin asinh asinpi atan atanh atanpi bessel_i0e bessel_i1e cbrt
        clamp complex conj cos cosh cospi digamma div erf erf_inv erfc exp exp2 exp2m1 expm1 igamma
        igamma_grad_a igammac imag integer_pow lgamma log log1p log2 log2p1 logistic max min
        nextafter one_minus_square polygamma polynomial pow real regularized_incomplete_beta rsqrt
        sin sinh sinpi sqrt square tan tanh tanpi zeta and or not xor clz mulhi population_count
        shift_left shift_right_arithmetic shift_right_logical""",
        map_elementwise,
        _CONTINUOUS,
    ),
    **_make_rules("eq ne lt le gt ge eq_to lt_to le_to sign", map_elementwise, _THRESHOLD),
    **_make_rules("floor ceil round rem", map_elementwise, _STEP),
    # atan2 jumps on its branch cut, which the operands of many callers never reach.
    **_make_rules("atan2 atan2pi is_finite random_gamma", map_elementwise, _UNPROVED),
    **_make_rules(
        """bitcast_convert_type concatenate device_put dynamic_slice dynamic_update_slice
        iota optimization_barrier slice split tile""",
        axis_maps.map_same_length,
        _LINEAR,
    ),
    **_make_rules("reduce_sum", _map_reduction, _LINEAR),
    **_make_rules(
        "reduce_prod reduce_max reduce_min reduce_and reduce_or reduce_xor argmax argmin",
        _map_reduction,
        _CONTINUOUS,
    ),
    **_make_rules("cumsum", _map_along_axis, _LINEAR),
    **_make_rules("cumprod cummax cummin cumlogsumexp top_k", _map_along_axis, _CONTINUOUS),
    **_make_rules(
        "reduce_window_sum reduce_window_max reduce_window_min", axis_maps.map_window, _CONTINUOUS
    ),
    **_make_rules("scatter scatter-add scatter-sub", axis_maps.map_scatter, _LINEAR),
    **_make_rules("scatter-mul scatter-max scatter-min", axis_maps.map_scatter, _CONTINUOUS),
    **_make_rules("cholesky", _map_matrices, _CONTINUOUS),
    # The pivots, signs and orders of these factorizations may jump.
    **_make_rules("lu qr geqrf svd eig eigh", _map_matrices, _UNPROVED),
    "lu_pivots_to_permutation": Rule(make_axis_map(lambda params, rank: [rank - 1]), _CONTINUOUS),
    "approx_top_k": Rule(
        make_axis_map(lambda params, rank: [params["reduction_dimension"] % rank]), _UNPROVED
    ),
    "sort": Rule(make_axis_map(lambda params, _: [params["dimension"]]), _CONTINUOUS),
    "rev": Rule(make_axis_map(lambda params, _: params["dimensions"]), _LINEAR),
    # The proofs of independence and causality each have a special case for reshape.
    "reshape": Rule(lambda eqn, operand, axis: None, _LINEAR),
    "pad": Rule(
        make_axis_map(
            lambda params, rank: [i for i in range(rank) if any(params["padding_config"][i])]
        ),
        _LINEAR,
    ),
    "fft": Rule(
        make_axis_map(lambda params, rank: range(rank - len(params["fft_lengths"]), rank)), _LINEAR
    ),
    "squeeze": Rule(lambda eqn, _, axis: remove_axes(axis, eqn.params["dimensions"]), _LINEAR),
    "unstack": Rule(lambda eqn, _, axis: remove_axes(axis, [eqn.params["axis"]]), _LINEAR),
    "stack": Rule(lambda eqn, _, axis: axis + (axis >= eqn.params["axis"]), _LINEAR),
    "broadcast_in_dim": Rule(
        lambda eqn, _, axis: eqn.params["broadcast_dimensions"][axis], _LINEAR
    ),
    "transpose": Rule(lambda eqn, _, axis: eqn.params["permutation"].index(axis), _LINEAR),
    "gather": Rule(axis_maps.map_gather, _LINEAR),
    "dot_general": Rule(axis_maps.map_dot_general, _LINEAR),
    "mcvae_product": Rule(axis_maps.map_product, _LINEAR),
    "conv_general_dilated": Rule(axis_maps.map_convolution, _LINEAR),
    "triangular_solve": Rule(axis_maps.map_triangular_solve, _CONTINUOUS),
}


def map_axis(eqn: JaxprEqn, operand: int, axis: int) -> int | None:
    """Returns the output axis that `axis` of an operand becomes, or None if none is proved."""
    rule = RULES.get(eqn.primitive.name)
    return None if rule is None else rule.map_axis(eqn, operand, axis)
