"""Which functions are proved continuous, which show a jump, and which are neither."""

import functools
import inspect

import distrax
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import optax
import pytest
from helpers import KEY
from jax import lax
from jax.experimental.ode import odeint
from jax.lax import stop_gradient
from jax.scipy import special, stats

import mcvae
from mcvae import jaxpr_analysis

SHAPE = (4, 6)


def analyze_function(function):
    """Returns the report and any coupling operation of `function(z, t)`, for a traced scalar t."""
    results = []

    def run(t):
        trace = jaxpr_analysis.trace_function(lambda z: function(z, t), jnp.zeros(SHAPE))
        assert trace, function(jnp.zeros(SHAPE), t)
        report = jaxpr_analysis.analyze_continuity(trace, [True])
        results.extend([report, jaxpr_analysis.find_coupling(trace, SHAPE[:1])])

    jax.eval_shape(run, 0.5)
    return results


def classify_continuity(function):
    report, _ = analyze_function(function)
    if report.discontinuous_parts:
        return "jump"
    assert not report.threshold_consts
    return "unproved" if report.unproved_parts else "proved"


def apply_module(module, shape=SHAPE):
    def apply(z, t):
        x = z.reshape(shape)
        return module.apply(jax.tree.map(lambda w: w * t, module.init(KEY, jnp.zeros(shape))), x)

    return apply


def is_activation(function):
    try:
        return jax.eval_shape(function, jnp.zeros(SHAPE)).shape[:1] == SHAPE[:1]
    except (TypeError, ValueError):
        return False


ACTIVATIONS = {
    name: lambda z, t, function=function: function(z)
    for name, function in vars(jax.nn).items()
    if callable(function) and not inspect.isclass(function) and is_activation(function)
}
LAYERS = {
    "mlp": apply_module(
        nn.Sequential([nn.Dense(8), nn.relu, nn.Dense(8), nn.PReLU(), nn.Dense(1)])
    ),
    "convolution": apply_module(nn.Conv(3, (2, 2)), (4, 3, 2, 1)),
    "circular_convolution": apply_module(nn.Conv(3, (3,), padding="CIRCULAR"), (4, 3, 2)),
    "transposed_convolution": apply_module(nn.ConvTranspose(3, (2, 2), (2, 2)), (4, 3, 2, 1)),
    "attention": apply_module(nn.MultiHeadDotProductAttention(2), (4, 3, 2)),
    "causal_attention": lambda z, t: jax.nn.dot_product_attention(
        *[z.reshape(4, 3, 1, 2)] * 3, is_causal=True
    ),
    "layer_norm": apply_module(nn.LayerNorm()),
    "rms_norm": apply_module(nn.RMSNorm()),
    "group_norm": apply_module(nn.GroupNorm(2), (4, 3, 2)),
    "instance_norm": apply_module(nn.InstanceNorm(), (4, 3, 2)),
    "gru": apply_module(nn.RNN(nn.GRUCell(3)), (4, 3, 2)),
    "pooling": lambda z, t: nn.avg_pool(nn.max_pool(z[..., None], (2,)), (2,)),
    "resize": lambda z, t: jax.image.resize(z, (4, 12), "linear"),
    "nearest_resize": lambda z, t: jax.image.resize(z, (4, 12), "nearest"),
    "logsumexp": lambda z, t: jax.nn.logsumexp(z, -1),
    "exact_gelu": lambda z, t: jax.nn.gelu(z, approximate=False),
    "traced_slopes": lambda z, t: jax.nn.leaky_relu(z, t) + jax.nn.elu(z, t) + jax.nn.celu(z, t),
    "cross_entropy": lambda z, t: optax.sigmoid_binary_cross_entropy(z, t),
    "variance": lambda z, t: z.std(-1) + jnp.linalg.norm(z, axis=-1),
}


def test_activation_discovery_finds_known_functions():
    assert {"relu", "squareplus", "log1mexp", "sparse_plus", "hard_tanh"} < set(ACTIVATIONS)


@pytest.mark.parametrize("name", ACTIVATIONS | LAYERS)
def test_standard_layer_is_proved_continuous_and_independent(name):
    report, coupling = analyze_function((ACTIVATIONS | LAYERS)[name])
    assert (report.unproved_parts, report.threshold_consts, coupling) == (set(), [], None)


def clip_norm(z, t):
    norm = jnp.linalg.norm(z, axis=-1, keepdims=True)
    return jnp.where(norm > t, z * t / norm, z)


def write_through_reference(value):
    reference = jax.new_ref(jnp.zeros(SHAPE))
    reference[...] = value
    return reference[...]


def repeat_kink(z, t):
    for _ in range(200):
        z = jnp.where(z > 0, z, t * z) + jnp.sin(z)
    return z


straight_through = jax.custom_jvp(lambda x: jnp.round(x))
straight_through.defjvps(lambda tangent, *_: tangent)
reverse_gradient = jax.custom_vjp(lambda x: x)
reverse_gradient.defvjp(lambda x: (x, None), lambda _, cotangent: (-cotangent,))

PROVED = {
    "abs_max_clip": lambda z, t: jnp.abs(z) + jnp.maximum(z, t) + jnp.clip(z, -t, t) + z.max(),
    "sorted": lambda z, t: jnp.sort(z) + lax.top_k(z, 1)[0],
    "hinge": lambda z, t: jnp.where(z > t, z - t, 0),
    "hinge_of_slices": lambda z, t: jnp.where(z[0] >= z[1], z[0] - z[1], 0.0),
    "hinge_on_a_grid": lambda z, t: jnp.where(z > jnp.arange(6.0), z - jnp.arange(6.0), 0),
    "maximum": lambda z, t: jnp.where(z > z[::-1], z, z[::-1]),
    "product": lambda z, t: jnp.where(z * t > 0, z * t, 0),
    "mask": lambda z, t: z * (z > 0),
    "two_masks": lambda z, t: z * (z >= 0) + t * z * (z < 0),
    "interval": lambda z, t: jnp.where((z > -1) & (z < 1), 1 - z**2, 0),
    "huber": lambda z, t: jnp.where(jnp.abs(z) < t, z**2 / 2, t * (jnp.abs(z) - t / 2)),
    "shrinkage": lambda z, t: jnp.where(jnp.abs(z) > 0.3, z - 0.3 * jnp.sign(z), 0),
    "symlog": lambda z, t: jnp.sign(z) * jnp.log1p(jnp.abs(z)),
    "stable_softplus": lambda z, t: jnp.where(z > 20, z, jnp.log1p(jnp.exp(z))),
    "double_where": lambda z, t: jnp.where(z > 0, jnp.sqrt(jnp.where(z > 0, z, 1.0)), 0),
    "clip_norm": clip_norm,
    "select": lambda z, t: jnp.select([z < 0, z < 1], [0.0, z], 1.0),
    "cond": lambda z, t: lax.cond(z[0, 0] > 0, lambda x: x, lambda x: t * x, z[0, 0]),
    "scan": lambda z, t: lax.scan(lambda h, x: (jnp.where(h > x, h, x),) * 2, z[0], z)[1],
    "condition_on_a_parameter": lambda z, t: jnp.where(t > 0, z, 1 + z),
    "fixed_lookup": lambda z, t: z.at[:, 0].set(z[:, jnp.argmax(t * jnp.ones(6))]),
    "support": lambda z, t: (stats.uniform.logpdf(z, 0, t) + stats.expon.logpdf(z)).sum(),
    "numpyro_gamma": lambda z, t: dist.Gamma(t, jnp.exp(z)).log_prob(jnp.exp(z)),
    "special_functions": lambda z, t: special.ndtr(z) + special.betaln(z, t) + special.xlogy(t, z),
    "solve": lambda z, t: jnp.linalg.solve(z @ z.T, z) + jnp.linalg.cholesky(z @ z.T)[:, :1],
    "builtin_distributions": lambda z, t: (
        mcvae.Categorical(z[:, None]).log_prob(jnp.eye(6)[:1])
        + mcvae.Bernoulli(z).log_prob(jnp.ones(6))
        + mcvae.Normal(z, jnp.exp(z)).log_prob(z * t)
    ),
    "printed": lambda z, t: (jax.debug.print("{}", z > 0), z)[1],
    "unchecked_call": lambda z, t: jnp.sin(mcvae.unchecked(straight_through)(z * t)),
    "deep": repeat_kink,
}
JUMPS = {
    "step": lambda z, t: z + (z > 0),
    "offset": lambda z, t: 1e4 + z + (z > 0),
    "deep": lambda z, t: functools.reduce(lambda x, _: jnp.sin(x), range(2000), z + (z > 0)),
    "small": lambda z, t: jnp.where(z > 0, z + 1e-4, 0),
    "shifted_hinge": lambda z, t: jnp.where(z > t, z, 0),
    "other_entry": lambda z, t: jnp.where(z[0] > 0, z[1], 0),
    "transposed_condition": lambda z, t: jnp.where(z[0][:, None] > 0, z[0][None], 0),
    "one_factor": lambda z, t: jnp.where(z[0] * z[1] > 0, z[0], 0),
    "one_boundary": lambda z, t: jnp.where(jnp.abs(z) < 1, z, 1),
    "distant_parameter": lambda z, t: jnp.where(z > 0, z + jax.nn.relu(t - 1000), z),
    "equality": lambda z, t: z * (z == z.max()),
    "plateau": lambda z, t: z + (jax.nn.relu(z) > 0) + (jax.nn.relu(z) < 0),
    "two_thresholds": lambda z, t: z + (z > 0) * (2 * z > 0),
    "sign": lambda z, t: z + z / jnp.abs(z),
    "heaviside": lambda z, t: z + jnp.heaviside(z, 0.5),
    "copysign": lambda z, t: jnp.copysign(1 + z**2, z),
    "modulo": lambda z, t: z % t,
    "top_k_gate": lambda z, t: (
        jax.nn.softmax(lax.top_k(z, 2)[0]) * jnp.arange(6.0)[lax.top_k(z, 2)[1]]
    ),
    "approximate_top_k": lambda z, t: z[:, :2] * lax.approx_max_k(z, 2)[1],
    "top_k_mask": lambda z, t: jax.nn.softmax(jnp.where(z >= jnp.sort(z)[:, -2:-1], z, -jnp.inf)),
    "sort_by_key": lambda z, t: z + lax.sort_key_val(z, jnp.ones(SHAPE).cumsum(1))[1],
    "histogram": lambda z, t: z * jnp.searchsorted(jnp.arange(3.0), z),
    "density": lambda z, t: z * stats.uniform.pdf(z, 0, t),
    "numpyro_density": lambda z, t: z * jnp.exp(dist.Uniform(0, t).log_prob(z)),
    "mode": lambda z, t: z[:, 0] * distrax.Categorical(z).mode(),
    "inner_draw": lambda z, t: z * dist.Bernoulli(logits=z).sample(KEY),
    "straight_through": lambda z, t: z + stop_gradient(jnp.round(z) - z),
    "custom_derivative": lambda z, t: straight_through(z),
    "cond": lambda z, t: lax.cond(z[0, 0] > 0, jnp.sin, jnp.cos, z),
    "while": lambda z, t: lax.while_loop(lambda x: x < 3, lambda x: x + 1, z[0, 0]),
    "late_iteration": lambda z, t: lax.fori_loop(0, 3, lambda _, c: (c[1], z + (z > 0)), (z, z))[0],
    "reference": lambda z, t: z + write_through_reference(1.0 * (z > 0)),
    "solver_input": lambda z, t: odeint(lambda y, _: -y, z + (z > 0), jnp.arange(2.0)),
    "outside_unchecked_call": lambda z, t: mcvae.unchecked(jnp.sin)(z + (z > 0)),
}
UNPROVED = {
    "callback": lambda z, t: z + jax.pure_callback(np.floor, z, z),
    "reference": lambda z, t: write_through_reference(z),
    "partial_stop_gradient": lambda z, t: z * stop_gradient(z),
    "custom_derivative": lambda z, t: reverse_gradient(z),
    "solver": lambda z, t: odeint(lambda y, _: -t * y, z, jnp.arange(2.0)),
    "interpolation": lambda z, t: jnp.interp(z, jnp.arange(3.0), t * jnp.arange(3.0)),
    "eigenvectors": lambda z, t: jnp.linalg.eigh(z @ z.T)[1],
    "angle": lambda z, t: jnp.arctan2(z[0], z[1]),
    "branch_cut": lambda z, t: jnp.log(z[0] + 1j * z[1]).imag,
    "nan_test": lambda z, t: jnp.nan_to_num(1 + jnp.sqrt(z)),
    "limit": lambda z, t: jnp.where(z > 0, jnp.sin(z) / z, 0),
    "scatter_apply": lambda z, t: z.at[0].apply(jnp.sin),
    "truncated_normal": lambda z, t: dist.TruncatedNormal(z, low=0.0).log_prob(t),
    "spline": lambda z, t: distrax.RationalQuadraticSpline(t * jnp.ones(7), -1.0, 1.0).forward(z),
}


@pytest.mark.parametrize("name", PROVED)
def test_continuous_function_is_proved(name):
    assert classify_continuity(PROVED[name]) == "proved"


@pytest.mark.parametrize("name", JUMPS)
def test_jump_is_reported(name):
    assert classify_continuity(JUMPS[name]) == "jump"


@pytest.mark.parametrize("name", UNPROVED)
def test_undecidable_function_is_unproved(name):
    assert classify_continuity(UNPROVED[name]) == "unproved"


def test_threshold_parameter_is_reported_even_if_it_has_a_gradient():
    assert analyze_function(lambda z, t: jnp.where(z < t, t * z, 0))[0].threshold_consts
    assert not analyze_function(lambda z, t: jnp.where(z < 0.5, t * z, 0))[0].threshold_consts
    assert not analyze_function(lambda z, t: jnp.where(z < stop_gradient(t), t * z, 0))[
        0
    ].threshold_consts


@pytest.mark.slow
def test_random_piecewise_functions_are_proved_iff_branches_agree_at_threshold():
    rng = np.random.default_rng(0)
    pieces = [jnp.sin, jnp.tanh, jnp.square, jnp.exp, jnp.abs, lambda x: 2 * x, jax.nn.sigmoid]
    for trial in range(60):
        lower, upper = rng.choice(pieces, 2)
        threshold, gap = float(rng.normal()), (trial % 2) * rng.choice([1e-3, -0.1, 2.0])
        shift = float(lower(threshold) - upper(threshold)) + gap

        def function(z, t, lower=lower, upper=upper, threshold=threshold, shift=shift):
            return t * jnp.where(z < threshold, lower(z), upper(z) + shift)

        assert classify_continuity(function) == ("jump" if gap else "proved"), trial
