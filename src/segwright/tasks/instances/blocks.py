"""The stages that turn a large volume's maps into objects: each piece is decoded, and the pieces are stitched."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor

from segwright.inference.blocks.steps import Results, Stage, Steps
from segwright.inference.storing import quantise
from segwright.tasks.instances.decoders import DEFAULT_THRESHOLDS
from segwright.tasks.instances.objects import id_type, join_sides, object_table
from segwright.tasks.instances.settings import Decoder
from segwright.tasks.instances.stitching import Octree, read_faces
from segwright.volumes.box import Array, Shape
from segwright.volumes.ids import compute_moments


class InstanceSteps(Steps):
    """Stores the network's `maps`, decodes each piece into `parts`, and numbers the whole objects in `mask`."""

    task: Any
    first_images = ("maps", "parts")

    @staticmethod
    def describe_decoding(task: Any) -> object:
        return dict(task.decoder)

    @cached_property
    def decoder(self) -> Decoder:
        return self.task.choose_decoder(self.options)

    @cached_property
    def octree(self) -> Octree:
        affinity = DEFAULT_THRESHOLDS["affinity"] if self.decoder.affinity is None else self.decoder.affinity
        return Octree(self.store, self.layout.pieces, 255 * affinity if self.decoder.name == "agglomeration" else None)

    def create_first_images(self) -> None:
        self.create_image("maps", self.task.outputs.channels, np.dtype(np.uint8))
        self.create_image("parts", 1, np.dtype(np.int32))

    def encode(self, scores: Tensor) -> Array:
        return quantise(scores)

    def encode_background(self, dims: int) -> Array:
        return quantise(self.task.outputs.background(dims))

    def decoding_stages(self) -> Iterator[Stage]:
        yield Stage("decode", self.layout.pieces, "decoding", ("parts",))
        for level, nodes in enumerate(self.octree.levels):
            yield Stage("merge", nodes, "joining", level=level)
        yield Stage("count", images=("mask",))
        yield Stage("number", self.layout.pieces, "numbering", ("mask",))

    def case_table(self) -> Iterable[list[Any]]:
        return object_table(self.octree.read_moments(), self.header)

    def _decode(self, index: Shape) -> Results:
        piece = self.layout.pieces.box(index)
        context = piece.grown(self.layout.halo).clipped(self.layout.shape)
        core = piece.within(context)
        maps = self.task.wrap_maps(self.store.volume("maps").read(context), self.inverse)
        maps = replace(maps, content=(context & self.inverse.crop).within(context))
        results = {"edges": np.zeros((0, 4), np.int64)}
        if self.decoder.name == "agglomeration":
            ids, results["edges"] = maps.decode_fragments(self.decoder, core)
            for axis, first in enumerate(core.start):
                results[f"affinity{axis}"] = maps.nearest_affinity(axis)[core.along(axis, first, first + 1).slices]
        else:
            ids = maps.decode(self.decoder)
        self.store.level("parts").put(piece, ids[None, *core.slices])
        objects = join_sides(ids, self.decoder)
        return {"moments": compute_moments(objects[core.slices], piece.start), **read_faces(objects, core), **results}

    def _merge(self, index: Shape, level: int) -> Results:
        results = self.octree.merge(level, index)
        self.octree.save_tables(level, index, results)
        return results

    def _count(self) -> Results:
        total = self.octree.count_objects()
        largest = 2 * total if self.decoder.name == "polarity" else total
        self.create_image("mask", 1, id_type(largest), self.pyramid_steps)
        return {"total": np.array(total)}

    def _number(self, index: Shape) -> None:
        piece = self.layout.pieces.box(index)
        ids, numbers = self.octree.final_numbers(index)
        mask = self.store.level("mask")
        parts = self.store.volume("parts").read(piece)
        table = np.zeros(int(parts.max()) + 2, mask.array.dtype)
        if self.decoder.name == "polarity":
            table[2 * ids - 1] = 2 * numbers - 1
            table[2 * ids] = 2 * numbers
        else:
            table[ids] = numbers
        mask.put(piece, table[parts])
