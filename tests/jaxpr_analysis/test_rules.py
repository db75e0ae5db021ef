"""The allowlist covers what JAX exports, and each axis map agrees with the Jacobian."""

import glob

import jax
import jax.extend.core.primitives
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.core import Primitive

from mcvae import jaxpr_analysis
from mcvae._core import jax_internals
from mcvae.jaxpr_analysis import dataflow, rules

SIZE = 3
CONTROL_FLOW = {"cond", "while", "scan"}
# These primitives deliberately have no rule.
OPAQUE = frozenset(
    """after_all all_gather all_to_all axis_index cholesky_update create_token
    custom_lin custom_linear_solve empty2 get hessenberg householder_product ormqr pmax pmin
    ppermute psum psum_invariant ragged_all_to_all random_bits random_fold_in random_seed
    random_split reduce reduce_window remat_opt rng_bit_generator rng_uniform schur
    select_and_gather_add select_and_scatter select_and_scatter_add swap symmetric_product
    threefry2x32 tridiagonal tridiagonal_solve""".split()  # noqa: SIM905
)


def test_every_exported_primitive_has_a_rule_or_is_marked_opaque():
    exported = {
        value.name
        for module in (jax.extend.core.primitives, lax, lax.linalg, jax.random)
        for value in vars(module).values()
        if isinstance(value, Primitive)
    }
    groups = [set(rules.RULES), OPAQUE, rules.CALLS, CONTROL_FLOW]
    assert len(exported) > 150
    assert exported - set().union(*groups) == set()
    assert sum(map(len, groups)) == len(set().union(*groups))


def test_primitive_without_rule_is_unproved():
    primitive = Primitive("unlisted")
    primitive.def_abstract_eval(lambda x: x)
    trace = jaxpr_analysis.trace_function(primitive.bind, jnp.zeros((2, 2)))
    assert "unlisted" in jaxpr_analysis.find_coupling(trace, (2,))
    assert jaxpr_analysis.analyze_continuity(trace, [True]).unproved_parts == {0}


@pytest.mark.parametrize(
    "prefix", jax_internals.NUMERICAL_MODULES, ids=lambda x: x.split("_src")[-1]
)
def test_numerical_module_exists_in_jax(prefix):
    assert glob.glob(glob.escape(prefix) + "*")


def test_named_axis_effect_is_distinguished_from_other_effects():
    def f(x):
        jax.debug.print("{}", x)
        return lax.psum(x, "batch")

    equations = jax.make_jaxpr(f, axis_env=[("batch", 2)])(0.0).eqns
    assert [dataflow.uses_hidden_state(eqn) for eqn in equations if eqn.effects] == [True, False]


def test_token_in_scan_carry_is_treated_as_a_scalar():
    def f(z):
        carry = lax.create_token(), jnp.zeros(2)
        return lax.scan(lambda c, x: ((c[0], c[1] + x), None), carry, z.T)[0][1]

    trace = jaxpr_analysis.trace_function(f, np.zeros((2, 3), np.float32))
    assert jaxpr_analysis.find_coupling(trace, (2,)) is None
    assert not jaxpr_analysis.analyze_continuity(trace, [True]).unproved_parts


def apply_pooling(x, axis, padding):
    paddings = [padding if index == axis else (0, 0) for index in range(3)]
    return lax.reduce_window(x, 0.0, lax.add, (1, 1, 1), (1, 1, 1), paddings)


def solve_triangular(x, axis, left_side):
    matrices = jnp.broadcast_to(jnp.tril(jnp.ones((SIZE, SIZE))), x.shape)
    x = jnp.moveaxis(x, 0, axis)
    return jnp.moveaxis(
        lax.linalg.triangular_solve(matrices, x, left_side=left_side, lower=True), axis, 0
    )


# Each maps a cube and an axis to a cube, so that no shape reveals a wrong axis.
OPERATIONS = {
    "cumsum": jnp.cumsum,
    "cummax": lambda x, axis: lax.cummax(x, axis),
    "sort": jnp.sort,
    "top_k": lambda x, axis: lax.top_k(x, SIZE, axis=axis)[0],
    "approx_max_k": lambda x, axis: lax.approx_max_k(x, SIZE, axis)[0],
    "flip": jnp.flip,
    "roll": lambda x, axis: jnp.roll(x, 1, axis),
    "fft": lambda x, axis: jnp.fft.fft(x, axis=axis).real,
    "shifted_window": lambda x, axis: apply_pooling(x, axis, (1, -1)),
    "take": lambda x, axis: jnp.take(x, np.array([1, 2, 0]), axis),
    "product": lambda x, axis: jnp.moveaxis(
        jnp.tensordot(x, jnp.ones((SIZE, SIZE)), (axis, 0)), 2, axis
    ),
    "left_solve": lambda x, axis: solve_triangular(x, axis, True),
    "right_solve": lambda x, axis: solve_triangular(x, axis, False),
    "tile": lambda x, axis: jnp.tile(
        lax.slice_in_dim(x, 0, 1, axis=axis), 1 + 2 * (np.arange(3) == axis)
    ),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_operation_is_proved_independent_iff_perturbations_stay_in_their_example(name):
    operations = [lambda x, axis=axis: OPERATIONS[name](x, axis) for axis in range(3)]
    apply_all = jax.jit(lambda x: jnp.stack([operation(x) for operation in operations]))
    x = np.random.default_rng(0).normal(size=(SIZE,) * 3).astype(np.float32)
    perturbations = 9 * np.eye(SIZE, dtype=np.float32)[..., None, None]
    differences = [
        np.abs(np.asarray(apply_all(x + dx)) - np.asarray(apply_all(x))) for dx in perturbations
    ]
    for axis, operation in enumerate(operations):
        is_independent = all(
            np.delete(difference[axis], i, 0).max() < 1e-4
            for i, difference in enumerate(differences)
        )
        trace = jaxpr_analysis.trace_function(operation, x)
        assert (jaxpr_analysis.find_coupling(trace, (SIZE,)) is None) == is_independent, axis
