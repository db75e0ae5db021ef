"""The reads of JAX's tracer attributes raise an error if JAX changes them."""

import jax
import numpy as np
import pytest

import mcvae
from mcvae.distributions import tracers


def test_installed_jax_has_the_expected_tracer_attributes():
    tracers.verify_tracers.cache_clear()
    tracers.verify_tracers()


@pytest.mark.parametrize("attribute", ["tangent", "val", "parent"])
def test_array_form_raises_if_a_tracer_attribute_is_missing(attribute, monkeypatch):
    def read_attribute(x, name, default):
        return default if name == attribute else getattr(x, name, default)

    monkeypatch.setattr(tracers, "getattr", read_attribute, raising=False)
    tracers.verify_tracers.cache_clear()
    with pytest.raises(RuntimeError, match=f"JAX {jax.__version__} lack"):
        jax.eval_shape(lambda x: mcvae.vimco_estimator(x, x, 0), np.zeros(2))
