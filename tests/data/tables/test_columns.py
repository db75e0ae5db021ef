"""Constraints that a `Column` applies to samples."""

import numpy as np

from mcvae.data.tables.columns import Column


def test_samples_are_reflected_into_the_bounds():
    month = Column("", "count", bounds=(1, 12), decimals=0)
    assert month.constrain_samples(np.array([0.0, 6, 13, 14, 99])).tolist() == [1, 6, 12, 11, 12]
