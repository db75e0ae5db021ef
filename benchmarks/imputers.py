"""Peer imputers, each a function from a DataFrame with missing cells to its imputed columns."""

import functools

import numpy as np
import pandas as pd
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.impute import IterativeImputer, KNNImputer


def get_categorical_columns(frame):
    return [n for n in frame if frame[n].dtype.kind != "f" or frame[n].nunique() == 2]


def create_extra_trees(n_jobs=None):
    trees = ExtraTreesRegressor(
        100, min_samples_leaf=2, max_features=0.5, random_state=0, n_jobs=n_jobs
    )
    return IterativeImputer(trees, random_state=0)


def impute_with_sklearn(create_imputer, frame):
    """Imputes standardized numbers and one-hot classes, and takes the most probable class."""
    categorical = get_categorical_columns(frame)
    blocks = {
        name: pd.get_dummies(x, dtype=float).mask(x.isna(), axis=0)
        if name in categorical
        else x.to_frame()
        for name, x in frame.items()
    }
    encoded = pd.concat(blocks, axis=1)
    is_numeric = np.array([name not in categorical for name, _ in encoded.columns])
    shift, scale = encoded.mean() * is_numeric, encoded.std().where(is_numeric, 1).replace(0, 1)
    imputed = create_imputer().fit_transform(((encoded - shift) / scale).to_numpy())
    imputed = pd.DataFrame(imputed, columns=encoded.columns) * scale + shift
    return {
        name: imputed[name].idxmax(axis=1) if name in categorical else imputed[name].iloc[:, 0]
        for name in frame
    }


def impute_with_miceforest(frame):
    """Imputes without mean matching, which samples, so that it predicts as the other peers do."""
    import miceforest

    typed = frame.astype(dict.fromkeys(get_categorical_columns(frame), "category"))
    typed.columns = [f"c{index}" for index in range(frame.shape[1])]  # LightGBM restricts names.
    kernel = miceforest.ImputationKernel(typed, mean_match_candidates=0, random_state=0)
    kernel.mice(5)
    return kernel.complete_data().set_axis(frame.columns, axis=1).astype(frame.dtypes)


PEERS = {
    "Linear": functools.partial(impute_with_sklearn, lambda: IterativeImputer(random_state=0)),
    "k-NN": functools.partial(impute_with_sklearn, KNNImputer),
    "miceforest": impute_with_miceforest,
    "Extra trees": functools.partial(impute_with_sklearn, create_extra_trees),
}
