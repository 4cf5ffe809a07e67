"""Predict a large volume block by block, in resumable steps. Each reads only the input and earlier stages' results."""

import math
import operator
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial, reduce
from itertools import chain
from typing import Any, ClassVar
from zipfile import BadZipFile

import numpy as np
import torch
from torch import Tensor

from segwright.inference.blocks.areas import Area, Cells, PartialArea, Region
from segwright.inference.blocks.job import BlockJob, Layout
from segwright.inference.blocks.sparse_windows import SparseWindows
from segwright.inference.model import Model
from segwright.inference.prediction import quantise
from segwright.inference.preprocessor import PlanPreprocessor
from segwright.inference.sources import file_source
from segwright.logs import log
from segwright.preprocessing.glass import surround_tissue
from segwright.preprocessing.image_files import ImageFiles
from segwright.preprocessing.inverse import InverseTransform
from segwright.preprocessing.normalisation import is_per_image
from segwright.preprocessing.pipeline import CROP_MARGIN, normalise_channel
from segwright.preprocessing.robust import ImageMeasurements, measure_image
from segwright.preprocessing.slides import sample_tissue, survey_slide
from segwright.preprocessing.statistics import BoxStatistics
from segwright.preprocessing.tiles import array_reader
from segwright.volumes.blocks import Blocks
from segwright.volumes.box import Array, Box, Shape
from segwright.volumes.calibration import calibrate
from segwright.volumes.resampling import Resize
from segwright.volumes.slides import choose_level
from segwright.volumes.volume import Volume

Results = dict[str, Array]
_MAX_COARSEST_LEVEL_SIDE = 64


@dataclass(frozen=True)
class Stage:
    """Steps that are independent of each other. Each is one call of the method `Steps._<name>`."""

    name: str
    grid: Blocks | None = None
    """The blocks that each get a step, or None for a single step that runs in the main process."""
    title: str = ""
    images: tuple[str, ...] = ()
    """The images that the stage creates or writes to."""
    level: int | None = None

    @property
    def key(self) -> str:
        return self.name if self.level is None else f"{self.name}{self.level}"


class Steps:
    """Predicts a mask whose voxels are decided one by one. A task that decodes differently subclasses it."""

    first_images: ClassVar[tuple[str, ...]] = ("mask",)
    """The images that `_begin` creates. The first stores the network's scores after `encode`."""

    def __init__(self, job: BlockJob, layout: Layout, has_pyramid: bool, model: Model) -> None:
        assert isinstance(model.preprocessor, PlanPreprocessor)
        self.model = model
        self.task = model.task
        self.preprocessor = model.preprocessor
        self.plan = model.preprocessor.plan
        self.options = job.options
        self.store = job.store
        self.layout = layout
        self.has_pyramid = has_pyramid
        self.path = job.images[0]
        self.files = ImageFiles(job.images, model.preprocessor.channels, model.preprocessor.reading)
        self.open_level = cache(self.store.level)

    def encode(self, scores: Tensor) -> Array:
        """Return what is stored for a tile of scores, channels first."""
        return self._encode_classes(self.task.decide(scores).cpu().numpy())

    def encode_background(self) -> Array:
        """Return what is stored for a voxel that was cropped away, shaped (channels, 1, ...)."""
        return self._encode_classes(np.zeros((1,) * len(self.layout.shape), np.int32))

    def decoding_stages(self) -> Iterator[Stage]:
        """Yield the stages that compute the image `mask` from the output of the `predict` stage."""
        yield from ()

    def case_table(self) -> Iterable[list[Any]]:
        """Return the same rows as the task's `case_table` would for the whole mask."""
        raise NotImplementedError

    def open_types(self) -> Volume | None:
        """Return for each voxel the number, from 1, of its likeliest class of objects, if objects have classes."""
        return None

    def check_image(self) -> None:
        """Refuse an image that the model cannot take, and warn of an unusual one. A slide's warnings come later."""
        if self.is_slide:
            self.files.read_corner(Box.of(self.layout.shape))
        else:
            self.preprocessor.check_image(self.header, self.files.reader(), self.path)

    def stages(self) -> Iterator[Stage]:
        """Yield all the stages, in order."""
        if self.is_slide:
            yield Stage("survey")
        elif self.plan.preprocessing == "robust":
            yield Stage("sample")
        elif self.plan.crop or any(map(is_per_image, self.plan.normalisation)):
            yield Stage("measure", self.layout.pieces, "measuring")
            yield Stage("pool")
        yield Stage("begin", images=(*self.first_images, *self._probability_images()))
        yield Stage("predict", self.layout.blocks, "predicting", (self.first_images[0], *self._probability_images()))
        yield from self.decoding_stages()
        for level in range(1, len(self.pyramid_steps) + 1):
            yield Stage("shrink", self._pyramid_tiles(level), "making the pyramid", ("mask",), level)

    def run(self, stage: Stage, index: Shape = ()) -> None:
        """Run one step, and record it as done."""
        arguments = [argument for argument in (index or None, stage.level) if argument is not None]
        results = self.model.within_memory(lambda: getattr(self, f"_{stage.name}")(*arguments)) or {}
        self.store.finish(stage.key, index, results | self._stored_sizes(stage, index))

    def run_all(self, run_stage: Callable[[Stage], None]) -> None:
        """Run every unfinished step. `run_stage` runs the steps of a stage that has a grid, in any order."""
        for stage in self.stages():
            damaged = [index for index in stage.grid or [()] if self._is_damaged(stage, index)]
            for index in damaged:
                self.store.step(stage.key, index).unlink()
            if damaged:
                message = "%s: the files of %d finished step(s) are lost or damaged. Those are done again."
                log.warning(message, self.store.folder, len(damaged))
            if stage.grid:
                run_stage(stage)
            elif not self.store.step(stage.key).exists():
                self.run(stage)

    def create_image(self, name: str, channels: int, dtype: np.dtype[np.generic]) -> None:
        """Create an empty image on the input's grid. The mask gets a level for each of the `pyramid_steps`."""
        from segwright.volumes.formats import ome_zarr  # zarr is slow to import

        factors = self.pyramid_steps if name == "mask" else ()
        ome_zarr.create(self.store.image(name), self.header, channels, dtype, self.layout.chunk, factors)

    @cached_property
    def header(self) -> Volume:
        return calibrate(self.files.header, self.files.reading.given_spacing)

    @cached_property
    def is_slide(self) -> bool:
        """Whether glass is skipped. A job that a release began without a survey goes on without one."""
        is_unsurveyed = self.store.step("begin").exists() and not self.store.step("survey").exists()
        return bool(self.files.levels) and not is_unsurveyed

    @cached_property
    def area(self) -> Area:
        """The part that is predicted: all that a region outlines, or else a slide's tissue, or else everything."""
        if self.options.region:
            return Region.load(self.options.region, self.layout.shape, self.path)
        return Cells(self.store.results("survey", (), "cells")[0], self.layout.shape) if self.is_slide else Area()

    @cached_property
    def inverse(self) -> InverseTransform:
        crop = Box.of(self.layout.shape)
        if self.plan.preprocessing == "robust" and not self.is_slide:
            crop = self._load(ImageMeasurements, "sample").crop
        elif self.plan.crop and not self.is_slide:
            content = self._load(BoxStatistics, "pool").content
            crop = Box(*content).grown(CROP_MARGIN).clipped(crop.shape) if content else crop
        grids = self.model.preprocessor.grids(self.header, self.path)
        resize = Resize(crop.shape, grids.network_shape(crop.shape, self.path, math.inf))
        return InverseTransform(grids.orientation, crop, resize)

    @cached_property
    def _input(self) -> tuple[ImageFiles, InverseTransform]:
        """What the network's input is read from, and its transform. Of a slide, the coarsest level that will do."""
        if not self.is_slide:
            return self.files, self.inverse
        shape = self.inverse.resize.new
        files = replace(self.files, level=choose_level(self.files.levels, shape))
        return files, replace(self.inverse, crop=Box.of(files.shape), resize=Resize(files.shape, shape))

    @cached_property
    def pyramid_steps(self) -> list[Shape]:
        """The downsampling factors of each coarser level. Thick axes are halved last, and never to one voxel."""
        shape = np.array(self.layout.shape)
        factors = [np.ones_like(shape)]
        while self.has_pyramid and (len(factors) == 1 or (shape / factors[-1]).max() > _MAX_COARSEST_LEVEL_SIDE):
            sizes = np.where(shape > 2 * factors[-1], self.header.spacing * factors[-1], np.inf)
            if np.isinf(sizes).all():
                break
            factors.append(factors[-1] * np.where(sizes < 2 * sizes.min(), 2, 1))
        return [tuple(factor.tolist()) for factor in factors[1:]]

    def _probability_images(self) -> list[str]:
        is_saved = self.store.step("moving-probabilities").exists() and not self.store.image("probabilities").exists()
        return ["probabilities"] if self.options.probabilities and not is_saved else []

    def _is_damaged(self, stage: Stage, index: Shape) -> bool:
        """Return whether a finished step's files were lost or cut short. A lost chunk would read as 0."""
        if not self.store.step(stage.key, index).exists():
            return False
        with suppress(EOFError, BadZipFile, KeyError, ValueError, zlib.error):
            sizes = self._stored_sizes(stage, index)
            has_sizes = self.store.results(stage.key, index, *sizes) == list(sizes.values())
            return not has_sizes or not all(self.store.image(name).exists() for name in stage.images)
        return True

    def _stored_sizes(self, stage: Stage, index: Shape) -> Results:
        """Return the size of the chunks that the step wrote, to its first image and to the probabilities."""
        if not stage.grid or not stage.images:
            return {"bytes": np.array(0)}
        sizes = (self.open_level(name, stage.level or 0).stored_bytes(stage.grid.box(index)) for name in stage.images)
        return dict(zip(("bytes", "probability_bytes"), map(np.array, sizes), strict=False))

    def _survey(self) -> Results:
        """Find a slide's tissue, and measure the intensities of that alone."""
        tissue = survey_slide(self.files)
        files, _ = self._input
        sample = sample_tissue(files, tissue)
        rules = self.plan.normalisation
        found: ImageMeasurements | BoxStatistics
        if self.plan.preprocessing == "robust":
            found = measure_image(array_reader(sample), sample.shape[1:], rules, crop=False)
        else:
            found = BoxStatistics.measure(
                sample, Box.of(sample.shape[1:]), files.read_corner(Box.of(files.shape)), rules
            )
        if tissue.any():
            log.info(
                "%s: %.0f%% is tissue, which is read at level %d.", self.path.name, 100 * tissue.mean(), files.level
            )
            self.preprocessor.check_image(replace(files.header, voxels=sample), array_reader(sample), self.path)
        elif not self.options.region:
            log.warning("%s shows only glass, so its mask is empty. --region outlines a part to predict.", self.path)
        return {"cells": surround_tissue(tissue), "found": np.array(found.model_dump_json())}

    def _sample(self) -> Results:
        measured = measure_image(self.files.reader(), self.layout.shape, self.plan.normalisation, crop=self.plan.crop)
        return {"found": np.array(measured.model_dump_json())}

    def _measure(self, index: Shape) -> Results:
        box = self.layout.pieces.box(index)
        corner = self.files.read_corner(Box.of(self.layout.shape))
        statistics = BoxStatistics.measure(self.files.read(box), box, corner, self.plan.normalisation)
        return {"found": np.array(statistics.model_dump_json())}

    def _pool(self) -> Results:
        parts = (self._load(BoxStatistics, "measure", index) for index in self.layout.pieces)
        return {"found": np.array(reduce(BoxStatistics.__add__, parts).model_dump_json())}

    def _load(self, kind: Any, stage: str, index: Shape = ()) -> Any:
        (found,) = self.store.results("survey" if self.is_slide else stage, index, "found")
        return kind.model_validate_json(found.item())

    @cached_property
    def _normalise(self) -> Callable[[Array], Tensor]:
        """A function that normalises any box of the image with the statistics of the whole image."""
        rules = self.plan.normalisation
        if self.plan.preprocessing == "robust":
            return partial(self._load(ImageMeasurements, "sample").normalise, normalisations=rules)
        fixed = self._load(BoxStatistics, "pool").fix(rules) if any(map(is_per_image, rules)) else rules
        files, inverse = self._input
        corner = files.read_corner(inverse.crop).ravel()
        return lambda values: torch.stack([channel for channel, _ in map(normalise_channel, values, fixed, corner)])

    def _backgrounds(self) -> dict[str, Array]:
        """Return, for each image that the `predict` stage writes, its value where the input was cropped away."""
        background = self._encode_probabilities(self.task.outputs.background(len(self.layout.shape)))
        return {self.first_images[0]: self.encode_background()} | dict.fromkeys(self._probability_images(), background)

    def _begin(self) -> None:
        for name, background in self._backgrounds().items():
            self.create_image(name, len(background), background.dtype)

    def _predict(self, index: Shape) -> None:
        block = self.layout.blocks.box(index)
        backgrounds = self._backgrounds()
        encoders = {self.first_images[0]: self.encode, "probabilities": self._encode_probabilities}
        parts = self.area.split(block)
        is_zero = not any(values.any() for values in backgrounds.values())  # a chunk that is not written reads as 0
        tiles = chain.from_iterable(map(self._predict_tiles, parts))
        waiting: list[tuple[Box, Tensor]] = []
        depth = self.layout.chunk[0]
        for first in range(block.start[0], block.stop[0], depth):  # only one layer of chunks is in memory at a time
            layer = block.along(0, first, min(first + depth, block.stop[0]))
            if is_zero and all(0 in (part & layer).shape for part in parts):
                continue
            arrays = {name: np.full((len(values), *layer.shape), values) for name, values in backgrounds.items()}
            for box, scores in _take_layer(layer, waiting, tiles):
                for name in arrays:
                    arrays[name][:, *box.within(layer).slices] = encoders[name](scores)
            for name, background in backgrounds.items():
                self.area.clear_outside(arrays[name], layer, background)
                self.open_level(name).put(layer, arrays.pop(name))

    def _encode_classes(self, classes: Array) -> Array:
        """Return the classes as a mask's file has them, or as the label values from which outlines are drawn."""
        values = self.task.labels.to_values(classes)
        return values[None] if self.options.format else self.task.labels.to_stored(values)

    def _encode_probabilities(self, scores: Tensor) -> Array:
        return quantise(scores) if self.options.settings.store == "uint8" else scores.cpu().numpy()

    def _predict_tiles(self, block: Box) -> Iterator[tuple[Box, Tensor]]:
        """Yield the block's scores in tiles on the input's grid, the first axis slowest. The cropped part has none."""
        crop = self.inverse.crop
        wanted = (block & crop).within(crop)
        if 0 in wanted.shape:
            return
        back = Resize(self.inverse.resize.new, self.inverse.resize.old)  # from the network's grid to the input's
        region = back.source(wanted)
        windows = self.model.sliding_window(back.old, self.options, region)
        source = file_source(*self._input, self._normalise, region.grown(windows.extent))

        def is_wanted(box: Box) -> Box | None:
            reached = self.inverse.resize.source(box).grown(1).moved(crop.start) & block
            return self.area.bound(reached) if all(reached.shape) else None

        if isinstance(self.area, PartialArea) and windows.shape == back.old:  # without the setting `pad`
            sparse = SparseWindows.of(windows, is_wanted)
            slabs = self.model.ensemble.predict(source, sparse, self.options, f"dropout at {region.start}")
        else:
            slabs = self.model.predict_slabs(source, back.old, self.options, region=region)
        for box, scores in back.tiles(slabs, wanted):
            yield box.moved(crop.start), scores

    def _pyramid_tiles(self, level: int) -> Blocks:
        shape = Blocks(self.layout.shape, self.pyramid_steps[level - 1]).counts
        sides = zip(self.layout.piece, self.layout.chunk, strict=True)
        return Blocks(shape, tuple(max(piece // chunk // 2, 2) * chunk for piece, chunk in sides))

    def _shrink(self, index: Shape, level: int) -> None:
        total_factors = [(1,) * len(index), *self.pyramid_steps]
        factors = list(map(operator.floordiv, total_factors[level], total_factors[level - 1]))
        box = self._pyramid_tiles(level).box(index)
        finer = self.store.volume("mask", level - 1)
        source = Box(tuple(map(operator.mul, box.start, factors)), tuple(map(operator.mul, box.stop, factors)))
        values = finer.read(source.clipped(finer.shape))
        self.store.level("mask", level).put(box, values[:, *(slice(None, None, n) for n in factors)])


def _take_layer(
    layer: Box, waiting: list[tuple[Box, Tensor]], tiles: Iterable[tuple[Box, Tensor]]
) -> Iterator[tuple[Box, Tensor]]:
    """Yield the parts of the tiles that lie in the layer. Tiles that reach past it are kept in `waiting`."""
    earlier = waiting.copy()
    waiting.clear()
    for box, scores in chain(earlier, tiles):
        shared = box & layer
        if 0 not in shared.shape:
            yield shared, scores[:, *shared.within(box).slices]
        if box.stop[0] > layer.stop[0]:
            waiting.append((box, scores))
        if box.start[0] >= layer.stop[0]:
            return
