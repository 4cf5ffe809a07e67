"""What a prediction of images writes, and what it is made from."""

import hashlib
import json
import math
from collections.abc import Collection, Mapping, Sequence
from functools import cache
from itertools import islice
from pathlib import Path

import numpy as np

from segwright.blocks.job import BlockJob
from segwright.errors import InputError
from segwright.inference.findings import BoxModel, ClassModel, TableModel
from segwright.inference.identity import model_digest, options_digest
from segwright.inference.model import Allowance, Model
from segwright.inference.options import Options
from segwright.predictions import confidences
from segwright.predictions.destinations import Destination
from segwright.predictions.earlier_results import CHANNELS, IMAGE_LIST
from segwright.predictions.finding_files import FindingTable
from segwright.predictions.listing import Listing
from segwright.predictions.model_labels import label_record
from segwright.predictions.overwriting import Outputs
from segwright.predictions.training_images import training_image_test
from segwright.storage.digests import digest_of, input_digest
from segwright.volumes.blocks import Blocks
from segwright.volumes.formats import files_of, read
from segwright.volumes.formats.guards import naming_errors
from segwright.volumes.formats.names import container, format_name

_BOX_SIDES = {2: 1024, 3: 100}
_MOST_BOXES = 1024


def outputs_of(
    out: Path,
    model: Model,
    options: Options,
    listing: Listing,
    cases: Collection[str],
    places: Mapping[str, Destination],
    jobs: Mapping[str, BlockJob],
    allowance: Allowance,
) -> Outputs:
    """The outputs of some of the listed cases. Those without a place have failed, and those in `jobs` go in blocks."""
    findings = FindingTable.of(out, model) if isinstance(model, TableModel) else None
    tables = {findings.path: findings.header} if findings else {}
    if options.confidence:
        tables[out / confidences.FILE_NAME] = confidences.HEADER
    texts = {IMAGE_LIST: listing.text()} if listing.is_numbered else {}
    if options.probabilities:
        texts[CHANNELS] = _channels_text(model, options)

    def reproduces(case: str, mask: Path | None) -> bool:
        if case in jobs:
            return jobs[case].earlier_layout() is not None or (mask is not None and jobs[case].made(mask))
        if case not in places or (places[case].has_mask and mask is None):
            return False
        paths = listing.cases[case]
        try:
            image = model.read(paths)
            result = model.infer(image, paths[0], options, allowance)
        except InputError:  # the case fails, so no result is the earlier one's equal
            return False
        if findings and result.finding and not findings.holds(case, result.finding):
            return False
        if mask is None:
            return True
        new = model.mask(image, result.classes).in_order("zyx").array
        return np.array_equal(new.squeeze(), read(mask).in_order("zyx").array.squeeze())

    has_trained = training_image_test(model)
    return Outputs(
        folder=out,
        model=model_digest(model),
        options=options_digest(options),
        input_digest=cache(lambda case: case_digest(listing.cases[case])),
        has_trained=lambda case: has_trained(listing.cases[case]),
        files={case: places[case].files if case in places else () for case in cases},
        tables=tables,
        labels=None if isinstance(model, BoxModel | ClassModel) else label_record(model),
        texts=texts,
        reproduces=reproduces,
    )


def case_digest(paths: Sequence[Path]) -> str:
    channels = []
    for path in paths:
        with naming_errors(path):
            inner_name = path.relative_to(container(path)).as_posix()
            content = _array_digest(path) if format_name(path) == "hdf5" else input_digest(files_of(path))
        channels.append([content, inner_name])
    return digest_of(channels)


def _array_digest(path: Path) -> str:
    """The digest of one array, in a file that may hold and gain others. A large one is sampled in boxes."""
    volume = read(path)
    dims = len(volume.shape)
    blocks = Blocks(volume.shape, (_BOX_SIDES[dims],) * dims)
    total = hashlib.sha256(repr((volume.shape, volume.affine.tolist())).encode())
    for box in islice(blocks.boxes(), 0, None, math.ceil(len(blocks) / _MOST_BOXES)):
        total.update(volume.read(box).tobytes())
    return total.hexdigest()


def _channels_text(model: Model, options: Options) -> str:
    """What each map of an instance model means. Empty for any other model."""
    maps = model.ensemble.maps
    if not maps:
        return ""
    top = 255 if options.more.store == "uint8" else 1
    channels = [
        {"name": name, "stored": [0, top], "means": [-signed, 1]}
        for name, signed in zip(maps.names, maps.is_signed, strict=True)
    ]
    return json.dumps({"format": 1, "channels": channels}, indent=1) + "\n"
