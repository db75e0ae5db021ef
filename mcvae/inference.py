"""Loads pickles of format 2, which name the class `mcvae.inference.autoencoder.Autoencoder`."""

import sys

from mcvae import autoencoder

sys.modules[f"{__name__}.autoencoder"] = autoencoder
