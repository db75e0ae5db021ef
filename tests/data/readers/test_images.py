"""Reading directories of images."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image

import mcvae
from mcvae.data.readers.images import match_bit_depth, read_images

RAMP = np.linspace(0, 1, 6 * 8 * 8, endpoint=False).reshape(6, 8, 8)


def write_images(directory, images, suffix="tif", **options):
    directory.mkdir(exist_ok=True)
    for index, image in enumerate(images):
        Image.fromarray(image).save(directory / f"{index}.{suffix}", **options)
    return directory


def write_tiff(path, image):
    """Writes the sample formats that Pillow cannot."""
    sample_format = {"u": 1, "i": 2}[image.dtype.kind]
    tags = {256: 8, 257: 8, 258: 8 * image.itemsize, 262: 1, 273: 8, 279: image.nbytes}
    entries = [
        struct.pack("<HHII", tag, 4, 1, x) for tag, x in (tags | {339: sample_format}).items()
    ]
    header = b"II*\0" + struct.pack("<I", 8 + image.nbytes)
    path.write_bytes(b"".join([header, image.tobytes(), b"\7\0", *entries, bytes(4)]))


def write_color_png(path, value):
    """Writes one 16-bit RGB pixel."""
    chunks = [
        b"IHDR" + struct.pack(">IIBBBBB", 1, 1, 16, 2, 0, 0, 0),
        b"IDAT" + zlib.compress(struct.pack(">B3H", 0, value, value, value)),
        b"IEND",
    ]
    framed = (struct.pack(">I", len(x) - 4) + x + struct.pack(">I", zlib.crc32(x)) for x in chunks)
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))


@pytest.mark.parametrize(
    ("images", "suffix"),
    [
        (RAMP.astype("f4"), "tif"),
        ((RAMP * 10**6 - 1000).astype("i4"), "tif"),
        ((RAMP * 4096).astype("u2"), "png"),
        ((RAMP * 65536).astype("u2"), "pgm"),
    ],
)
def test_high_bit_depth_images_keep_their_values(images, suffix, tmp_path):
    write_images(tmp_path, images, suffix)
    np.testing.assert_array_equal(read_images(tmp_path).examples[0][..., 0], images)
    (resized,) = read_images(tmp_path, (16, 16, 3)).examples
    assert (resized.min(), resized.max()) == (images.min(), images.max())
    assert resized.mean() == pytest.approx(images.mean(), rel=1e-3)


@pytest.mark.parametrize("dtype", ["i1", "i2", "u4"])
def test_tiff_integers_do_not_overflow(dtype, tmp_path):
    image = np.linspace(np.iinfo(dtype).min, np.iinfo(dtype).max, 64).astype(dtype).reshape(8, 8)
    write_tiff(tmp_path / "0.tif", image)
    np.testing.assert_array_equal(read_images(tmp_path).examples[0][0, ..., 0], image)


def test_images_that_would_lose_data_are_rejected(tmp_path):
    write_color_png(tmp_path / "color.png", 65535)
    assert read_images(tmp_path).examples[0].max() == 255
    write_color_png(tmp_path / "color.png", 4095)
    with pytest.raises(mcvae.UsageError, match=r"16-bit images .* reach only 15"):
        read_images(tmp_path)
    write_images(tmp_path, RAMP.astype("f4"))
    with pytest.raises(mcvae.UsageError, match=r"0\.tif is float32, color\.png is uint8"):
        read_images(tmp_path)
    page = Image.new("L", (8, 8))
    page.save(tmp_path / "pages.tif", append_images=[page])
    with pytest.raises(mcvae.UsageError, match=r"pages\.tif has several pages"):
        read_images(tmp_path)


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
def test_size_is_read_after_exif_rotation(suffix, tmp_path):
    exif, stored = Image.Exif(), np.zeros((1, 16, 32), np.uint8)
    exif[0x0112], stored[..., :16] = 6, 255
    write_images(tmp_path, stored, suffix, exif=exif)
    (images,) = read_images(tmp_path).examples
    np.testing.assert_array_equal(images[0, ..., 0] > 127, np.rot90(stored[0], -1) > 127)


def test_match_bit_depth_converts_to_uint8_or_raises():
    images = (RAMP * 4096).astype("u2")
    statistics = mcvae.data.from_arrays((RAMP * 256).astype("u1")).describe()
    np.testing.assert_array_equal(match_bit_depth(images * 16, statistics, False), images >> 4)
    for invalid_images, message in (images, "reach only 15"), (RAMP, "trained on uint8"):
        with pytest.raises(mcvae.UsageError, match=message):
            match_bit_depth(invalid_images, statistics, False)
