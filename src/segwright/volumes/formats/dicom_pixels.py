"""Decoding a DICOM file's frames: rescaled frame by frame, with high values bright and colours as RGB.

This module is also a pydicom decoder plug-in. pydicom's JPEG decoders need further packages, one under the GPL.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from pydicom import uid
from pydicom.dataset import Dataset
from pydicom.pixels.decoders.base import Decoder, DecodeRunner, get_decoder
from pydicom.pixels.processing import apply_color_lut, apply_modality_lut
from pydicom.pixels.utils import as_pixel_options

from segwright.errors import InputError
from segwright.volumes.box import Array
from segwright.volumes.formats.dicom_tags import FrameTags, count_frames, get_numbers, read_dataset

_RESCALE_MACRO = "PixelValueTransformationSequence"
_JPEG = (uid.JPEGExtended12Bit, uid.JPEGLossless, uid.JPEGLosslessSV1)
_SYNTAXES = (*_JPEG, *uid.JPEGLSTransferSyntaxes, *uid.JPEG2000TransferSyntaxes)
DECODER_DEPENDENCIES = dict.fromkeys(_SYNTAXES, ("imagecodecs",))


def choose_dtype(tags: FrameTags) -> np.dtype[Any]:
    """Return the smallest dtype that can represent every value that the frame's header allows."""
    dataset = tags.dataset
    if has_palette(dataset):
        return np.dtype(np.uint8)
    if "BitsStored" not in dataset and "PixelRepresentation" not in dataset:  # floating-point pixel data
        return np.dtype(np.float32)
    if _modality_table(tags):
        return np.dtype(np.uint16)
    slope, intercept = _slope_and_intercept(tags)
    if not (slope.is_integer() and intercept.is_integer()):
        return np.dtype(np.float32)
    ends = [int(slope) * end + int(intercept) for end in _stored_range(dataset)]
    for name in ("uint8", "int8", "uint16", "int16", "uint32", "int32"):
        if np.iinfo(name).min <= min(ends) and max(ends) <= np.iinfo(name).max:
            return np.dtype(name)
    return np.dtype(np.float32)


def decode_frames(path: Path) -> Iterator[tuple[Array, Array | bool]]:
    """Yield each frame's values, of shape (rows, columns, colours), and a mask of its padding pixels."""
    dataset = read_dataset(path, pixels=True)
    limits = get_numbers(dataset, "PixelPaddingValue") + get_numbers(dataset, "PixelPaddingRangeLimit")
    for index, stored in enumerate(_decode_stored_values(dataset)):
        tags = FrameTags(dataset, index)
        values = _apply_palette(stored, dataset) if has_palette(dataset) else _rescale(stored, tags)
        is_padding = (min(limits) <= stored) & (stored <= max(limits)) if limits and stored.ndim == 2 else False
        yield np.atleast_3d(values), is_padding


def _decode_stored_values(dataset: Dataset) -> Array:
    if not any(dataset.get(keyword) for keyword in ("PixelData", "FloatPixelData", "DoubleFloatPixelData")):
        raise InputError("ends before its pixels do. Copy or export it again.")
    syntax = dataset.file_meta.TransferSyntaxUID
    if is_available(syntax):
        decoder = Decoder(syntax)  # a new decoder, so that pydicom's shared decoders are left as they are
        decoder.add_plugin("imagecodecs", (__name__, "decode_jpeg"))
    else:
        decoder = get_decoder(syntax)
    options = as_pixel_options(dataset)
    unused_low_bits = 0
    if "PixelData" in dataset:
        bits = _bits_stored(dataset)
        if decoder.is_native and bits <= (dataset.get("HighBit") or 0) < dataset.BitsAllocated:
            unused_low_bits = dataset.HighBit + 1 - bits
        options["bits_stored"] = bits + unused_low_bits
        options["correct_unused_bits"] = dataset.BitsAllocated > 1
        options["samples_per_pixel"] = dataset.get("SamplesPerPixel") or 1
        options["pixel_representation"] = dataset.get("PixelRepresentation") or 0
        options["planar_configuration"] = dataset.get("PlanarConfiguration") or 0
    options["photometric_interpretation"] = dataset.get("PhotometricInterpretation") or "MONOCHROME2"
    stored, properties = decoder.as_array(dataset, **options)
    count = count_frames(dataset)
    found = properties["number_of_frames"]
    if found != count:
        raise InputError(f"holds {found} frames, but its header says {count}. Export it again.")
    if unused_low_bits and not (stored % 2**unused_low_bits).any():  # else the HighBit is wrong, as it often is
        stored = stored >> unused_low_bits
    return stored if count > 1 else stored[None]


def _rescale(stored: Array, tags: FrameTags) -> Array:
    is_inverted = tags.dataset.get("PhotometricInterpretation") == "MONOCHROME1"
    table = _modality_table(tags)
    if table:
        values = apply_modality_lut(stored.astype(np.int32), table)
        highest = 2 ** table.ModalityLUTSequence[0].LUTDescriptor[2] - 1
        return highest - values if is_inverted else values
    if is_inverted:
        stored = -stored if stored.dtype.kind == "f" else sum(_stored_range(tags.dataset)) - stored
    slope, intercept = _slope_and_intercept(tags)
    return stored if (slope, intercept) == (1, 0) else stored * slope + intercept


def _apply_palette(indices: Array, dataset: Dataset) -> Array:
    """Return the palette's colours as bytes, as in any other colour image."""
    colours = apply_color_lut(indices, dataset)[..., :3]
    if colours.dtype.itemsize == 1:
        return colours
    whole_palette = apply_color_lut(np.arange(2**dataset.BitsStored).astype(indices.dtype), dataset)
    return colours >> 8 if whole_palette.max() > 255 else colours  # some writers put bytes in entries of 16 bits


def has_palette(dataset: Dataset) -> bool:
    """Return whether the pixels are indices into a table of colours."""
    return dataset.get("PhotometricInterpretation") == "PALETTE COLOR"


def _modality_table(tags: FrameTags) -> Dataset | None:
    item = tags.find_item("ModalityLUTSequence", _RESCALE_MACRO)
    return item if item.get("ModalityLUTSequence") else None


def _slope_and_intercept(tags: FrameTags) -> tuple[float, float]:
    if (tags.dataset.get("SamplesPerPixel") or 1) > 1:
        return 1.0, 0.0
    slope = sum(tags.numbers("DoseGridScaling") or tags.numbers("RescaleSlope", _RESCALE_MACRO)) or 1.0  # 0 means unset
    return slope, float(sum(tags.numbers("RescaleIntercept", _RESCALE_MACRO)))


def _bits_stored(dataset: Dataset) -> int:
    return min(dataset.get("BitsStored") or dataset.BitsAllocated, dataset.BitsAllocated)


def _stored_range(dataset: Dataset) -> tuple[int, int]:
    levels = 2 ** _bits_stored(dataset)
    lowest = -levels // 2 if dataset.get("PixelRepresentation") else 0
    return lowest, lowest + levels - 1


def is_available(syntax: str) -> bool:
    """Return whether this plug-in decodes a transfer syntax. pydicom calls it by this name."""
    return syntax in DECODER_DEPENDENCIES


def decode_jpeg(encoded: bytes, runner: DecodeRunner) -> bytes:
    """Return one frame's stored values, with the colours of a pixel side by side."""
    import imagecodecs

    if runner.transfer_syntax in _JPEG:
        if b"\xff\xd9" not in encoded:  # the end marker, without which libjpeg would fill in the rest
            raise ValueError("a frame is cut short")
        space = "RGB" if runner.samples_per_pixel == 3 else None  # no conversion here: pydicom converts colours
        frame = imagecodecs.jpeg8_decode(encoded, colorspace=space, outcolorspace=space)
    elif runner.transfer_syntax in uid.JPEGLSTransferSyntaxes:
        frame = imagecodecs.jpegls_decode(encoded)
    else:
        frame = imagecodecs.jpeg2k_decode(encoded)
    if runner.samples_per_pixel > 1:
        runner.set_option("planar_configuration", 0)
    return frame.astype(runner.pixel_dtype).tobytes()
