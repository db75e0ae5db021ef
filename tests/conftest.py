import gc

import jax
import numpy as np
import pytest

import mcvae


def pytest_runtest_setup(item):
    jax.config.update("jax_disable_most_optimizations", not item.get_closest_marker("optimized"))


@pytest.fixture(scope="module", autouse=True)
def freeze_surviving_objects():
    """Keeps later garbage collections from traversing JAX's caches, which takes seconds."""
    yield
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def isolate_user_directories(tmp_path_factory):
    """Keeps the tests out of the user's cache and data directories."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("TFDS_DATA_DIR", str(tmp_path_factory.mktemp("datasets")))
        yield


@pytest.fixture(scope="session")
def digits(tmp_path_factory):
    """The path of 240 training and 50 test digits, shrunk to 7x7, with their labels."""
    full, path = mcvae.data.load(), tmp_path_factory.mktemp("data") / "digits.npz"
    labels = {"train_labels": full.train_labels[:240], "test_labels": full.test_labels[:50]}
    np.savez(path, train=full.train[:240, 2::4, 2::4], test=full.test[:50, 2::4, 2::4], **labels)
    return str(path)
