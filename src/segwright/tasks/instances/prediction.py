"""Predict maps, and decode them into objects that each have an id."""

import math
from collections.abc import Iterable, Mapping
from functools import partial
from time import monotonic
from typing import Any

import numpy as np
import torch
from torch import Tensor

from segwright.data.object_classes import vote_on_classes
from segwright.errors import InputError
from segwright.inference.options import Options
from segwright.inference.prediction import BlendedScores, OutputSpec, Prediction, Transform, quantise
from segwright.inference.task import DecodingMemory, TaskPrediction, TuningTime
from segwright.planning.plan import Plan
from segwright.predictions.tables import add_class_column
from segwright.preprocessing.inverse import InverseTransform
from segwright.tasks.instances.decoders import PredictedMaps, join_sides, object_table
from segwright.tasks.instances.flows import reorient_flows
from segwright.tasks.instances.settings import DECODER_TARGETS, Decoder, Maps
from segwright.tasks.instances.stitching import InstanceSteps
from segwright.tasks.instances.tuning import TUNING_VOXELS, crop_for_tuning, tune_decoder
from segwright.volumes.box import Array, Shape
from segwright.volumes.ids import compute_moments, id_type
from segwright.volumes.resampling import Resize
from segwright.volumes.volume import ObjectMask, Volume, get_classes

_SECONDS_PER_CASE = 0.015
_SECONDS_PER_VOXEL = 2e-7
_EXPECTED_TRIALS = 25
_MAX_BUDGET_FRACTION = 0.05


class InstancePrediction(TaskPrediction):
    """Predicts masks of object ids, and a table of each case's objects."""

    plan: Plan
    numbers_objects = True
    case_table_folder = "objects"
    setting_sections = {"decoder": Decoder}  # noqa: RUF012 (a class variable of the base)
    output_settings = ("maps",)
    tuned_keys = ("decoder",)
    block_steps = InstanceSteps

    def __post_init__(self) -> None:
        super().__post_init__()
        self.decoder = Decoder.model_validate(self.tuned.get("decoder", self.plan.decoder))

    @property
    def ids_per_object(self) -> int:
        return 2 if self.decoder.name == "polarity" else 1

    @property
    def object_classes(self) -> dict[int, str]:
        return dict(enumerate(self.labels.object_classes, 1))

    def describe_outputs(self) -> OutputSpec:
        maps = self.plan.maps
        meaning = "Each channel is a map from 0 to 1, from which objects have to be decoded."
        if any(maps.is_signed):
            meaning += " A distance or a flow d, from -1 to 1, is given as (d + 1) / 2."
        return OutputSpec(
            names=maps.names,
            activate=maps.activate,
            meaning=meaning,
            value_ranges=[(-1 if is_signed else 0, 1) for is_signed in maps.is_signed],
            reorient=partial(reorient_maps, maps=maps) if {"affinity", "flow"} & maps.spans.keys() else None,
            can_swap_yx=set(maps.offsets.values()) == set(map(_swap_yx, maps.offsets.values())),
        )

    def choose_decoder(self, options: Options) -> Decoder:
        """Return the tuned decoder, overridden by any decoder settings in the options."""
        overrides = (options.settings.model_extra or {}).get("decoder", Decoder())
        return self.decoder.model_copy(update=overrides.model_dump(exclude_unset=True))

    def check_options(self, options: Options) -> None:
        super().check_options(options)
        name = self.choose_decoder(options).name
        target = DECODER_TARGETS[name]
        if target not in self.plan.maps.spans:
            raise InputError(f"The decoder {name} needs the target {target}, which this model did not learn.")

    def decode(self, scores: BlendedScores) -> Prediction:
        inverse = scores.inverse
        shape = (self.outputs.channels, *inverse.resize.old)
        probabilities = np.empty(shape, np.float32) if scores.options.probabilities else None
        predicted = self._collect_maps(scores, probabilities)
        maps = {} if probabilities is None else {"probabilities": scores.image.holding(inverse.uncrop(probabilities))}
        return Prediction(mask=self._find_objects(predicted, self.choose_decoder(scores.options), scores), maps=maps)

    def _find_objects(self, maps: PredictedMaps, decoder: Decoder, scores: BlendedScores) -> Volume:
        ids = maps.decode(decoder)
        mask = scores.image.holding(scores.inverse.uncrop(ids[None]).astype(id_type(int(ids.max()))))
        if not self.object_classes:
            return mask
        types = 1 + maps.values[maps.maps.spans["types"]].argmax(0).astype(np.uint8)
        classes = vote_on_classes(Volume.from_spacing(ids[None]), Volume.from_spacing(types[None]), self.object_classes)
        return ObjectMask.of(mask, classes)

    def wrap_maps(self, values: Array, inverse: InverseTransform) -> PredictedMaps:
        """Return maps, given as bytes on any part of the image's grid, ready to be decoded."""
        scale = np.divide(inverse.resize.old, inverse.resize.new)
        return PredictedMaps(values, self.plan.maps, tuple(scale), tuple(np.divide(self.plan.target_spacing, scale)))

    def encode_mask(self, mask: Volume) -> Volume:
        return mask

    def case_table(self, mask: Volume, options: Options) -> Iterable[list[Any]]:
        mask = mask.in_order("zyx")
        rows = object_table([compute_moments(join_sides(mask.array[0], self.choose_decoder(options)))[1:]], mask)
        return add_class_column(rows, get_classes(mask))

    def decoding_memory(self, voxels: int, network_voxels: int, options: Options) -> DecodingMemory:
        channels = self.outputs.channels
        decoder_bytes = {
            "mutex": 200 + 30 * channels,
            "affinity-components": 130,
            "agglomeration": 36 + 4 * channels,
            "flow": 90,
        }
        bytes_per_voxel = channels + decoder_bytes.get(self.choose_decoder(options).name, 44)
        return DecodingMemory(voxels * channels, voxels * bytes_per_voxel)

    def estimate_tuning(self, cases: int, voxels: float, budget: float) -> TuningTime:
        search = _EXPECTED_TRIALS * _SECONDS_PER_VOXEL * min(cases * voxels, TUNING_VOXELS)
        decoding = cases * (_SECONDS_PER_CASE + 2 * _SECONDS_PER_VOXEL * voxels)
        return TuningTime(min(search, _MAX_BUDGET_FRACTION * budget), min(decoding, _MAX_BUDGET_FRACTION * budget))

    def tune(
        self, cases: Iterable[tuple[str, BlendedScores, Any]], total: int, deadline: float, time: TuningTime
    ) -> tuple[dict[str, Any], dict[str, Prediction]]:
        start_time = monotonic()
        predicted = []
        samples = []
        voxels = 0
        for name, scores, label in cases:
            maps = self._collect_maps(scores)
            predicted.append((name, maps, scores))
            samples.append(crop_for_tuning(maps, scores.inverse.orientation.apply(label).read(scores.inverse.crop)[0]))
            voxels += math.prod(scores.image.shape)
            if voxels >= TUNING_VOXELS or monotonic() > (start_time + deadline) / 2:
                break
        if not samples:
            return {}, {}
        remaining_seconds = (monotonic() - start_time) * (total / len(samples) - 1)
        search_deadline = max(deadline - remaining_seconds - time.decoding, monotonic() + time.search)
        decoder = tune_decoder(self.plan.decoder, samples, search_deadline)
        final = {name: Prediction(mask=self._find_objects(maps, decoder, scores)) for name, maps, scores in predicted}
        return {"decoder": decoder.model_dump(mode="json")}, final

    def describe_decoding(self) -> object:
        return dict(self.decoder)

    def describe_tuning(self, cases: int) -> dict[str, Any]:
        tuned_on = 0 if self.decoder == self.plan.decoder else cases
        return {"decoder": self.decoder.model_dump(exclude_none=True), "tuned_on": tuned_on}

    def _collect_maps(self, scores: BlendedScores, unrounded: Array | None = None) -> PredictedMaps:
        """Return the maps on the cropped image's grid, in the network's orientation. `unrounded` is filled too."""
        resize = scores.inverse.resize
        values = np.empty((self.outputs.channels, *resize.old), np.uint8)
        for box, tile in Resize(resize.new, resize.old).tiles(scores.slabs):
            values[:, *box.slices] = quantise(tile)
            if unrounded is not None:
                unrounded[:, *box.slices] = tile.cpu().numpy()
        return self.wrap_maps(values, scores.inverse)


def reorient_maps(batch: Tensor, transform: Transform, maps: Maps) -> Tensor:
    """Correct the maps that have a direction, after a transform of the image has been undone."""
    batch = reorient_affinities(batch, transform, maps.offsets)
    return reorient_flows(batch, transform, maps.spans["flow"]) if "flow" in maps.spans else batch


def reorient_affinities(batch: Tensor, transform: Transform, offsets: Mapping[int, Shape]) -> Tensor:
    """Swap the affinities of swapped axes, and shift those of flipped ones. `offsets` is keyed by channel."""
    if transform.swaps:
        swapped = {_swap_yx(offset): channel for channel, offset in offsets.items()}
        batch = batch[:, [swapped[offsets[c]] if c in offsets else c for c in range(batch.shape[1])]]
    for channel, offset in offsets.items():
        for axis in transform.flips:
            if offset[axis]:
                batch[:, channel] = batch[:, channel].roll(offset[axis], axis + 1)
                batch[:, channel].movedim(axis + 1, 0)[: offset[axis]] = torch.nan
    return batch


def _swap_yx(offset: Shape) -> Shape:
    return (*offset[:-2], offset[-1], offset[-2])
