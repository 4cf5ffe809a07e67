"""A trained model: from an image to a mask on the image's own grid."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from segwright.datasets.images import cleaned, read_image, with_channels
from segwright.engine.hardware import fastest_precision
from segwright.errors import InputError
from segwright.inference.decoding import decide
from segwright.inference.effort import require_tta
from segwright.inference.ensemble import Ensemble
from segwright.inference.predictor import Cover, predict_slabs
from segwright.inference.recipe import OwnRecipe, Recipe
from segwright.planning.frame import Frame
from segwright.planning.plan import DataProfile, Plan
from segwright.storage.checkpoint import Checkpoint
from segwright.volumes.box import Array, Shape
from segwright.volumes.volume import Volume

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class Allowance:
    """What prediction may hold beyond the least that it needs. None of it changes a result."""

    sum_bytes: float = math.inf
    """For unfinished scores. If they need more, they go to a file in `scratch`."""
    scratch: Path | None = None
    all_members: bool = True
    """Whether the networks stay loaded, or take turns."""


_NO_LIMIT = Allowance()


class Model:
    """Made by `segwright.load` and `segwright.train`. Only `predict` is public."""

    def __init__(
        self, recipe: Recipe, ensemble: Ensemble, first_stage: "Model | None" = None, palette: Sequence[str] = ()
    ) -> None:
        self.recipe, self.ensemble, self.first_stage = recipe, ensemble, first_stage
        self.labels, self.device, self.palette = ensemble.labels, ensemble.device, palette

    def predict(self, image: PathLike | Sequence[PathLike] | Volume, *, tta: str = "auto") -> Volume:
        """The mask for a file, for the channel files of one case, or for a volume.

        It has the image's grid and the training labels' values. `tta` is `none`, `mirror` (over the axes mirrored in
        training) or `auto`, which mirrors where that is quick, or for an nnU-Net model where nnU-Net would.
        """
        if isinstance(image, str | os.PathLike):
            image = [image]
        name: object
        if isinstance(image, Volume):
            name, volume = "The volume", cleaned(image, "The volume", self.recipe.channels)
        elif isinstance(image, list | tuple) and image and all(isinstance(p, str | os.PathLike) for p in image):
            name, volume = Path(image[0]), self.read([Path(path) for path in image])
        else:
            raise InputError(
                f"A bare {type(image).__name__} has no axis order or voxel size. Give a path, or add the geometry: "
                "segwright.Volume(array[None], affine), or segwright.Volume.from_spacing(array[None], (z, y, x))."
            )
        return self.mask(volume, self.classes(volume, name, tta))

    def read(self, paths: Sequence[Path]) -> Volume:
        return read_image(paths, trust_grid=self.recipe.trust_grid, channels=self.recipe.channels)

    def prepare(self, image: Volume, name: object) -> tuple[Tensor, Frame]:
        """What the first network will see of a clean image."""
        if self.first_stage:
            return self.first_stage.prepare(image, name)
        return self.recipe.preprocess(with_channels(image, self.recipe.channels, name), name, None)

    def classes(
        self,
        image: Volume,
        name: object,
        tta: str,
        allowance: Allowance = _NO_LIMIT,
        prepared: tuple[Tensor, Frame] | None = None,
    ) -> Array:
        """The class index at each voxel of a clean image, before postprocessing."""
        require_tta(tta)
        if self.first_stage:
            earlier = image.holding(self.first_stage.classes(image, name, tta, allowance, prepared)[None])
            prepared = self.recipe.preprocess(with_channels(image, self.recipe.channels, name), name, earlier)
        classes = self._classify(*(prepared or self.prepare(image, name)), tta, allowance)
        if not allowance.all_members:
            self.ensemble.unload()
        return classes

    def mask(self, image: Volume, classes: Array) -> Volume:
        """Postprocessed, with the user's label values, as a file would hold it."""
        return image.holding(self.labels.to_stored(self.labels.to_values(self.recipe.tidy(classes))))

    def cover(self, shape: Shape, tta: str) -> Cover:
        window, axes = self.recipe.windows(shape, tta)
        return Cover(shape, window, axes, self.labels.outputs, len(self.ensemble.weights), self.device)

    def _classify(self, values: Tensor, frame: Frame, tta: str, allowance: Allowance) -> Array:
        member, cover = partial(self.ensemble.member, keep=allowance.all_members), self.cover(frame.resize.new, tta)
        slabs = predict_slabs(member, values, cover, room=allowance.sum_bytes, scratch=allowance.scratch)
        return frame.restore(slabs, partial(decide, scheme=self.labels, logits=self.ensemble.logits))


def own_model(checkpoint: Checkpoint, device: torch.device) -> Model:
    plan, data = Plan.model_validate(checkpoint.record["plan"]), DataProfile.model_validate(checkpoint.record["data"])
    weights = {name: value for name, value in checkpoint.group("model").items() if not name.startswith("side_head.")}
    ensemble = Ensemble(
        config=plan.network,
        channels=len(data.channels),
        labels=data.labels,
        weights=[lambda: weights],
        device=device,
        precision="fp32" if plan.precision == "fp32" else fastest_precision(device),
    )
    ensemble.member(0)  # so that damage shows now
    return Model(OwnRecipe(plan, data, device), ensemble, palette=plan.pictures.palette)
