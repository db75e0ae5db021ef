"""The contract detects each fault that is injected into an estimator."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mcvae
from mcvae import testing
from mcvae._core.numerics import keep_gradient_only


def make_faulty_checks(base, inject_fault, **declaration):
    @mcvae.estimator(**{"latents": ("bernoulli",), **declaration})
    def faulty_estimator(key, f, q, num_samples=1, **options):
        return inject_fault(
            lambda q=q, f=f, **overrides: base(key, f, q, num_samples, **options, **overrides), q, f
        )

    return testing.checks_for(faulty_estimator)


def scale_logit_gradient(run, q, f):
    return run(mcvae.Bernoulli(q.logits + 0.05 * keep_gradient_only(q.logits)))


def scale_value(run, q, f):
    out = run()
    return dataclasses.replace(out, value=out.value + 0.05 * jax.lax.stop_gradient(out.value))


def shrink_stderr(run, q, f):
    out = run()
    return dataclasses.replace(out, stderr=0.85 * out.stderr)


def recompute_logits_unstably(run, q, f):
    return run(mcvae.Bernoulli(jnp.log(q.probs) - jnp.log1p(-q.probs)))


def disable_function_checks(run, q, f):
    return run(f=mcvae.unchecked(f.function))


def replace_nan_logits(run, q, f):
    return run(mcvae.Bernoulli(jnp.nan_to_num(q.logits)))


def mix_examples(run, q, f):
    out = run()
    return dataclasses.replace(out, value=out.value + 0 * out.value.mean())


def square_stderr(run, q, f):
    out = run()
    return dataclasses.replace(out, stderr=jnp.sqrt(jnp.square(out.stderr) + 1e-30))


def zero_margin(run, q, f):
    out = run()
    return dataclasses.replace(out, margin=0 * out.stderr)


def drop_aux(run, q, f):
    return dataclasses.replace(run(), aux=None)


def broadcast_f(run, q, f):
    return run(f=lambda z: jnp.broadcast_to(f(z).ravel(), q.batch_shape))


def keep_estimate(run, q, f):
    return run()


def make_slow_case(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


EXACT_ANSWER = "exact_answer[bernoulli]"


@pytest.mark.parametrize(
    ("base", "inject_fault", "check", "message"),
    [
        (mcvae.reinforce, scale_logit_gradient, EXACT_ANSWER, "gradient for q is biased"),
        make_slow_case(
            mcvae.disarm, scale_logit_gradient, EXACT_ANSWER, "gradient for q is biased"
        ),
        make_slow_case(mcvae.reinforce, scale_value, EXACT_ANSWER, "value is biased"),
        make_slow_case(mcvae.straight_through, keep_estimate, EXACT_ANSWER, "is biased"),
        make_slow_case(mcvae.reinforce, recompute_logits_unstably, EXACT_ANSWER, "not finite"),
        make_slow_case(mcvae.reinforce, shrink_stderr, "coverage", "have a coverage of"),
        (mcvae.reinforce, disable_function_checks, "coupled_examples", "not refused"),
        make_slow_case(mcvae.rebar, disable_function_checks, "no_gradient[bernoulli]", "is biased"),
        make_slow_case(mcvae.reinforce, replace_nan_logits, "bad_examples", "not NaN"),
        (mcvae.reinforce, mix_examples, "bad_examples", "changed another's value"),
        make_slow_case(mcvae.reinforce, square_stderr, "error_bars", "changed stderr"),
        make_slow_case(mcvae.reinforce, zero_margin, "error_bars", "bounded interval"),
        make_slow_case(mcvae.reinforce, drop_aux, "transformations", "no aux"),
        (mcvae.reinforce, broadcast_f, "refusals", "not refused"),
    ],
)
def test_injected_fault_fails_its_check(base, inject_fault, check, message):
    with pytest.raises(AssertionError, match=message):
        make_faulty_checks(base, inject_fault)[check]()


@pytest.mark.parametrize("error", [ValueError, mcvae.UsageError])
@pytest.mark.parametrize(
    "check", ["coupled_examples", "no_gradient[normal]", "jump[normal]", "refusals"]
)
def test_estimator_that_always_raises_fails(error, check):
    @mcvae.estimator
    def raising_estimator(key, f, q, num_samples=1):
        raise error("shape: f couples the examples, and has no gradient in z")

    with pytest.raises(AssertionError, match="unexpected"):
        testing.checks_for(raising_estimator)[check]()


def test_refusal_with_unrelated_message_fails():
    def replace_error_message(run, q, f):
        try:
            return run()
        except mcvae.UsageError:
            raise mcvae.UsageError("bad input") from None

    with pytest.raises(AssertionError, match="refused for another reason"):
        make_faulty_checks(mcvae.reinforce, replace_error_message)["refusals"]()


@pytest.mark.slow
def test_pathwise_gradient_through_unchecked_jump_fails():
    with pytest.raises(AssertionError, match="is biased"):
        make_faulty_checks(mcvae.pathwise, disable_function_checks, latents=("normal",))[
            "jump[normal]"
        ]()


@pytest.mark.slow
def test_false_declaration_of_coupled_example_support_fails():
    checks = make_faulty_checks(
        mcvae.rloo, disable_function_checks, independent_examples=False, min_samples=2
    )
    with pytest.raises(AssertionError, match="is biased"):
        checks["coupled_examples"]()


@pytest.mark.slow
def test_exact_answers_ignore_low_matmul_precision():
    problem = testing.PROBLEMS["categorical"]
    exact = jax.jit(problem.exact)(problem.params)
    with jax.default_matmul_precision("BF16_BF16_F32"):
        trace = str(jax.make_jaxpr(problem.exact)(problem.params))
        assert "HIGHEST" in trace and "BF16" not in trace
        np.testing.assert_allclose(jax.jit(problem.exact)(problem.params), exact, 1e-6)
        testing.checks_for(mcvae.exact)["exact_answer[categorical]"]()


def test_control_loss_with_model_gradient_fails():
    @mcvae.estimator(latents=("bernoulli",), inputs=("baseline",))
    def faulty_estimator(key, f, q, num_samples=1, baseline=0.0):
        out = mcvae.reinforce(key, f, q, num_samples)
        return dataclasses.replace(out, control_loss=jnp.square(out.value - baseline).mean())

    with pytest.raises(AssertionError, match="gradient for the model's parameters"):
        testing.checks_for(faulty_estimator)["controls"]()


@pytest.mark.slow
def test_estimator_too_noisy_to_rule_out_bias_fails(monkeypatch):
    monkeypatch.setattr(testing.statistics, "_MAX_BLOCKS", 8)

    def inflate_baseline(run, q, f):
        return run(baseline=1e3)

    with pytest.raises(AssertionError, match="too noisy"):
        make_faulty_checks(mcvae.nvil, inflate_baseline)["exact_answer[bernoulli]"]()
