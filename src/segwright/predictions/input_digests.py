"""Know a prediction's inputs by their content: to tell whose results a folder holds, and which trained the model."""

import hashlib
import math
from functools import cache, partial
from itertools import islice
from pathlib import Path

from segwright.data.case import Case
from segwright.inference.model import Model
from segwright.inference.preprocessor import PlanPreprocessor
from segwright.planning.checksums import Checksums
from segwright.predictions.listing import Listing
from segwright.storage.digests import data_digest, input_digest
from segwright.volumes.blocks import Blocks
from segwright.volumes.formats import list_source_files
from segwright.volumes.formats.guards import wrap_errors
from segwright.volumes.formats.names import container, format_name
from segwright.volumes.reading import read

_BOX_SIDES = {2: 1024, 3: 100}
_MAX_BOXES = 1024


class InputDigests:
    """The digests of one command's cases. Each file is hashed once."""

    def __init__(self, model: Model, listing: Listing) -> None:
        self._listing = listing
        self._checksums = Checksums()
        self._training_checksums: set[str] = set()
        for part in model.parts:
            if isinstance(part.preprocessor, PlanPreprocessor) and part.preprocessor.data.provenance:
                self._training_checksums.update(part.preprocessor.data.provenance.trained_checksums)
        self.digest = cache(self._compute_digest)

    def is_training_image(self, case: str) -> bool:
        """Return whether the case's files, under any name, trained the model in whole or in part."""
        if not self._training_checksums:
            return False
        paths = self._listing.cases[case]
        return self._checksums.hash_image(Case("", paths, paths[0])) in self._training_checksums

    def _compute_digest(self, case: str) -> str:
        if case in self._listing.texts:
            return data_digest(self._listing.texts[case])
        channels = []
        for path in self._listing.cases[case]:
            with wrap_errors(path):
                hash_files = partial(self._checksums.hash_files, [path])
                content = (
                    _array_digest(path)
                    if format_name(path) == "hdf5"
                    else input_digest(list_source_files(path), hash_files)
                )
                channels.append([content, path.relative_to(container(path)).as_posix()])
        return data_digest(channels)


def _array_digest(path: Path) -> str:
    """Return the digest of one array, in a file that may hold and gain others. A large one is sampled in boxes."""
    volume = read(path)
    dims = len(volume.shape)
    blocks = Blocks(volume.shape, (_BOX_SIDES[dims],) * dims)
    total = hashlib.sha256(repr((volume.shape, volume.affine.tolist())).encode())
    for box in islice(blocks.boxes(), 0, None, math.ceil(len(blocks) / _MAX_BOXES)):
        total.update(volume.read(box).tobytes())
    return total.hexdigest()
