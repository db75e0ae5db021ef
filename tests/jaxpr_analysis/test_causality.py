"""The proof of causality, compared with the Jacobian."""

import functools
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mcvae import jaxpr_analysis
from mcvae.jaxpr_analysis import causality
from mcvae.models.product import multiply_matrices

WEIGHTS = np.random.default_rng(0).normal(size=(3, 3)).astype(np.float32)


def apply_rnn(z, reverse=False):
    def step(carry, row):
        return (jnp.sin(carry @ WEIGHTS + row),) * 2

    _, outputs = jax.lax.scan(step, jnp.zeros((2, 3)), z.swapaxes(0, 1), reverse=reverse)
    return outputs.swapaxes(0, 1)


CAUSAL = {
    "elementwise": lambda z: jax.nn.softplus(z) * z,
    "dense": lambda z: z @ WEIGHTS,
    "flattened_product": lambda z: multiply_matrices(z.reshape(-1, 3), WEIGHTS).reshape(z.shape),
    "softmax": jax.nn.log_softmax,
    "padded": lambda z: z + jnp.pad(z[:, :-1], ((0, 0), (1, 0), (0, 0))),
    "concatenated": lambda z: jnp.concatenate([z[:, :1], jnp.diff(z, axis=1)], 1),
    "first_step": lambda z: z * z[:, 0][:, None],
    "cumsum": lambda z: z.cumsum(1),
    "recurrent": apply_rnn,
    "doubly_reversed": lambda z: apply_rnn(z[:, ::-1], reverse=True)[:, ::-1],
    "vmapped": jax.vmap(lambda row: jnp.tanh(row @ WEIGHTS), 1, 1),
    "lookup": lambda z: z + jnp.asarray(WEIGHTS)[z.argmax(-1)],
}
NON_CAUSAL = {
    "next_step": lambda z: jnp.pad(z[:, 1:], ((0, 0), (0, 1), (0, 0))),
    "cropped": lambda z: jax.lax.pad(z, 0.0, ((0, 0, 0), (-1, 1, 0), (0, 0, 0))),
    "rolled": lambda z: jnp.roll(z, 1, 1),
    "flipped": lambda z: z[:, ::-1],
    "centered": lambda z: z - z.mean(1, keepdims=True),
    "reverse_cumsum": lambda z: jax.lax.cumsum(z, 1, reverse=True),
    "reverse_rnn": lambda z: apply_rnn(z, reverse=True),
    "transposed_reshape": lambda z: z.swapaxes(1, 2).reshape(z.shape),
    "single_index": lambda z: z.at[:, z.shape[1] // 2].add(z[:, z.shape[1] // 2 + 1]),
    "branch": lambda z: jax.lax.cond(z[0, -1, 0] > 0, jnp.sin, jnp.cos, z) + 0 * z[:, -1:],
    "tridiagonal_solve": lambda z: jax.lax.linalg.tridiagonal_solve(
        *(jnp.full(z.shape[:2], x) for x in (0.0, 2.0, 0.5)), z
    ),
    "approx_max_k": lambda z: jax.lax.approx_max_k(z, z.shape[1], 1)[0],
    "closure": lambda z: jax.lax.map(lambda t: z[:, t + 1], jnp.arange(z.shape[1])).swapaxes(0, 1),
}


def compose(functions):
    return lambda x: functools.reduce(lambda x, function: function(x), functions, x)


def make_network(layers):
    return compose([*layers, lambda z: z.sum(-1)])


def is_proved_causal(f, length):
    trace = jaxpr_analysis.trace_function(f, np.zeros((2, length, 3), np.float32))
    return jaxpr_analysis.is_provably_causal(trace, (2,))


@pytest.mark.parametrize("length", [3, 500])
def test_layer_is_proved_iff_it_is_causal(length):
    layers = CAUSAL | NON_CAUSAL
    proved = {name for name in layers if is_proved_causal(make_network([layers[name]]), length)}
    assert proved == set(CAUSAL)


@pytest.mark.slow
def test_proved_network_has_triangular_jacobian():
    rng, layers = np.random.default_rng(1), [*CAUSAL.values(), *NON_CAUSAL.values()]
    z = rng.normal(size=(2, 6, 3)).astype(np.float32)
    networks = [make_network(rng.choice(layers, 3)) for _ in range(60)]
    proved = [f for f in networks if is_proved_causal(f, 6)]
    assert len(proved) >= 5
    for jacobian in jax.jit(lambda z: [jax.jacfwd(f)(z) for f in proved])(z):
        assert not np.triu(np.abs(np.asarray(jacobian)).sum((0, 2, 4)), 1).any()


def sample_rearrangement(rng, shape):
    """Returns a random function that rearranges an array of `shape`, and pads with -1."""
    axis = int(rng.integers(len(shape)))
    size, divisor = shape[axis], int(rng.choice([d for d in (1, 2, 3) if shape[axis] % d == 0]))
    widths = [(1, 0) if i == axis else (0, 0) for i in range(len(shape))]
    start, order = int(rng.integers(size)), tuple(map(int, rng.permutation(len(shape))))
    return rng.choice(
        [
            lambda x: x.reshape(*shape[:axis], divisor, -1, *shape[axis + 1 :]),
            lambda x: x.reshape(*shape[:axis], -1, *shape[axis + 2 :]),
            lambda x: x.reshape(divisor, -1),
            lambda x: jax.lax.reshape(x, shape, order),
            lambda x: jax.lax.slice_in_dim(x, start, size, divisor, axis),
            lambda x: jax.lax.pad(x, -1.0, [(*width, 0) for width in widths]),
            lambda x: jnp.flip(x, axis),
            lambda x: jnp.concatenate([x, jnp.full(shape, -1.0), jnp.flip(x)], axis),
        ]
    )


@pytest.mark.slow
def test_labels_are_rearranged_like_their_entries():
    rng, steps = np.random.default_rng(0), np.arange(6)[:, None]
    entries = np.broadcast_to(steps, (2, 6, 4)).astype(np.float32)
    functions, all_labels = [], []
    for _ in range(60):
        operations, output = [], entries
        for _ in range(3):
            operations.append(sample_rearrangement(rng, output.shape))
            output = jax.eval_shape(operations[-1], output)
        functions.append(compose(operations))
        trace = jaxpr_analysis.trace_function(functions[-1], entries)
        all_labels += causality._StepFlow().run(trace.jaxpr, [causality._Labels(steps)])
    outputs = jax.device_get(jax.jit(lambda x: [f(x) for f in functions])(entries))
    for labels, expected in zip(all_labels, outputs, strict=True):
        np.testing.assert_array_equal(np.broadcast_to(labels.steps, expected.shape), expected)


def test_memory_use_is_independent_of_batch_size_and_feature_count():
    def f(z):
        previous = jnp.pad(z[:, :-1], ((0, 0), (1, 0), (0, 0)))
        return jnp.concatenate([z, previous], -1).reshape(500, 200, 4, -1).sum((2, 3))

    trace = jaxpr_analysis.trace_function(f, jax.ShapeDtypeStruct((500, 200, 64), jnp.float32))
    tracemalloc.start()
    is_causal = jaxpr_analysis.is_provably_causal(trace, (500,))
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert is_causal and peak_bytes < 2e6  # One label for each entry would take 25 MB.
