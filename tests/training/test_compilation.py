"""Two functions share an executable only if it computes both correctly."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mcvae.training.devices import Devices

X = np.arange(2000, dtype=np.float32)


def multiply_in_callback(x, factors):
    return jax.pure_callback(lambda x: x * factors, jax.ShapeDtypeStruct(x.shape, x.dtype), x)


@pytest.mark.parametrize(
    ("multiply", "is_shared"),
    [
        (lambda x, factors: x * factors, True),
        (lambda x, factors: x * jnp.asarray(factors), True),
        (lambda x, factors: x * factors.astype(np.int32), False),
        (lambda x, factors: jax.jit(lambda x: x * factors)(x), False),
        (multiply_in_callback, False),
    ],
)
def test_compiled_function_uses_its_constants(multiply, is_shared):
    executables = []
    for factors in (X, np.where(X == 1000, 0, X)):
        compiled = Devices().compile(lambda x, factors=factors: multiply(x, factors), X)
        np.testing.assert_array_equal(compiled(X), X * factors)
        executables.append(compiled.executable)
    assert (executables[0] is executables[1]) == is_shared


def test_functions_that_ignore_different_arguments_are_distinct():
    for function, expected in ((lambda x, y: -x, -X), (lambda x, y: -y, -2 * X)):
        np.testing.assert_array_equal(Devices().jit(function)(X, 2 * X), expected)
    for unused in (X, X[:5]):
        np.testing.assert_array_equal(Devices().jit(lambda x, y: -x)(X, unused), -X)
