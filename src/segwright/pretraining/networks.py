"""The masked autoencoders of pre-training, and their losses. The part that the next stage keeps is named `body`."""

import math
from collections.abc import Collection

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from segwright.engine.hardware import channels_last
from segwright.engine.terms import Term
from segwright.losses.basic import weighted_mean
from segwright.networks import transformer
from segwright.networks.transformer import CHANNELS, Block, Kind, Transformer, dense, patchify, unpatchify
from segwright.networks.unet import UNet
from segwright.pretraining.plan import Pretraining
from segwright.sampling.batch import Batch, Target


class MaskedTransformer(nn.Module):
    """One transformer for all kinds of data, with BERT's head for words and MAE's decoder for images."""

    def __init__(self, plan: Pretraining, kinds: Collection[Kind]) -> None:
        super().__init__()
        config = plan.transformer
        images = [kind for kind in kinds if kind != "text"]
        decoder = config.model_copy(update={**plan.decoder.model_dump(), "stochastic_depth": 0.0, "gain": 1.0})
        self.body = Transformer(config, kinds)
        if "text" in kinds:
            self.words = nn.Sequential(dense(config.width, config.width), nn.GELU(), nn.LayerNorm(config.width))
            self.word_head = dense(config.width, config.vocabulary)
        if images:
            self.narrow = dense(config.width, decoder.width)
            self.mask_token = transformer.random_parameter(decoder.width)
            self.positions = nn.ParameterDict()
            for kind in sorted(images):
                table = transformer.sinusoidal_positions(decoder.width, config.grid(kind)).flatten(1).T[None]
                self.positions[kind] = nn.functional.pad(table, (0, 0, 1, 0))
            self.blocks = nn.Sequential(*(Block(decoder) for _ in range(decoder.depth)), nn.LayerNorm(decoder.width))
            self.patch_head = nn.ModuleDict(
                {k: dense(decoder.width, CHANNELS[k] * math.prod(config.token(k))) for k in images}
            )

    def features(self, kind: Kind, batch: Batch) -> Tensor:
        """Return the features of the batch's visible tokens, shaped (samples, tokens, channels)."""
        inputs = batch.inputs
        return self.body(kind, inputs["values"], kept=inputs.get("kept"), attended=inputs.get("attended"))[-1]

    def embed(self, kind: Kind, batch: Batch) -> Tensor:
        """Return one vector of features for each sample."""
        return transformer.mean_token(self.features(kind, batch), batch.inputs.get("attended"))

    def reconstruct(self, kind: Kind, batch: Batch) -> Tensor:
        """Return the reconstructed patches of each image, or the logits of the hidden words."""
        features = self.features(kind, batch)
        if kind == "text":
            return self.word_head(self.words(features.flatten(0, 1)[batch.inputs["chosen"]]))
        visible = self.narrow(features).float()
        positions = self.positions[kind]
        indices = nn.functional.pad(batch.inputs["kept"] + 1, (1, 0))[..., None].expand_as(visible)
        tokens = self.mask_token.expand(len(visible), positions.shape[1], -1).scatter(1, indices, visible)
        return self.patch_head[kind](self.blocks(tokens + positions)[:, 1:])


class MaskedUNet(nn.Module):
    """A U-Net whose input is zeroed in the hidden patches. Its interface is the same as `MaskedTransformer`'s."""

    def __init__(self, plan: Pretraining, kinds: Collection[Kind]) -> None:
        super().__init__()
        (kind,) = kinds
        self._token = plan.transformer.token(kind)
        self.body = unet = UNet(plan.unet.config(len(self._token)), CHANNELS[kind], CHANNELS[kind])
        self.patch_head = unet.head
        del unet.head

    def features(self, kind: Kind, batch: Batch) -> Tensor:
        return self._run_unet(batch)[1].flatten(2).transpose(1, 2)

    def embed(self, kind: Kind, batch: Batch) -> Tensor:
        return self._run_unet(batch)[0].float().flatten(2).mean(2)

    def reconstruct(self, kind: Kind, batch: Batch) -> Tensor:
        return patchify(self.patch_head(self._run_unet(batch)[1]), self._token)

    def _run_unet(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the deepest and the finest feature maps."""
        images = batch.inputs["values"]
        kept = batch.inputs.get("kept")
        if kept is not None:
            patches = patchify(images, self._token)
            is_kept = torch.zeros(patches.shape[:2], device=kept.device).scatter_(1, kept, 1)
            images = unpatchify(patches * is_kept[..., None], self._token, tuple(images.shape[2:]))
        skips = self.body.encoder(channels_last(images))
        return skips[-1], self.body.decode(skips)[0]


MaskedAutoencoder = MaskedTransformer | MaskedUNet
AUTOENCODERS: dict[str, type[MaskedAutoencoder]] = {"transformer": MaskedTransformer, "unet": MaskedUNet}


def masked_loss(predicted: Tensor, hidden: Target) -> Term:
    """Return the squared error of the hidden patches, or the cross-entropy of the hidden words."""
    if hidden.values.is_floating_point():
        return weighted_mean(((predicted.float() - hidden.values) ** 2).mean(-1, keepdim=True), hidden.weight)
    return weighted_mean(cross_entropy(predicted.float(), hidden.values, reduction="none"), hidden.weight)


def feature_loss(student: Tensor, teacher: Tensor, attended: Tensor | None) -> Term:
    """Return the squared distance between features shaped (samples, tokens, channels), over the attended tokens."""
    errors = ((student.float() - teacher.detach().float()) ** 2).mean(-1)
    return weighted_mean(errors, torch.ones_like(errors) if attended is None else attended.float())
