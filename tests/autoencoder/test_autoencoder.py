"""`Autoencoder` on a table of mixed types."""

import csv
import pickle

import numpy as np
import pandas as pd
import pytest
from cli_helpers import read_summary, run_cli
from sklearn.base import clone
from sklearn.pipeline import make_pipeline

import mcvae

FEATURES = ["balance", "mass", "visits", "dose", "size", "smoker"]


def mask_cells(people):
    """Returns `people` with a fifth of its feature cells missing, and the mask of those."""
    incomplete = people.astype({"smoker": "boolean", "visits": "Int64", "size": "category"})
    missing_mask = np.random.default_rng(1).random((len(people), len(FEATURES))) < 0.2
    incomplete[FEATURES] = incomplete[FEATURES].mask(missing_mask)
    return incomplete, pd.DataFrame(missing_mask, people.index, FEATURES)


def test_column_kinds_are_inferred(people_model):
    kinds = ["id", "real", "positive", "count", "positive", "categorical", "binary", "date", "text"]
    assert list(people_model.column_types_.values()) == kinds


def test_impute_is_accurate_and_preserves_observed_cells(people_model, people):
    incomplete, missing_mask = mask_cells(people)
    imputed, (low, high) = people_model.impute(incomplete), people_model.impute_interval(incomplete)
    assert not imputed.isna().any(axis=None)
    for name in people:
        is_observed = ~missing_mask[name] if name in missing_mask else slice(None)
        assert list(imputed[name][is_observed]) == list(people[name][is_observed])
    for name in ("balance", "mass"):
        expected, is_missing = people[name], missing_mask[name]
        assert (imputed[name] - expected)[is_missing].std() < 0.5 * expected.std()
        assert 0.8 < ((low[name] <= expected) & (expected <= high[name]))[is_missing].mean() < 1
    assert (imputed["size"] == people["size"])[missing_mask["size"]].mean() > 0.75
    single_row = people[:1].assign(mass=None, size=None)
    assert [type(x) for x in people_model.impute(single_row.to_numpy())[0, [2, 5]]] == [float, str]
    first, second = people_model.impute(incomplete, 2)
    assert (first["mass"] != second["mass"]).equals(missing_mask["mass"])


def test_new_rows_may_have_reordered_columns_or_an_unseen_category(people_model, people):
    rows = people[:8]
    shuffled = rows[FEATURES[::-1]].rename(columns=str.upper)
    np.testing.assert_array_equal(people_model.transform(shuffled), people_model.transform(rows))
    with pytest.warns(mcvae.RunWarning, match="'huge' in row 1 of column 'size'"):
        assert (
            people_model.score_samples(rows.assign(size="huge")) < people_model.score_samples(rows)
        ).all()
    with pytest.raises(mcvae.UsageError, match="no columns are named 'mass'"):
        people_model.transform(rows.drop(columns="mass"))


def test_samples_respect_column_kinds(people_model, people):
    samples = people_model.sample(2000)
    assert list(samples) == FEATURES and samples["smoker"].dtype == bool
    assert set(samples["size"]) == set(people["size"])
    assert samples["mass"].min() > 0 and not (samples["visits"] % 1).any()
    assert (samples["dose"] == 0).mean() == pytest.approx((people["dose"] == 0).mean(), abs=0.1)
    assert samples["balance"].mean() == pytest.approx(people["balance"].mean(), abs=4)


def test_score_is_a_density_in_user_units(people_model):
    grid = 1_700_000_000 + np.linspace(-150, 150, 300)
    rows = pd.DataFrame({"balance": grid}).reindex(columns=FEATURES)
    # A missing number counts as a density of 1 / its standard deviation in the training split.
    columns = [
        c for c in people_model.run_.statistics.schema if c.name in ("mass", "visits", "dose")
    ]
    density = np.exp(people_model.score_samples(rows)) * np.prod(
        [c.scale * c.spread for c in columns]
    )
    assert np.trapezoid(density, grid) == pytest.approx(1, abs=0.03)


def test_score_is_independent_of_other_rows(people_model, people):
    scores = people_model.score_samples(people)
    np.testing.assert_allclose(people_model.score_samples(people[::-7]), scores[::-7], atol=1e-5)


def test_model_survives_saving_and_pickling_and_clone_is_unfitted(people_model, people, tmp_path):
    people_model.save(tmp_path / "run")
    with pytest.raises(FileExistsError):
        people_model.save(tmp_path / "run")
    embeddings = make_pipeline(people_model).transform(people[:8])
    for copy in (
        mcvae.Autoencoder.load(tmp_path / "run"),
        pickle.loads(pickle.dumps(people_model)),
    ):
        np.testing.assert_array_equal(copy.transform(people[:8]), embeddings)
    with pytest.raises(mcvae.UsageError, match="not fitted"):
        clone(people_model).transform(people)


@pytest.mark.slow
def test_apply_writes_tables_with_the_input_ids(people_model, people, tmp_path):
    people_model.save(tmp_path / "run")
    incomplete, missing_mask = mask_cells(people)
    incomplete[incomplete.columns[::-1]].to_csv(
        tmp_path / "new.csv", sep=";", decimal=",", index=False
    )
    flags = f"--checkpoint={tmp_path / 'run'}", f"--dataset={tmp_path / 'new.csv'}"
    flags += "--num_imputations=1", f"--workdir={tmp_path / 'out'}"
    assert run_cli("--experiment=apply", *flags) == 0
    tables = {path.stem: pd.read_csv(path) for path in tmp_path.glob("out/*.csv")}
    for name in ("latents", "scores", "imputed", "imputed_1"):
        assert list(tables[name]["PersonId"]) == list(people["PersonId"])
    np.testing.assert_allclose(
        tables["imputed"]["mass"], people_model.impute(incomplete)["mass"], rtol=0.15
    )
    assert len(tables["intervals"]) == missing_mask[FEATURES[:4]].sum(axis=None)
    assert read_summary(tmp_path / "out")["empty_cells"] == missing_mask.sum(axis=None)
    for path in tmp_path.glob("out/*.csv"):
        cells = [cell for row in csv.reader(path.read_text().splitlines()) for cell in row]
        assert not any(cell.startswith("=") for cell in cells)
    assert "'=small" in set(tables["samples"]["size"])


def test_fit_rejects_none():
    with pytest.raises(mcvae.UsageError, match=r"`data` must be a DataFrame, .* got None"):
        mcvae.Autoencoder().fit(None)
