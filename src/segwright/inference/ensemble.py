"""The networks of a model: a single network, or one for each fold."""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor, nn

from segwright.engine.devices import CPU, confirm_device
from segwright.engine.hardware import Precision, autocast, channels_last
from segwright.errors import InputError
from segwright.inference.options import Options
from segwright.inference.prediction import OutputSpec
from segwright.inference.sliding_window import SlidingWindow, WindowNetwork
from segwright.inference.sources import Source
from segwright.inference.tiling import measure_doubt
from segwright.inference.tta import append_moments, combine_passes, enable_dropout, find_dropouts
from segwright.logs import log
from segwright.networks.architecture import Architecture
from segwright.networks.freezing import freeze
from segwright.networks.modules import list_outputs
from segwright.networks.structure import NetworkStructure
from segwright.networks.unet import has_separable_head
from segwright.randomness import torch_seed
from segwright.volumes.box import Shape

WeightLoader = Callable[[], Mapping[str, Tensor]]


@dataclass(kw_only=True)
class Ensemble:
    """Networks that see the same windows, and whose scores are averaged. Each is loaded when it is first needed."""

    architecture: Architecture
    weights: Sequence[WeightLoader]
    outputs: OutputSpec
    device: torch.device
    precision: Precision
    structures: Sequence[NetworkStructure] = ()
    """Each member's structure, if search or growth made them differ. The costliest is first, as in `architecture`."""
    averages_logits: bool = False
    """Whether logits are averaged and interpolated in place of probabilities, as nnU-Net does."""
    is_second_stage: bool = False
    """Whether the image's last channel holds a first stage's class indices, which the networks take one-hot."""
    source_digests: Sequence[str] = ()
    """For an ONNX graph, the digests of the networks that it was exported from."""
    is_frugal: bool = False
    """Whether its GPU has run out of memory, and so gets less at a time."""
    is_onnx: ClassVar[bool] = False
    _loaded: dict[tuple[int, bool], nn.Module] = field(default_factory=dict, init=False)

    def predict(self, image: Tensor | Source, windows: SlidingWindow, options: Options, seed: str) -> Iterator[Tensor]:
        """Yield the mean scores of a preprocessed image in slabs. `seed` seeds Monte-Carlo dropout."""
        members = range(len(self.weights))
        generators = [torch.Generator(self.device).manual_seed(torch_seed(0, seed, index)) for index in members]

        def load_network(index: int) -> nn.Module:
            return self.load(index, options.settings.batch_statistics, keep_others=options.budget.keeps_all_networks)

        def draft(index: int, tile: Tensor) -> tuple[Tensor, Tensor]:
            network = load_network(index)
            scores = self.apply_head(network, self._compute_features(network, tile[None])[0])
            doubt = measure_doubt(scores, sigmoid=self.outputs.is_sigmoid)
            return append_moments(scores[None], self.outputs)[0] if options.uncertainty else scores, doubt

        def load_member(index: int) -> WindowNetwork:
            network = load_network(index)

            def predict_all_passes(batch: Tensor) -> Tensor:
                score = partial(self._score, network)
                with enable_dropout(network, generators[index]) if options.repeats > 1 else nullcontext():
                    return combine_passes(score, batch, windows.transforms, options, self.outputs)

            if windows.transforms:
                return predict_all_passes, lambda scores: scores
            return partial(self._compute_features, network), partial(self.apply_head, network)

        return windows.predict(load_member, image, options.budget, options.on_progress, draft)

    def check_options(self, options: Options) -> None:
        """Raise an `InputError` for options that these networks do not support."""
        if options.settings.batch_statistics and (self.is_onnx or self.architecture.is_custom):
            raise InputError("batch_statistics is for Segwright's and nnU-Net's networks. Leave it out.")
        if options.repeats > 1 and not find_dropouts(self.load(0, options.settings.batch_statistics)):
            raise InputError(f"This model has no dropout, so repeats are alike. {self.architecture.dropout_remedy}")

    def check_weights(self) -> None:
        """Load the first network, so that a damaged model is refused at once."""
        try:
            if self.device.type == "cpu":
                self.load(0)
            else:  # a GPU that is full, or fails, is no fault of the model
                self.load_plain(0)
        except RuntimeError as error:
            cause = " ".join(str(error).split())[:300]
            raise InputError(f"The model's weights do not fit its network: {cause}") from error

    def load(self, index: int, batch_statistics: bool = False, *, keep_others: bool = True) -> nn.Module:
        """Return that member's network, in its fastest form."""
        key = (index, batch_statistics)
        if key not in self._loaded:
            if not keep_others or (index, not batch_statistics) in self._loaded:
                self.unload()
            self._loaded[key] = freeze(self.load_plain(index), self.device, self.precision, batch_statistics)
        return self._loaded[key]

    def load_plain(self, index: int) -> nn.Module:
        """Return that member's network as it was trained, on the CPU in single precision."""
        structure = self.structures[index] if self.structures else self.architecture.structure
        return replace(self.architecture, structure=structure).load(self.weights[index]())

    def step_down(self) -> bool:
        """After a GPU has run out of memory, ask less of it, or else move to the CPU. Return false on a CPU."""
        if self.device.type == "cpu":
            return False
        if self.is_frugal:
            log.warning("%s has too little memory even for one window, so the CPU is used.", self.device)
            self.move_to(CPU)
        else:
            log.warning("%s ran out of memory, so it now gets fewer windows at a time, which is slower.", self.device)
            self.is_frugal = True
        return True

    def check_device(self, window: Shape) -> None:
        """Move to the CPU from an Apple GPU that does not score a window of noise as the CPU does."""
        if self.device.type == "mps":
            noise = torch.randn(1, self.architecture.channels, *window, generator=torch.Generator().manual_seed(0))
            self.move_to(confirm_device(self.device, lambda device: self._score_on(device, noise)))

    @torch.no_grad()
    def _score_on(self, device: torch.device, windows: Tensor) -> Tensor:
        self.move_to(device)
        return list_outputs(self.load(0)(channels_last(windows.to(device))))[0]

    def move_to(self, device: torch.device) -> None:
        """Run on another device from now on, in single precision."""
        self.device = device
        self.precision = "fp32"
        self.unload()

    def unload(self) -> None:
        self._loaded.clear()

    def apply_body(self, network: nn.Module, windows: Tensor) -> Tensor:
        """Return a batch's features, or its logits if the network's head cannot be applied separately."""
        return network.features(windows)[0] if has_separable_head(network) else list_outputs(network(windows))[0]

    def apply_head(self, network: nn.Module, features: Tensor) -> Tensor:
        """Return the scores for any part of one window's features, always in single precision."""
        if not has_separable_head(network):
            return self.outputs.activate(features.float())
        table = features.movedim(0, -1).reshape(-1, len(features)).float()
        logits = torch.addmm(network.head.get_parameter("bias")[:, None], network.head.weight.flatten(1), table.T)
        return (logits if self.averages_logits else self.outputs.activate(logits)).view(-1, *features.shape[1:])

    def _compute_features(self, network: nn.Module, windows: Tensor) -> Tensor:
        if self.is_second_stage:
            assert self.outputs.classes
            classes = torch.arange(1, len(self.outputs.classes.values), device=windows.device)
            windows = torch.cat([windows[:, :-1], windows[:, -1:] == classes.view(-1, *[1] * (windows.ndim - 2))], 1)
        is_slice = windows.ndim - 2 > self.architecture.dims  # a 2D network on a volume
        with autocast(self.device, self.precision):
            x = channels_last(windows.squeeze(2) if is_slice else windows)
            features = self.apply_body(network, x)
        if features.shape[2:].numel() == 1:  # a whole-image output applies to its entire window
            features = features.reshape(len(x), -1, *[1] * (x.ndim - 2)).expand(-1, -1, *x.shape[2:])
        return features.unsqueeze(2) if is_slice else features

    def _score(self, network: nn.Module, windows: Tensor) -> Tensor:
        scores = (self.apply_head(network, features) for features in self._compute_features(network, windows))
        return torch.stack(list(map(self.outputs.activate, scores) if self.averages_logits else scores))


def hash_weights(networks: Sequence[WeightLoader], prefix: bytes = b"") -> str:
    """Return the SHA-256 of the prefix and the networks' tensors, in single precision and the order of their names."""
    total = hashlib.sha256(prefix)
    for load in networks:
        for _, tensor in sorted(load().items()):
            total.update(tensor.detach().float().cpu().contiguous().numpy().tobytes())
    return total.hexdigest()
