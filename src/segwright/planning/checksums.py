"""Checksums of a run's data, which tell whether a command continues it. Moving the data does not change them."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from segwright.data.box_formats import in_voc
from segwright.data.case import Case, Dataset
from segwright.data.splits import Split
from segwright.planning.plan import Plan
from segwright.planning.provenance import CHECKSUM_LENGTH
from segwright.planning.survey import each
from segwright.storage.digests import file_digest
from segwright.volumes.formats import files_of, read, read_label, sample_mark
from segwright.volumes.formats.names import container, format_name

_MOST_BYTES = 2**32
"""Of a volume that is read in chunks. Of a larger one, only the chunks that the run uses count."""


class Checksums:
    """Reads each file once. It is for one command, during which the data stays as it is."""

    def __init__(self) -> None:
        self._of_files: dict[Path, str] = {}
        self._files_of = cache(files_of)
        self._of_images: dict[Path, str] = {}
        self._large: dict[Path, bool] = {}

    def of_files(self, paths: Iterable[Path]) -> list[str]:
        """The SHA-256 of each file that those images or labels lie in."""
        return self._digests(file for path in paths for file in self._files_of(path))

    def _digests(self, listed: Iterable[Path]) -> list[str]:
        files = list(dict.fromkeys(listed))
        new = [file for file in files if file not in self._of_files]
        self._of_files.update(zip(new, each(file_digest, new), strict=True))
        return [self._of_files[file] for file in files]

    def of_image(self, case: Case) -> str:
        """Identifies the files of the case's first channel, whatever they are called."""
        path = case.images[0]
        if path not in self._of_images:
            parts = [sample_mark(path)] if self._is_too_large(path) else self.of_files([path])
            self._of_images[path] = _digest([*parts, _name_in_container(path)])[:CHECKSUM_LENGTH]
        return self._of_images[path]

    def of_data(self, dataset: Dataset, split: Split, plan: Plan) -> str:
        """Of the cases' names, the split, what the labels mean, and all that the run reads."""
        parts = [sorted(dataset.cases), *_meaning(dataset, split, split.cases, plan)]
        whole: dict[Path, None] = {}
        for case in split.cases:
            for number, path in enumerate(_paths(dataset, case)):
                if case.is_chunk and case.box and self._is_too_large(path):
                    volume = read(path) if number < len(case.images) else read_label(path)
                    parts.append(hashlib.sha256(volume.read(case.box).tobytes()).hexdigest())
                else:
                    whole[path] = None
        parts += filter(None, map(_name_in_container, whole))
        return _digest([*parts, *self.of_files(whole)])

    def of_data_in_format_1(self, dataset: Dataset, split: Split, used: set[str], plan: Plan) -> str:
        """As in `run.json` of format 1: of the used cases alone, of samples of chunks, and of VOC's own corners."""
        cases = [case for case in (*split.train, *split.validation) if case.name in used]
        cases = [_with_corners_as_written(case) for case in cases]
        chunked = dict.fromkeys(
            (path, number >= len(case.images))
            for case in cases
            if case.is_chunk
            for number, path in enumerate(_paths(dataset, case))
        )
        whole = dict.fromkeys(path for case in cases if not case.is_chunk for path in _paths(dataset, case))
        parts = _meaning(dataset, split, cases, plan)
        parts += [sample_mark(path, is_label) for path, is_label in chunked]
        parts += [path.name for path in whole if container(path) != path]
        # An OME-TIFF counted alone, without the other files that it names.
        files = (file for path in whole for file in ([path] if format_name(path) == "tiff" else self._files_of(path)))
        return _digest([*parts, *self._digests(files)])

    def _is_too_large(self, path: Path) -> bool:
        if path not in self._large:
            self._large[path] = sum(file.stat().st_size for file in self._files_of(path)) > _MOST_BYTES
        return self._large[path]


def _with_corners_as_written(case: Case) -> Case:
    if case.label.suffix.lower() != ".xml":
        return case
    return replace(case, marks=in_voc(case.label, only_boxes=False, as_written=True))


def _paths(dataset: Dataset, case: Case) -> list[Path]:
    valid_mask = dataset.description.valid.get(case.label)
    return [*case.images, *case.masks, *filter(None, [valid_mask])]


def _meaning(dataset: Dataset, split: Split, cases: Sequence[Case], plan: Plan) -> list[object]:
    """All that is not in the voxels: the names of channels and classes, the split, and points, boxes and classes."""
    described = dataset.description
    parts: list[object] = [described.channel_names, described.classes, described.paint, described.ignore]
    parts += [[case.name for case in side] for side in (split.train, split.validation)]
    if plan.partial_labels:
        parts.append([case.drawn for case in cases])
    parts += [[case.marks.names, case.marks.ends.tolist()] for case in cases if case.marks is not None]
    if described.named:
        parts.append(described.named)
    return parts


def _name_in_container(path: Path) -> str:
    """`case1/raw` for `all.h5/case1/raw`. Empty for a whole file."""
    return "/".join(path.relative_to(container(path)).parts)


def _digest(parts: Sequence[object]) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()
