"""A model that gives each object an id of its own."""

import numpy as np
from torch import Tensor

from segwright.errors import InputError
from segwright.inference.decoders import Decoding
from segwright.inference.model import Allowance, Model, Result
from segwright.inference.options import Options
from segwright.inference.preprocessor import PlanPreprocessor
from segwright.inference.storing import as_bytes
from segwright.planning.decoder import NEEDS, Decoder
from segwright.preprocessing.inverse import InverseTransform
from segwright.sampling.maps import Maps
from segwright.volumes.box import Array
from segwright.volumes.resampling import Resize
from segwright.volumes.volume import Volume


class InstanceModel(Model):
    recipe: PlanPreprocessor

    @property
    def maps(self) -> Maps:
        return self.recipe.plan.maps

    def decoder(self, options: Options) -> Decoder:
        assert self.recipe.decoder
        return self.recipe.decoder.model_copy(update=options.more.decoder.model_dump(exclude_unset=True))

    def require(self, options: Options) -> None:
        if options.uncertainty or options.confidence:
            raise InputError("Uncertainty and confidence are measured for classes, and this model gives objects.")
        if (needed := NEEDS[name := self.decoder(options).name]) not in self.maps.spans:
            raise InputError(f"The decoder {name} needs the target {needed}, which this model did not learn.")
        super().require(options)

    def mask(self, image: Volume, classes: Array) -> Volume:
        return image.holding(classes.astype(id_type(int(classes.max())))[None])

    def whole(self, ids: Array, options: Options) -> Array:
        """With both sides of a synapse as one object."""
        return ids - ids // 2 if self.decoder(options).name == "polarity" else ids

    def decoding(self, values: Array, frame: InverseTransform) -> Decoding:
        """For maps on any part of the frame's input."""
        scale = np.divide(frame.resize.old, frame.resize.new)
        return Decoding(values, self.maps, tuple(scale), tuple(np.divide(self.recipe.spacing, scale)))

    def predicted(
        self, values: Tensor, frame: InverseTransform, options: Options, allowance: Allowance, kept: Array | None = None
    ) -> Decoding:
        """The maps, as bytes on the crop's grid and in the network's orientation. `kept` gets them unrounded."""
        maps = np.empty((self.maps.channels, *frame.resize.old), np.uint8)
        slabs = self.scores(values, frame.resize.new, options, allowance)
        for box, tile in Resize(frame.resize.new, frame.resize.old).tiles(slabs):
            maps[:, *box.slices] = as_bytes(tile)
            if kept is not None:
                kept[:, *box.slices] = tile.cpu().numpy()
        return self.decoding(maps, frame)

    def _infer(self, values: Tensor, frame: InverseTransform, options: Options, allowance: Allowance) -> Result:
        self.require(options)
        kept = np.empty((self.maps.channels, *frame.resize.old), np.float32) if options.probabilities else None
        ids = self.predicted(values, frame, options, allowance, kept).objects(self.decoder(options))
        maps = {} if kept is None else {"probabilities": frame.uncropped(kept)}
        return Result(frame.uncropped(ids[None])[0], maps)


def id_type(largest: int) -> np.dtype[np.unsignedinteger]:
    return np.promote_types(np.min_scalar_type(largest), np.uint16)
