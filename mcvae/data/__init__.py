"""Loads the bundled digits, tensorflow-datasets' images, and users' files."""

from mcvae.data.batches import Batch
from mcvae.data.dataset import Dataset, from_arrays
from mcvae.data.loading import load
from mcvae.data.statistics import DataStatistics

Description = DataStatistics  # A released alias.

__all__ = ["Batch", "DataStatistics", "Dataset", "from_arrays", "load"]
