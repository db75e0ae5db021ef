import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_trees_close
from jax.sharding import PartitionSpec

from mcvae.models.convolutional import _make_conv
from mcvae.models.product import multiply_matrices

RNG = np.random.default_rng(0)
X, W = (RNG.normal(size=shape).astype("f") / 2 for shape in ((2, 3, 5), (2, 5, 4)))


def make_loss(multiply):
    return lambda x, w: jnp.sin(multiply(x, w)).sum()


def differentiate_vmap(f):
    return jax.grad(lambda x, w: jax.vmap(f, (1, None))(x, w).sum(), (0, 1))(X, W[0])


def differentiate_in_shard_map(f):
    def compute_gradient(x, w):
        return jax.grad(lambda w: jax.lax.psum(f(x, w), "rows"))(w)

    specs = {"in_specs": (PartitionSpec("rows"), PartitionSpec()), "out_specs": PartitionSpec()}
    mesh = jax.sharding.Mesh(jax.devices()[:1], "rows")
    return jax.shard_map(compute_gradient, mesh=mesh, **specs)(X[0], W[0])


TRANSFORMS = {
    "vmap inside grad": differentiate_vmap,
    "vmap outside grad": lambda f: jax.vmap(jax.value_and_grad(f, (0, 1)))(X, W),
    "per-example gradients": lambda f: jax.vmap(jax.grad(f, (0, 1)), (0, None))(X, W[0]),
    "forward over reverse": lambda f: jax.hessian(f, (0, 1))(X[0], W[0]),
    "reverse over reverse": lambda f: jax.jacrev(jax.grad(f, (0, 1)), (0, 1))(X[0], W[0]),
    "shard_map": differentiate_in_shard_map,
}


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_product_matches_matmul_under_transformations(transform):
    def transform_products():
        rounded = make_loss(lambda x, w: multiply_matrices(x, w, jnp.bfloat16))
        return (
            transform(make_loss(jnp.matmul)),
            transform(make_loss(multiply_matrices)),
            transform(rounded),
        )

    expected, exact, rounded = jax.jit(transform_products)()
    assert_trees_close(exact, expected, 1e-5)
    assert_trees_close(rounded, expected, 0.03)


def test_inputs_are_rounded_and_sums_are_not():
    left, right = jnp.array([[1 + 2**-10, 2**-12]]), jnp.ones((2, 1))
    assert multiply_matrices(left, right, jnp.bfloat16) == 1 + 2**-12


@pytest.mark.parametrize(("size", "stride"), [(4, 2), (3, 1)])
def test_patch_convolution_matches_flax(size, stride):
    images, conv = RNG.normal(size=(2, 7, 6, 3)).astype("f"), _make_conv(5, size, stride, None)

    @jax.jit
    def convolve_both(images):
        outputs, params = conv.init_with_output(jax.random.key(0), images)
        return outputs, nn.Conv(5, (size, size), stride).apply(params, images)

    assert_trees_close(*convolve_both(images))


def test_matmul_precision_set_inside_jit_is_applied():
    def compute_loss(left, right):
        with jax.default_matmul_precision("highest"):
            return jnp.sin(multiply_matrices(left, right)).sum()

    ones = np.ones((4, 4), np.float32)
    lines = jax.jit(jax.grad(compute_loss, (0, 1))).lower(ones, ones).as_text().splitlines()
    products = [line for line in lines if "dot_general" in line]
    assert products and all("HIGHEST" in line for line in products)
