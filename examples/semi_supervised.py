"""The semi-supervised model M2 of Kingma, Rezende, Mohamed and Welling (2014).

The label is a latent variable, and local_expectation sums over its classes exactly. For a labeled
example, q assigns probability 1 to the label.

python launch.py --experiment=vae --model=examples.semi_supervised:M2 --labeled=500 \
    --objective=examples.semi_supervised:with_classifier --estimator=local_expectation \
    --num_samples=1
"""

import dataclasses
import math
import tempfile

import jax
import jax.numpy as jnp

import mcvae
from mcvae.models import MLP


class M2:
    uses_labels = True  # A batch is then {"x": examples, "label": class indices, or -1}.

    def __init__(self, statistics, width=128, latents=16):
        self.mean, self.class_count = statistics.mean.ravel(), len(statistics.classes)
        sizes = {
            "encoder_label": (self.mean.size, self.class_count),
            "encoder_style": (self.mean.size + self.class_count, 2 * latents),
            "decoder": (self.class_count + latents, self.mean.size),
        }
        self.networks = {name: (n, MLP((width,), outputs)) for name, (n, outputs) in sizes.items()}

    def apply(self, params, name, *inputs):
        return self.networks[name][1].apply(params[name], inputs)

    def init(self, key):
        return {
            name: network.init(jax.random.fold_in(key, index), jnp.zeros((1, inputs)))
            for index, (name, (inputs, network)) in enumerate(self.networks.items())
        }

    def observe(self, key, batch):
        intensities = batch["x"].reshape(len(batch["x"]), -1) / 255
        return {"x": jax.random.bernoulli(key, intensities).astype(float), "label": batch["label"]}

    def classify(self, params, x):
        return self.apply(params, "encoder_label", x["x"] - self.mean)

    def posterior(self, params, x, key=None):
        def get_style_posterior(label):
            outputs = self.apply(params, "encoder_style", x["x"] - self.mean, label)
            loc, raw_scale = jnp.split(outputs, 2, -1)
            return mcvae.Normal(loc, jax.nn.softplus(raw_scale))

        labels = x["label"][:, None]
        is_allowed = (labels < 0) | (labels == jnp.arange(self.class_count))
        logits = jnp.where(is_allowed, self.classify(params, x), -jnp.inf)
        return mcvae.Chain(mcvae.Categorical(logits[:, None]), get_style_posterior)

    def log_prior(self, params, x, z):
        return jax.scipy.stats.norm.logpdf(z[1]).sum(-1) - math.log(self.class_count)

    def log_likelihood(self, params, x, z, key=None):
        return mcvae.Bernoulli(self.apply(params, "decoder", *z)).log_prob(x["x"])

    def metrics(self, params, x):
        return {"accuracy": self.classify(params, x).argmax(-1) == x["label"]}


def with_classifier(elbo, variables, key, x, step, alpha=50):
    """Adds alpha log q(label | x) for the examples that have a label."""
    estimate = elbo(variables, key, x, step)
    log_q = jax.nn.log_softmax(elbo.model.classify(variables.params, x))
    log_q_label = (jax.nn.one_hot(x["label"], log_q.shape[-1]) * log_q).sum(-1)
    value = estimate.value + alpha * log_q_label
    return dataclasses.replace(estimate, value=value), {"log_q_label": log_q_label}


if __name__ == "__main__":
    config = mcvae.runs.TrainConfig(
        model=M2,
        model_options={"width": 32},
        custom_objective=with_classifier,
        estimator="local_expectation",
        labeled=500,
        batch_size=32,
        steps=400,
    )
    with tempfile.TemporaryDirectory() as directory:
        accuracy = mcvae.runs.train(config, directory)["test_accuracy"]
    print(f"Test accuracy with 500 labels: {mcvae.figure(accuracy)}")
    assert accuracy["value"] > 0.6
