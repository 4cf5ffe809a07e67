"""Compute checksums of a run's data, which determine whether it can resume. Moving the data does not change them."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from segwright.data.annotations import ImageLabel
from segwright.data.case import Case, Dataset
from segwright.data.layouts.annotation_formats import read_voc
from segwright.data.splits.folds import Split
from segwright.planning.plan import Plan
from segwright.planning.survey import map_in_threads
from segwright.planning.training_images import CHECKSUM_LENGTH
from segwright.storage.digests import file_digest
from segwright.volumes.formats import list_source_files, sample_checksum
from segwright.volumes.formats.names import container, format_name
from segwright.volumes.reading import read, read_label

_MAX_BYTES = 2**32
"""A larger file is not hashed whole, but identified by a sample or by the chunks that the run uses."""


class Checksums:
    """Computes checksums, reading each file once. Use an instance for one command, while the data is unchanged."""

    def __init__(self) -> None:
        self._file_digest = cache(file_digest)
        self._sources = cache(list_source_files)
        self._is_too_large = cache(lambda path: sum(file.stat().st_size for file in self._sources(path)) > _MAX_BYTES)
        self._sample_checksum = cache(sample_checksum)

    def hash_files(self, paths: Iterable[Path]) -> list[str]:
        """Return the SHA-256 of each file that stores the images or labels at `paths`."""
        return self._digests(file for path in paths for file in self._sources(path))

    def _digests(self, files: Iterable[Path]) -> list[str]:
        return list(map_in_threads(self._file_digest, list(dict.fromkeys(files))))

    def hash_image(self, case: Case) -> str:
        """Return a checksum of the files of the case's first channel, independent of their names."""
        path = case.images[0]
        parts = [self._sample_checksum(path)] if self._is_too_large(path) else self.hash_files([path])
        return _digest([*parts, _name_in_container(path)])[:CHECKSUM_LENGTH]

    def hash_data(self, dataset: Dataset, split: Split, plan: Plan) -> str:
        """Return a checksum of the cases' names, the split, what the labels mean, and the files that the run reads."""
        parts = [sorted(dataset.cases), *_metadata(dataset, split, split.cases, plan)]
        whole: dict[Path, None] = {}
        for case in split.cases:
            for number, path in enumerate(_paths(dataset, case)):
                if case.is_chunk and case.box and self._is_too_large(path):
                    volume = read(path) if number < len(case.images) else read_label(path)
                    parts.append(hashlib.sha256(volume.read(case.box).tobytes()).hexdigest())
                else:
                    whole[path] = None
            whole |= dict.fromkeys(plan.planning.list_further_labels(plan, case))
        if any(method.uses_unlabelled for method in plan.methods.values()):
            whole |= dict.fromkeys(path for _, paths in sorted(dataset.unlabelled_images.items()) for path in paths)
        parts += filter(None, map(_name_in_container, whole))
        return _digest([*parts, *self.hash_files(whole)])

    def hash_data_in_format_1(self, dataset: Dataset, split: Split, used: set[str], plan: Plan) -> str:
        """Return the checksum of `run.json`'s format 1: of the used cases, samples of chunks and raw VOC corners."""
        cases = [case for case in (*split.train, *split.validation) if case.name in used]
        for index, case in enumerate(cases):
            if case.label.suffix.lower() == ".xml":
                cases[index] = replace(case, annotation=read_voc(case.label, refuse_outlines=False, as_written=True))
        chunked = dict.fromkeys(
            (path, number >= len(case.images))
            for case in cases
            if case.is_chunk
            for number, path in enumerate(_paths(dataset, case))
        )
        whole = dict.fromkeys(path for case in cases if not case.is_chunk for path in _paths(dataset, case))
        parts = _metadata(dataset, split, cases, plan)
        parts += [sample_checksum(path, is_label) for path, is_label in chunked]
        parts += [path.name for path in whole if container(path) != path]
        # Format 1 hashes an OME-TIFF alone, without the other files that it refers to.
        files = (file for path in whole for file in ([path] if format_name(path) == "tiff" else self._sources(path)))
        return _digest([*parts, *self._digests(files)])


def _paths(dataset: Dataset, case: Case) -> list[Path]:
    valid_mask = dataset.description.valid.get(case.label)
    return [*case.images, *case.masks, *filter(None, [valid_mask])]


def _metadata(dataset: Dataset, split: Split, cases: Sequence[Case], plan: Plan) -> list[object]:
    """Return the data apart from voxels: the names of channels and classes, the split, and the annotations."""
    description = dataset.description
    parts: list[object] = [description.channel_names, description.classes, description.paint, description.ignore]
    parts += [[case.name for case in side] for side in (split.train, split.validation)]
    if plan.partial_labels:
        parts.append([case.drawn for case in cases])
    for case in cases:
        if isinstance(case.annotation, ImageLabel):  # stored checksums have it as one box with no axes
            parts.append([[str(case.annotation.value)], [[[], []]]])
        elif case.annotation is not None:
            parts.append([case.annotation.names, case.annotation.corners.tolist()])
    if description.named:
        parts.append(description.named)
    return parts


def _name_in_container(path: Path) -> str:
    """Return `case1/raw` for `all.h5/case1/raw`, and an empty string for a whole file."""
    return "/".join(path.relative_to(container(path)).parts)


def _digest(parts: Sequence[object]) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()
