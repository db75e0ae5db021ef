"""The read of `SVI.init`'s stack frame raises an error if NumPyro changes that method."""

import jax
import numpyro
import numpyro.distributions as dist
import pytest
from helpers import KEY
from numpyro.infer import SVI

import mcvae
from mcvae.numpyro import ELBO


def program():
    numpyro.sample("z", dist.Bernoulli(logits=numpyro.param("logit", 0.0)))


def create_svi(estimator):
    return SVI(program, program, numpyro.optim.Adam(0.1), ELBO(estimator))


def test_installed_svi_init_stores_the_state_and_controls():
    svi = create_svi(mcvae.relax)
    state = jax.eval_shape(svi.init, KEY)
    assert "mcvae$controls" in jax.eval_shape(svi.get_params, state)
    assert "mcvae$state" in jax.eval_shape(create_svi(mcvae.nvil).init, KEY).mutable_state


def test_changed_svi_init_raises_only_for_a_stateful_estimator(monkeypatch):
    monkeypatch.setattr(SVI, "init", lambda self, rng_key, *args, **kwargs: None)
    ELBO(mcvae.rloo)
    with pytest.raises(RuntimeError, match=r"does not use .*guide_trace.*multi_sample_guide"):
        ELBO(mcvae.nvil)


def test_svi_init_that_reads_the_loss_before_setting_its_locals_raises(monkeypatch):
    svi = create_svi(mcvae.nvil)
    monkeypatch.setattr(SVI, "init", lambda self: self.loss.multi_sample_guide)
    with pytest.raises(RuntimeError, match=r"has not yet set .*guide_trace"):
        svi.init()


def test_attribute_error_during_state_initialization_is_not_suppressed(monkeypatch):
    def raise_attribute_error(self, svi_locals):
        raise AttributeError("static_kwargs")

    monkeypatch.setattr(ELBO, "_add_state_sites", raise_attribute_error)
    with pytest.raises(RuntimeError, match="estimator's state: static_kwargs"):
        jax.eval_shape(create_svi(mcvae.nvil).init, KEY)
