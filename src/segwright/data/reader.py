"""Read each case's image and label, check them against each other, and bring them to one grid."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from segwright.data.annotations import Annotations
from segwright.data.case import Case, Dataset
from segwright.data.images import grids
from segwright.data.images.loading import read_image
from segwright.data.images.rules import CURRENT_RULES, ReadingRules
from segwright.data.labels.conventions import require_no_void, warn_of_unannotated_slices
from segwright.data.labels.cropping import may_be_cropped, uncrop_label
from segwright.data.labels.files import read_label_file, read_label_header, require_no_movie
from segwright.data.labels.mattes import OPAQUE, read_matte
from segwright.data.labels.slice_masks import order_by_dicom_slices, require_same_slices
from segwright.data.labels.smoothing import require_sharp
from segwright.data.labels.values import renumber_values, unique_values
from segwright.data.task_labels import find_labels
from segwright.errors import Faults, format_list
from segwright.logs import log
from segwright.volumes.orientation import count_dims
from segwright.volumes.reading import read
from segwright.volumes.volume import Volume

_MAX_CACHE_BYTES = 2**30


class CaseReader:
    """Reads and checks the cases of one data set. It caches decoded cases, so a small data set is read only once."""

    def __init__(
        self, task: str, dataset: Dataset, *, threshold: float | None, trust_grid: bool, can_keep: bool = True
    ) -> None:
        self.task = task
        self.labels = find_labels(task)
        self.description = dataset.description
        self.ignore = self.labels.describe(dataset).ignore
        self.reading = CURRENT_RULES
        self._threshold = threshold
        self._trust_grid = trust_grid
        self._cache: dict[Case, tuple[Volume, Volume | None]] = {}
        self._free_bytes = _MAX_CACHE_BYTES if can_keep else 0
        self._checked: set[Case] = set()

    def read(self, case: Case, *, keep: bool = False) -> tuple[Volume, Any]:
        """Return the case's image and label. With `keep`, they are cached for the next call if they fit."""
        image, mask = self.read_files(case, keep=keep)
        if mask is not None:
            mask = self._binarise_matte(mask)
            if case not in self._checked:
                self._check_mask(case, mask)
        return image, self.labels.read(case, mask, self.description)

    def read_mask(self, case: Case) -> Volume:
        """Return the case's label as a mask on its image's grid."""
        image, label = self.read(case)
        return self.labels.to_mask(label, image, self.description)

    def read_unlabelled(self, case: Case) -> Volume:
        """Return the image of a case that has no label."""
        return read_image(case.images, trust_grid=self._trust_grid, reading=self.reading)

    def read_files(self, case: Case, *, keep: bool = False) -> tuple[Volume, Volume | None]:
        """Return the case's image and its mask, if any, on the same grid. The mask's values are not checked."""
        image, mask = self._cache.pop(case) if case in self._cache else self._decode(case)
        size = image.array.nbytes + (mask.array.nbytes if mask else 0)
        if keep and size <= self._free_bytes:
            self._free_bytes -= size
            self._cache[case] = (image, mask)
        return image, mask

    def label_values(self, case: Case) -> set[int]:
        """Return the values of the classes in the case's label, without decoding its image. Objects count as 1."""
        if not case.masks:
            return set(self.description.class_values(case.class_names))
        mask = self._binarise_matte(self._decode_mask(case))
        values = set(self._check_mask(case, mask))
        return {int(v != 0) for v in values - {self.description.ignore}} if self.labels.numbers_objects else values

    def set_reading(self, reading: ReadingRules) -> None:
        """Set the rules by which images are read."""
        if reading != self.reading:
            self.free_memory()
        self.reading = reading

    def free_memory(self) -> None:
        self._cache.clear()

    def _decode(self, case: Case) -> tuple[Volume, Volume | None]:
        chunk = case.box if case.is_chunk else None
        image = read_image(case.images, trust_grid=self._trust_grid, box=chunk, reading=self.reading)
        box = None if case.is_chunk else case.box
        if not case.masks:
            return image.cropped(box), None
        require_no_movie(image, case.label, case.origin.description if case.origin else self.description)
        names = (case.label, case.images[0])
        remedy = None if self._trust_grid else "train with --set trust_grid=true"
        mask = order_by_dicom_slices(self._decode_mask(case), *names, trust_grid=remedy)
        mask = uncrop_label(mask, image, names)
        if not (self._trust_grid and mask.shape == image.shape) and _needs_resampling(case, mask, image):
            log.info("%s is on a grid of its own, and is brought to that of %s by their headers.", *names)
            mask = grids.resample_to_grid(mask, image, names, labels=True)
        else:
            mask = grids.match_grid(mask, image, names, trust_grid=remedy)
        return image.cropped(box), mask.cropped(box)

    def _decode_mask(self, case: Case) -> Volume:
        """Return the case's mask on the grid of its file, with the label values of the whole data set."""
        box = case.box if case.is_chunk else None
        if self.description.soft:
            return read_matte(case.label, box)
        if case.origin is None:
            return read_label_file(case.label, self.description, threshold=self._threshold, box=box)
        mask = read_label_file(case.label, case.origin.description, threshold=self._threshold, box=box)
        return mask.holding(renumber_values(mask.array, case.origin.values, case.label))

    def _binarise_matte(self, mask: Volume) -> Volume:
        return mask.holding((mask.array > OPAQUE / 2).view(np.uint8)) if self.description.soft else mask

    def _check_mask(self, case: Case, mask: Volume) -> list[int]:
        """Refuse a mask that was smoothed or has an undeclared ignore value, and return its values."""
        values = unique_values(mask.array)
        description = self.description
        are_classes = not self.labels.numbers_objects
        if not (description.overlap or description.soft):
            require_sharp(mask.array[0], description.values, case.label, are_classes=are_classes)
            if self.labels.is_dense:
                require_no_void(values, description, case.label, of_classes=are_classes)
            if self.labels.is_dense and not description.scribbles:
                warn_of_unannotated_slices(mask, description.ignore, case.label)
        self._checked.add(case)
        return values


def check_headers(cases: Iterable[Case], faults: Faults) -> tuple[list[Case], int]:
    """Return the cases whose headers are readable and consistent, and 2 or 3 for their axes. No image is decoded."""
    images_2d: list[Case] = []
    single_slices: list[Case] = []
    volumes: list[Case] = []
    for case in cases:
        headers: list[Volume] = []
        for index, path in enumerate((*case.images, *case.masks)):
            with faults.collect():
                headers.append(read(path) if index < len(case.images) else read_label_header(path, *headers[:1]))
        if len(headers) < len(case.images) + len(case.masks):
            continue
        with faults.collect():
            _require_consistent_headers(case, *headers)
            if len(headers[0].shape) == 2:
                images_2d.append(case)
            else:
                (volumes if count_dims(headers[0]) == 3 else single_slices).append(case)
    if images_2d and volumes:
        fewer, more = sorted((images_2d, volumes), key=len)
        kinds = ("2D", "3D") if fewer is images_2d else ("3D", "2D")
        names = format_list(case.images[0] for case in fewer)
        remedy = "Train a model for each kind, and save a movie's frames as images."
        faults.append(f"{names}: is {kinds[0]}, but {more[0].images[0]} is {kinds[1]}. {remedy}")
        fewer.clear()
    if single_slices and not volumes:
        log.info("%d image(s) have an axis of length 1, which is dropped: the data is 2D.", len(single_slices))
    return images_2d + single_slices + volumes, 3 if volumes else 2


def _require_consistent_headers(case: Case, image: Volume, *others: Volume) -> None:
    for channel, path in zip(others, case.images[1:], strict=False):
        if not grids.can_resample(channel, image):
            grids.require_same_shape(channel, image, (path, case.images[0]))
    if isinstance(case.annotation, Annotations):
        case.annotation.align_to(image)
    if case.masks:
        label = others[-1]
        if len(label.shape) == 3:
            require_same_slices(case.label, case.images[0])
        if not may_be_cropped(label, image) and not _needs_resampling(case, label, image):
            grids.require_same_shape(label, image, (case.label, case.images[0]))


def _needs_resampling(case: Case, label: Volume, image: Volume) -> bool:
    """Return whether the label is on a different grid for a valid reason: Slicer, or annotation on a later channel."""
    if not grids.can_resample(label, image) or grids.same_grid(label, image):
        return False
    channels = (channel for channel in map(read, case.images[1:]) if grids.can_resample(label, channel))
    return grids.is_slicer_segmentation(label) or any(grids.same_grid(label, channel) for channel in channels)
