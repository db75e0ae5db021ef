"""The version of mcvae."""

__version__ = "0.2.0"
