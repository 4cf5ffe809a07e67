"""The networks of a model: one, or one for each fold. They are loaded when they are first needed."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import ClassVar, TypeGuard

import torch
from torch import Tensor, nn

from segwright.data.labels import LabelScheme
from segwright.engine.hardware import Precision, autocast, channels_last, move_network
from segwright.errors import InputError
from segwright.inference.decoding import activate
from segwright.inference.options import Options
from segwright.inference.predictor import WindowNetwork
from segwright.inference.transforms import Transform, dropping, over_passes
from segwright.networks.frozen import frozen, outline
from segwright.networks.outputs import as_output_list
from segwright.networks.structure import Structure, reshape
from segwright.networks.unet import UNet, UNetConfig
from segwright.sampling.maps import Maps
from segwright.volumes.box import Shape


@dataclass(frozen=True)
class Head:
    """For networks whose result is a table."""

    channels: int
    activate: Callable[[Tensor], Tensor]
    has_boxes: bool = False
    """Whether the last channels are a size and then an offset on each axis."""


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
    build: Callable[[], nn.Module] | None = None
    """Makes the user's own network. `config` then only stands in for it in estimates."""
    maps: Maps | None = None
    """What the outputs are, if not classes."""
    head: Head | None = None
    make: Callable[[UNetConfig, int, int], nn.Module] = UNet
    structures: Sequence[Structure] = ()
    """Each member's, where search or growth made them differ. The first is the costliest, and is what `make` gives."""
    measures: bool = False
    """Whether batch norm takes each window's own statistics."""
    exported_from: Sequence[str] = ()
    """For an ONNX graph, the digests of the networks that it was made from."""
    is_graph: ClassVar[bool] = False
    """Whether another runtime holds the networks, so that their layers cannot be reached."""
    _loaded: dict[int, nn.Module] = field(default_factory=dict)

    @property
    def outputs(self) -> int:
        return own.channels if (own := self.head or self.maps) else self.labels.outputs

    @property
    def offsets(self) -> dict[int, Shape]:
        return self.maps.offsets if self.maps else {}

    @property
    def has_boxes(self) -> bool:
        return bool(self.head and self.head.has_boxes)

    def activate(self, logits: Tensor) -> Tensor:
        return own.activate(logits) if (own := self.head or self.maps) else activate(logits, self.labels)

    def network(self, index: int, *, keep: bool = True) -> nn.Module:
        """Without `keep`, any other member is unloaded first."""
        if index not in self._loaded:
            if not keep:
                self.unload()
            empty = self._empty(index)
            if self.build:
                empty.load_state_dict(self.weights[index]())
                self._loaded[index] = move_network(empty.eval(), self.device)
            else:
                self._loaded[index] = frozen(
                    empty, self.weights[index](), self.device, self.precision, measures=self.measures
                )
        return self._loaded[index]

    def require_fit(self) -> None:
        """So that damage shows now."""
        try:
            self.network(0)
        except RuntimeError as error:
            cause = " ".join(str(error).split())[:300]
            raise InputError(f"The model's weights do not fit its network: {cause}") from error

    def plain_network(self, index: int) -> nn.Module:
        """As it was trained, on the CPU in single precision."""
        network = self._empty(index)
        network.load_state_dict(self.weights[index](), assign=True)
        return network.cpu().float().eval().requires_grad_(False)

    def member(self, index: int, *, keep: bool = True) -> WindowNetwork:
        network = self.network(index, keep=keep)
        return WindowNetwork(lambda windows: self._features(network, windows), lambda part: self._scores(network, part))

    def thorough_member(
        self,
        index: int,
        transforms: Sequence[Transform],
        options: Options,
        sources: Sequence[torch.Generator],
        *,
        keep: bool,
    ) -> WindowNetwork:
        """It makes all the passes over a window itself, and gives probabilities. Dropout draws from its source."""
        plain, network = self.member(index, keep=keep), self.network(index)

        def probabilities(windows: Tensor) -> Tensor:
            scores = (plain.head(features) for features in plain.body(windows))
            return torch.stack([self.activate(each) if self.logits else each for each in scores])

        def body(windows: Tensor) -> Tensor:
            with dropping(network, sources[index]) if options.repeats > 1 else nullcontext():
                return over_passes(
                    probabilities,
                    windows,
                    transforms,
                    options,
                    sigmoid=self.labels.regions,
                    offsets=self.offsets,
                    boxes=self.has_boxes,
                )

        return WindowNetwork(body, lambda part: part)

    def unload(self) -> None:
        self._loaded.clear()

    def _empty(self, index: int) -> nn.Module:
        """That member's network, still without its weights."""
        network = self.build() if self.build else outline(self.config, self.channels, self.outputs, self.make)
        if self.structures and index:
            with nullcontext() if self.build else torch.device("meta"):
                reshape(network, self.structures[index].changes)
        return network

    def _features(self, network: nn.Module, windows: Tensor) -> Tensor:
        if self.earlier_classes:
            classes = torch.arange(1, len(self.labels.values), device=windows.device)
            windows = torch.cat([windows[:, :-1], windows[:, -1:] == classes.view(-1, *[1] * (windows.ndim - 2))], 1)
        is_slice = windows.ndim - 2 > len(self.config.divisor)  # a 2D network on a volume
        with autocast(self.device, self.precision):
            x = channels_last(windows.squeeze(2) if is_slice else windows)
            features = self._body(network, x)
        if features.shape[2:].numel() == 1:  # a classifier's answer holds for its whole window
            features = features.reshape(len(x), -1, *[1] * (x.ndim - 2)).expand(-1, -1, *x.shape[2:])
        return features.unsqueeze(2) if is_slice else features

    def _body(self, network: nn.Module, x: Tensor) -> Tensor:
        return network.features(x)[0] if _has_plain_head(network) else as_output_list(network(x))[0]

    def _scores(self, network: nn.Module, features: Tensor) -> Tensor:
        """In single precision, whatever the body's."""
        if not _has_plain_head(network):
            return self.activate(features.float())
        head, table = network.head, features.movedim(0, -1).reshape(-1, len(features)).float()
        logits = torch.addmm(head.get_parameter("bias")[:, None], head.weight.flatten(1), table.T)
        return (logits if self.logits else self.activate(logits)).view(-1, *features.shape[1:])


def _has_plain_head(network: nn.Module) -> TypeGuard[UNet]:
    """One that can be applied apart, to any piece of the features. With dendrites it cannot."""
    return isinstance(network, UNet) and not network.head._forward_hooks
