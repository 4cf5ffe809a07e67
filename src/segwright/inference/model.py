"""The trained model, which turns an image into a prediction on the image's grid."""

import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from segwright.arguments import check_arguments
from segwright.data.labels.scheme import LabelScheme
from segwright.engine.devices import is_out_of_memory
from segwright.errors import InputError, format_shape
from segwright.inference.ensemble import Ensemble, hash_weights
from segwright.inference.options import Options, PredictionSettings, parse_settings
from segwright.inference.prediction import BlendedScores, Prediction, encode_map, identity_transform
from segwright.inference.preprocessor import Image, LoadedImage, Preprocessor
from segwright.inference.series import predict_series
from segwright.inference.sliding_window import SlidingWindow
from segwright.inference.sources import Source, pad_source, tensor_source
from segwright.inference.task import TaskPrediction
from segwright.inference.tiling import max_tile_voxels, plan_tiling
from segwright.inference.tta import list_transforms
from segwright.networks.architecture import round_up_shape
from segwright.planning.distribution.image_warnings import is_pooling, pool_warnings
from segwright.preprocessing.inverse import InverseTransform
from segwright.volumes.box import Array, Box, Shape
from segwright.volumes.formats.header import UnevenSlices, repeat_acquired_slices
from segwright.volumes.frames import as_frame
from segwright.volumes.volume import Volume

_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Details:
    """A mask with its probabilities, its confidence and any maps of uncertainty, as `Model.details` returns them."""

    mask: Volume
    probabilities: Volume
    confidence: float
    variance: Volume | None = None
    entropy: Volume | None = None
    mutual_information: Volume | None = None


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """A trained model, as `segwright.load` and `segwright.train` return it. Only `predict` and `details` are public."""

    preprocessor: Preprocessor
    ensemble: Ensemble
    task: TaskPrediction
    postprocessing: Sequence[Callable[[Array], None]] = ()
    """Steps that change a mask's array in place."""
    first_stage: "Model | None" = None
    """For a cascade, the model whose mask is an additional input."""
    submodels: Sequence["Model"] = ()
    """An ensemble's models, if they cannot share windows. The other fields are then those of the first model."""
    path: Path | None = None
    """The run or the file that it was loaded from, if one path gives this model."""

    @check_arguments
    def predict(
        self,
        image: Image = (),
        *,
        text: str | None = None,
        tta: str | int = "auto",
        combine: str = "mean",
        repeats: int = 1,
        link: bool = False,
        settings: Mapping[str, Any] | None = None,
    ) -> Any:
        """Return the mask of a file, array, volume, SimpleITK or nibabel image, or a list with one for each channel.

        It is a `Volume` on the image's grid, with the training labels' values or an id for each object. `tta` is
        `none`, `mirror` (over the axes mirrored in training), `auto`, which mirrors if that is fast (an nnU-Net
        model mirrors as in nnU-Net), or 4, 8 or 16. `combine` takes the `mean`, `min` or `max` of the passes.
        `repeats` above 1 is Monte-Carlo dropout. `link` joins objects from frame to frame. `settings` are those of
        `predict --set`, such as `channels`, `spacing` and `scale`. If objects have classes, the mask's `classes` gives
        each one's by its id.

        A model that counts, detects or classifies returns a dictionary instead: see `docs/how-to/tasks.md`. A text
        classifier takes a string, by position or as `text`.
        """
        options = Options(tta=str(tta), combine=combine, repeats=repeats, link=link, settings=parse_settings(settings))
        return self.task.result(self._predict_given(image if text is None else text, options))

    @check_arguments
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
        """Return the same mask as `predict`, with its probabilities, its confidence and optional uncertainty maps."""
        options = Options(tta=str(tta), combine=combine, repeats=repeats, settings=parse_settings(settings))
        options = replace(options, probabilities=True, uncertainty=uncertainty, confidence=self.has_confidence)
        prediction = self._predict_given(image, options)
        assert prediction.mask
        confidence = math.nan if prediction.confidence is None else prediction.confidence
        maps = {name: encode_map(name, volume, options.settings) for name, volume in prediction.maps.items()}
        return Details(self.task.encode_mask(prediction.mask), confidence=confidence, **maps)

    def _predict_given(self, source: Image, options: Options) -> Prediction:
        self.check_options(options)
        if options.settings.scale == "auto":
            raise InputError('The scale is estimated from all images at once. Call segwright.predict(scale="auto").')
        return self.adapt(options.settings).predict_case(source, options)

    def adapt(self, settings: PredictionSettings) -> "Model":
        """Return the model that reads and scales images as the settings `channels`, `spacing` and `scale` say."""
        if not (settings.channels or settings.spacing or settings.scale):
            return self
        if self.preprocessor.takes_texts:
            raise InputError("channels, spacing and scale are for images, and this model takes texts. Leave them out.")
        if settings.scale and not self.can_rescale:
            raise InputError("--scale is not for nnU-Net's models, or those that resize each image. Leave it out.")
        first_stage = self.first_stage and self.first_stage.adapt(settings)
        submodels = [model.adapt(settings) for model in self.submodels]
        preprocessor = self.preprocessor.adapt(settings)
        return replace(self, preprocessor=preprocessor, first_stage=first_stage, submodels=submodels)

    def predict_case(self, source: Image | LoadedImage, options: Options | None = None) -> Prediction:
        """Read, preprocess, predict and decode one case. The options must have passed `check_options`."""
        options = options or Options()
        image = self.preprocessor.open(source)
        frames = self.preprocessor.list_frames(image.volume) if self.task.writes_masks else []
        if not frames:
            return self.within_memory(lambda: self._predict_image(image, options))

        def predict_frame(index: int) -> Prediction:
            frame = LoadedImage(as_frame(image.crop(frames[index]), self.preprocessor.dims), image.name)
            return self.predict_case(frame, options.for_part(index, len(frames)))

        with pool_warnings(enabled=not is_pooling()):
            return predict_series(image.volume, frames, predict_frame, self.task.ids_per_object, link=options.link)

    def within_memory(self, work: Callable[[], _Result]) -> _Result:
        """Return the result of some work with this model. If its GPU runs out of memory, step down and redo it."""
        while True:
            try:
                return work()
            except RuntimeError as error:
                if not (is_out_of_memory(error) and self.ensemble.step_down()):
                    raise

    def _predict_image(self, image: LoadedImage, options: Options) -> Prediction:
        if self.submodels:
            scores = self._average_submodels(image, options)
        else:
            values, inverse = self._preprocess(image, options.for_part(0, 2))
            options = options.for_part(1, 2) if self.first_stage else options
            slabs = self.predict_slabs(values, inverse.resize.new, options)
            are_logits = self.ensemble.averages_logits and options.is_additive
            scores = BlendedScores(slabs, inverse, image.volume, options, are_logits)

        # The sliding window runs lazily, as the task reads each slab, resamples it to the image's grid and decodes it.
        prediction = self.task.decode(scores)
        if not options.budget.keeps_all_networks:
            self.ensemble.unload()

        for step in self.postprocessing:
            assert prediction.mask
            step(np.asarray(prediction.mask.voxels)[0])
        if prediction.mask and isinstance(image.volume.header, UnevenSlices):
            mask = prediction.mask.holding(repeat_acquired_slices(prediction.mask.array, image.volume))
            return replace(prediction, mask=mask)
        return prediction

    def predict_slabs(
        self, image: Tensor | Source, shape: Shape, options: Options, region: Box | None = None
    ) -> Iterator[Tensor]:
        """Yield the ensemble's scores for a preprocessed image of that shape, or for a region of it, in slabs."""
        windows = self.sliding_window(shape, options, region)
        if windows.shape != shape:
            source = tensor_source(image) if isinstance(image, Tensor) else image
            image = pad_source(source, shape, options.settings.pads(len(shape)), options.settings.pad_mode)
        return self.ensemble.predict(image, windows, options, f"dropout at {region.start}" if region else "dropout")

    def sliding_window(self, shape: Shape, options: Options, region: Box | None = None) -> SlidingWindow:
        """Return the windows for an image of that shape on the network's grid, or for a region of it."""
        dims = len(shape)
        outputs = self.task.outputs
        planned = self.preprocessor.plan_windows(shape, options.tta, self.device)
        window = options.settings.per_axis("window", dims)
        stride = options.settings.per_axis("stride", dims) or (None if window else planned.stride)
        window = round_up_shape(window, (1, *self.ensemble.architecture.divisor)[-dims:]) if window else planned.window
        if stride and any(map(operator.gt, stride, window)):
            cause = f"The stride, {format_shape(stride)}, would leave gaps between windows of {format_shape(window)}."
            raise InputError(f"{cause} Lower it.")
        transforms = []
        if outputs.reorient or not options.is_additive:
            transforms = list_transforms(options.tta, planned.mirror_axes, window, self.preprocessor.spacing)
            if transforms[-1].swaps and not outputs.can_swap_yx:
                raise InputError(f"tta {options.tta} swaps y and x, along which this model's outputs differ. Give 4.")
        pads = options.settings.pads(dims)
        padded = tuple(length + sum(pad) for length, pad in zip(shape, pads, strict=True))
        windows = SlidingWindow(
            shape=padded,
            region=(region or Box.of(shape)).moved(tuple(before for before, _ in pads)),
            window=window,
            stride=stride,
            mirror_axes=() if transforms else planned.mirror_axes,
            transforms=transforms,
            blending=options.settings.blending,
            channels=2 * outputs.channels + 1 if options.uncertainty else outputs.channels,
            members=len(self.ensemble.weights),
            device=self.device,
            is_frugal=self.ensemble.is_frugal,
        )
        if not (planned.drafted_window and outputs.classes and options.allows_draft):
            return windows
        architecture = self.ensemble.architecture
        tiling = plan_tiling(padded, planned.drafted_window, architecture.divisor, max_tile_voxels(architecture))
        if tiling is None:
            return windows
        tiling = replace(tiling, mirror_axes=planned.tile_mirror_axes)
        return replace(windows, window=planned.drafted_window, stride=None, tiling=tiling)

    def check_options(self, options: Options) -> None:
        """Raise an `InputError` for options that this model does not support for any image."""
        if self.submodels and options.uncertainty:
            raise InputError("Maps of uncertainty need models of one plan, as a cross-validation's are. These differ.")
        for model in self.submodels or [self]:
            model.task.check_options(options)
            model.ensemble.check_options(options)
            model.sliding_window((1,) * len(model.preprocessor.spacing), options)

    def preprocess_ahead(self, image: LoadedImage) -> LoadedImage:
        """Return the image with its preprocessed input for the model's first network attached."""
        if self.preprocessor.list_frames(image.volume):
            return image
        if self.first_stage:
            return self.first_stage.preprocess_ahead(image)
        return replace(image, preprocessed=self.preprocessor.preprocess(image))

    def network_digests(self) -> list[str]:
        """Return a digest of each network's weights, sorted. An export has the same digests as its run."""
        digests: list[str] = []
        for part in self.parts:
            digests += part.ensemble.source_digests or [hash_weights([load])[:24] for load in part.ensemble.weights]
        return sorted(digests)

    def clone(self) -> "Model":
        """Return a copy that loads separate networks, for use in another thread."""
        first_stage = self.first_stage and self.first_stage.clone()
        submodels = [model.clone() for model in self.submodels]
        return replace(self, ensemble=replace(self.ensemble), first_stage=first_stage, submodels=submodels)

    def on(self, device: torch.device) -> "Model":
        """Return the model on another device, or itself if that is its own."""
        if device == self.device:
            return self
        moved = self.clone()
        for model in (moved, *moved.parts):
            model.ensemble.move_to(device)
        return moved

    @property
    def parts(self) -> list["Model"]:
        """The single-stage models that make up this model: itself and its first stage, or those of its submodels."""
        if self.submodels:
            return [part for model in self.submodels for part in model.parts]
        return [self, self.first_stage] if self.first_stage else [self]

    @property
    def labels(self) -> LabelScheme:
        return self.task.labels

    @property
    def device(self) -> torch.device:
        return self.ensemble.device

    @property
    def can_rescale(self) -> bool:
        """Whether its networks work at a voxel size of a plan's, which `scale` can change."""
        plans = [part.task.plan for part in self.parts]
        return all(plan and not plan.image_side and not plan.planning.whole_images for plan in plans)

    @property
    def has_confidence(self) -> bool:
        return self.task.outputs.classes is not None

    @property
    def has_volumes(self) -> bool:
        """Whether its masks are of classes in 3D, whose volumes `predict` tabulates."""
        return self.task.outputs.classes is not None and self.preprocessor.takes_volumes

    def _preprocess(self, image: LoadedImage, options: Options) -> tuple[Tensor, InverseTransform]:
        if self.first_stage is None:
            return image.preprocessed or self.preprocessor.preprocess(image)
        first_options = Options(tta=options.tta, budget=options.budget, on_progress=options.on_progress)
        mask = self.first_stage.predict_case(image, first_options).mask
        assert mask
        return self.preprocessor.preprocess(image, mask.holding(self.labels.to_classes(mask.array)))

    def _average_submodels(self, image: LoadedImage, options: Options) -> BlendedScores:
        """Return the mean of the submodels' probabilities, averaged on the image's grid."""
        shape = image.volume.shape
        with_probabilities = replace(options, probabilities=True, confidence=False)
        mean = np.zeros((self.task.outputs.channels, *shape), np.float32)
        for index, model in enumerate(self.submodels):
            volume = model.preprocessor.reading.order_channels(image.volume, image.name)
            ordered = LoadedImage(volume, image.name, None if index else image.preprocessed)
            part = with_probabilities.for_part(index, len(self.submodels))
            prediction = replace(model, postprocessing=()).predict_case(ordered, part)
            mean += prediction.maps.pop("probabilities").array / len(self.submodels)
        return BlendedScores(torch.from_numpy(mean).split(1, 1), identity_transform(shape), image.volume, options)
