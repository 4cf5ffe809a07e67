"""The stages of a prediction in blocks, and their steps. A step reads only the input and what earlier stages stored."""

import math
import operator
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial, reduce
from itertools import chain
from pathlib import Path
from typing import Any, ClassVar
from zipfile import BadZipFile

import numpy as np
import torch
from torch import Tensor

from segwright.inference.blocks.store import Layout, Store
from segwright.inference.model import Model
from segwright.inference.options import Options
from segwright.inference.preprocessor import PlanPreprocessor
from segwright.inference.sources import file_source
from segwright.inference.storing import quantise
from segwright.inference.task import TaskPrediction
from segwright.preprocessing.image_files import ImageFiles
from segwright.preprocessing.inverse import InverseTransform
from segwright.preprocessing.normalisation import is_per_image
from segwright.preprocessing.pipeline import CROP_MARGIN, normalise_channel
from segwright.preprocessing.robust import ImageMeasurements, measure_image
from segwright.preprocessing.statistics import BoxStatistics
from segwright.volumes.blocks import Blocks
from segwright.volumes.box import Array, Box, Shape
from segwright.volumes.formats import ome_zarr
from segwright.volumes.reading import read
from segwright.volumes.resampling import Resize
from segwright.volumes.volume import Volume

Results = dict[str, Array]
_COARSEST_SIDE = 64


@dataclass(frozen=True)
class Stage:
    """Steps that are independent of each other. Each is a call of the method of `Steps` with the stage's name."""

    name: str
    grid: Blocks | None = None
    """A step for each of these blocks, or None for one step, which the command takes itself."""
    title: str = ""
    """For the progress bar."""
    images: tuple[str, ...] = ()
    """The images that it creates or writes to."""
    level: int | None = None

    @property
    def key(self) -> str:
        return self.name if self.level is None else f"{self.name}{self.level}"


@dataclass(frozen=True)
class JobSpec:
    """All that a worker must be told of a job, except for where the model lies."""

    model_digest: str
    images: tuple[Path, ...]
    options: Options
    store: Store
    layout: Layout
    has_pyramid: bool


class Steps:
    """Predicts a mask whose voxels are decided one by one. A task that decodes in another way has a subclass."""

    first_images: ClassVar[tuple[str, ...]] = ("mask",)
    """The images that are created before the network runs. The first gets what `encode` makes of its scores."""

    def __init__(self, model: Model, spec: JobSpec) -> None:
        assert isinstance(model.preprocessor, PlanPreprocessor)
        self.model = model
        self.spec = spec
        self.task = model.task
        self.preprocessor = model.preprocessor
        self.plan = model.preprocessor.plan
        self.options = spec.options
        self.store = spec.store
        self.layout = spec.layout
        self.files = ImageFiles(spec.images, model.preprocessor.channels, model.preprocessor.reading)

    @staticmethod
    def describe_decoding(task: TaskPrediction) -> object:
        """Return the model's settings that shape its blocks' decoding, as plain data."""
        return None

    def create_first_images(self) -> None:
        sample = self.encode_background(1)
        self.create_image("mask", len(sample), sample.dtype, self.pyramid_steps)

    def encode(self, scores: Tensor) -> Array:
        """Return what is stored for a tile of scores, channels first."""
        labels = self.task.labels
        return labels.to_stored(labels.to_values(self.task.decide(scores).cpu().numpy()))

    def encode_background(self, dims: int) -> Array:
        """Return what is stored for a voxel that was cropped away, shaped (channels, 1, ...)."""
        labels = self.task.labels
        return labels.to_stored(labels.to_values(np.zeros((1,) * dims, np.int32)))

    def decoding_stages(self) -> Iterator[Stage]:
        """Yield the stages that make the image `mask` from what the network's stage has stored."""
        yield from ()

    def case_table(self) -> Iterable[list[Any]]:
        """Return what the task's `case_table` would for the whole mask."""
        raise NotImplementedError

    def stages(self) -> Iterator[Stage]:
        """Yield all the stages, in order."""
        if self.plan.preprocessing == "robust":
            yield Stage("sample")
        elif self.plan.crop or any(map(is_per_image, self.plan.normalisation)):
            yield Stage("measure", self.layout.pieces, "measuring")
            yield Stage("pool")
        yield Stage("begin", images=(*self.first_images, *self._map_images()))
        yield Stage("predict", self.layout.blocks, "predicting", (self.first_images[0], *self._map_images()))
        yield from self.decoding_stages()
        for level in range(1, len(self.pyramid_steps) + 1):
            yield Stage("shrink", self._pyramid_tiles(level), "making the pyramid", ("mask",), level)

    def run(self, stage: Stage, index: Shape = ()) -> None:
        """Take one step, and record it as done."""
        arguments = [argument for argument in (index or None, stage.level) if argument is not None]
        results = getattr(self, f"_{stage.name}")(*arguments) or {}
        self.store.finish(stage.key, index, results | self._measure_files(stage, index))

    def forget_damaged(self, stage: Stage) -> int:
        """Mark as undone the steps whose files were lost or cut short, and count them. A lost chunk would read as 0."""
        damaged = 0
        for index in stage.grid or [()]:
            step = self.store.step(stage.key, index)
            if step.exists() and not self._is_intact(stage, index):
                step.unlink()
                damaged += 1
        return damaged

    def create_image(self, name: str, channels: int, dtype: np.dtype[np.generic], steps: Sequence[Shape] = ()) -> None:
        """Create an empty image on the input's grid, with a level of its pyramid for each of the steps."""
        ome_zarr.create(self.store.image(name), self.header, channels, dtype, self.layout.chunk, steps)

    @cached_property
    def header(self) -> Volume:
        return read(self.spec.images[0])

    @cached_property
    def inverse(self) -> InverseTransform:
        crop = Box.of(self.layout.shape)
        if self.plan.preprocessing == "robust":
            crop = self._measured.crop
        elif self.plan.crop and self._pooled.content:
            crop = Box(*self._pooled.content).grown(CROP_MARGIN).clipped(crop.shape)
        grids = self.preprocessor.grids(self.header, self.spec.images[0])
        resize = Resize(crop.shape, grids.network_shape(crop.shape, self.spec.images[0], math.inf))
        return InverseTransform(grids.orientation, crop, resize)

    @cached_property
    def pyramid_steps(self) -> list[Shape]:
        """Every how many voxels each coarser level takes. Thick axes are halved last, and none down to one voxel."""
        shape = np.array(self.layout.shape)
        steps = [np.ones_like(shape)]
        while self.spec.has_pyramid and (len(steps) == 1 or (shape / steps[-1]).max() > _COARSEST_SIDE):
            sizes = np.where(shape > 2 * steps[-1], self.header.spacing * steps[-1], np.inf)
            if np.isinf(sizes).all():
                break
            steps.append(steps[-1] * np.where(sizes < 2 * sizes.min(), 2, 1))
        return [tuple(step.tolist()) for step in steps[1:]]

    def _map_images(self) -> list[str]:
        return ["probabilities"] if self.options.probabilities and not self.store.is_moved("probabilities") else []

    def _is_intact(self, stage: Stage, index: Shape) -> bool:
        with suppress(EOFError, BadZipFile, KeyError, ValueError, zlib.error):
            sizes = self._measure_files(stage, index)
            has_sizes = self.store.results(stage.key, index, *sizes) == list(sizes.values())
            return has_sizes and all(self.store.image(name).exists() for name in stage.images)
        return False

    def _measure_files(self, stage: Stage, index: Shape) -> Results:
        """Return the size of the chunks that the step wrote, to its first image and to the probabilities."""
        if not stage.grid or not stage.images:
            return {"bytes": np.array(0)}
        sizes = (self.store.stored_bytes(name, stage.level or 0, stage.grid.box(index)) for name in stage.images)
        return dict(zip(("bytes", "probability_bytes"), map(np.array, sizes), strict=False))

    def _sample(self) -> Results:
        measured = measure_image(self.files.reader(), self.layout.shape, self.plan.normalisation, crop=self.plan.crop)
        return {"found": np.array(measured.model_dump_json())}

    def _measure(self, index: Shape) -> Results:
        box = self.layout.pieces.box(index)
        corner = self.files.read_corner(Box.of(self.layout.shape))
        statistics = BoxStatistics.measure(self.files.read(box), box, corner, self.plan.normalisation)
        return {"found": np.array(statistics.model_dump_json())}

    def _pool(self) -> Results:
        parts = (BoxStatistics.model_validate_json(self._read_json("measure", index)) for index in self.layout.pieces)
        return {"found": np.array(reduce(BoxStatistics.__add__, parts).model_dump_json())}

    def _read_json(self, stage: str, index: Shape = ()) -> str:
        return self.store.results(stage, index, "found")[0].item()

    @cached_property
    def _measured(self) -> ImageMeasurements:
        return ImageMeasurements.model_validate_json(self._read_json("sample"))

    @cached_property
    def _pooled(self) -> BoxStatistics:
        return BoxStatistics.model_validate_json(self._read_json("pool"))

    @cached_property
    def _normalise(self) -> Callable[[Array], Tensor]:
        """Normalises any box of the image by what was measured in all of it."""
        rules = self.plan.normalisation
        if self.plan.preprocessing == "robust":
            return partial(self._measured.normalise, normalisations=rules)
        fixed = self._pooled.fix(rules) if any(map(is_per_image, rules)) else rules
        corner = self.files.read_corner(self.inverse.crop).ravel()
        return lambda values: torch.stack([channel for channel, _ in map(normalise_channel, values, fixed, corner)])

    def _begin(self) -> None:
        for name in self._map_images():
            self.create_image(name, self.task.outputs.channels, np.dtype(self.options.settings.store))
        self.create_first_images()

    def _predict(self, index: Shape) -> None:
        block = self.layout.blocks.box(index)
        encoders = {self.first_images[0]: self.encode}
        backgrounds = {self.first_images[0]: self.encode_background(len(index))}
        for name in self._map_images():
            encoders[name] = self._encode_probabilities
            backgrounds[name] = self._encode_probabilities(self.task.outputs.background(len(index)))
        levels = {name: self.store.level(name) for name in encoders}
        tiles = self._predict_tiles(block)
        waiting: list[tuple[Box, Tensor]] = []
        depth = self.layout.chunk[0]
        for first in range(block.start[0], block.stop[0], depth):  # layer by layer, so that depth costs no memory
            layer = block.along(0, first, min(first + depth, block.stop[0]))
            arrays = {name: np.full((len(values), *layer.shape), values) for name, values in backgrounds.items()}
            for box, scores in _take_layer(layer, waiting, tiles):
                for name, encode in encoders.items():
                    arrays[name][:, *box.within(layer).slices] = encode(scores)
            for name, level in levels.items():
                level.put(layer, arrays.pop(name))

    def _encode_probabilities(self, scores: Tensor) -> Array:
        return quantise(scores) if self.options.settings.store == "uint8" else scores.cpu().numpy()

    def _predict_tiles(self, block: Box) -> Iterator[tuple[Box, Tensor]]:
        """Yield the block's scores in tiles on the input's grid, the first axis slowest. The cropped part has none."""
        crop = self.inverse.crop
        wanted = (block & crop).within(crop)
        if 0 in wanted.shape:
            return
        back = Resize(self.inverse.resize.new, self.inverse.resize.old)
        region = back.source(wanted)
        window = self.model.sliding_window(back.old, self.options, region).window
        source = file_source(self.files, self.inverse, self._normalise, region.grown(window))
        for box, scores in back.tiles(self.model.predict_slabs(source, back.old, self.options, region=region), wanted):
            yield box.moved(crop.start), scores

    def _pyramid_tiles(self, level: int) -> Blocks:
        shape = Blocks(self.layout.shape, self.pyramid_steps[level - 1]).counts
        sides = zip(self.layout.piece, self.layout.chunk, strict=True)
        return Blocks(shape, tuple(max(piece // chunk // 2, 2) * chunk for piece, chunk in sides))

    def _shrink(self, index: Shape, level: int) -> None:
        steps = [(1,) * len(index), *self.pyramid_steps]
        factors = list(map(operator.floordiv, steps[level], steps[level - 1]))
        box = self._pyramid_tiles(level).box(index)
        finer = self.store.volume("mask", level - 1)
        source = Box(tuple(map(operator.mul, box.start, factors)), tuple(map(operator.mul, box.stop, factors))).clipped(
            finer.shape
        )
        self.store.level("mask", level).put(box, finer.read(source)[:, *(slice(None, None, n) for n in factors)])


def find_steps(task: TaskPrediction) -> type[Steps]:
    """Return the class that predicts that task in blocks."""
    return task.block_steps or Steps


def _take_layer(
    layer: Box, waiting: list[tuple[Box, Tensor]], tiles: Iterable[tuple[Box, Tensor]]
) -> Iterator[tuple[Box, Tensor]]:
    """Yield the parts of the tiles that lie in the layer. Tiles that reach past it stay in `waiting`, for the next."""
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
