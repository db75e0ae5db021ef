"""NumPyro's SVI with NumPyro's losses and with mcvae's, on the same model, guide and optimizer."""

import functools
import time

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import SVI, Trace_ELBO, TraceGraph_ELBO, autoguide
from sklearn.datasets import load_breast_cancer
from sklearn.preprocessing import scale

import mcvae
from benchmarks.reporting import format_range, print_header, print_row
from benchmarks.timing import time_interleaved
from benchmarks.workloads import load_dataset
from examples import numpyro_vae as vae
from mcvae.numpyro import ELBO

STEP_COUNT, SEED_COUNT = 5000, 5
BLOCK_SIZE, TIME_BUDGETS, LEARNING_RATES = 50, (10, 30, 60), (3e-4, 1e-3, 3e-3)


def eight_schools_model():
    """Rubin's (1981) model of coaching effects, in the non-centered parameterization."""
    effects = np.float32([28, 8, -3, 7, -1, 1, 18, 12])
    errors = np.float32([15, 10, 16, 11, 9, 11, 10, 18])
    mean = numpyro.sample("mean", dist.Normal(0, 5))
    effect_scale = numpyro.sample("width", dist.HalfCauchy(5))
    with numpyro.plate("schools", 8):
        offset = numpyro.sample("offset", dist.Normal())
        numpyro.sample("effect", dist.Normal(mean + effect_scale * offset, errors), obs=effects)


def logistic_model(x, y):
    weights = numpyro.sample("weights", dist.Normal().expand([x.shape[1]]).to_event(1))
    bias = numpyro.sample("bias", dist.Normal(0, 5))
    with numpyro.plate("rows", len(x)):
        numpyro.sample("y", dist.Bernoulli(logits=x @ weights + bias), obs=y)


def compare_continuous(name, model):
    """Prints step times and final ELBOs. NumPyro's loss evaluates both, on the same draws."""
    guide, runs, final_elbos = autoguide.AutoNormal(model), {}, []
    evaluate = jax.jit(lambda p: -Trace_ELBO(20_000).loss(jax.random.key(0), p, model, guide))
    for loss in (ELBO(), Trace_ELBO()):
        optimizer = numpyro.optim.Adam(lambda step: 0.05 * 0.001 ** (step / STEP_COUNT))
        svi = SVI(model, guide, optimizer, loss)
        fit = jax.jit(
            lambda s, svi=svi: jax.lax.scan(lambda s, _: svi.update(s), s, length=STEP_COUNT)
        )
        states = [svi.init(jax.random.key(seed)) for seed in range(SEED_COUNT)]
        seed_elbos = [evaluate(svi.get_params(fit(state)[0])) for state in states]
        final_elbos.append(mcvae.figure(mcvae.average(jnp.array(seed_elbos)), error_digits=1))
        runs[loss] = functools.partial(fit, states[0])
    times = time_interleaved(runs, 15)
    mcvae_time, peer_time = (1e6 * seconds / STEP_COUNT for seconds in times.values())
    print_row(name, *final_elbos, mcvae_time, peer_time, format_range(mcvae_time / peer_time))


def record_curve(loss, rate, train, test, max_seconds, target=np.inf):
    """Returns rows of (training seconds, test ELBO per image) until `max_seconds` or `target`."""
    svi = SVI(vae.model, vae.guide, numpyro.optim.Adam(rate), loss)
    state, rng = svi.init(jax.random.key(0), train[: vae.BATCH_SIZE]), np.random.default_rng(0)

    @jax.jit
    def train_block(state, train, indices):
        return jax.lax.scan(lambda state, batch: svi.update(state, train[batch]), state, indices)[0]

    def sample_indices():
        return rng.integers(len(train), size=(BLOCK_SIZE, vae.BATCH_SIZE))

    jax.block_until_ready(train_block(state, train, sample_indices()))
    points = [(0.0, -np.inf)]
    while points[-1][0] < max_seconds and points[-1][1] < target:
        start = time.perf_counter()
        state = jax.block_until_ready(train_block(state, train, sample_indices()))
        elapsed = points[-1][0] + time.perf_counter() - start
        points.append((elapsed, float(compute_elbo(svi.get_params(state), test))))
    return np.array(points)


@jax.jit
def compute_elbo(params, x):
    return -Trace_ELBO().loss(jax.random.key(0), params, vae.model, vae.guide, x) / len(x)


def compare_discrete(data):
    """Prints the time to each target ELBO at each loss's best rate, excluding compilation."""
    train, test = (jnp.array(vae.binarize(x)) for x in (data.train, data.test[:1000]))

    def record_curves(loss, *limits):
        return [record_curve(loss, rate, train, test, *limits) for rate in LEARNING_RATES]

    peer_curves = record_curves(TraceGraph_ELBO(), max(TIME_BUDGETS))
    targets = [
        max(points[points[:, 0] <= budget, 1].max() for points in peer_curves)
        for budget in TIME_BUDGETS
    ]

    def get_times_to_targets(curves):
        return [
            min(points[points[:, 1] >= target, 0].min(initial=np.inf) for points in curves)
            for target in targets
        ]

    print_header("Loss", *(f"Seconds to a test ELBO of {target:.1f}" for target in targets))
    print_row("TraceGraph_ELBO", *get_times_to_targets(peer_curves))
    for name in ("disarm", "flip_cv"):
        curves = record_curves(ELBO(mcvae.ESTIMATORS[name]), max(TIME_BUDGETS) / 3, targets[-1])
        print_row(name, *get_times_to_targets(curves))


def run_benchmark(data_dir):
    print_header("Model", "ELBO, mcvae", "Trace_ELBO", "µs a step, mcvae", "Trace_ELBO", "Ratio")
    x, y = load_breast_cancer(return_X_y=True)
    compare_continuous("Eight schools", eight_schools_model)
    regression = functools.partial(logistic_model, jnp.array(scale(x)), y)
    compare_continuous("Logistic regression", regression)
    compare_discrete(load_dataset(data_dir))
