"""Translates PyTC's codes for targets, losses, weight maps and regularisers."""

import re
from typing import Any

from pydantic import NonNegativeFloat, NonNegativeInt

from segwright.interop.pytc.keys import Keys
from segwright.planning.settings import Settings

_TARGETS = "MODEL.TARGET_OPT"
_LOSSES = {
    "WeightedBCE": "bce",
    "WeightedBCEWithLogitsLoss": "bce",
    "WeightedCE": "bce",
    "DiceLoss": "dice",
    "WeightedMSE": "mse",
    "WeightedMAE": "mae",
}
_WEIGHTINGS = {"0": "none", "1": "balance", "1-0": "balance", "1-1": "balance-dilated", "2": "gaps", "2-10-5": "gaps"}
_REGULARISERS = {
    "Binary": "binary",
    "FgDT": "foreground-distance",
    "ContourDT": "contour-distance",
    "Nonoverlap": "polarity-overlap",
}


def translate_targets(keys: Keys) -> Settings:
    """Return the task that the targets imply, with its losses or its maps."""
    codes = keys.take(_TARGETS, list[str])
    if not codes:
        return {}
    keys.accept("MODEL.OUTPUT_ACT", "MODEL.REGU_TARGET")  # they follow from the kinds of target
    losses = _translate_losses(keys, len(codes))
    if len(codes) == 1 and (codes[0] == "0" or re.fullmatch(r"9-\d+", codes[0])):
        keys.accept("MODEL.OUT_PLANES")
        return {"task": "semantic"} | ({"threshold": 0} if codes[0] == "0" else {}) | _class_losses(keys, losses[0])
    targets: dict[str, dict[str, Any]] = {}
    erosions = _take_per_target(keys, "MODEL.LABEL_EROSION", len(codes))
    dilations = _take_per_target(keys, "MODEL.LABEL_DILATION", len(codes))
    for code, terms, erosion, dilation in zip(codes, losses, erosions, dilations, strict=True):
        try:
            target = _translate_target(keys, *code.lower().split("-"))
        except (TypeError, ValueError) as error:
            raise keys.error(_TARGETS, f"holds '{code}', which is not a target's code.") from error
        if target is None or target["kind"] in targets:
            keys.decline(_TARGETS, f"the target {code} is left out")
            continue
        if target["kind"].endswith("distance") and any(loss["name"] not in ("mse", "mae") for loss in terms):
            keys.decline("MODEL.LOSS_OPTION", f"the distance {code} takes the squared error")
            terms = []
        targets[target["kind"]] = target | {"losses": terms, "erosion": erosion or 0, "dilation": dilation or 0}
    if targets.keys().isdisjoint(("binary", "polarity", "affinity")):
        raise keys.error(_TARGETS, f"is {codes}, from which no objects can be decoded. Give one of 0, 1 and 2 too.")
    _check_planes(keys, codes, all_kept=len(targets) == len(codes))
    return {"task": "instances", "maps.targets": list(targets.values()), "maps.regularisers": _regularisers(keys)}


def _translate_target(keys: Keys, kind: str, *parts: str) -> dict[str, Any] | None:
    if kind in ("5", "6") and parts[:1] not in ((), ("2d",), ("3d",)):
        raise ValueError(parts[0])
    match kind, parts:
        case "0", ():
            return {"kind": "binary"}
        case "1", () | ("0",):
            return {"kind": "polarity"}
        case "2", () | (_, _, _) | (_, _, _, "v1"):
            z, y, x = map(int, parts[:3] or "111")
            nearest = [[1, 0, 0], [0, 1, 0], [0, 0, 1]]
            further = [offset for offset in ([z, 0, 0], [0, y, 0], [0, 0, x]) if max(offset) > 1]
            return {"kind": "affinity", "offsets": nearest + further, "by_section": True}
        case "4", (thickness, with_background):
            between = not int(with_background)
            return {"kind": "contour", "thickness": int(thickness), "between": between, "by_section": True}
        case "5", _:
            mode, padded, quantised, *_ = (*parts, *("2d", "0", "0")[len(parts) :])
            if int(quantised):
                keys.decline(_TARGETS, "a distance is learnt as it is, and not in levels")
            return {"kind": "instance-distance", "by_section": mode == "2d", "padded": bool(int(padded))}
        case "6", _:
            mode, inside, outside = (*parts, *("2d", "8", "50")[len(parts) :])
            return {"kind": "signed-distance", "by_section": mode == "2d", "scales": [float(inside), float(outside)]}
    return None


def _check_planes(keys: Keys, codes: list[str], *, all_kept: bool) -> None:
    planes = keys.take("MODEL.OUT_PLANES", int)
    channels = {"1": 3, "2": 2 if keys.take("DATASET.DO_2D", bool) else 3}
    total = sum(channels.get(code[0], 1) for code in codes)
    if planes and all_kept and planes not in (total, total + 10 * any(code[0] == "5" for code in codes)):
        raise keys.error("MODEL.OUT_PLANES", f"is {planes}, but the targets {codes} have {total} channels. Correct it.")


def _take_per_target(keys: Keys, key: str, count: int) -> list[int | None]:
    values = keys.take(key, NonNegativeInt | list[NonNegativeInt | None])
    if isinstance(values, list) and len(values) != count:
        raise keys.error(key, f"has {len(values)} entries, for {count} target(s). Give one for each.")
    return values if isinstance(values, list) else [values] * count


def _translate_losses(keys: Keys, count: int) -> list[list[dict[str, Any]]]:
    names = keys.take("MODEL.LOSS_OPTION", list[list[str]])
    if not names:
        return [[]] * count
    if len(names) != count:
        raise keys.error("MODEL.LOSS_OPTION", f"has {len(names)} lists, for {count} target(s). Give one for each.")
    columns = []
    for key, kind, default in (("MODEL.LOSS_WEIGHT", NonNegativeFloat, 1.0), ("MODEL.WEIGHT_OPT", str, "0")):
        columns.append(keys.take(key, list[list[kind]], [[default] * len(row) for row in names]))  # type: ignore[valid-type]
        if list(map(len, columns[-1])) != list(map(len, names)):
            raise keys.error(key, "needs one entry for each of MODEL.LOSS_OPTION. Correct it.")
    for name in {name for row in names for name in row} - _LOSSES.keys():
        keys.decline("MODEL.LOSS_OPTION", f"{name} is left out")
    for code in {code for row in columns[1] for code in row} - _WEIGHTINGS.keys():
        keys.decline("MODEL.WEIGHT_OPT", f"the weight map {code} is left out")
    return [
        [
            {"name": _LOSSES[name], "weight": weight, "weighting": _WEIGHTINGS.get(code, "none")}
            for name, weight, code in zip(*row, strict=True)
            if name in _LOSSES
        ]
        for row in zip(names, *columns, strict=True)
    ]


def _class_losses(keys: Keys, losses: list[dict[str, Any]]) -> Settings:
    if any(loss["weighting"] != "none" for loss in losses):
        keys.decline("MODEL.WEIGHT_OPT", "classes are balanced by Dice and by where the patches are placed")
    weights = {loss["name"]: loss["weight"] for loss in losses}
    if weights.keys() - {"bce", "dice"}:
        keys.decline("MODEL.LOSS_OPTION", "classes take cross-entropy and Dice")
    if weights.keys().isdisjoint({"bce", "dice"}):
        return {}
    return {"loss.cross_entropy_weight": weights.get("bce", 0), "loss.dice_weight": weights.get("dice", 0)}


def _regularisers(keys: Keys) -> list[dict[str, Any]]:
    names = keys.take("MODEL.REGU_OPT", list[str], [])
    weights = keys.take("MODEL.REGU_WEIGHT", list[NonNegativeFloat], [1.0] * len(names))
    if len(weights) != len(names):
        raise keys.error("MODEL.REGU_WEIGHT", "needs one entry for each of MODEL.REGU_OPT. Correct it.")
    for name in names:
        if name not in _REGULARISERS:
            keys.decline("MODEL.REGU_OPT", f"{name} is left out")
    return [{"name": _REGULARISERS[n], "weight": w} for n, w in zip(names, weights, strict=True) if n in _REGULARISERS]
