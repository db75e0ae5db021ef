"""PyTorch and Pyro, both with fused Adam and validation off."""

import jax
import pyro
import pyro.distributions as dist
import torch
from pyro import infer
from torch import nn
from torch.nn import functional

from benchmarks.workloads import Trainer

pyro.enable_validation(False)
ACTIVATIONS = {"relu": nn.ReLU(), "tanh": nn.Tanh(), "leaky_relu": nn.LeakyReLU(0.3)}
DEVICE = "cuda" if jax.default_backend() == "gpu" else "cpu"


def create_network(params, activation):
    layers = []
    for _, weights in sorted(params.items()):
        layer = nn.Linear(*weights["kernel"].shape)
        layer.load_state_dict(
            {"weight": torch.tensor(weights["kernel"].T), "bias": torch.tensor(weights["bias"])}
        )
        layers += [layer, ACTIVATIONS[activation]]
    return nn.Sequential(*layers[:-1])


class PyTorch(Trainer):
    def __init__(self, workload):
        super().__init__(workload)
        config = workload.config
        torch.manual_seed(config.seed)
        self.nets = nn.ModuleDict(
            {
                name: create_network(workload.params[name], config.activation)
                for name in ("encoder", "decoder")
            }
        )
        self.nets.prior = nn.Parameter(torch.zeros(config.latent_size))
        self.nets.to(DEVICE)
        self.data = torch.tensor(workload.pixels, device=DEVICE)
        self.mean = torch.tensor(workload.mean, device=DEVICE)
        self.optimizer = torch.optim.Adam(self.nets.parameters(), config.learning_rate, fused=True)
        self.sample_count = config.num_particles or config.num_samples or 1

    def train(self, batches):
        for indices in torch.tensor(batches, device=DEVICE):
            x = self.data[indices] / 255
            self.optimizer.zero_grad()
            loss = self.backward(x if self.config.likelihood == "mse" else torch.bernoulli(x))
            self.optimizer.step()
        return float(loss)

    def get_params(self):
        def get_layers(name):
            layers = self.nets[name][::2]
            linear = [[x.numpy(force=True) for x in layer.parameters()] for layer in layers]
            names = sorted(self.workload.params[name])
            return {n: {"kernel": w.T, "bias": b} for n, (w, b) in zip(names, linear, strict=True)}

        prior = self.nets.prior.numpy(force=True)
        networks = {name: get_layers(name) for name in self.nets}
        return self.workload.to_mcvae_params({"prior": prior} | networks)

    def backward(self, x):
        q, prior = self.posterior(x), self.prior()
        z = (q.sample if self.workload.is_discrete else q.rsample)((self.sample_count,))
        reconstruction = self.likelihood(z).log_prob(x)
        if self.workload.is_discrete:
            log_q = q.log_prob(z)
            elbo = reconstruction + prior.log_prob(z) - log_q.detach()
            objective = elbo + elbo.detach() * log_q
        elif self.config.num_particles:
            objective = (reconstruction + prior.log_prob(z) - q.log_prob(z)).logsumexp(0)
        else:
            objective = reconstruction - torch.distributions.kl_divergence(q, prior)
        loss = -objective.mean()
        loss.backward()
        return loss.detach()

    def prior(self):
        if self.workload.is_discrete:
            return dist.Bernoulli(logits=self.nets.prior).to_event(1)
        return dist.Normal(torch.zeros_like(self.nets.prior), 1).to_event(1)

    def posterior(self, x):
        outputs = self.nets["encoder"](x - self.mean)
        if self.workload.is_discrete:
            return dist.Bernoulli(logits=outputs).to_event(1)
        loc, raw_scale = outputs.chunk(2, -1)
        return dist.Normal(loc, functional.softplus(raw_scale) + 1e-6).to_event(1)

    def likelihood(self, z):
        outputs = self.nets["decoder"](z)
        if self.config.likelihood == "mse":
            return dist.Normal(outputs.sigmoid(), self.config.noise_scale).to_event(1)
        return dist.Bernoulli(logits=outputs).to_event(1)


class Pyro(PyTorch):
    """Pyro's losses with vectorized particles."""

    def __init__(self, workload):
        super().__init__(workload)
        pyro.clear_param_store()
        options = {
            "num_particles": self.sample_count,
            "vectorize_particles": True,
            "max_plate_nesting": 1,
        }
        if workload.config.num_particles:
            self.loss = infer.RenyiELBO(0, **options)
        else:
            elbo = infer.TraceGraph_ELBO if workload.is_discrete else infer.TraceMeanField_ELBO
            self.loss = elbo(**options)

    def backward(self, x):
        return self.loss.loss_and_grads(self.model, self.guide, x)

    def model(self, x):
        pyro.module("nets", self.nets)
        with pyro.plate("batch", len(x)):
            pyro.sample("x", self.likelihood(pyro.sample("z", self.prior())), obs=x)

    def guide(self, x):
        with pyro.plate("batch", len(x)):
            pyro.sample("z", self.posterior(x))
