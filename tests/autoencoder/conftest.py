import numpy as np
import pandas as pd
import pytest

import mcvae


@pytest.fixture(scope="session")
def people():
    """A table of mixed types whose columns depend on one latent variable."""
    rng = np.random.default_rng(0)
    latent, noise = rng.normal(size=400), rng.normal(size=(3, 400))
    columns = {
        "PersonId": np.arange(400) * 7 + 1000,
        "balance": 1_700_000_000 + 20 * latent + 4 * noise[0],
        "mass": np.exp(0.5 * latent + 0.1 * noise[1]),
        "visits": rng.poisson(np.exp(1 + latent / 2)),
        "dose": np.maximum(latent + 0.3 * noise[2], 0),
        "size": np.array(["=small", "medium", "large"])[np.digitize(latent, (-0.5, 0.5))],
        "smoker": latent > 0.3,
        "seen": pd.date_range("2026-01-01", periods=400),
        "note": [f"row {index}" for index in range(400)],
    }
    return pd.DataFrame(columns, index=np.arange(400)[::-1])


@pytest.fixture(scope="session")
def people_model(people):
    return mcvae.Autoencoder(steps=400, hidden=16, latent_size=2, eval_particles=0).fit(people)
