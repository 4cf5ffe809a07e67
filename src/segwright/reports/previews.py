"""The plug-in that saves pictures of the batches that methods have mixed."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from torch import Tensor

from segwright.engine.loop import Loop, Plugin
from segwright.reports.drawing import display_size, resize_picture, save_picture, sheet, to_bytes
from segwright.sampling.patches import Example
from segwright.volumes.box import Array

_SIDE = 128
_ROWS = 4


class Previews(Plugin):
    """Saves the first batch of an epoch beside its mixed form. `epochs` says how often, for each mixing method."""

    name = "previews"

    def __init__(self, epochs: Mapping[str, int], epoch: int, examples: Sequence[Example], folder: Path) -> None:
        super().__init__()
        self._epochs = epochs
        self._epoch = epoch
        self._examples = examples
        self._folder = folder

    def before_step(self, loop: Loop) -> None:
        for name, count in self._epochs.items():
            if loop.step % self._epoch or loop.step >= count * self._epoch:
                continue
            phase = loop.active_phases()[-1]
            batch = phase.stream.batch(loop.step * phase.accumulate, 0, 1)
            mixed = batch.extras[name][0][1].inputs["image"]
            windows = {example.name: example.display for example in self._examples}
            cases = enumerate(batch.cases[:_ROWS])
            rows = [_draw_pair(batch.inputs["image"][n], mixed[n], windows[case]) for n, case in cases]
            save_picture(self._folder / f"{name}-{loop.step:06d}.png", sheet(rows, ["input", name]))


def _draw_pair(plain: Tensor, mixed: Tensor, window: Array | None) -> list[Array]:
    images = [plain, mixed]
    if plain.ndim == 4:  # the slice that changed most
        index = (plain - mixed).abs().sum((0, 2, 3)).argmax()
        images = [image[:, index] for image in images]
    return [resize_picture(to_bytes(x.float().cpu().numpy(), window), display_size(x.shape[1:], _SIDE)) for x in images]
