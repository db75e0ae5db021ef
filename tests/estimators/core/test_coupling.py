"""An f that couples the examples is rejected, and an independent f is accepted."""

import collections
import functools
import os
import subprocess
import sys
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, ROOT, assert_mean, assert_trees_close, map_over_keys
from jax.experimental.ode import odeint
from scipy.special import expit

import mcvae
from mcvae import jaxpr_analysis
from mcvae._core.derivative_guards import unwrap_runtime_errors

B = 4  # The batch size equals the variable count, so no shape check can detect a wrong axis.
LOGITS = np.random.default_rng(0).normal(size=(B, B)).astype("float32")
SMALL_LOGITS = np.float32([[0.3, -0.5], [1.0, 0.2]])
LABELS = np.array([2, 0, 3, 1])


def apply_convolution(z):
    image = z.reshape(B, 2, 2, 1)
    image = nn.ConvTranspose(2, (2, 2)).init_with_output(KEY, image)[0]
    return nn.max_pool(nn.GroupNorm(1).init_with_output(KEY, image)[0], (2, 2)).reshape(B, -1)


def compute_logsumexp(z, w, y):
    logits = z @ w
    return logits.max() + jnp.log(jnp.exp(logits - logits.max()).sum(-1))


def call_host(function, z):
    return jax.pure_callback(function, z, z, vmap_method="sequential")


def write_through_reference(z, index):
    reference = jax.new_ref(jnp.zeros_like(z))
    reference[...] = z
    return z * reference[...][index]


def center_reward(z, w, y):
    reward = call_host(np.sin, z).sum(-1)
    return reward - reward.mean()


def normalize_reward(z, w, y):
    reward = call_host(np.sin, z).sum(-1)
    return reward / (1 + reward.std())


def iterate_to_convergence(z, w, y):
    return jax.lax.while_loop(
        lambda x: jnp.any(jnp.abs(x * x - 2 - z) > 1e-5), lambda x: (x + (2 + z) / x) / 2, z + 1
    )


# Each maps (z, weights, labels) to an array with examples first.
PROVED_INDEPENDENT = {
    "dense": lambda z, w, y: jnp.tanh(z @ w),
    "transposed": lambda z, w, y: (w @ z.T).T,
    "einsum": lambda z, w, y: jnp.einsum("bi,ij,bj->b", z, w, z),
    "outer": lambda z, w, y: jax.vmap(jnp.outer)(z, z) @ w,
    "softmax": lambda z, w, y: jax.nn.log_softmax(z @ w) * w[0],
    "sort": lambda z, w, y: jnp.sort(z @ w) * w[0] + jnp.cumsum(z, 1)[:, ::-1],
    "top_k": lambda z, w, y: jax.lax.top_k(z @ w, 2)[0],
    "flat": lambda z, w, y: jnp.sin(z.reshape(-1, 1) * w[0]).reshape(B, -1),
    "flat_transposed": lambda z, w, y: jnp.sin(z.T.ravel()).reshape(-1, B).T,
    "table": lambda z, w, y: w[z.argmax(-1)] + w.ravel()[z.astype(int)],
    "columns": lambda z, w, y: z[:, y] * jnp.take_along_axis(z, y[:, None], 1),
    "set_column": lambda z, w, y: z.at[:, 0].set(z[:, 1] * 2).at[:, y].add(z),
    "histogram": lambda z, w, y: jax.vmap(lambda z: jnp.zeros(2).at[z.astype(int)].add(1))(z),
    "stack": lambda z, w, y: jnp.stack([z, jnp.tile(z[:, :2], (1, 2))]).prod(0),
    "pad": lambda z, w, y: jnp.diff(jnp.pad(z, ((0, 0), (1, 1)))) ** 2,
    "recurrent": lambda z, w, y: jax.lax.scan(
        lambda h, x: (jnp.tanh(h @ w + x[:, None]),) * 2, z, z.T
    )[1].sum(0),
    "branch": lambda z, w, y: jax.lax.cond(w.sum() > 0, jnp.sin, jax.checkpoint(jnp.cos), z),
    "cholesky": lambda z, w, y: jnp.linalg.cholesky(jnp.eye(B) + z[:, None] * z[..., None]),
    "conv": lambda z, w, y: apply_convolution(z),
    "constant_statistic": lambda z, w, y: z * (w - w.mean(0)),
}
UNPROVED_INDEPENDENT = {
    "logsumexp": compute_logsumexp,
    "identity": lambda z, w, y: jnp.eye(B) @ z,
    "diagonal": lambda z, w, y: jnp.diag(z @ w @ z.T),
    "masked": lambda z, w, y: (z @ z.T) * np.eye(B),
    "labels": lambda z, w, y: jax.nn.log_softmax(z @ w)[jnp.arange(B), y],
    "inverse_permutation": lambda z, w, y: jnp.sin(z[y])[jnp.argsort(y)],
    "double_reversal": lambda z, w, y: jnp.sin(z[::-1])[::-1],
    "map_rows": lambda z, w, y: jax.lax.map(lambda row: row @ w, z),
    "python_loop": lambda z, w, y: jnp.stack([row @ w for row in z]),
    "doubled_batch": lambda z, w, y: sum(jnp.split(jnp.concatenate([z, 1 - z]) @ w, 2)),
    "canceled_mean": lambda z, w, y: (z - z.mean(0)) + z.mean(0),
    "solve": lambda z, w, y: jnp.linalg.solve(w + 5 * jnp.eye(B), z.T).T,
    "batched_while": iterate_to_convergence,
    "callback": lambda z, w, y: jax.pure_callback(np.sin, z, z, vmap_method="sequential"),
    "ode": lambda z, w, y: odeint(lambda x, t: -w[0, 0] * x, z, jnp.arange(2.0))[-1],
    "inactive_where": lambda z, w, y: jnp.where(y[0] < 0, z - z.mean(0), z) ** 2,
    "inactive_cond": lambda z, w, y: jax.lax.cond(y[0] < 0, lambda: z - z.mean(0), lambda: z) ** 2,
    "traced_diagonal": lambda z, w, y: jnp.diag(w[0]) @ z,
    "reference": lambda z, w, y: write_through_reference(z, np.arange(B)),
    "bfloat16": lambda z, w, y: compute_logsumexp(
        z.astype(jnp.bfloat16), w.astype(jnp.bfloat16), y
    ),
}
COUPLED = {
    "sum": lambda z, w, y: (z * w).sum(0),
    "centered": lambda z, w, y: (z - z.mean(0)) ** 2,
    "weak": lambda z, w, y: z + 0.002 * z.mean(0),
    "offset": lambda z, w, y: 1e5 + z * z.sum(),
    "product": lambda z, w, y: z + z.prod(0),
    "maximum": lambda z, w, y: (1 + z) / (1 + z.max(0)),
    "capacity": lambda z, w, y: z - jax.nn.relu(z.sum() - 11),
    "softmax": lambda z, w, y: jax.nn.softmax(z @ w, 0) ** 2,
    "sort": lambda z, w, y: jnp.sort(z, 0),
    "cumsum": lambda z, w, y: jnp.cumsum(z, 0),
    "graph": lambda z, w, y: w @ z,
    "contrastive": lambda z, w, y: jax.nn.log_softmax(z @ z.T)[jnp.arange(B), y],
    "transposed": lambda z, w, y: z.T,
    "reshaped": lambda z, w, y: z.reshape(2, B, 2).sum(0),
    "roll": lambda z, w, y: z * jnp.roll(z @ w, 1, 0),
    "flip": lambda z, w, y: z[::-1],
    "first_example": lambda z, w, y: z * z[0],
    "last_example": lambda z, w, y: z * z[-1],
    "shuffled": lambda z, w, y: z[LABELS],
    "recurrent": lambda z, w, y: jax.lax.scan(lambda h, x: (h + x, h + x), z[0], z)[1],
    "batch_norm": lambda z, w, y: nn.BatchNorm(False).init_with_output(KEY, z @ w)[0] ** 3,
    "debug_print": lambda z, w, y: (jax.debug.print("{}", w), z * z.sum(0))[1],
    "solve": lambda z, w, y: jnp.linalg.solve(w + 5 * jnp.eye(B), z),
    "traced_index": lambda z, w, y: z * z[y],
    "segment_sum": lambda z, w, y: z * jax.ops.segment_sum(z, y // 2, B)[y // 2],
    "same_label": lambda z, w, y: z * ((y[:, None] // 2 == y // 2) @ z),
    "traced_roll": lambda z, w, y: z * jnp.roll(z, y[3], 0),
    "active_where": lambda z, w, y: z + jnp.where(y[0] > 1, z.mean(0) ** 2, 0),
    "active_cond": lambda z, w, y: jax.lax.cond(y[1] > 0, lambda: z, lambda: z * z.mean(0)),
    "centered_reward": center_reward,
    "normalized_reward": normalize_reward,
    "inside_callback": lambda z, w, y: call_host(lambda x: x - x.mean(0), z),
    "tridiagonal_solve": lambda z, w, y: jax.lax.linalg.tridiagonal_solve(
        jnp.full(B, 0.5), jnp.full(B, 2.0), jnp.full(B, 0.5), z
    ),
    "schur": lambda z, w, y: jax.lax.linalg.schur(z + w)[0],
    "ormqr": lambda z, w, y: jax.lax.linalg.ormqr(w, w[0], z),
    "approx_max_k": lambda z, w, y: jax.lax.approx_max_k(z + w, B, 0)[0],
    "cholesky_update": lambda z, w, y: jax.custom_batching.sequential_vmap(
        jax.lax.linalg.cholesky_update
    )(jnp.eye(B), z[:, 0]),
    "reference": lambda z, w, y: write_through_reference(z, LABELS),
}

if jax.default_backend() != "cpu":
    del COUPLED["schur"]  # JAX implements it on CPU only.

COUNTED_ESTIMATORS = ["reinforce", "rloo", "nvil", "disarm", "flip_cv", "vimco"]


def estimate_total(function, logits, weights, labels, count, wrap=lambda f: f):
    def f(z):
        return function(z, weights, labels).reshape(B, -1).sum(-1)

    return mcvae.rloo(KEY, wrap(f), mcvae.Bernoulli(logits), count).value.sum()


def has_runtime_check(function, *args):
    return "mcvae_refuse_if" in str(jax.make_jaxpr(function)(*args))


def compile_cases(cases, count, wrap=lambda f: f):
    """Returns a function from a name in `cases` to the gradient for that f, under jit.

    The cases are the branches of one `switch`, so the estimator compiles only once. The weights
    and labels are traced, and the compiled code computes the gradient alone.
    """

    def sum_features(function, *args):
        return function(*args).reshape(B, -1).sum(-1).astype(float)

    branches = [functools.partial(sum_features, function) for function in cases.values()]

    @jax.jit
    def compute_gradient(index, *args):
        function = functools.partial(jax.lax.switch, index, branches)
        return jax.grad(estimate_total, 1)(function, *args, count, wrap)

    def run_case(name):
        with unwrap_runtime_errors():
            return np.asarray(compute_gradient(list(cases).index(name), LOGITS, LOGITS, LABELS))

    return run_case


@pytest.mark.parametrize("name", PROVED_INDEPENDENT)
def test_independence_is_proved(name):
    trace = jaxpr_analysis.trace_function(
        lambda w, y, z: PROVED_INDEPENDENT[name](z, w, y), LOGITS, LABELS, LOGITS
    )
    assert jaxpr_analysis.find_coupling(trace, (B,)) is None


@functools.cache
def compile_independent_cases(is_bfloat16):
    """Compiles the bfloat16 case separately, or it would widen the tolerance of the others."""
    cases = {k: f for k, f in UNPROVED_INDEPENDENT.items() if (k == "bfloat16") == is_bfloat16}
    return compile_cases(cases, 500), compile_cases(cases, 500, mcvae.unchecked)


@pytest.mark.slow
@pytest.mark.parametrize("name", UNPROVED_INDEPENDENT)
def test_unproved_independent_f_has_same_gradient_as_unchecked(name):
    run_checked, run_unchecked = compile_independent_cases(name == "bfloat16")
    assert_trees_close(run_checked(name), run_unchecked(name))


@functools.cache
def compile_coupled_cases(is_rare):
    """Compiles "capacity" separately, with more draws, since it couples in few of them."""
    cases = {k: f for k, f in COUPLED.items() if (k == "capacity") == is_rare}
    return compile_cases(cases, 2000 if is_rare else 16)


@pytest.mark.parametrize("name", COUPLED)
def test_coupled_f_gets_runtime_check(name):
    gradient = jax.grad(functools.partial(estimate_total, COUPLED[name], count=16))
    assert has_runtime_check(gradient, LOGITS, LOGITS, LABELS)


@pytest.mark.slow
@pytest.mark.parametrize("name", COUPLED)
def test_runtime_check_rejects_coupled_f_under_jit(name):
    with pytest.raises(mcvae.UsageError, match="f couples the examples"):
        compile_coupled_cases(name == "capacity")(name)


@jax.jit
def estimate_softmax(axis):
    branches = [functools.partial(jax.nn.softmax, axis=axis) for axis in (0, 1)]
    q = mcvae.Bernoulli(jnp.zeros((2, 3, 4)))
    return mcvae.rloo(KEY, lambda z: jax.lax.switch(axis, branches, z)[..., 0], q, 10).value


@pytest.mark.parametrize("axis", [0, 1])
def test_coupling_along_any_batch_axis_is_rejected(axis):
    with pytest.raises(ValueError, match="couples"), unwrap_runtime_errors():
        estimate_softmax(axis).block_until_ready()


def test_reshaping_batch_axes_is_accepted():
    def estimate():
        q = mcvae.Bernoulli(jnp.zeros((2, 3, 4)))
        return mcvae.rloo(KEY, lambda z: z.reshape(6, 4).sum(-1).reshape(2, 3), q).value

    assert jax.eval_shape(estimate).shape == (2, 3)
    assert not has_runtime_check(estimate)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["exact", "muprop", "flip_cv", "unordered_set", "vimco"])
def test_gather_by_traced_index_is_verified_at_run_time(name):
    @jax.jit
    @jax.grad
    def compute_gradient(logits, index):
        q = mcvae.Bernoulli(logits)
        estimate = mcvae.ESTIMATORS[name](KEY, lambda z: (z * z[index]).sum(-1), q, 4, chunk_size=2)
        return estimate.value.sum()

    logits = np.float32([[0.3, -0.5], [1, 0.2], [-0.4, 0.6]])
    assert np.isfinite(compute_gradient(logits, np.arange(3))).all()
    message = rf"examples: .* gather.* {name} would be biased"
    with pytest.raises(mcvae.UsageError, match=message), unwrap_runtime_errors():
        compute_gradient(logits, np.array([1, 2, 0])).block_until_ready()


@pytest.mark.slow
def test_rounding_error_across_batch_is_not_reported_as_coupling():
    def estimate(key):
        q = mcvae.Normal(jnp.zeros((2, 3)), 1.0)
        return mcvae.reinforce(
            key, lambda z: jnp.sin(compute_logsumexp(z, LOGITS[:3], None)), q
        ).value

    assert np.isfinite(map_over_keys(estimate, 100_000)).all()


@pytest.fixture(scope="module")
def callback_batch_sizes():
    """The number of draws in each call of f, by (estimator name, whether f is checked)."""
    batch_sizes = collections.defaultdict(list)

    def compute_gradient(logits, name, is_checked):
        def compute_reward(z):
            batch_sizes[name, is_checked].append(z.size // SMALL_LOGITS.size)
            return z.sum(-1)

        def f(z):
            return jax.pure_callback(compute_reward, z[:, 0], z, vmap_method="expand_dims")

        estimator, wrapped = mcvae.ESTIMATORS[name], f if is_checked else mcvae.unchecked(f)
        return jax.grad(lambda x: estimator(KEY, wrapped, mcvae.Bernoulli(x), 3).value.sum())(
            logits
        )

    cases = [(name, is_checked) for name in COUNTED_ESTIMATORS for is_checked in (True, False)]
    jax.block_until_ready(jax.jit(lambda x: [compute_gradient(x, *c) for c in cases])(SMALL_LOGITS))
    return batch_sizes


@pytest.mark.slow
@pytest.mark.parametrize("name", COUNTED_ESTIMATORS)
def test_verification_adds_one_call_per_draw(name, callback_batch_sizes):
    checked, unchecked = callback_batch_sizes[name, True], callback_batch_sizes[name, False]
    assert (len(checked) - len(unchecked), sum(checked) - sum(unchecked)) == (1, 3)


def estimate_with_collective(collective, logits):
    q = mcvae.Bernoulli(logits)
    return mcvae.rloo(KEY, lambda z: (z * collective(z, logits)).sum(-1), q).value


def test_collective_over_draw_is_rejected_under_vmap():
    def vectorize(collective):
        return jax.vmap(functools.partial(estimate_with_collective, collective), axis_name="batch")

    with pytest.raises(mcvae.UsageError, match="across a named axis, through psum"):
        jax.eval_shape(vectorize(lambda z, _: jax.lax.pmean(z, "batch")), SMALL_LOGITS)
    estimate = jax.jit(vectorize(lambda _, logits: jax.lax.pmean(logits, "batch")))
    assert np.asarray(estimate(SMALL_LOGITS)).shape == (2,)


def test_collective_in_aux_is_accepted():
    def estimate_aux(logits):
        def f(z):
            aux = jax.lax.pmean(z, "batch")
            return (z * jax.lax.pmean(logits, "batch")).sum(), aux

        return mcvae.rloo(KEY, f, mcvae.Bernoulli(logits), has_aux=True).aux

    assert jax.eval_shape(jax.vmap(estimate_aux, axis_name="batch"), SMALL_LOGITS).shape == (2, 2)


@pytest.mark.slow
def test_coupling_is_rejected_under_shard_map():
    def compile_sharded(collective):
        mesh = jax.make_mesh((1,), ("batch",), axis_types=(jax.sharding.AxisType.Auto,))
        function, spec = functools.partial(estimate_with_collective, collective), jax.P("batch")
        return jax.jit(jax.shard_map(function, mesh=mesh, in_specs=spec, out_specs=spec))

    with pytest.raises(mcvae.UsageError, match="through ppermute"):
        compile_sharded(lambda z, _: jax.lax.ppermute(z, "batch", [(0, 0)]))(SMALL_LOGITS)
    with pytest.raises(mcvae.UsageError, match="through reduce_sum"), unwrap_runtime_errors():
        compile_sharded(lambda z, _: z.sum(0) + z[::-1])(SMALL_LOGITS).block_until_ready()
    assert np.asarray(compile_sharded(lambda z, _: z[::-1][::-1])(SMALL_LOGITS)).shape == (2,)


@pytest.mark.slow
def test_error_on_one_device_stops_all_devices():
    flags = f"{os.environ['XLA_FLAGS']} --xla_force_host_platform_device_count=2"
    environment = os.environ | {"XLA_FLAGS": flags, "JAX_PLATFORMS": "cpu", "PYTHONPATH": str(ROOT)}
    script = Path(__file__).with_name("coupling_on_devices.py")
    result = subprocess.run(
        [sys.executable, script], env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr[-2000:]


@pytest.mark.slow
def test_f_can_read_closed_over_reference():
    weights = jax.new_ref(jnp.asarray(SMALL_LOGITS))

    @jax.jit
    def estimate(logits):
        return mcvae.exact(KEY, lambda z: (z * weights[...]).sum(-1), mcvae.Bernoulli(logits)).value

    assert_trees_close(estimate(SMALL_LOGITS), (expit(SMALL_LOGITS) * SMALL_LOGITS).sum(-1))


@pytest.mark.slow
def test_single_latent_vector_for_all_examples_gives_exact_gradient():
    def f(z):
        return (z.reshape(2, 2) * np.array([[1, 3]])).sum()

    gradient = jax.jit(jax.grad(lambda x: mcvae.exact(KEY, f, mcvae.Bernoulli(x.ravel())).value))
    assert_trees_close(gradient(SMALL_LOGITS), np.array([[0.244, 0.705], [0.197, 0.743]]), 1e-3)


@pytest.mark.slow
def test_pathwise_accepts_coupled_f():
    def f(z):
        return ((z - z.mean(0)) ** 2).sum(-1)

    gradient = jax.grad(lambda x, key: mcvae.pathwise(key, f, mcvae.Normal(x, 1.0), 8).value.sum())
    gradients = map_over_keys(functools.partial(gradient, SMALL_LOGITS), 40_000)
    assert_mean(gradients, 2 * (SMALL_LOGITS - SMALL_LOGITS.mean(0)))


def test_unchecked_coupled_f_is_accepted():
    f = mcvae.unchecked(lambda z: z[::-1].sum(-1))
    value = jax.jit(lambda x: mcvae.exact(KEY, f, mcvae.Bernoulli(x)).value)(SMALL_LOGITS)
    assert_trees_close(value, expit(SMALL_LOGITS).sum(-1))


def test_proof_adds_no_compiled_code():
    def lower_gradient(wrap):
        def estimate(logits):
            f = wrap(lambda z: jax.nn.logsumexp(jax.nn.leaky_relu(z @ LOGITS), -1))
            return mcvae.rloo(KEY, f, mcvae.Bernoulli(logits)).value.sum()

        return jax.jit(jax.grad(estimate)).lower(LOGITS).as_text()

    assert lower_gradient(lambda f: f) == lower_gradient(mcvae.unchecked)


# The remaining tests run eagerly, with two draws of shape (B, B), so they share their kernels.


@pytest.fixture
def q():
    return mcvae.Bernoulli(LOGITS)


@pytest.mark.parametrize(
    "name",
    ["sum", "centered", "traced_index", pytest.param("centered_reward", marks=pytest.mark.slow)],
)
def test_coupled_f_is_rejected_eagerly(name):
    with pytest.raises(mcvae.UsageError, match="f couples the examples"):
        jax.grad(estimate_total, 1)(COUPLED[name], LOGITS, LOGITS, LABELS, 2)


def test_error_message_names_operation_and_source_line(q):
    message = r"through reduce_sum at .*test_coupling.py:\d+.* rloo would"
    with pytest.raises(ValueError, match=message):
        mcvae.rloo(KEY, lambda z: (z * LOGITS).sum(0), q)


@pytest.mark.slow
def test_f_can_branch_on_concrete_arrays_outside_jit(q):
    condition = jnp.ones(())

    def create_f(axis):
        return lambda z: z.sum(axis) if jnp.sum(condition) > 0 else None

    assert mcvae.rloo(KEY, create_f(1), q).value.shape == (B,)
    with pytest.raises(ValueError, match="couples"):
        mcvae.rloo(KEY, create_f(0), q)


@pytest.mark.slow
def test_aux_and_key_are_not_reported_as_coupling(q):
    def f(key, z):
        return (z * jax.random.normal(key, z.shape)).sum(-1), z.mean(0)

    assert mcvae.rloo(KEY, f, q, has_key=True, has_aux=True).aux.shape == (B,)
    with pytest.raises(ValueError, match="couples"):
        mcvae.rloo(KEY, lambda key, z: f(key, z)[::-1], q, has_key=True, has_aux=True)


@pytest.mark.slow
def test_coupling_in_link_or_layer_term_is_rejected(q):
    def create_chain(link):
        return mcvae.Chain(q, lambda z: mcvae.Bernoulli(link(z)))

    with pytest.raises(ValueError, match="a link of q couples"):
        mcvae.rloo(KEY, lambda z: z[1].sum(-1), create_chain(lambda z: z - z.mean(0)))
    with pytest.raises(ValueError, match="f couples"):
        mcvae.nvil(KEY, [lambda z: z[0].sum(0), lambda z: z[1].sum(1)], create_chain(jnp.sin), 2)


@pytest.mark.slow
def test_estimator_that_calls_f_only_at_shared_points_is_verified(q):
    @mcvae.estimator
    def indirect(key, f, q, num_samples=2):
        draws = mcvae.Draws(key, f, q, num_samples)
        return draws.estimate(draws.f_at_each(draws.map(lambda draw: draw.z)))

    with pytest.raises(ValueError, match="indirect would be biased"):
        indirect(KEY, lambda z: z.sum(0), q)


@pytest.mark.slow
def test_estimator_without_draws_class_is_verified(q):
    @mcvae.estimator
    def standalone(key, f, q, num_samples=2):
        return mcvae.Estimate(jax.vmap(f)(q.sample(key, num_samples)).mean(0))

    with pytest.raises(ValueError, match="standalone would be biased"):
        standalone(KEY, lambda z: z.sum(0), q)
