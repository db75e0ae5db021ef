"""Defines an estimator, checks it against exact gradients, and compares it with others.

To train with it from the command line, pass --estimator=examples.own_estimator:greedy.
"""

import jax

import mcvae


@mcvae.estimator(latents=("bernoulli",))
def greedy(key, f, q, num_samples=1, **options):
    """REINFORCE with f at the most likely z as its baseline."""
    draws = mcvae.Draws(key, f, q, num_samples, **options)
    baseline = draws.f((q.logits > 0).astype(q.logits.dtype))
    values, scores = draws.map(lambda draw: (draw.value, draw.score))
    surrogates = values + mcvae.score_term(values, scores, values - baseline)
    return draws.estimate(surrogates, extra_calls=1)


if __name__ == "__main__":
    mcvae.testing.check_estimator(greedy)

    def problem(params):
        return lambda z: ((z - 0.3) ** 2).sum(-1), mcvae.Bernoulli(params["logits"])

    params = {"logits": jax.numpy.array([2.0, -1.0, 1.5])}
    estimators = [greedy, mcvae.reinforce, mcvae.straight_through]
    key = jax.random.key(0)
    result = mcvae.diagnostics.compare(key, estimators, problem, params, num_samples=1)
    print(result)
    assert result["greedy"].total.value < result["reinforce"].total.value
    assert result["straight_through"].biased
