"""The networks of a model: one, or one for each fold. They are loaded when they are first needed."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from segwright.datasets.labels import LabelScheme
from segwright.engine.hardware import Precision, autocast, channels_last
from segwright.inference.decoding import activate
from segwright.inference.predictor import Scorer
from segwright.networks.frozen import frozen, outline
from segwright.networks.unet import UNet, UNetConfig


@dataclass(kw_only=True)
class Ensemble:
    config: UNetConfig
    channels: int
    """That the networks take."""
    labels: LabelScheme
    weights: Sequence[Callable[[], Mapping[str, Tensor]]]
    device: torch.device
    precision: Precision
    logits: bool = False
    """Whether logits are averaged and interpolated, as nnU-Net does, in place of probabilities."""
    earlier_classes: bool = False
    """Whether the image's last channel holds class indices, which a network takes as a channel for each class."""
    _loaded: dict[int, UNet] = field(default_factory=dict)

    def member(self, index: int, *, keep: bool = True) -> Scorer:
        """Without `keep`, any other member is unloaded first."""
        if index not in self._loaded:
            if not keep:
                self.unload()
            empty = outline(self.config, self.channels, self.labels.outputs)
            self._loaded[index] = frozen(empty, self.weights[index](), self.device, self.precision)
        network = self._loaded[index]
        return Scorer(lambda windows: self._features(network, windows), lambda part: self._scores(network, part))

    def unload(self) -> None:
        self._loaded.clear()

    def _features(self, network: UNet, windows: Tensor) -> Tensor:
        if self.earlier_classes:
            classes = torch.arange(1, len(self.labels.values), device=windows.device)
            windows = torch.cat([windows[:, :-1], windows[:, -1:] == classes.view(-1, *[1] * (windows.ndim - 2))], 1)
        is_slice = windows.ndim - 2 > len(self.config.divisor)  # a 2D network on a volume
        with autocast(self.device, self.precision):
            (features,) = network.features(channels_last(windows.squeeze(2) if is_slice else windows))
        return features.unsqueeze(2) if is_slice else features

    def _scores(self, network: UNet, features: Tensor) -> Tensor:
        """In single precision, whatever the body's."""
        head, table = network.head, features.movedim(0, -1).reshape(-1, len(features)).float()
        logits = torch.addmm(head.get_parameter("bias")[:, None], head.weight.flatten(1), table.T)
        return (logits if self.logits else activate(logits, self.labels)).view(-1, *features.shape[1:])
