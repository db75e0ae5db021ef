"""A subclass of `VAE` is never sampled from the model of its parent."""

import dataclasses

import pytest
from helpers import ROOT

import mcvae
from experiments.report import table_fit
from mcvae.autoencoder.posterior import Posterior
from mcvae.runs import FinishedRun


class ShiftedPriorVAE(mcvae.models.VAE):
    def log_prior(self, params, x, z):
        return super().log_prior(params, x, z - 3)


@pytest.mark.filterwarnings("ignore::mcvae.RunWarning")
def test_overridden_prior_is_not_sampled_from_the_parent():
    run = mcvae.runs.open_run(ROOT / "tests/fixtures/format_1")
    fields = {
        f.name: getattr(run.objective.model, f.name) for f in dataclasses.fields(mcvae.models.VAE)
    }
    objective = dataclasses.replace(run.objective, model=ShiftedPriorVAE(**fields))
    with pytest.raises(mcvae.UsageError, match=r"ShiftedPriorVAE .* needs `simulate`"):
        Posterior(dataclasses.replace(run, objective=objective)).simulate(2, 0, 0)

    dataset = mcvae.data.load(ROOT / "tests/fixtures/format_1_data.csv")
    splits = dataset.examples()
    finished = FinishedRun(
        run.config, objective, run.state, dataset, *splits, [], {}, run.statistics
    )
    assert table_fit.build_sections(finished) == []
