"""Read cases as their task sees them: an image, and a label of the task's own type."""

from typing import Any

import numpy as np

from segwright.data.case import Case, Dataset
from segwright.data.loading import read_case, read_case_mask
from segwright.data.masks import unique_values
from segwright.data.mattes import OPAQUE
from segwright.data.reading import LATEST, Reading
from segwright.data.smoothing import require_sharp
from segwright.data.task_labels import find_labels
from segwright.data.undrawn import require_no_void, warn_of_undrawn_slices
from segwright.volumes.volume import Volume

_KEPT_BYTES = 2**30


class CaseReader:
    """Reads and checks the cases of one data set. It can keep some decoded, so that a small set is read only once."""

    def __init__(
        self, task: str, dataset: Dataset, *, threshold: float | None, trust_grid: bool, can_keep: bool = True
    ) -> None:
        self.task = task
        self.labels = find_labels(task)
        self.description = dataset.description
        self.ignore = self.labels.describe(dataset).ignore
        self.reading = LATEST
        self._threshold = threshold
        self._trust_grid = trust_grid
        self._kept: dict[Case, tuple[Volume, Volume | None]] = {}
        self._free_bytes = _KEPT_BYTES if can_keep else 0
        self._checked: set[Case] = set()

    def read(self, case: Case, *, keep: bool = False) -> tuple[Volume, Any]:
        """Return the case's image and its label. With `keep`, the next call for it may be spared the decoding."""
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

    def read_files(self, case: Case, *, keep: bool = False) -> tuple[Volume, Volume | None]:
        """Return the case's image, and its mask with the values that were saved, unchecked."""
        kept = self._kept.pop(case, None)
        image, mask = kept or read_case(
            case, self.description, threshold=self._threshold, trust_grid=self._trust_grid, reading=self.reading
        )
        size = image.array.nbytes + (mask.array.nbytes if mask else 0)
        if keep and size <= self._free_bytes:
            self._free_bytes -= size
            self._kept[case] = (image, mask)
        return image, mask

    def label_values(self, case: Case) -> set[int]:
        """Return the values of the classes in the case's label, without decoding its image. Objects count as 1."""
        if not case.masks:
            return set(self.description.class_values(case.class_names))
        mask = self._binarise_matte(read_case_mask(case, self.description, self._threshold))
        values = set(self._check_mask(case, mask))
        return {int(v != 0) for v in values - {self.description.ignore}} if self.labels.numbers_objects else values

    def marks(self, case: Case) -> Any:  # TEMPORARY
        from segwright.data.marks import Marks

        image, label = self.read(case)
        if isinstance(label, str):
            return Marks.of_image(label).on(image)
        crowds = getattr(label, "crowds", None)
        crowds = crowds and Marks(crowds.names, crowds.corners)
        return Marks(label.names, label.corners, difficult=getattr(label, "difficult", ()), crowds=crowds)

    def read_as(self, reading: Reading) -> None:
        """Set the rules by which images are read."""
        if reading != self.reading:
            self.forget()
        self.reading = reading

    def forget(self) -> None:
        """Free the cases that are kept decoded."""
        self._kept.clear()

    def _binarise_matte(self, mask: Volume) -> Volume:
        return mask.holding((mask.array > OPAQUE / 2).view(np.uint8)) if self.description.soft else mask

    def _check_mask(self, case: Case, mask: Volume) -> list[int]:
        """Refuse a mask that was smoothed or has undeclared gaps, and return its values."""
        values = unique_values(mask.array)
        description = self.description
        are_classes = not self.labels.numbers_objects
        if not (description.overlap or description.soft):
            require_sharp(mask.array[0], description.values, case.label, are_classes=are_classes, values=values)
            if self.labels.is_dense:
                require_no_void(values, description, case.label, of_classes=are_classes)
                warn_of_undrawn_slices(mask, description.ignore, case.label)
        self._checked.add(case)
        return values
