"""An estimator rejects the calls that it does not support, and preserves dtypes."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as nd
import pytest
from helpers import KEY

import mcvae
from mcvae import samplers

LOGITS = np.float32([0.4])
BERNOULLI = mcvae.Bernoulli(LOGITS)
NORMAL = mcvae.Normal(np.zeros((3, 2), "float32"), 1.0)


def f(z):
    return z.sum(-1)


@pytest.mark.parametrize(("f", "shape"), [(lambda z: z[:, :1], r"\(3, 1\)"), (jnp.sum, r"\(\)")])
def test_shape_error_reports_expected_and_actual_shape(f, shape):
    with pytest.raises(ValueError, match=rf"shape \(3,\), but returned shape {shape}"):
        jax.eval_shape(lambda: mcvae.pathwise(KEY, f, NORMAL))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: mcvae.pathwise(KEY, f, BERNOULLI), "bernoulli latents; use rloo or nvil"),
        (lambda: mcvae.iwae(KEY, f, BERNOULLI, 3), "use vimco"),
        (lambda: mcvae.stl(KEY, f, BERNOULLI), r"rloo or nvil on .* log_joint\(z\) - q.log_prob"),
        (lambda: mcvae.vimco(KEY, f, BERNOULLI, 1), r"nvil on .* log_joint\(z\) - q.log_prob"),
        (lambda: mcvae.iwae(KEY, f, NORMAL, sampler=samplers.sobol), "(?m)use iid$"),
        (
            lambda: mcvae.disarm(KEY, f, mcvae.wrap(nd.Bernoulli(logits=LOGITS))),
            "mcvae.Bernoulli or mcvae.Categorical in place of a wrapped one",
        ),
        (lambda: mcvae.pathwise(KEY, lambda z: jnp.exp(1j * f(z)), NORMAL), "complex"),
        (lambda: mcvae.rloo(KEY, f, BERNOULLI, 1), "use nvil"),
        (lambda: mcvae.rloo(KEY, f, BERNOULLI, 4, sampler=samplers.sobol), "independent draws"),
        (lambda: mcvae.rodeo(KEY, f, mcvae.Chain(BERNOULLI, mcvae.Bernoulli)), "a Chain"),
        (lambda: mcvae.exact(KEY, f, mcvae.Bernoulli(jnp.zeros(200))), "max_support=65536"),
        (lambda: mcvae.pathwise(KEY, f, NORMAL, 5, num_replicates=2), "must divide"),
        (lambda: mcvae.pathwise(KEY, f, NORMAL, has_aux=True), "has_aux"),
        (lambda: mcvae.pathwise(KEY, f, NORMAL).interval(), "no interval"),
        (
            lambda: mcvae.pathwise(KEY, f, NORMAL, 8, sampler=samplers.sobol).interval(),
            "num_replicates",
        ),
        (lambda: mcvae.gumbel_softmax(KEY, f, BERNOULLI, temperature=0), "temperature"),
        (lambda: mcvae.estimator(latents="gaussian"), "latents must be among"),
    ],
)
def test_invalid_call_is_rejected(call, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(call)


def test_second_derivative_of_first_order_estimator_is_rejected():
    hessian = jax.hessian(lambda x: mcvae.disarm(KEY, f, mcvae.Bernoulli(x)).value)
    with pytest.raises(TypeError, match="disarm gives first derivatives only"):
        jax.eval_shape(hessian, LOGITS)


@pytest.mark.slow
@pytest.mark.parametrize("name", mcvae.ESTIMATORS)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_gradient_has_input_dtype_with_x64_enabled(name, dtype):
    estimator = mcvae.ESTIMATORS[name]
    declaration = estimator.declaration

    def sum_estimates(x):
        is_discrete = "bernoulli" in declaration.latents
        q = mcvae.Bernoulli(x) if is_discrete else mcvae.Normal(x, jnp.ones_like(x))

        def step(state, key):
            options = {} if state is None else {"state": state}
            estimate = estimator(key, lambda z: f(z**2), q, 2, **options)
            return estimate.state, estimate.value

        state = declaration.init_state and declaration.init_state(q)
        return jax.lax.scan(step, state, jax.random.split(KEY))[1].sum()

    with jax.enable_x64():
        value, gradient = jax.eval_shape(jax.value_and_grad(sum_estimates), np.zeros((3, 2), dtype))
    assert gradient.dtype == dtype
    assert value.dtype in (dtype, "float64")


def test_correlated_sampler_passed_by_position_is_refused():
    @mcvae.estimator(independent_draws=True, min_samples=2)
    def leave_one_out(key, f, q, num_samples, sampler):
        return mcvae.rloo(key, f, q, num_samples)

    with pytest.raises(mcvae.UsageError, match="sobol"):
        leave_one_out(KEY, jnp.sum, mcvae.Bernoulli(np.zeros(2)), 2, mcvae.samplers.sobol)
