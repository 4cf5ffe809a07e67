"""Compare ND2, LIF, CZI and MRC files as Segwright reads them with Bio-Formats' conversion to OME-TIFF.

    python benchmarks/vendor_files.py bioformats_package.jar FILE...

It needs Java. docs/reference/formats.md names the packages that hold the jar and public samples.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import segwright
from segwright.volumes.formats import list_images


def describe(volume):
    header = volume.header
    return {
        "axes": (volume.voxels.shape, header.frames, header.plane_kind),
        "um": [float(f"{scale.mm * 1e3:.5g}") for scale in header.scales],
        "names": list(filter(None, header.channel_names)),
    }


def compare(jar, image, file, series):
    with tempfile.TemporaryDirectory() as folder:
        converted = Path(folder, "a.ome.tif")
        words = ["java", "-cp", jar, "loci.formats.tools.ImageConverter", "-no-upgrade", "-series", series]
        subprocess.run([*map(str, words), file, converted], check=True, capture_output=True)
        ours = segwright.read(image)
        theirs = segwright.read(converted)
        print(image, "the same values" if np.array_equal(ours.array, theirs.array) else "OTHER VALUES")
    for key, value in describe(ours).items():
        other = describe(theirs)[key]
        print(f"  {key}: {value}", "" if value == other else f"but Bio-Formats has {other}")


if __name__ == "__main__":
    for file in map(Path, sys.argv[2:]):
        for series, image in enumerate(list_images(file)):
            compare(sys.argv[1], image, file, series)
