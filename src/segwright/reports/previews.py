"""The plug-in that saves pictures of the batches that methods have mixed."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from torch import Tensor

from segwright.engine.loop import Loop
from segwright.engine.protocols import Plugin
from segwright.reports.drawing import resize_picture, save_picture, sheet, size_for, to_bytes
from segwright.sampling.patches import Example
from segwright.volumes.box import Array

_SIDE, _ROWS = 128, 4


class Previews(Plugin):
    """At the first step of an epoch. `epochs` says for how many, for each of a batch's extras."""

    name = "previews"

    def __init__(self, epochs: Mapping[str, int], epoch: int, examples: Sequence[Example], folder: Path) -> None:
        super().__init__()
        self._epochs, self._epoch, self._examples, self._folder = epochs, epoch, examples, folder

    def before_step(self, loop: Loop) -> None:
        (done, into), phase = divmod(loop.step, self._epoch), loop.active_phases()[-1]
        for name in (name for name, count in self._epochs.items() if done < count and not into):
            batch = phase.stream.batch(loop.step * phase.accumulate, 0, 1)
            rows = zip(
                batch.cases[:_ROWS], batch.inputs["image"], batch.extras[name][0][1].inputs["image"], strict=False
            )
            displays = {example.name: example.display for example in self._examples}
            pictures = [self._pair(plain, mixed, displays[case]) for case, plain, mixed in rows]
            save_picture(self._folder / f"{name}-{loop.step:06d}.png", sheet(pictures, ["input", name]))

    @staticmethod
    def _pair(plain: Tensor, mixed: Tensor, ends: Array | None) -> list[Array]:
        if plain.ndim == 4:  # the slice that changed most
            index = (plain - mixed).abs().sum((0, 2, 3)).argmax()
            plain, mixed = plain[:, index], mixed[:, index]
        return [
            resize_picture(to_bytes(x.float().cpu().numpy(), ends), size_for(x.shape[1:], _SIDE))
            for x in (plain, mixed)
        ]
