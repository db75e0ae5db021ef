"""Compiled gradients at sizes that reach XLA's fusions, and the refusal of faulty jaxlibs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, ROOT
from packaging.requirements import Requirement

import mcvae
from mcvae._core import jaxlib_check
from mcvae.training.devices import Devices

# Examples, latents, units and draws.
SIZES = [(32, 20, 64, 64), (4, 16, 256, 4096), (128, 200, 512, 4)]
ENTRY_POINTS = {
    "estimator": lambda: mcvae.pathwise(KEY, jnp.sum, mcvae.Normal(np.zeros(2), 1.0)),
    "integrate": lambda: mcvae.integrate(KEY, jnp.sin, 0.0, 1.0, 8),
    "hit_or_miss": lambda: mcvae.hit_or_miss(KEY, jnp.sin, 0.0, 1.0, 1.0, 8),
    "ais": lambda: mcvae.ais(KEY, jnp.sum, mcvae.Normal(np.zeros(2), 1.0)),
    "trainer": Devices,
}


def build_gradient(name, size, constant):
    examples, latents, units, draws = size
    weights = jnp.ones((latents, units)) / latents
    if not constant:
        weights = jax.random.normal(KEY, weights.shape) / latents**0.5

    def value(x):
        q = mcvae.Normal(x, 1.0) if name in ("pathwise", "iwae") else mcvae.Bernoulli(x)
        return mcvae.ESTIMATORS[name](KEY, lambda z: jnp.tanh(z @ weights).sum(-1), q, draws).value

    return jax.grad(lambda x: value(x).sum()), jnp.zeros((examples, latents))


@pytest.mark.slow
@pytest.mark.parametrize("constant", [True, False])
@pytest.mark.parametrize("size", SIZES, ids=str)
@pytest.mark.parametrize("name", ["pathwise", "iwae", "rloo", "reinmax"])
def test_jit_agrees_with_eager(name, size, constant):
    gradient, x = build_gradient(name, size, constant)
    eager = gradient(x)
    compiled = (
        jax.jit(gradient)
        .lower(x)
        .compile({"xla_backend_optimization_level": 3, "xla_llvm_disable_expensive_passes": False})
    )
    assert np.abs(compiled(x) - eager).max() < 2e-3 * np.abs(eager).max()


@pytest.mark.parametrize("version", ["0.11.2", "0.12.0.1"])
@pytest.mark.parametrize("name", ENTRY_POINTS)
def test_faulty_jaxlib_is_refused_on_cpu(name, version, monkeypatch):
    monkeypatch.setattr("jaxlib.version.__version__", version)
    with jax.default_device(jax.devices("cpu")[0]), pytest.raises(mcvae.UsageError, match=version):
        ENTRY_POINTS[name]()


def test_faulty_jaxlib_is_accepted_on_gpu(monkeypatch):
    monkeypatch.setattr("jaxlib.version.__version__", "0.11.2")
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert jaxlib_check.check_jaxlib() is None


def test_requirements_exclude_faulty_releases():
    lines = (ROOT / "requirements.txt").read_text().splitlines()
    requirements = [Requirement(line) for line in lines if line.startswith("jax")]
    assert {requirement.name for requirement in requirements} == {"jax", "jaxlib"}
    versions = [*jaxlib_check.FAULTY_RELEASES, "0.12.2"]
    for requirement in requirements:
        assert list(requirement.specifier.filter(versions)) == ["0.12.2"]
