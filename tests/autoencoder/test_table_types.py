"""Imputed and generated rows keep the types, ranges and labels of the table."""

import json
import pickle
import warnings

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import mcvae
from mcvae.autoencoder.rows import read_rows
from mcvae.data.folds import hash_rows

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def orders():
    rng = np.random.default_rng(0)
    latent, noise = rng.normal(size=(2, 400))
    sizes = np.array(list("SML"))[np.digitize(latent, (-0.5, 0.5))]
    columns = {
        "month": rng.integers(1, 13, 400),
        "percent": np.float32(rng.uniform(0, 100, 400).round(1)),
        "target": pd.Categorical(np.where(latent + noise / 5 > 0.6, "yes", "no"), ["yes", "no"]),
        "offset": pd.array((2 * latent).round().clip(-5, 5), "Int64"),
        "price": np.exp(3 + latent / 2 + noise / 9).round(2),
        "code": pd.Categorical(rng.choice([10, 20, 50, 990], 400), [990, 50, 20, 10, 5]),
        "size": pd.Categorical(sizes, list("SML"), ordered=True),
        "band": pd.cut(latent, [-9, -1, 1, 9]),
        "mixed": pd.Categorical([1, "x"] * 200),
        "region": pd.array(rng.choice(["NA", "EU", "APAC"], 400), "string"),
        "is_new": pd.array(latent > 0, "boolean"),
        7: pd.arrays.SparseArray(noise),
        "note": [f"order {index}" for index in range(400)],
    }
    return pd.DataFrame(columns)


@pytest.fixture(scope="module")
def model(orders):
    with pytest.warns(mcvae.RunWarning, match=r"not modeled.*'target' \(label\), 'note' \(text\)"):
        return mcvae.Autoencoder(steps=400, hidden=16, latent_size=2, eval_particles=0).fit(orders)


def test_impute_keeps_observed_cells_dtypes_and_rows(model, orders):
    is_missing = np.random.default_rng(1).random(orders.shape) < 0.2
    is_missing[0], is_missing[:, [2, -1]] = True, False
    incomplete = orders.mask(is_missing).astype(orders.dtypes.drop("month"))
    for imputed in (model.impute(incomplete), *model.impute(incomplete, 1)):
        assert imputed.dtypes.equals(incomplete.dtypes) and not imputed.isna().any(axis=None)
        assert list(imputed["code"].cat.categories) == [990, 50, 20, 10, 5]
        assert (imputed.to_numpy(object) == orders.to_numpy(object))[~is_missing].all()
        assert imputed["month"].between(1, 12).all() and imputed["percent"].between(0, 100).all()
        assert (imputed["size"] == orders["size"])[is_missing[:, 6]].mean() > 0.6


def test_impute_keeps_the_types_of_files_and_arrow_tables(model, orders, tmp_path):
    incomplete = orders[:20].astype({"band": str, "mixed": str, 7: float}).rename(columns=str)
    incomplete.loc[::2, ["offset", "size", "is_new", "region"]] = None
    table = pa.Table.from_pandas(incomplete)
    imputed = model.impute(table)
    assert imputed.schema.types == table.schema.types
    assert not any(cells.null_count for cells in imputed.columns)
    incomplete.to_csv(tmp_path / "rows.csv", index=False)
    from_file = model.impute(tmp_path / "rows.csv")
    assert from_file["region"].to_pylist()[1::2] == list(orders["region"][1:20:2])
    assert from_file["offset"].equals(imputed["offset"])


def test_samples_keep_type_precision_and_range(model, orders):
    samples, expected = model.sample(2000), orders.drop(columns="note")
    expected[7] = expected[7].sparse.to_dense()
    assert samples.dtypes.equals(expected.dtypes) and not samples.isna().any(axis=None)
    for name in ("month", "percent", "offset", "price", 7):
        assert samples[name].between(expected[name].min(), expected[name].max()).all()
    assert samples["price"].equals(samples["price"].round(2))
    assert (samples["percent"] == expected["percent"].max()).mean() < 0.01
    assert set(samples["code"]) == {10, 20, 50, 990}


def test_samples_have_a_label_and_can_be_drawn_for_one(model, orders):
    samples, conditional = model.sample(2000), model.sample(500, label="yes")
    expected_fraction = (orders["target"] == "yes").mean()
    assert (samples["target"] == "yes").mean() == pytest.approx(expected_fraction, abs=0.07)
    assert list(conditional["target"]) == ["yes"] * 500
    expected_offset = orders["offset"][orders["target"] == "yes"].mean()
    for rows in (samples[samples["target"] == "yes"], conditional):
        assert rows["offset"].mean() == pytest.approx(expected_offset, abs=0.5)
    with pytest.raises(mcvae.UsageError, match="must be one of no, yes; got 'maybe'"):
        model.sample(1, label="maybe")


def test_impossible_cell_scores_below_every_training_row(model, orders):
    min_score = model.score_samples(orders).min()
    for overrides in ({"price": -1e6}, {"price": -0.01}, {"month": -3}, {"region": "Mars"}):
        with pytest.warns(mcvae.RunWarning, match="is impossible under the model"):
            assert model.score_samples(orders[:9].assign(**overrides)).max() < min_score - 50


def test_saved_model_holds_no_per_row_data(model, orders, tmp_path):
    model.save(tmp_path / "run")
    statistics = json.loads((tmp_path / "run/data.json").read_text())
    assert len(json.dumps(statistics | {"label_model": None})) < 20 * len(orders)
    pickled, hashes = pickle.dumps(model), hash_rows(read_rows(model.run_, orders).x)
    assert not any(str(value).encode() in pickled for value in hashes)
    assert b"order 17" not in pickled


def test_numbered_columns_are_matched_by_name_and_markers_are_reported(tmp_path):
    frame = pd.DataFrame(
        np.random.default_rng(0).normal(size=(50, 3)) * [1, 9, 81], columns=[1, 2, 3]
    )
    frame.mask(frame > 99).to_csv(path := tmp_path / "rows.csv", index=False, na_rep="NA")
    model = mcvae.Autoencoder(steps=1, hidden=(), cross_fit=False, header=True, eval_particles=0)
    with warnings.catch_warnings(record=True, action="always") as caught:
        model.fit(path)
    assert any("read as missing cells: 'NA'" in str(warning.message) for warning in caught)
    np.testing.assert_array_equal(model.transform(frame[[3, 1, 2]]), model.transform(frame))
    with pytest.raises(mcvae.UsageError, match="no columns are named '3'"):
        model.transform(frame.set_axis([0, 1, 2], axis=1))
    with pytest.raises(mcvae.UsageError, match=r"x.reshape\(1, -1\) for one row"):
        model.transform(frame.to_numpy()[0])
