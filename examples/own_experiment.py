"""A custom experiment with a new flag, data set and metric: a VAE of dimmed digits.

python launch.py --experiment=examples.own_experiment:EXPERIMENT --sweep=brightness=0.25,1
"""

import dataclasses
import tempfile

import numpy as np

import mcvae
from mcvae import runs


@runs.with_defaults(likelihood="bernoulli", hidden=(64,), latent_size=(8,), steps=400)
class Config(runs.TrainConfig):
    brightness: float = runs.setting(0.5, "The factor that scales pixel intensities.", above=0)

    def load_data(self):
        digits = super().load_data()
        train, test = (np.uint8(x * self.brightness) for x in (digits.train, digits.test))
        return dataclasses.replace(digits, train=train, test=test)


def build_report(run, base_report):
    scale = mcvae.average(run.model.posterior(run.params, run.held_out).scale.mean(-1))
    text = f"At a brightness of {run.config.brightness}, q's mean scale is {mcvae.figure(scale)}."
    sections = [runs.Section("scale", "Posterior scale", text), *base_report.sections]
    return dataclasses.replace(base_report, sections=sections, summary={"posterior_scale": scale})


EXPERIMENT = runs.Training("Train a VAE on dimmed digits.", Config, build_report)

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        runs.train(Config(brightness=0.25), directory)
        print(saved := runs.open_run(directory))
    assert saved.config == Config(brightness=0.25)
