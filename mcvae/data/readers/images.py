"""Reads a directory of images, with its subdirectories as labels."""

import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps, TiffImagePlugin

from mcvae._core.errors import UsageError
from mcvae.data.arrays import check_size
from mcvae.data.readers.array_files import Splits
from mcvae.data.statistics import DataStatistics

SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".pgm", ".ppm")

_MAX_SIDE = 64
_MIN_LEVELS = 64  # 14 bits stored in 16 give the high bytes 0 to 63.
_16_BITS = re.compile(r";16[BLN]")  # In a raw mode of Pillow's.


def list_image_files(directory: Path) -> list[Path]:
    """Returns the sorted relative paths of the images under `directory` that are not hidden."""
    paths = (path.relative_to(directory) for path in directory.rglob("*"))
    paths = (path for path in paths if not any(part.startswith(".") for part in path.parts))
    return sorted(path for path in paths if path.suffix.lower() in SUFFIXES)


def read_images(directory: Path, shape: Sequence[int] = ()) -> Splits:
    """Returns the images, with the names of their subdirectories as labels.

    Args:
        directory: Grayscale images in it that are signed or exceed 8 bits keep values and dtype.
        shape: (height, width) or (height, width, channels). By default the median size, reduced to
            at most 64 a side, and one channel if all images are grayscale.
    """
    if not (names := list_image_files(directory)):
        raise UsageError(f"{directory} holds no images; they must end in {', '.join(SUFFIXES)}")
    path, name_by_dtype = directory, dict[str, Path]()
    try:
        sizes, is_gray, truncated_indices = [], True, []
        for index, name in enumerate(names):
            with Image.open(path := directory / name) as image:
                # The further frames of a camera's JPEG, which Pillow calls MPO, are previews.
                if getattr(image, "is_animated", False) and image.format != "MPO":
                    raise UsageError(f"{path} has several pages or frames; save each as a file")
                dtype = _get_dtype(image)
                name_by_dtype.setdefault(dtype.name, name)
                # Pillow keeps only the high byte of 16-bit color.
                if dtype == np.uint8 and any(_16_BITS.search(str(t.args)) for t in image.tile):
                    truncated_indices.append(index)
                is_gray &= Image.getmodebase(image.mode) == "L"
                sizes.append(_get_upright_size(image))
        if len(name_by_dtype) > 1:
            examples = ", ".join(f"{name} is {dtype}" for dtype, name in name_by_dtype.items())
            raise UsageError(f"{directory} mixes pixel types ({examples}); convert them to one")
        median_size = np.median(sizes, 0)
        default_size = (
            np.ceil(median_size * min(1, _MAX_SIDE / median_size.max())).astype(int).tolist()
        )
        height, width, channels = (*(shape or default_size), 1 if is_gray else 3)[:3]
        if channels not in (1, 3):
            raise UsageError(f"`image_shape` must have 1 or 3 channels, got {channels}")
        check_size(directory, math.prod((len(names), height, width, channels, dtype.itemsize)))
        images = np.empty((len(names), height, width, channels), dtype)
        for index, name in enumerate(names):
            images[index] = _read_pixels(path := directory / name, height, width, channels)
    except (OSError, Image.DecompressionBombError) as error:
        raise UsageError(f"cannot read {path}: {error}") from error
    if truncated_indices:
        _check_high_bytes(directory, max(images[index].max() for index in truncated_indices))
    labels = np.array([name.parent.name for name in names])
    return Splits([images], [labels] if any(labels) else [])


def match_bit_depth(images: np.ndarray, statistics: DataStatistics, as_counts: bool) -> np.ndarray:
    """Returns `images` on the training data's scale: uint8 if that was uint8, or else float32.

    Args:
        images: From `read_images`.
        statistics: The statistics of the training data.
        as_counts: Whether the model takes 8-bit pixels as numbers from 0 to 255.
    """
    if statistics.dtype != "uint8":
        if images.dtype == np.uint8 and not as_counts:
            raise UsageError(
                "the images have 8 bits, and the model was trained on other pixel types; pass "
                "an array in the units of its training data"
            )
        return images.astype(np.float32)
    if images.dtype == np.uint16:
        images = (images >> 8).astype(np.uint8)
        _check_high_bytes("the directory", images.max())
    if images.dtype != np.uint8:
        raise UsageError(f"the images are {images.dtype}, and the model was trained on uint8")
    if statistics.from_bits and images.max() > 1:
        raise UsageError(f"the images reach {images.max()}, and the model was trained on 0 and 1")
    return images


def _check_high_bytes(source: object, maximum: int) -> None:
    if maximum < _MIN_LEVELS:
        raise UsageError(
            f"{source} has 16-bit images whose high bytes, which alone would be used, reach only "
            f"{maximum}; rescale them to the full range, or pass an array"
        )


def _get_dtype(image: Image.Image) -> np.dtype:
    """Returns the type of the stored values. Pillow's modes lose a TIFF's signedness."""
    tags: Any = image.tag_v2 if isinstance(image, TiffImagePlugin.TiffImageFile) else {}
    is_signed = tags.get(ExifTags.Base.SampleFormat, (1,))[0] == 2
    if image.mode == "F":
        return np.dtype(np.float32)
    if image.mode == "I" and tags:
        return np.dtype(np.int32 if is_signed else np.uint32)
    if image.mode.startswith("I"):
        return np.dtype(np.uint16)
    return np.dtype(np.int8 if is_signed else np.uint8)


def _get_upright_size(image: Image.Image) -> tuple[int, int]:
    """Returns (height, width) after any EXIF rotation, which a TIFF's size already includes."""
    is_rotated = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
    return image.size if is_rotated and image.format != "TIFF" else image.size[::-1]


def _read_pixels(path: Path, height: int, width: int, channels: int) -> np.ndarray:
    with Image.open(path) as file:
        dtype, image = _get_dtype(file), ImageOps.exif_transpose(file)
    if dtype != np.uint8:
        values = np.asarray(image).astype(dtype)
        if values.shape != (height, width):  # Bilinear weights never leave the data's range.
            image = Image.fromarray(values.astype(np.float32))
            values = np.asarray(image.resize((width, height), Image.Resampling.BILINEAR), float)
            if dtype.kind != "f":
                values = values.round().clip(max=np.iinfo(dtype).max)
        return values[..., None]
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("L" if channels == 1 else "RGB").resize((width, height))
    return np.asarray(image).reshape(height, width, channels)
