"""Reading data sets that tensorflow-datasets has prepared."""

import shutil
import subprocess
import sys

import pytest

from mcvae import data

PREPARE_SCRIPT = """
import io, sys
import numpy as np, PIL.Image, tensorflow_datasets as tfds

class Swatches(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")
    def _info(self):
        features = tfds.features.FeaturesDict({"image": tfds.features.Image(shape=(4, 4, 3))})
        return tfds.core.DatasetInfo(builder=self, features=features)
    def _split_generators(self, manager):
        examples = self._generate_examples
        return {"train": examples(range(9)), "test": examples(range(9, 12))}
    def _generate_examples(self, shades):
        for shade in shades:
            png = io.BytesIO()
            PIL.Image.fromarray(np.full((4, 4, 3), 10 * shade, np.uint8)).save(png, "png")
            yield shade, {"image": png.getvalue()}

tfds.core.utils.gcs_utils._is_gcs_disabled = True
builder = Swatches(data_dir=sys.argv[1], file_format="array_record")
builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False))
"""


@pytest.fixture(scope="module")
def prepared_directory(tmp_path_factory):
    """The directory of version 1.0.0 of the data set swatches. Tests change only copies of it."""
    directory = tmp_path_factory.mktemp("prepared")
    (directory / "prepare.py").write_text(PREPARE_SCRIPT)
    subprocess.run([sys.executable, directory / "prepare.py", directory], check=True)
    return directory / "swatches/1.0.0"


def test_prepared_dataset_loads_by_name_without_tensorflow(prepared_directory, tmp_path):
    shutil.copytree(prepared_directory, tmp_path / "swatches/1.0.0")
    for _ in ("decoded", "cached"):
        dataset = data.load("swatches", tmp_path)
        assert sorted(dataset.train[:, 0, 0, 0]) == list(range(0, 90, 10))
        assert sorted(dataset.test[:, 0, 0, 0]) == [90, 100, 110]
    assert "tensorflow" not in sys.modules


def test_tfrecord_files_are_read_and_checked_for_truncation(prepared_directory, tmp_path):
    from array_record.python.array_record_data_source import ArrayRecordDataSource
    from tensorboardX.record_writer import RecordWriter

    directory = shutil.copytree(prepared_directory, tmp_path / "mnist/3.0.1")
    for path in directory.glob("*.array_record-*"):
        writer = RecordWriter(str(path).replace(".array_record-", ".tfrecord-"))
        for record in ArrayRecordDataSource(str(path)):
            writer.write(record)
        writer.close()
        path.unlink()
    info = directory / "dataset_info.json"
    info.write_text(info.read_text().replace("array_record", "tfrecord"))
    assert sorted(data.load("mnist", tmp_path).train[:, 0, 0, 0]) == list(range(0, 90, 10))

    (directory / "mcvae_images.npz").unlink()
    shard = next(directory.glob("*-train.tfrecord-*"))
    shard.write_bytes(shard.read_bytes()[:-9])
    with pytest.raises(ValueError, match="8 of its 9 examples"):
        data.load("mnist", tmp_path)
