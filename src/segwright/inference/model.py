"""A trained model: from an image to a mask on the image's own grid."""

import copy
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from segwright.data.findings import Prediction
from segwright.data.images import read_image, with_channels
from segwright.errors import InputError, format_shape
from segwright.inference.confidence import Confidence
from segwright.inference.decoding import activate, decide
from segwright.inference.ensemble import Ensemble
from segwright.inference.given_images import open_given
from segwright.inference.options import MAPS, Options, adjustments
from segwright.inference.plausibility import plausible_confidence
from segwright.inference.predictor import SlidingWindow, WindowNetwork, predict_slabs
from segwright.inference.preprocessor import PlanPreprocessor, Preprocessor
from segwright.inference.sources import Source, of_tensor, padded
from segwright.inference.storing import as_saved
from segwright.inference.transforms import Transform, dropout_layers, transform_set, uncertainty_maps
from segwright.planning.topology import round_up_shape
from segwright.preprocessing.inverse import InverseTransform
from segwright.randomness import torch_seed
from segwright.storage.paths import PathLike
from segwright.volumes.box import Array, Box, Shape
from segwright.volumes.foreign import ForeignImage
from segwright.volumes.volume import Volume

Image = PathLike | Sequence[PathLike] | Volume | ForeignImage | Sequence[Volume | ForeignImage]


@dataclass(frozen=True)
class Allowance:
    """What prediction may hold beyond the least that it needs. None of it changes a result."""

    sum_bytes: float = math.inf
    """For unfinished scores. If they need more, they go to a file in `scratch`."""
    scratch: Path | None = None
    all_members: bool = True
    """Whether the networks stay loaded, or take turns."""


@dataclass(frozen=True)
class Result:
    """On the image's grid, before postprocessing."""

    classes: Array
    maps: dict[str, Array] = field(default_factory=dict)
    """Channels first: `probabilities` and the maps of uncertainty, as far as they were asked for."""
    confidence: float | None = None
    finding: Prediction | None = None
    """From a model whose result is a table. Unless it counts, its `classes` are empty."""


@dataclass(frozen=True)
class Details:
    """What `Model.details` returns."""

    mask: Volume
    probabilities: Volume
    confidence: float
    variance: Volume | None = None
    entropy: Volume | None = None
    mutual_information: Volume | None = None


NO_LIMIT = Allowance()


class Model:
    """Made by `segwright.load` and `segwright.train`. Only `predict` and `details` are public."""

    def __init__(
        self, recipe: Preprocessor, ensemble: Ensemble, first_stage: "Model | None" = None, palette: Sequence[str] = ()
    ) -> None:
        self.recipe, self.ensemble, self.first_stage = recipe, ensemble, first_stage
        self.labels, self.device, self.palette = ensemble.labels, ensemble.device, palette

    def predict(
        self,
        image: Image,
        *,
        tta: str | int = "auto",
        combine: str = "mean",
        repeats: int = 1,
        settings: Mapping[str, Any] | None = None,
    ) -> Any:
        """The mask, as a `Volume`, for a file, a volume, a SimpleITK or nibabel image, or a list with one a channel.

        It has the image's grid, and the training labels' values or an id for each object. `tta` is `none`, `mirror`
        (over the axes mirrored in training), `auto`, which mirrors where that is quick, or for an nnU-Net model where
        nnU-Net would, or 4, 8 or 16. The passes are combined by their `mean`, `min` or `max`. `repeats` above 1 is
        Monte-Carlo dropout. `settings` are those of `predict --set`.

        A model that counts, detects or classifies returns a dictionary instead: see `docs/how-to/tasks.md`.
        """
        options = Options(tta=str(tta), combine=combine, repeats=repeats, more=adjustments(settings or {}))
        self.require(options)
        volume, name = open_given(image, self.recipe)
        return self.answer(volume, self.infer(volume, name, options))

    def details(
        self,
        image: Image,
        *,
        tta: str | int = "auto",
        combine: str = "mean",
        repeats: int = 1,
        uncertainty: bool = False,
        settings: Mapping[str, Any] | None = None,
    ) -> Details:
        """As `predict`, with the probabilities and the confidence, and if asked the maps of uncertainty."""
        options = Options(
            tta=str(tta),
            combine=combine,
            repeats=repeats,
            probabilities=True,
            uncertainty=uncertainty,
            confidence=not self.ensemble.maps,
            more=adjustments(settings or {}),
        )
        self.require(options)
        volume, name = open_given(image, self.recipe)
        result = self.infer(volume, name, options)
        confidence = math.nan if result.confidence is None else result.confidence
        return Details(
            mask=self.mask(volume, result.classes), confidence=confidence, **as_saved(volume, result.maps, options)
        )

    @property
    def parts(self) -> Sequence["Model"]:
        """Each with a recipe and an ensemble of its own."""
        return [self, *filter(None, [self.first_stage])]

    def answer(self, image: Volume, result: Result) -> Any:
        return self.mask(image, result.classes)

    def twin(self) -> "Model":
        """With networks of its own, for another thread."""
        twin = copy.copy(self)
        twin.ensemble, twin.first_stage = (
            replace(self.ensemble, _loaded={}),
            self.first_stage and self.first_stage.twin(),
        )
        return twin

    def read(self, paths: Sequence[Path]) -> Volume:
        recipe = self.recipe
        return read_image(paths, trust_grid=recipe.trust_grid, channels=recipe.channels, reading=recipe.reading)

    def require(self, options: Options) -> None:
        """Refuses what this model cannot do for any image."""
        ensemble = self.ensemble
        if options.more.decoder.model_fields_set and not ensemble.maps:
            raise InputError("The decoder's settings are for a model of objects, and this one gives classes.")
        if options.more.batch_statistics and (ensemble.build or ensemble.is_graph):
            raise InputError("batch_statistics is for Segwright's and nnU-Net's networks. Leave it out.")
        if options.repeats > 1 and ensemble.is_graph:
            raise InputError("An ONNX model has no dropout to repeat. Give the run, or its .safetensors export.")
        if options.repeats > 1 and not dropout_layers(ensemble.network(0)):
            raise InputError(
                "This model has no dropout, so repeats would all be alike. Train with network.dropout=0.2."
            )
        window = self.cover(smallest := (1,) * len(self.recipe.spacing), options).window
        if not self.is_plain(options):
            self._transforms(smallest, window, options)

    def prepare(self, image: Volume, name: object) -> tuple[Tensor, InverseTransform]:
        """What the first network will see of a clean image."""
        if self.first_stage:
            return self.first_stage.prepare(image, name)
        return self.recipe.preprocess(with_channels(image, self.recipe.channels, name), name, None)

    def infer(
        self,
        image: Volume,
        name: object,
        options: Options,
        allowance: Allowance = NO_LIMIT,
        prepared: tuple[Tensor, InverseTransform] | None = None,
    ) -> Result:
        """For a clean image."""
        if self.first_stage:
            earlier = self.first_stage.infer(image, name, Options(tta=options.tta), allowance, prepared).classes
            channels = with_channels(image, self.recipe.channels, name)
            prepared = self.recipe.preprocess(channels, name, image.holding(earlier[None]))
        result = self._infer(*(prepared or self.prepare(image, name)), options, allowance)
        if not allowance.all_members:
            self.ensemble.unload()
        if result.confidence is None:
            return result
        confidence = plausible_confidence(result.confidence, image, result.classes, self.labels, self.recipe)
        return replace(result, confidence=confidence)

    def mask(self, image: Volume, classes: Array) -> Volume:
        """Postprocessed, with the user's label values, as a file would hold it."""
        return image.holding(self.labels.to_stored(self.labels.to_values(self.recipe.tidy(classes))))

    def cover(self, shape: Shape, options: Options, part: Box | None = None) -> SlidingWindow:
        """For an image of that shape on the network's grid, or for a part of it."""
        (window, axes), more, dims = self.recipe.windows(shape, options.tta), options.more, len(shape)
        if wanted := more.on_axes("window", dims):
            window = round_up_shape(wanted, (1, *self.ensemble.config.divisor)[-dims:])
        if (stride := more.on_axes("stride", dims)) and any(map(operator.gt, stride, window)):
            raise InputError(
                f"The stride, {format_shape(stride)}, would leave gaps between windows of {format_shape(window)}. Lower it."
            )
        if not (wanted or stride) and isinstance(self.recipe, PlanPreprocessor):
            stride = self.recipe.stride(shape, options.tta)
        pads, outputs = more.pads(dims), self.ensemble.outputs
        return SlidingWindow(
            tuple(length + sum(pad) for length, pad in zip(shape, pads, strict=True)),
            window,
            axes if self.is_plain(options) else (),
            2 * outputs + 1 if options.uncertainty else outputs,
            len(self.ensemble.weights),
            self.device,
            stride,
            more.blending,
            (part or Box.of(shape)).moved(tuple(before for before, _ in pads)),
        )

    def is_plain(self, options: Options) -> bool:
        """Neither an affinity nor a box's offset can simply be flipped back."""
        return options.is_plain and not (self.ensemble.offsets or self.ensemble.has_boxes)

    def scores(
        self, image: Tensor | Source, shape: Shape, options: Options, allowance: Allowance, part: Box | None = None
    ) -> Iterator[Tensor]:
        """Of a preprocessed image or a part of it, in slabs."""
        cover = self.cover(shape, options, part)
        member = self._member(shape, cover, options, part, keep=allowance.all_members)
        if cover.shape != shape:
            source = of_tensor(image) if isinstance(image, Tensor) else image
            image = padded(source, shape, options.more.pads(len(shape)), options.more.pad_mode)
        return predict_slabs(member, image, cover, room=allowance.sum_bytes, scratch=allowance.scratch)

    def _member(
        self, shape: Shape, cover: SlidingWindow, options: Options, part: Box | None, *, keep: bool
    ) -> Callable[[int], WindowNetwork]:
        if self.ensemble.measures != options.more.batch_statistics:  # the loaded networks have the other norms
            self.ensemble = replace(self.ensemble, measures=options.more.batch_statistics, _loaded={})
        if self.is_plain(options):
            return partial(self.ensemble.member, keep=keep)
        purpose = "dropout" if part is None else f"dropout at {part.start}"
        sources = [torch.Generator(self.device).manual_seed(torch_seed(0, purpose, i)) for i in range(cover.members)]
        transforms = self._transforms(shape, cover.window, options)
        return partial(
            self.ensemble.thorough_member, transforms=transforms, options=options, sources=sources, keep=keep
        )

    def _transforms(self, shape: Shape, window: Shape, options: Options) -> Sequence[Transform]:
        transforms = transform_set(options.tta, self.recipe.windows(shape, options.tta)[1], window, self.recipe.spacing)
        offsets = set(self.ensemble.offsets.values())
        if transforms[-1].swaps and offsets != {(*offset[:-2], offset[-1], offset[-2]) for offset in offsets}:
            raise InputError(f"tta {options.tta} swaps y and x, along which this model's affinities differ. Give 4.")
        return transforms

    def _infer(self, values: Tensor, frame: InverseTransform, options: Options, allowance: Allowance) -> Result:
        labels, logits, confidence = self.labels, self.ensemble.logits and options.is_plain, Confidence(self.labels)

        def measured(slabs: Iterable[Tensor]) -> Iterator[Tensor]:
            for slab in slabs:
                if options.confidence:
                    confidence.add(activate(slab, labels) if logits else slab[: labels.outputs])
                yield uncertainty_maps(slab, sigmoid=labels.regions) if options.uncertainty else slab

        kept = self._outside(frame, options, logits=logits)
        slabs = self.scores(values, frame.resize.new, options, allowance)
        classes = frame.restore(
            measured(slabs), lambda tile: decide(tile[: labels.outputs], labels, logits=logits), kept
        )
        maps = {}
        if kept is not None:
            for plane in kept.swapaxes(0, 1) if logits else ():
                plane[:] = activate(torch.from_numpy(plane), labels).numpy()
            scores, rest = np.split(frame.orientation.undo(kept), [labels.outputs])
            maps = ({"probabilities": scores} if options.probabilities else {}) | dict(
                zip(MAPS, rest[:, None], strict=False)
            )
        return Result(classes, maps, confidence.value if options.confidence else None)

    def _outside(self, frame: InverseTransform, options: Options, *, logits: bool) -> Array | None:
        """Room for the maps, filled as for what the crop leaves out: certain background."""
        if not (options.probabilities or options.uncertainty):
            return None
        channels = self.labels.outputs + len(MAPS) * options.uncertainty
        kept = np.full((channels, *frame.orientation.shape), -1e4 if logits else 0, np.float32)
        if not self.labels.regions:
            kept[0] = 1
        return kept
