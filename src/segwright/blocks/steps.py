"""What a worker does: each stage's step for one block. A step reads only the input and what earlier stages stored."""

import math
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import chain
from pathlib import Path
from zipfile import BadZipFile

import numpy as np
import torch
from torch import Tensor

from segwright.blocks.joining import Tree, faces
from segwright.blocks.store import Layout, Store
from segwright.inference.decoders import UNTUNED
from segwright.inference.decoding import decide
from segwright.inference.instances import InstanceModel, id_type
from segwright.inference.model import Allowance, Model
from segwright.inference.options import Options
from segwright.inference.preprocessor import PlanPreprocessor
from segwright.inference.sources import of_files
from segwright.inference.storing import as_bytes
from segwright.planning.preprocessing import CROP_MARGIN, normalised
from segwright.preprocessing.image_files import ImageFiles
from segwright.preprocessing.inverse import InverseTransform
from segwright.preprocessing.normalisation import is_measured
from segwright.preprocessing.robust import Measured, measure_image
from segwright.preprocessing.statistics import Statistics
from segwright.volumes.blocks import Blocks
from segwright.volumes.box import Array, Box, Shape
from segwright.volumes.formats import ome_zarr, read
from segwright.volumes.ids import moments
from segwright.volumes.resampling import Resize

Results = dict[str, Array]
_COARSEST = 64


@dataclass(frozen=True)
class Stage:
    name: str
    grid: Blocks | None = None
    """None for one step, which the command takes itself."""
    level: int | None = None

    @property
    def key(self) -> str:
        return self.name + ("" if self.level is None else str(self.level))


@dataclass(frozen=True)
class Task:
    """All that a worker must be told, but where the model lies."""

    model_mark: str
    images: tuple[Path, ...]
    options: Options
    store: Store
    layout: Layout
    pyramid: bool


class Steps:
    def __init__(self, model: Model, task: Task) -> None:
        self.model, self.images, self.options = model, task.images, task.options
        self.store, self.layout, self.pyramid = task.store, task.layout, task.pyramid

    @property
    def recipe(self) -> PlanPreprocessor:
        assert isinstance(self.model.recipe, PlanPreprocessor)
        return self.model.recipe

    @property
    def files(self) -> ImageFiles:
        return ImageFiles(self.images, self.recipe.channels, self.recipe.reading)

    @property
    def tree(self) -> Tree:
        assert isinstance(self.model, InstanceModel)
        decoder = self.model.decoder(self.options)
        threshold = 255 * (UNTUNED["affinity"] if decoder.affinity is None else decoder.affinity)
        return Tree(self.store, self.layout.pieces, threshold if decoder.name == "agglomeration" else None)

    def stages(self) -> Iterator[Stage]:
        pieces, plan = self.layout.pieces, self.recipe.plan
        if plan.preprocessing == "robust":
            yield Stage("sample")
        elif plan.crop or any(map(is_measured, plan.normalisation)):
            yield from (Stage("measure", pieces), Stage("pool"))
        yield from (Stage("begin"), Stage("predict", self.layout.blocks))
        if isinstance(self.model, InstanceModel):
            yield Stage("decode", pieces)
            yield from (Stage("merge", nodes, level) for level, nodes in enumerate(self.tree.levels))
            yield from (Stage("count"), Stage("number", pieces))
        for level, step in enumerate(self._levels(), 1):
            yield Stage("shrink", self._tiles(Blocks(self.layout.shape, step).counts), level)

    def take(self, stage: Stage, index: Shape = ()) -> None:
        arguments = [index] * bool(stage.grid) + [stage.level] * (stage.level is not None)
        results = getattr(self, f"_{stage.name}")(*arguments) or {}
        self.store.finish(stage.key, index, results | self._written(stage, index))

    def forget_damaged(self, stage: Stage) -> int:
        """Marks as undone the steps whose files were lost or cut short since: a lost chunk would read as zeros."""
        count = 0
        for index in (index for index in stage.grid or [()] if self.store.step(stage.key, index).exists()):
            with suppress(EOFError, BadZipFile, KeyError, ValueError, zlib.error):
                if self._is_sound(stage, index):
                    continue
            self.store.step(stage.key, index).unlink()
            count += 1
        return count

    def _is_sound(self, stage: Stage, index: Shape) -> bool:
        if stage.name in ("begin", "count"):
            self.store.results(stage.key, index, "bytes")
            return all(self.store.image(name).exists() for name in self._images(stage.name))
        sizes = self._written(stage, index)
        return self.store.results(stage.key, index, *sizes) == list(sizes.values())

    def _images(self, stage: str) -> list[str]:
        """Those that the stage makes, or writes to."""
        has_maps = isinstance(self.model, InstanceModel)
        more = ["probabilities"] * (self.options.probabilities and not self.store.is_moved("probabilities"))
        return {
            "begin": (["maps", "parts"] if has_maps else ["mask"]) + more,
            "predict": ["maps" if has_maps else "mask", *more],
            "decode": ["parts"],
            **{name: ["mask"] for name in ("count", "number", "shrink")},
        }.get(stage, [])

    def _written(self, stage: Stage, index: Shape) -> Results:
        """The size of the chunks that the step wrote, to its first image and to the probabilities."""
        if not stage.grid or not (names := self._images(stage.name)):
            return {"bytes": np.array(0)}
        sizes = (self.store.stored_bytes(name, stage.level or 0, stage.grid.box(index)) for name in names)
        return dict(zip(("bytes", "probability_bytes"), map(np.array, sizes), strict=False))

    def _measure(self, index: Shape) -> Results:
        box, hows = self.layout.pieces.box(index), self.recipe.plan.normalisation
        corner = self.files.corner(Box.of(self.layout.shape))
        return {"found": np.array(Statistics.of(self.files.read(box), box, corner, hows).model_dump_json())}

    def _pool(self) -> Results:
        parts = (self._statistics("measure", index) for index in self.layout.pieces)
        return {"found": np.array(reduce(Statistics.__add__, parts).model_dump_json())}

    def _statistics(self, stage: str, index: Shape = ()) -> Statistics:
        return Statistics.model_validate_json(self.store.results(stage, index, "found")[0].item())

    def _sample(self) -> Results:
        plan = self.recipe.plan
        measured = measure_image(self.files.reader(), self.layout.shape, plan.normalisation, crop=plan.crop)
        return {"found": np.array(measured.model_dump_json())}

    def _measured(self) -> Measured:
        return Measured.model_validate_json(self.store.results("sample", (), "found")[0].item())

    def _normaliser(self, crop: Box) -> Callable[[Array], Tensor]:
        """For any box of the image, by what was measured in all of it."""
        hows = self.recipe.plan.normalisation
        if self.recipe.plan.preprocessing == "robust":
            return partial(self._measured().normalised, hows=hows)
        fixed = self._statistics("pool").fixed(hows) if any(map(is_measured, hows)) else hows
        corner = self.files.corner(crop).ravel()
        return lambda values: torch.stack([channel for channel, _ in map(normalised, values, fixed, corner)])

    def _frame(self) -> InverseTransform:
        grids, crop = self.recipe.grids(read(self.images[0]), self.images[0]), Box.of(self.layout.shape)
        if self.recipe.plan.preprocessing == "robust":
            crop = self._measured().crop
        elif self.recipe.plan.crop and (content := self._statistics("pool").content):
            crop = Box(*content).grown(CROP_MARGIN).clipped(crop.shape)
        return InverseTransform(
            grids.orientation, crop, Resize(crop.shape, grids.resized(crop.shape, self.images[0], math.inf))
        )

    def _create(self, name: str, channels: int, dtype: np.dtype[np.generic], steps: Sequence[Shape] = ()) -> None:
        ome_zarr.create(self.store.image(name), read(self.images[0]), channels, dtype, self.layout.chunk, steps)

    def _begin(self) -> None:
        outputs, labels = self.model.ensemble.outputs, self.model.labels
        if "probabilities" in self._images("begin"):
            self._create("probabilities", outputs, np.dtype(self.options.more.store))
        if isinstance(self.model, InstanceModel):
            self._create("maps", outputs, np.dtype(np.uint8))
            self._create("parts", 1, np.dtype(np.int32))
        else:
            sample = labels.to_stored(labels.to_values(np.zeros(1, np.int32)))
            self._create("mask", len(sample), sample.dtype, self._levels())

    def _predict(self, index: Shape) -> None:
        """The block is written layer by layer, so that its depth costs no memory."""
        block, depth, labels = self.layout.blocks.box(index), self.layout.chunk[0], self.model.labels
        names = self._images("predict")
        levels, tiles = {name: self.store.level(name) for name in names}, iter(self._scores(block))

        def stored(name: str, scores: Tensor) -> Array:
            if name == "mask":
                return labels.to_stored(labels.to_values(decide(scores, labels).cpu().numpy()))
            return as_bytes(scores) if name == "maps" or self.options.more.store == "uint8" else scores.cpu().numpy()

        background = torch.zeros(self.model.ensemble.outputs, *[1] * len(index))
        background[0] = not (labels.regions or self.model.ensemble.maps)
        waiting: list[tuple[Box, Tensor]] = []
        for first in range(block.start[0], block.stop[0], depth):
            layer = block.along(0, first, min(first + depth, block.stop[0]))
            outside = {name: stored(name, background) for name in names}
            held = {name: np.full((len(values), *layer.shape), values) for name, values in outside.items()}
            for box, scores in _reaching(layer, waiting, tiles):
                for name, values in held.items():
                    values[:, *box.within(layer).slices] = stored(name, scores)
            for name, level in levels.items():
                level.put(layer, held.pop(name))

    def _scores(self, block: Box) -> Iterator[tuple[Box, Tensor]]:
        """Tiles on the input's grid, the first axis slowest. What the crop leaves out has none."""
        frame, model = self._frame(), self.model
        if 0 in (wanted := (block & frame.crop).within(frame.crop)).shape:
            return
        back = Resize(frame.resize.new, frame.resize.old)
        part = back.source(wanted)
        around = part.grown(model.cover(back.old, self.options, part).window)
        source = of_files(self.files, frame, self._normaliser(frame.crop), around)
        for box, scores in back.tiles(model.scores(source, back.old, self.options, Allowance(), part), wanted):
            yield box.moved(frame.crop.start), scores

    def _decode(self, index: Shape) -> Results:
        assert isinstance(self.model, InstanceModel)
        piece, decoder = self.layout.pieces.box(index), self.model.decoder(self.options)
        seen = piece.grown(self.layout.halo).clipped(self.layout.shape)
        frame, core = self._frame(), piece.within(seen)
        maps = self.model.decoding(self.store.volume("maps").read(seen), frame)
        maps = replace(maps, content=(seen & frame.crop).within(seen))
        if decoder.name == "agglomeration":
            ids, edges = maps.unjoined(decoder, core)
            lows = (core.along(axis, first, first + 1) for axis, first in enumerate(core.start))
            graph = {"edges": edges} | {f"affinity{a}": maps.nearest(a)[low.slices] for a, low in enumerate(lows)}
        else:
            ids, graph = maps.objects(decoder), {"edges": np.zeros((0, 4), np.int64)}
        self.store.level("parts").put(piece, ids[None, *core.slices])
        objects = self.model.whole(ids, self.options)
        return {"moments": moments(objects[core.slices], piece.start), **faces(objects, core), **graph}

    def _merge(self, index: Shape, level: int) -> Results:
        self.tree.publish(level, index, results := self.tree.merge(level, index))
        return results

    def _count(self) -> Results:
        results = self.tree.count()
        self._create("mask", 1, id_type(int(results["total"]) * (1 + self._has_sides)), self._levels())
        return results

    @property
    def _has_sides(self) -> bool:
        return isinstance(self.model, InstanceModel) and self.model.decoder(self.options).name == "polarity"

    def _number(self, index: Shape) -> None:
        piece, (ids, numbers), mask = self.layout.pieces.box(index), self.tree.numbers(index), self.store.level("mask")
        parts = self.store.volume("parts").read(piece)
        table = np.zeros(int(parts.max()) + 2, mask.array.dtype)
        if self._has_sides:
            table[2 * ids - 1], table[2 * ids] = 2 * numbers - 1, 2 * numbers
        else:
            table[ids] = numbers
        mask.put(piece, table[parts])

    def _levels(self) -> list[Shape]:
        """Of the pyramid: every how many voxels each takes. Thick axes are halved last, and none down to one voxel."""
        shape, steps = np.array(self.layout.shape), [np.ones(len(self.layout.shape), int)]
        spacing = np.array(read(self.images[0]).spacing)
        while self.pyramid and (len(steps) == 1 or (shape / steps[-1]).max() > _COARSEST):
            sizes = np.where(shape > 2 * steps[-1], spacing * steps[-1], np.inf)
            if np.isinf(sizes).all():
                break
            steps.append(steps[-1] * np.where(sizes < 2 * sizes.min(), 2, 1))
        return [tuple(step.tolist()) for step in steps[1:]]

    def _tiles(self, shape: Shape) -> Blocks:
        return Blocks(
            shape,
            tuple(
                max(piece // chunk // 2, 2) * chunk
                for piece, chunk in zip(self.layout.piece, self.layout.chunk, strict=True)
            ),
        )

    def _shrink(self, index: Shape, level: int) -> None:
        before, step = [(1,) * len(index), *self._levels()][level - 1 : level + 1]
        factors = [new // old for new, old in zip(step, before, strict=True)]
        box, finer = (
            self._tiles(Blocks(self.layout.shape, step).counts).box(index),
            self.store.volume("mask", level - 1),
        )
        source = Box(*(tuple(np.multiply(end, factors).tolist()) for end in (box.start, box.stop))).clipped(finer.shape)
        self.store.level("mask", level).put(box, finer.read(source)[:, *(slice(None, None, n) for n in factors)])


def _reaching(
    layer: Box, waiting: list[tuple[Box, Tensor]], tiles: Iterable[tuple[Box, Tensor]]
) -> Iterator[tuple[Box, Tensor]]:
    """The parts of the tiles that lie in the layer. Those that reach past it are left in `waiting`, for the next."""
    earlier, waiting[:] = waiting[:], []
    for box, scores in chain(earlier, tiles):
        if 0 not in (shared := box & layer).shape:
            yield shared, scores[:, *shared.within(box).slices]
        if box.stop[0] > layer.stop[0]:
            waiting.append((box, scores))
        if box.start[0] >= layer.stop[0]:
            return
