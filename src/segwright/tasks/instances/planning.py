"""The planning rules of instance segmentation: which maps to learn, and how to decode them."""

from pathlib import Path
from typing import ClassVar

import numpy as np

from segwright.choices import Choices, build_config
from segwright.data.case import Case
from segwright.data.labels.objects import FILLED_FRACTION
from segwright.data.object_classes import find_class_map
from segwright.errors import format_list
from segwright.planning.facts import CaseFacts
from segwright.planning.fingerprint import Fingerprint
from segwright.planning.plan import DataProfile, Plan
from segwright.planning.pretrained_rules import has_thick_class
from segwright.planning.task import TaskPlanning
from segwright.tasks.instances.settings import DECODER_TARGETS, InstanceSettings, Map, MapLoss, Maps
from segwright.volumes.box import Array

_MAX_BENT_FRACTION = 0.1
_WATERSHED_SETTINGS = {
    "decoder.marker",
    "decoder.contour",
    "decoder.distance",
    "decoder.least_marker",
    "maps.regularisers",
}


class InstancePlanning(TaskPlanning):
    """Plans a network with one output for each channel of the maps."""

    settings = InstanceSettings
    ensemble_settings = ("maps", "decoder.name")
    shared_settings: ClassVar = TaskPlanning.shared_settings | {"ignore", "sections"}
    allows_wide_windows = True

    def output_names(self, plan: Plan, data: DataProfile) -> list[str]:
        return plan.maps.names

    def choose_settings(self, choices: Choices, fingerprint: Fingerprint, spacing: Array) -> None:
        filled = float(np.median([case.details.filled for case in fingerprint.cases]))
        usual_kind = "flow" if _suits_flows(choices, fingerprint, spacing) else "binary"
        usual_kind = "affinity" if filled > FILLED_FRACTION else usual_kind
        kind = DECODER_TARGETS.get(choices.given.get("decoder.name", ""), usual_kind)
        targets = choices.choose("maps.targets", *_plan_targets(kind, filled, spacing))
        maps = build_config(Maps, {"targets": targets})
        targets = [target for target in maps.targets if target.kind != "types"]
        classes = fingerprint.data.labels.object_classes
        if classes:
            given = next((target for target in maps.targets if target.kind == "types"), Map(kind="types"))
            targets.append(given.model_copy(update={"classes": classes}))
        choices.values["maps.targets"] = [target.fill_defaults(len(spacing)).model_dump() for target in targets]

        decoder = "agglomeration" if "affinity" in maps.spans else "watershed"
        decoder = next((name for name in ("polarity", "flow") if name in maps.spans), decoder)
        choices.choose_section("decoder", "Its thresholds are tuned on the validation cases.", name=decoder)
        if DECODER_TARGETS[choices.values["decoder.name"]] == "affinity" and filled > FILLED_FRACTION:
            choices.choose("decoder.foreground", 0.0, "Every voxel belongs to some object.")
            choices.choose("decoder.small", "join")

    def list_further_labels(self, plan: Plan, case: Case) -> list[Path]:
        return list(filter(None, [find_class_map(case.label)])) if "types" in plan.maps.spans else []

    def suits_pretrained_encoder(self, fingerprint: Fingerprint) -> bool:
        return has_thick_class(fingerprint)

    def check_plan(self, plan: Plan) -> None:
        needed = DECODER_TARGETS[plan.decoder.name]
        if needed not in plan.maps.spans:
            raise ValueError(f"the decoder {plan.decoder.name} needs the target {needed}")
        offsets = plan.maps.offsets.values()
        dims = len(plan.patch)
        if "flow" in plan.maps.spans and dims != 2:
            raise ValueError("the target flow is for 2D images")
        if offsets and (any(len(offset) != dims for offset in offsets) or sum(max(o) == 1 for o in offsets) < dims):
            raise ValueError(f"the affinities need {dims} numbers in each offset, and each axis's nearest neighbour")

    def describe(self, plan: Plan, data: DataProfile) -> str:
        return f"targets: {format_list(target.kind for target in plan.maps.targets)}; decoder: {plan.decoder.name}"

    def is_one_object(self, case: CaseFacts) -> bool:
        return super().is_one_object(case) and len(case.details.sizes) <= 1

    def thickness(self, fingerprint: Fingerprint) -> Array:
        # Each object must stay apart from its neighbours, even in the cases with the smallest objects.
        return np.minimum(super().thickness(fingerprint), np.percentile(fingerprint.chords(1), 10, axis=0) / 2)


def _suits_flows(choices: Choices, fingerprint: Fingerprint, spacing: Array) -> bool:
    """Return whether the objects are 2D, compact, and so small that the network sees each one's centroid."""
    cases = [case for case in fingerprint.cases if len(case.details.sizes)]
    if fingerprint.data.dims != 2 or not cases or not choices.given.keys().isdisjoint(_WATERSHED_SETTINGS):
        return False
    bent = np.average([case.details.bent for case in cases], weights=[len(case.details.sizes) for case in cases])
    reaches = [case.details.reach * (fingerprint.case_spacing(case) / spacing).max() for case in cases]
    return bool(bent < _MAX_BENT_FRACTION and np.percentile(reaches, 90) < min(choices.values["patch"]) / 2)


def _plan_targets(kind: str, filled: float, spacing: Array) -> tuple[list[Map], str]:
    """Return the maps to learn for a decoder that reads maps of `kind`, and the reason."""
    by_section = bool(len(spacing) == 3 and spacing[0] > 3 * spacing.min())  # thick slices are serial sections
    if kind == "polarity":
        return [Map(kind="polarity")], "The two sides of each synapse, and both together."
    if kind == "affinity":
        far = np.rint(5 * spacing.min() / spacing).astype(int)
        offsets = [*np.eye(len(spacing), dtype=int).tolist(), *(row for row in np.diag(far).tolist() if max(row) > 1)]
        targets = [Map(kind="affinity", offsets=tuple(map(tuple, offsets)), by_section=by_section)]
        if filled <= FILLED_FRACTION:
            targets.append(Map(kind="binary"))
        return targets, f"The objects fill {filled:.0%} of the images. Each voxel is compared with near and far ones."
    if kind == "flow":
        targets = [
            Map(kind="binary", losses=(MapLoss(name="bce", weighting="sizes"), MapLoss(name="dice"))),
            Map(kind="contour"),
            Map(kind="flow", losses=(MapLoss(name="mse", weight=2),)),
        ]
        return targets, f"Compact objects fill {filled:.0%} of the images. Flows to their centres split touching ones."
    targets = [
        Map(kind="binary"),
        Map(kind="contour", by_section=by_section),
        Map(kind="instance-distance", by_section=by_section, losses=(MapLoss(name="mse", weight=2),)),
    ]
    return targets, f"Separate objects fill {filled:.0%} of the images. Contour and distance split touching ones."
