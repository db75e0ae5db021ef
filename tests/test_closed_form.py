"""The closed forms, compared with enumeration and Gauss-Hermite quadrature."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_trees_close

import mcvae
from mcvae import closed_form
from mcvae.jaxpr_analysis import iterate_equations

X = np.float32([[0.5, -1.0, 2.0], [1.0, 0.0, -0.5]])
LAYER = np.eye(3, dtype=np.float32), np.zeros(3, np.float32)
FAMILIES = {
    "normal": lambda x: mcvae.Normal(x, 0.7 * jnp.exp(x / 3)),
    "bernoulli": mcvae.Bernoulli,
    "categorical": lambda x: mcvae.Categorical(x.reshape(2, 2, 3)),
}


def make_grid(values, dimensions):
    return np.float32(list(itertools.product(values, repeat=dimensions)))


def compute_quadrature(family, x, node_count):
    """Returns the nodes (n, 2, 6) and weights (n, 2) of `FAMILIES[family](x)`."""
    if family == "normal":
        nodes, weights = np.polynomial.hermite_e.hermegauss(node_count)
        z = x + 0.7 * jnp.exp(x / 3) * make_grid(nodes, 6)[:, None]
        return z, make_grid(weights / weights.sum(), 6).prod(-1, keepdims=True)
    if family == "bernoulli":
        z = make_grid([0, 1], 6)[:, None]
    else:
        z = make_grid(np.eye(3), 2).reshape(-1, 1, 6)
    return z, jax.nn.softmax((z * x).sum(-1), 0)


@pytest.mark.parametrize(
    ("family", "activation"),
    [
        *((family, None) for family in FAMILIES),
        pytest.param("normal", "cos", marks=pytest.mark.slow),
        pytest.param("normal", "square", marks=pytest.mark.slow),
    ],
)
def test_value_and_gradient_match_quadrature(family, activation):
    rng = np.random.default_rng(0)
    shapes = {"q": (2, 6), "u": (6, 6), "a": (6,), "w": (6, 3), "b": (3,)}
    params = {name: np.float32(rng.normal(0, 0.5, shape)) for name, shape in shapes.items()}

    def compute_closed_form(p):
        q, output = FAMILIES[family](p["q"]), (p["w"], p["b"])
        if activation is None:
            return closed_form.linear_squared_error(X, q, output).sum()
        return closed_form.hidden_squared_error(X, q, (p["u"], p["a"]), activation, output).sum()

    def compute_reference(p):
        # Three nodes per dimension are exact for polynomials up to degree 5.
        z, weights = compute_quadrature(family, p["q"], 7 if activation == "cos" else 3)
        h = z if activation is None else getattr(jnp, activation)(z @ p["u"] + p["a"])
        return (weights * jnp.square(X - h @ p["w"] - p["b"]).sum(-1)).sum()

    functions = compute_closed_form, compute_reference
    actual, expected = jax.jit(lambda p: [jax.value_and_grad(f)(p) for f in functions])(params)
    assert_trees_close(actual, expected, 1e-3)


@pytest.mark.parametrize(
    ("compute_error", "message"),
    [
        (lambda q: closed_form.hidden_squared_error(X, q, LAYER, "relu", LAYER), "cos or square"),
        (lambda q: closed_form.linear_squared_error(X[0], q, LAYER), r"x has shape \(3,\)"),
    ],
    ids=["activation", "shape"],
)
def test_invalid_argument_raises(compute_error, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(lambda: compute_error(mcvae.Normal(X, 1.0)))


def test_products_use_highest_precision():
    def compute_errors(x):
        q = mcvae.Normal(x, 1.0)
        linear = closed_form.linear_squared_error(x, q, LAYER)
        return linear + closed_form.hidden_squared_error(x, q, LAYER, "cos", LAYER)

    with jax.default_matmul_precision("bfloat16"):
        equations = iterate_equations(jax.make_jaxpr(compute_errors)(X).jaxpr)
    precisions = {eqn.params["precision"] for eqn in equations if "precision" in eqn.params}
    assert precisions == {(jax.lax.Precision.HIGHEST,) * 2}
