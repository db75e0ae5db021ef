"""A random composition of operations gets an unbiased gradient, or is rejected for a valid reason.

`python tests/estimators/core/test_random_functions.py START STOP` checks more seeds.
"""

import collections
import functools
import itertools
import logging
import sys
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.interpreters.partial_eval import dce_jaxpr
from scipy.stats import norm

import mcvae
from mcvae._core.derivative_guards import AssumptionError, unwrap_runtime_errors

pytestmark = pytest.mark.slow

N = 3  # The batch size equals the variable count, so no shape check can detect a wrong axis.
OUTCOMES = np.array(list(itertools.product((0.0, 1.0), repeat=N * N)), "float32").reshape(-1, N, N)


class Inputs(NamedTuple):
    """One operation's traced inputs: weights, a permutation, and a flag that is false."""

    w: np.ndarray
    permutation: np.ndarray
    flag: np.ndarray


def call_host(function, h):
    return jax.pure_callback(function, h, h, vmap_method="expand_dims")


def update_reference(h, update):
    reference = jax.new_ref(h)
    reference[...] += update(reference[...])
    return reference[...]


def make_positive_definite(w):
    return w @ w.T + jnp.eye(N)


def apply_gate(h, x):
    values, indices = lax.top_k(h + x.w[0], 2)
    return h / 2 + jnp.einsum("bk,bkj->bj", jax.nn.softmax(values), x.w[indices])


def solve_tridiagonal(h):
    return lax.linalg.tridiagonal_solve(*(jnp.full(N, x) for x in (0.5, 1.5, 0.5)), h)


# Each maps an array shaped like a draw, and its `Inputs`, to another.
SMOOTH = {
    "dense": lambda h, x: h @ x.w,
    "tanh": lambda h, x: jnp.tanh(h + x.w[0]),
    "gelu": lambda h, x: jax.nn.gelu(h * x.w),
    "relu": lambda h, x: jax.nn.relu(h + 0.3) + h / 3,
    "elu": lambda h, x: jax.nn.elu(h - 0.2),
    "where": lambda h, x: jnp.where(h > 0.2, h, h / 2 + 0.1),
    "traced_hinge": lambda h, x: h / 2 + jnp.where(h > x.w, h - x.w, 0),
    "mask": lambda h, x: h / 2 + h * (h > 0),
    "softmax": lambda h, x: 3 * jax.nn.softmax(h, 1),
    "center": lambda h, x: h - h.mean(1, keepdims=True) / 2,
    "sort": lambda h, x: jnp.sort(h + x.w[0], 1),
    "cumsum": lambda h, x: jnp.cumsum(h, 1) / 2,
    "roll": lambda h, x: h * jnp.roll(h + 1, 1, 1) / 2,
    "transposed": lambda h, x: (x.w @ h.T).T,
    "flattened": lambda h, x: jnp.sin(h.ravel()).reshape(N, N),
    "quadratic": lambda h, x: h + jnp.tanh(jnp.einsum("bi,ij,bj->b", h, x.w, h))[:, None],
    "columns": lambda h, x: h.at[:, 0].add(jnp.tanh(h[:, np.array([2, 1])].prod(1))),
    "scan": lambda h, x: lax.scan(lambda c, row: (c / 2 + row,) * 2, h[:, 0], h.T)[1].T,
    "map_rows": lambda h, x: lax.map(lambda row: row @ x.w, h),
    "stabilized": lambda h, x: (
        jnp.log(jnp.exp((h - h.max()) / 4) + jnp.exp(-h.max() / 4)) + h.max() / 4
    ),
    "diagonal": lambda h, x: h + jnp.tanh(jnp.diag(h @ h.T))[:, None],
    "traced_columns": lambda h, x: h[:, x.permutation] + h / 2,
    "inverse_permutation": lambda h, x: jnp.sin(h[x.permutation])[jnp.argsort(x.permutation)],
    "singleton_segments": lambda h, x: jax.ops.segment_sum(h, x.permutation, N)[x.permutation],
    "inactive_where": lambda h, x: jnp.where(x.flag, h - h.mean(0), h),
    "inactive_cond": lambda h, x: lax.cond(x.flag, lambda: h * h.sum(0), lambda: jnp.sin(h)),
    "loop": lambda h, x: lax.fori_loop(0, 2, lambda _, h: jnp.tanh(h @ x.w) + h / 2, h),
    "solve": lambda h, x: jnp.linalg.solve(make_positive_definite(x.w), h.T).T,
    "cholesky": lambda h, x: (
        h + jnp.linalg.cholesky(jnp.eye(N) + h[:, None] * h[..., None])[:, 1] / 3
    ),
    "tridiagonal_features": lambda h, x: solve_tridiagonal(h.T).T,
    "reference": lambda h, x: update_reference(h, jnp.sin),
}
STEPS = {
    "compare": lambda h, x: 1.0 * (h > 0.31),
    "round": lambda h, x: jnp.round(1.3 * h + 0.07),
    "lookup": lambda h, x: x.w[jnp.argmax(h + x.w[0] / 9, 1)],
    "shifted_hinge": lambda h, x: jnp.where(h > 0.13, h + 1, 0),
    "gate": apply_gate,
    "modulo": lambda h, x: (h + 0.37) % 1.1,
    "row_branch": lambda h, x: jax.vmap(lambda r: lax.cond(r[0] > 0.23, jnp.sin, jnp.cos, r))(h),
    "reference_step": lambda h, x: update_reference(h, lambda h: 1.0 * (h > 0.41)),
    "straight_through": lambda h, x: h + lax.stop_gradient(jnp.round(h + 0.07) - h),
}
# JAX cannot differentiate these in reverse mode.
NONDIFFERENTIABLE = {
    "callback": lambda h, x: call_host(np.sin, lax.stop_gradient(h)),
    "callback_step": lambda h, x: h + call_host(np.floor, lax.stop_gradient(h) + 0.37),
    "while": lambda h, x: lax.while_loop(
        lambda c: c[0] < x.permutation.max(),
        lambda c: (c[0] + 1, jnp.sin(c[1] + 1)),
        (0, lax.stop_gradient(h)),
    )[1],
}
COUPLING = {
    "center_examples": lambda h, x: h - h.mean(0),
    "softmax_examples": lambda h, x: 3 * jax.nn.softmax(h, 0),
    "sort_examples": lambda h, x: jnp.sort(h, 0),
    "product": lambda h, x: h + h.prod(0),
    "graph": lambda h, x: x.w @ h,
    "transpose": lambda h, x: h.T,
    "first_example": lambda h, x: h * (1 + h[0]),
    "normalize": lambda h, x: h / (1 + jnp.abs(h).max()),
    "traced_gather": lambda h, x: h * (1 + h[x.permutation]),
    "traced_roll": lambda h, x: h + jnp.roll(h, x.permutation[0], 0),
    "segments": lambda h, x: jax.ops.segment_sum(h, x.permutation // 2, N)[x.permutation // 2],
    "active_where": lambda h, x: jnp.where(x.flag, h, h - h.mean(0)),
    "active_cond": lambda h, x: lax.cond(x.flag, lambda: h, lambda: h + h[::-1]),
    "solve_examples": lambda h, x: jnp.linalg.solve(make_positive_definite(x.w), h),
    "tridiagonal_examples": lambda h, x: solve_tridiagonal(h),
    "scan_examples": lambda h, x: lax.scan(lambda c, row: (c / 2 + row,) * 2, h[0], h)[1],
    "reference_examples": lambda h, x: update_reference(h, lambda h: h[::-1]),
    "callback_examples": lambda h, x: call_host(
        lambda h: h - h.mean(-2, keepdims=True), lax.stop_gradient(h)
    ),
}
OPERATIONS = SMOOTH | STEPS | NONDIFFERENTIABLE | COUPLING


def sample_composition(rng, groups):
    """Returns the names of 1 to 3 smooth operations plus one per group, and their `Inputs`."""
    names = list(rng.choice(list(SMOOTH), rng.integers(1, 4)))
    for group in groups:
        names.insert(rng.integers(len(names) + 1), rng.choice(list(group)))
    inputs = [
        Inputs(rng.normal(0, 0.7, (N, N)).astype("float32"), rng.permutation(N), np.array(False))
        for _ in range(len(names) + 1)
    ]
    return tuple(map(str, names)), inputs


@functools.partial(jax.jit, static_argnums=0)
def apply_composition(names, h, inputs):
    for name, x in zip(names, inputs, strict=False):
        h = OPERATIONS[name](h, x)
    return jnp.sin(h + inputs[-1].w).sum(-1)


@functools.partial(jax.jit, static_argnums=0)
def apply_to_batch(name, points, x):
    return jax.vmap(OPERATIONS[name], (0, None))(points, x)


def compute_reference_values(names, points, inputs):
    """Returns `apply_composition` at each of `points`, compiling each operation only once."""
    for name, x in zip(names, inputs, strict=False):
        points = np.asarray(apply_to_batch(name, points, x))
    return np.sin(np.float64(points) + inputs[-1].w).sum(-1)


def sample_gradients(estimate, parameters, inputs, seed, count):
    """Returns `count` gradients of `estimate(key, parameters, inputs)`, traced as under jit.

    Most of the compile time would go to random number generation, which is the same for every
    seed. So the equations that do not depend on `inputs` run eagerly, from cached kernels, and
    only the others (f, its verification and the gradient) are compiled.
    """
    gradient = jax.grad(lambda x, key, inputs: estimate(key, x, inputs).value.sum())
    keys, leaves = jax.random.split(jax.random.key(seed), count), jax.tree.leaves(inputs)
    program = jax.make_jaxpr(jax.vmap(gradient, (None, 0, None)))(parameters, keys, inputs)
    jaxpr, _ = dce_jaxpr(program.jaxpr, [True], instantiate=True)

    def evaluate_partially(*leaves):
        with jax.ensure_compile_time_eval():
            return jax.core.eval_jaxpr(jaxpr, program.consts, parameters, keys, *leaves)

    with unwrap_runtime_errors():
        residual = jax.make_jaxpr(evaluate_partially)(*leaves)
        evaluate = jax.jit(functools.partial(jax.core.eval_jaxpr, residual.jaxpr))
        return np.float64(evaluate(residual.consts, *leaves)[0])


def assert_unbiased(gradients, exact, max_stderr, names):
    stderr = gradients.std(0) / len(gradients) ** 0.5
    assert stderr.max() < max_stderr, names
    # Verification tolerates a coupling that biases the gradient by about a thousandth.
    tolerance = 4.5 * stderr + 1e-3 * np.abs(exact).max() + 2e-5
    assert np.all(np.abs(gradients.mean(0) - exact) < tolerance), (names, gradients.mean(0), exact)


def check_bernoulli(seed):
    """Compares with an enumeration of the entire batch. Returns "unbiased" or "rejected"."""
    rng = np.random.default_rng(seed)
    groups = [[], [STEPS], [COUPLING], [COUPLING, OPERATIONS], [NONDIFFERENTIABLE]][seed % 5]
    names, inputs = sample_composition(rng, groups)
    logits = rng.normal(0, 0.7, (N, N)).astype("float32")
    values = compute_reference_values(names, OUTCOMES, inputs)
    # rebar needs both independence and a gradient; exact needs independence, and has no noise.
    estimator, count = (mcvae.rebar, 20_000) if seed % 10 < 2 else (mcvae.exact, 16)

    def estimate(key, logits, inputs):
        q = mcvae.Bernoulli(logits)
        return estimator(key, lambda z: apply_composition(names, z, inputs), q, 2)

    try:
        gradients = sample_gradients(estimate, logits, inputs, seed, count)
    except AssumptionError as error:
        table = values.reshape(*[2**N] * N, N)  # Axis i indexes the outcomes of example i.
        coupling = max(np.ptp(np.moveaxis(table[..., i], i, 0), (1, 2)).max() for i in range(N))
        is_justified = coupling > 1e-5 if "couples" in str(error) else set(names) & set(STEPS)
        assert is_justified, f"{names} was rejected: {error}"
        return "rejected"
    probs = 1 / (1 + np.exp(-np.float64(logits)))
    weights = np.where(OUTCOMES, probs, 1 - probs).prod((1, 2))
    exact = np.tensordot(weights * values.sum(-1), OUTCOMES - probs, 1)
    assert_unbiased(gradients, exact, 0.01, names)
    return "unbiased"


def check_mixed(seed):
    """Compares with quadrature, for one normal and one Bernoulli variable per example."""
    rng = np.random.default_rng([seed, 1])
    name = ("pathwise", "rloo", "pathwise", "flip_cv", "disarm")[seed % 5]
    third_group = STEPS if name == "pathwise" else NONDIFFERENTIABLE
    names, inputs = sample_composition(rng, [[], [STEPS], [third_group]][seed % 3])
    parameters = rng.normal(0, 0.5, (2, N, 1)).astype("float32")

    def embed_latents(a, b=0.0):
        return a * np.float32([[0.6, -0.4, 0.3]]) + b * np.float32([[0.2, 0.5, -0.7]])

    def estimate(key, parameters, inputs):
        def f(z):
            return apply_composition(names, embed_latents(**z), inputs)

        normal, bernoulli = mcvae.Normal(parameters[0], 1.0), mcvae.Bernoulli(parameters[1])
        if name == "pathwise":
            return mcvae.pathwise(key, lambda a: f({"a": a}), normal, 2)
        return mcvae.ESTIMATORS[name](key, f, mcvae.Joint({"a": normal, "b": bernoulli}), 2)

    try:
        gradients = sample_gradients(estimate, parameters, inputs, seed, 40_000)[..., 0]
    except AssumptionError as error:
        assert name == "pathwise" and set(names) & set(STEPS), f"{names} was rejected: {error}"
        return "rejected"
    nodes = np.linspace(-7, 7, 20_001)[:, None]
    points = np.float32(np.broadcast_to(nodes[..., None], (len(nodes), N, 1)))
    f0, f1 = (compute_reference_values(names, embed_latents(points, b), inputs) for b in (0.0, 1.0))
    loc, prob = parameters[0, :, 0], (name != "pathwise") / (1 + np.exp(-parameters[1, :, 0]))
    weights = norm.pdf(nodes - loc) * (nodes[1] - nodes[0])
    loc_gradient = (weights * (nodes - loc) * (f0 + prob * (f1 - f0))).sum(0)
    exact = np.stack([loc_gradient, prob * (1 - prob) * (weights * (f1 - f0)).sum(0)])
    assert_unbiased(gradients, exact, 0.01, names)
    return "unbiased"


@pytest.mark.parametrize("start", range(0, 60, 10))
def test_random_f_of_bernoulli_latents_is_unbiased_or_rejected(start):
    assert set(map(check_bernoulli, range(start, start + 10))) == {"unbiased", "rejected"}


@pytest.mark.parametrize("start", range(0, 45, 15))
def test_random_f_of_mixed_latents_is_unbiased_or_rejected(start):
    assert set(map(check_mixed, range(start, start + 15))) == {"unbiased", "rejected"}


if __name__ == "__main__":
    logging.disable()  # JAX logs each error that a callback raises.
    counts = collections.Counter()
    seeds = range(*map(int, sys.argv[1:]))
    for seed, check in itertools.product(seeds, (check_bernoulli, check_mixed)):
        try:
            counts[check.__name__, check(seed)] += 1
        except Exception as error:
            counts[check.__name__, "failed"] += 1
            print(check.__name__, seed, repr(error), flush=True)
        if seed % 20 == 0:
            jax.clear_caches()
    print(counts)
