"""Do other programs read our RTSTRUCTs and DICOM-SEGs as we mean them, and we theirs?

    python benchmarks/dicom_objects.py

It needs plastimatch and dciodvfy (Debian: plastimatch dicom3tools), and `pip install dcmqi rt-utils`. The masks are
thresholds of public series, with holes, islands and overlaps. The exit status is 1 if any Dice is below 0.99.
"""

import json
import logging
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pydicom
from data import public_set
from measuring import verdict, workplace
from rt_utils import RTStructBuilder
from scipy.ndimage import gaussian_filter

import segwright
from segwright.data.images.grids import resample_to_grid
from segwright.volumes.formats.dicom import read_series
from segwright.volumes.formats.dicom_structures import read_source
from segwright.volumes.structure_sets import draw_structures, read_structure_set, write_structure_set
from segwright.volumes.structures import NamedStructure

SHEARED = "ct_gantry_tilt"  # the other programs take every grid for a rectangular one
SERIES = ("ct_head", "ct_rescaled", "mr_oblique", SHEARED)
STRUCTURES = [NamedStructure("bright", "organ", "#e69f00"), NamedStructure("middle", "lesion", "#56b4e9")]
LEAST_DICE = 0.99
Results = Iterator[tuple[str, list[np.ndarray]]]


def run(*command: object) -> str:
    ended = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    return ended.stdout + ended.stderr


def read_onto(path: Path, grid: segwright.Volume) -> np.ndarray:
    return resample_to_grid(segwright.read(path), grid, (path, "its series"), labels=True).array[0] > 0


def read_ours(path: Path, grid: segwright.Volume) -> list[np.ndarray]:
    numbers = {each.name: number for number, each in read_structure_set(path).structures.items()}
    return list(draw_structures(path, [numbers[each.name] for each in STRUCTURES], grid))


def exchange_rtstruct(series: Path, grid: segwright.Volume, masks: list[np.ndarray], work: Path) -> Results:
    ours = work / "rtstruct.dcm"
    yield "RTSTRUCT, ours read by us", read_ours(ours, grid)
    if series.name == SHEARED:
        return
    opened = RTStructBuilder.create_from(str(series), str(ours))
    yield "RTSTRUCT, ours read by rt-utils", [opened.get_roi_mask_by_name(s.name).swapaxes(0, 1) for s in STRUCTURES]
    built = RTStructBuilder.create_new(str(series))
    for structure, mask in zip(STRUCTURES, masks, strict=True):
        built.add_roi(mask.swapaxes(0, 1), name=structure.name)
    built.save(str(work / "rt_utils.dcm"))
    yield "RTSTRUCT, rt-utils' read by us", read_ours(work / "rt_utils.dcm", grid)
    convert = ("plastimatch", "convert", "--referenced-ct", series)
    run(*convert, "--input", ours, "--output-prefix", work / "read", "--prefix-format", "nii.gz")
    yield "RTSTRUCT, ours read by plastimatch", [read_onto(work / f"read/{s.name}.nii.gz", grid) for s in STRUCTURES]
    run(*convert, "--input-prefix", work / "masks", "--output-dicom", work / "written")
    yield "RTSTRUCT, plastimatch's read by us", read_ours(next(work.glob("written/rtss*")), grid)


def exchange_seg(series: Path, grid: segwright.Volume, work: Path) -> Results:
    yield "SEG, ours read by us", read_ours(work / "dicom_seg.dcm", grid)
    if series.name == SHEARED:
        return
    (work / "segments").mkdir()
    run("segimage2itkimage", "--inputDICOM", work / "dicom_seg.dcm", "--outputDirectory", work / "segments")
    yield "SEG, ours read by dcmqi", [read_onto(work / f"segments/{number}.nrrd", grid) for number in (1, 2)]
    code = {"CodeValue": "85756007", "CodingSchemeDesignator": "SCT", "CodeMeaning": "Tissue"}
    segment = {"labelID": 1, "SegmentAlgorithmType": "MANUAL"}
    segment |= dict.fromkeys(("SegmentedPropertyCategoryCodeSequence", "SegmentedPropertyTypeCodeSequence"), code)
    segments = [[segment | {"SegmentLabel": structure.name}] for structure in STRUCTURES]
    (work / "meta.json").write_text(json.dumps({"SeriesNumber": "9", "segmentAttributes": segments}))
    files = ",".join(str(work / f"masks/{structure.name}.nii.gz") for structure in STRUCTURES)
    inputs = ("--inputImageList", files, "--inputDICOMDirectory", series, "--inputMetadata", work / "meta.json")
    run("itkimage2segimage", *inputs, "--outputDICOM", work / "dcmqi.dcm")
    yield "SEG, dcmqi's read by us", read_ours(work / "dcmqi.dcm", grid)


def complete_series(source: Path, series: Path) -> Path:
    """Copy a series with the attributes that anonymisers removed, since the other programs need them."""
    series.mkdir(parents=True)
    for frame in read_series(source)[0]:
        dataset = pydicom.dcmread(frame.path)
        dataset.update(read_source(frame))
        dataset.pop("PatientAge", None)  # one sample's is invalid
        dataset.save_as(series / frame.path.name)
    return series


def measure(source: Path, work: Path) -> bool:
    series = complete_series(source, work / source.name)
    grid = segwright.read(series)
    smooth = gaussian_filter(grid.array[0].astype(np.float32), (1, 1, 0))
    low, middle, high = np.percentile(smooth, [60, 80, 90])
    masks = [smooth > middle, (smooth > low) & (smooth < high)]
    for structure, mask in zip(STRUCTURES, masks, strict=True):
        mask[[0, -1]] = mask[:, [0, -1]] = False  # plastimatch leaves a contour open at the image's edge
        grid.holding(mask[None].astype(np.uint8)).save(work / f"masks/{structure.name}.nii.gz")
    print(f"{series.name}: {grid}")
    for module in ("rtstruct", "dicom_seg"):
        write_structure_set(work / f"{module}.dcm", module, series, grid, STRUCTURES, masks)
        errors = {line for line in run("dciodvfy", work / f"{module}.dcm").splitlines() if line.startswith("Error")}
        print(f"  {module}: dciodvfy finds {len(errors)} error(s)", *sorted(errors), sep="\n    ")
    scores = []
    for title, found in (*exchange_rtstruct(series, grid, masks, work), *exchange_seg(series, grid, work)):
        scores.append(min(2 * (a & b).sum() / (a.sum() + b.sum()) for a, b in zip(masks, found, strict=True)))
        print(f"  {title}: Dice {scores[-1]:.4f}")
    return verdict(f"every Dice is at least {LEAST_DICE}", min(scores) >= LEAST_DICE)


def main() -> None:
    logging.getLogger("segwright").setLevel(logging.ERROR)
    with workplace(None) as work:
        verdicts = [measure(public_set("formats") / "dicom" / name, work / name) for name in SERIES]
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
