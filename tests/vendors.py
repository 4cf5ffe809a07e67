"""Small files in microscope vendors' formats. Each writer takes images with the axes (t, z, c, y, x, colour)."""

import struct
import zlib
from xml.etree.ElementTree import Element, SubElement, tostring

import numpy as np

MICRONS = {"Z": 2.0, "Y": 0.25, "X": 0.25}
SECONDS = 30.0
NAMES = ("DAPI", "GFP")


def czi(path, images, compression=None):
    """Write each image as a scene, away from the stage's origin, and each plane as two tiles."""
    from pylibCZIrw.czi import create_czi

    with create_czi(str(path), compression_options=compression) as file:
        for scene, image in enumerate(images):
            for index in np.ndindex(image.shape[:3]):
                place = dict(zip("TZC", index, strict=True))
                for left, right in ((0, 3), (3, None)):
                    tile = np.ascontiguousarray(image[index][:, left:right, ::-1])
                    file.write(tile, (left - 40 + scene, 17), place, scene=scene)
        scales = {f"scale_{axis.lower()}": size * 1e-6 for axis, size in MICRONS.items()}
        file.write_metadata(channel_names=dict(enumerate(NAMES[: images[0].shape[2]])), **scales)
    return path


def lif(path, images, ids=(4, 3, 2, 1)):
    """Write each image as a series of the same name, with padded rows. `ids` are the DimIDs of t, z, y and x."""
    root = Element("LMSDataContainerHeader", Version="2")
    children = SubElement(SubElement(root, "Element", Name="project"), "Children")
    blocks = b""
    for number, image in enumerate(images):
        stored = np.ascontiguousarray(np.pad(image[..., ::-1], [(0, 0)] * 4 + [(0, 1), (0, 0)]))
        element = SubElement(children, "Element", Name="Series")
        description = SubElement(SubElement(SubElement(element, "Data"), "Image"), "ImageDescription")
        _describe_lif_channels(SubElement(description, "Channels"), stored)
        dimensions = SubElement(description, "Dimensions")
        steps = (SECONDS, *(size * 1e-6 for size in MICRONS.values()))
        for axis, identity, step in zip((0, 1, 3, 4), ids, steps, strict=True):
            count = image.shape[axis]
            numbers = {"DimID": identity, "NumberOfElements": count, "BytesInc": stored.strides[axis]}
            numbers |= {"Length": step * (count - 1), "Unit": "m" if axis else "s", "Origin": 0, "BitInc": 0}
            _add(dimensions, "DimensionDescription", numbers)
        name = f"MemBlock_{number}"
        _add(element, "Memory", {"Size": stored.nbytes, "MemoryBlockID": name})
        blocks += struct.pack("<IIBQBI", 112, 14 + 2 * len(name), 42, stored.nbytes, 42, len(name))
        blocks += name.encode("utf-16-le") + stored.tobytes()
    xml = tostring(root, "unicode")
    path.write_bytes(struct.pack("<IIBI", 112, 5 + 2 * len(xml), 42, len(xml)) + xml.encode("utf-16-le") + blocks)
    return path


def _describe_lif_channels(parent, stored):
    colours = stored.shape[5]
    for channel, colour in np.ndindex(stored.shape[2], colours):
        numbers = {"DataType": 0, "ChannelTag": 3 - colour if colours == 3 else 0, "Resolution": 8 * stored.itemsize}
        numbers |= {"LUTName": "Gray", "BytesInc": channel * stored.strides[2] + colour * stored.itemsize}
        description = _add(parent, "ChannelDescription", numbers)
        if colours == 1:
            dye = SubElement(description, "ChannelProperty")
            SubElement(dye, "Key").text = "DyeName"
            SubElement(dye, "Value").text = f"Leica/{NAMES[channel]}"


def _add(parent, tag, attributes):
    return SubElement(parent, tag, {key: str(value) for key, value in attributes.items()})


def nd2(path, images, compression=2, lost=0, calibrated=True):
    """Write each image as a stage position, without the `lost` last planes. Compression 0 is zlib, and 2 is none."""
    times, depth, channels, height, width, colours = images[0].shape
    frames = (
        np.stack(images, 1)[..., ::-1].transpose(0, 1, 2, 4, 5, 3, 6).reshape(-1, height, width * channels * colours)
    )
    frames = frames[: len(frames) - lost]
    loops = {"eType": 4, "uLoopPars": {"uiCount": depth, "dZStep": MICRONS["Z"]}}
    points = {f"i{index:010}": {"dPosX": 0.0} for index in range(len(images))}
    loops = {"eType": 2, "uLoopPars": {"Points": points}, "ppNextLevelEx": {"i0000000000": loops}}
    timing = {"uiCount": times, "dStart": 0.0, "dPeriod": 1.0, "dDuration": 0.0}
    loops = {"eType": 1, "uLoopPars": timing, "ppNextLevelEx": {"i0000000000": loops}}
    attributes = {"uiWidth": width, "uiWidthBytes": frames[0, 0].nbytes, "uiHeight": height}
    attributes |= {"uiComp": channels * colours, "uiSequenceCount": len(frames), "eCompression": compression}
    attributes |= dict.fromkeys(("uiBpcInMemory", "uiBpcSignificant"), 8 * frames.itemsize)
    plane = {"uiCompCount": colours, "pFluorescentProbe": {"m_sName": "dye"}}
    planes = {f"a{index}": plane | {"sDescription": NAMES[index]} for index in range(channels)}
    picture = {"bCalibrated": int(calibrated), "dCalibration": MICRONS["X"]}
    picture |= {"sPicturePlanes": {"uiCount": channels, "sPlaneNew": planes}}
    picture |= dict.fromkeys(("dTimeMSec", "dTimeAbsolute", "dXPos", "dYPos", "dZPos"), 0.0)
    chunks = {
        b"ImageAttributesLV!": _encode("SLxImageAttributes", attributes),
        b"ImageMetadataLV!": _encode("SLxExperiment", loops),
        b"ImageMetadataSeqLV|0!": _encode("SLxPictureMetadata", picture),
        b"CustomData|AcqTimesCache!": (np.arange(len(frames)) // (depth * len(images)) * SECONDS * 1e3).tobytes(),
    }
    for index, frame in enumerate(frames):
        pixels = frame.tobytes() if compression else zlib.compress(frame.tobytes())
        chunks[b"ImageDataSeq|%d!" % index] = bytes(8) + pixels
    data = _chunk(b"ND2 FILE SIGNATURE CHUNK NAME01!", b"Ver3.0".ljust(64, b"\0"))
    index = b""
    for name, content in chunks.items():
        index += name + struct.pack("<QQ", len(data), len(content))
        data += _chunk(name.ljust(4072, b"\0"), content)
    index += b"ND2 CHUNK MAP SIGNATURE 0000001!" + struct.pack("<Q", len(data))
    path.write_bytes(data + _chunk(b"ND2 FILEMAP SIGNATURE NAME 0001!", index))
    return path


def _chunk(name, content):
    return struct.pack("<IIQ", 0x0ABECEDA, len(name), len(content)) + name + content


def _encode(name, value):
    """Return a named value in ND2's binary form of metadata."""
    kind = {int: 2, float: 6, str: 8, dict: 11}[type(value)]
    head = bytes([kind, len(name) + 1]) + f"{name}\0".encode("utf-16-le")
    if isinstance(value, dict):
        items = b"".join(_encode(*item) for item in value.items())
        return head + struct.pack("<IQ", len(value), len(head) + 12 + len(items)) + items + bytes(8 * len(value))
    if isinstance(value, str):
        return head + f"{value}\0".encode("utf-16-le")
    return head + struct.pack("<i" if kind == 2 else "<d", value)
