"""`Autoencoder` follows scikit-learn's conventions."""

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

import mcvae

pytestmark = pytest.mark.filterwarnings("ignore::mcvae.RunWarning")

# The checks fit about 60 models, so each is as small as possible.
SETTINGS = {"steps": 2, "hidden": (), "latent_size": np.int64(2), "estimator": "pathwise"}
SETTINGS |= {"eval_particles": 0, "patience": None, "hide_cells": 0.0, "encoder": "mlp"}
# With fixed sizes, only the training loop is compiled again for another number of rows.
SETTINGS |= {"validation": 2, "batch_size": 2}
# Every other check passes.
INAPPLICABLE_CHECKS = {"check_array_api_input": "Autoencoder does not declare array API support"}


@pytest.mark.slow
@parametrize_with_checks(
    [mcvae.Autoencoder(**SETTINGS)], expected_failed_checks=lambda _: INAPPLICABLE_CHECKS
)
def test_estimator_passes_check(estimator, check):
    check(estimator)


def test_pipeline_has_feature_names_pandas_output_and_random_state():
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(20, 3)), columns=list("abc"))[::-1]
    model = mcvae.Autoencoder(random_state=3, **SETTINGS).set_output(transform="pandas")
    with pytest.raises(NotFittedError):
        model.transform(frame)
    embeddings = make_pipeline(model := clone(model)).fit_transform(frame)
    assert (
        list(embeddings) == list(model.get_feature_names_out()) == ["autoencoder0", "autoencoder1"]
    )
    assert embeddings.index.equals(frame.index)
    assert (model.n_features_in_, list(model.feature_names_in_)) == (3, ["a", "b", "c"])
    assert model.run_.config.seed == 3
