"""The sections of a plan that describe its network, and which architecture they select."""

from typing import Any

from pydantic import Field

from segwright.errors import format_shape
from segwright.networks.architecture import Architecture, Head, round_up_shape
from segwright.networks.cells import CellArchitecture
from segwright.networks.custom_architecture import CustomArchitecture, Network
from segwright.networks.encoder import EncoderArchitecture, EncoderSection
from segwright.networks.structure import NetworkStructure
from segwright.networks.transformer import TransformerArchitecture, TransformerSection
from segwright.networks.unet import UNetConfig
from segwright.volumes.box import Shape

ADJUSTABLE_SETTINGS = ("network.dropout", "transformer.stochastic_depth")
"""The settings of a network that change no weight's shape, so that a run with `--init` may set them."""


class NetworkSettings(NetworkStructure):
    """The plan's sections on architecture. `network` defines the stages for every architecture."""

    network: UNetConfig
    encoder: EncoderSection = Field(default_factory=EncoderSection)
    transformer: TransformerSection = Field(default_factory=TransformerSection)


def select_architecture(plan: Any, channels: int, head: Head, source: Network | None) -> Architecture:
    """Return the architecture that a plan describes. `source` is the custom network, if it was passed in Python."""
    shared = {"channels": channels, "head": head, "structure": plan.structure, "network": plan.network}
    if plan.custom.network:
        return CustomArchitecture(name=plan.custom.network, source=source, **shared)
    if plan.encoder.name:
        return EncoderArchitecture(name=plan.encoder.name, encoder=plan.encoder.load(), **shared)
    if plan.transformer.enabled:
        return TransformerArchitecture(transformer=plan.transformer, **shared)
    if plan.cells.down:
        return CellArchitecture(**shared)
    if plan.search.enabled:
        return CellArchitecture(nodes=plan.search.nodes, zero=plan.search.zero, **shared)
    return Architecture(**shared)


def architecture_key(plan: Any) -> object:
    """Return a value that is equal for two plans whose networks differ at most in their cells and dendrites."""
    cells = "found" if plan.cells.down else plan.search.enabled and plan.search
    return plan.network, plan.encoder, plan.transformer, plan.custom, cells


def check_network(plan: Any) -> None:
    """Raise a `ValueError` if a plan's network cannot be built, or cannot take its patches."""
    _check_patch(plan.network, plan.patch, plan.batch)
    if plan.transformer.enabled and (plan.custom.network or plan.preset or len(plan.network.widths) < 2):
        raise ValueError("the transformer needs a network of two widths or more, and not a preset's or your own")
    if plan.encoder.name and (plan.custom.network or plan.preset or plan.transformer.enabled):
        raise ValueError("an encoder cannot go with your own network, a transformer or a preset")
    if not (plan.search.enabled or plan.cells.down):
        return
    if plan.search.enabled and (plan.cells.down or plan.grown):
        raise ValueError("search designs a new network, so it cannot go with given cells or dendrites")
    name = "search" if plan.search.enabled else "cells"
    if plan.custom.network or plan.transformer.enabled or plan.encoder.name or plan.network.mobile:
        raise ValueError(f"{name} cannot go with your own network, an encoder, a transformer or network.mobile")
    if plan.deep_supervision.enabled or plan.auxiliary_outputs.enabled:
        raise ValueError(f"{name} cannot go with deep-supervision or auxiliary-outputs: it gives one output")
    if len(plan.network.widths) < 3:
        raise ValueError(f"{name} needs a network of three stages or more, and so a patch of 16 or more")


def _check_patch(network: UNetConfig, patch: Shape, batch: int) -> None:
    divisor = network.divisor
    if len(divisor) != len(patch):
        raise ValueError(f"the network is {len(divisor)}D, but the patch is {len(patch)}D")
    if patch != round_up_shape(patch, divisor):
        raise ValueError(
            f"the patch {format_shape(patch)} must be a multiple of the network's strides, {format_shape(divisor)}, "
            f"as {format_shape(round_up_shape(patch, divisor))} is"
        )
    if patch == divisor and (batch == 1 or network.norm == "instance"):
        raise ValueError(f"the patch {format_shape(patch)} leaves the deepest stage one voxel, too few to normalise")
