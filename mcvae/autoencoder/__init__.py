"""Applies a trained model to new data in the user's units: embeds, imputes, scores and samples."""

from mcvae.autoencoder.autoencoder import Autoencoder

__all__ = ["Autoencoder"]
