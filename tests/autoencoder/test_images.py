"""`Autoencoder` on images."""

import numpy as np
import pytest
from PIL import Image

import mcvae

pytestmark = pytest.mark.slow


def write_images(directory, images):
    directory.mkdir()
    for index, image in enumerate(images):
        Image.fromarray(image).save(directory / f"{index}.png")
    return directory


def test_new_images_are_on_the_training_scale_or_rejected(tmp_path):
    images = np.linspace(0, 4096, 6 * 8 * 8, endpoint=False).reshape(6, 8, 8).astype("u2")
    model = mcvae.Autoencoder(hidden=(), latent_size=1, steps=1, cross_fit=False, eval_particles=0)
    model.fit(write_images(tmp_path / "all", images))
    darkest = write_images(tmp_path / "darkest", images[:1])
    np.testing.assert_allclose(model.transform(darkest), model.transform(images)[:1], rtol=1e-5)
    with pytest.raises(mcvae.UsageError, match="the images have 8 bits"):
        model.transform(write_images(tmp_path / "bytes", (images >> 4).astype("u1")))
    with pytest.raises(mcvae.UsageError, match="the images have 8 bits"):
        model.transform({"x": tmp_path / "bytes", "label": np.zeros(6)})


@pytest.mark.filterwarnings("ignore::mcvae.RunWarning")
def test_training_images_score_no_higher_than_new_images():
    first, second = np.split(mcvae.data.load().train[:160, 2::2, 2::2], 2)
    settings = {"steps": 600, "hidden": 64, "learning_rate": 5e-3, "patience": None}

    def compute_auc(train_images, new_images, **overrides):
        """Returns the probability that a training image scores higher than a new one."""
        model = mcvae.Autoencoder(**settings, eval_particles=0, **overrides).fit(train_images)
        scores = [model.score_samples(x, num_particles=50) for x in (train_images, new_images)]
        return np.mean(scores[0][:, None] > scores[1])

    # The halves differ by chance, so each is the training set once.
    assert abs(compute_auc(first, second) + compute_auc(second, first) - 1) < 0.15
    with pytest.warns(match="trained on some of these rows"):
        assert compute_auc(first, second, cross_fit=False) > 0.9
