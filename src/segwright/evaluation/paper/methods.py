"""A paragraph of methods, written from a run's plan and from the scores."""

from collections.abc import Sequence
from typing import NamedTuple

from segwright.errors import format_shape
from segwright.evaluation.caveats import find_caveats
from segwright.evaluation.score_tables import format_tolerance
from segwright.metrics.intervals import BOOTSTRAP_SAMPLES
from segwright.metrics.lesions import LESION_RULES
from segwright.metrics.scores import Scores, list_patients
from segwright.planning.plan import DataProfile, Plan
from segwright.version import __version__

_OPTIMIZERS = {"muon": "Muon", "adamw": "AdamW", "adam": "Adam", "sgd": "SGD"}
_SCHEDULES = {"trapezoid": "trapezoidal", "poly": "polynomial"}


class TrainedFold(NamedTuple):
    """What the paragraph says of one trained model."""

    release: str
    plan: Plan
    data: DataProfile
    cases: int
    steps: int
    is_by_patient: bool  # whether some patients have several cases, which the split kept together


def write_methods(scores: Scores, folds: Sequence[TrainedFold]) -> str:
    """Return the paragraph. Without `folds`, it describes only the evaluation."""
    sentences = [*(_describe_training(folds) if folds else ()), *_describe_evaluation(scores, len(folds))]
    return " ".join([*sentences, *(caveat.text for caveat in find_caveats(scores))]) + "\n"


def _describe_training(folds: Sequence[TrainedFold]) -> list[str]:
    release, plan, data, *_ = folds[0]
    classes = [f"label {s.name}" if s.name.isdecimal() else s.name for s in data.labels.structures]
    sentences = [f"We trained a model with Segwright {release} to segment {_join(classes)}."]
    merged = [entry.replace("=", " from ").replace("|", " or ") for entry in plan.structures if "=" in entry]
    if merged:
        sentences.append(f"Classes were made from the labels' names: {'; '.join(merged)}.")
    if folds[0].is_by_patient:
        sentences.append("The cases were split by patient.")
    sentences += _describe_preprocessing(plan, data)
    sentences.append(_describe_network(plan, data))
    steps = _format_span([fold.steps for fold in folds])
    cases = _format_span([fold.cases for fold in folds]) + (" cases in each fold" if len(folds) > 1 else " cases")
    patches = f"{plan.batch * plan.accumulate} patches of {format_shape(plan.patch)} voxels"
    sentences.append(f"It was trained on {cases}, for {steps} steps of {patches}.")
    if hasattr(plan, "loss") and not plan.custom.loss:
        sentences.append("The loss combined cross-entropy and Dice.")
    rate = f"a peak learning rate of {plan.optimizer.lr:g}"
    schedule = _SCHEDULES.get(plan.schedule.name, plan.schedule.name)
    sentences.append(f"The optimizer was {_OPTIMIZERS[plan.optimizer.name]}, with {rate} and a {schedule} schedule.")
    sentences += _describe_augmentation(plan)
    if plan.partial_labels:
        sentences.append("Structures that were not drawn in a case were left out of its loss and scores.")
    if plan.methods:
        sentences.append(f"Training also used {_join([name.replace('_', ' ') for name in plan.methods])}.")
    mirroring = ", with mirroring as far as that was quick," if plan.augmentation.mirror_axes else ""
    sentences.append(f"Whole images were predicted in overlapping windows{mirroring} and resampled to their own grid.")
    if hasattr(plan, "postprocessing") and any(plan.postprocessing.strays):
        sentences.append("Small stray pieces of structures that were one piece in every label were removed.")
    return sentences


def _describe_preprocessing(plan: Plan, data: DataProfile) -> list[str]:
    spacing = [size for axis, size in enumerate(plan.target_spacing) if axis != plan.slice_axis]
    grid = f"{format_shape(spacing)} {'mm' if data.unit == 'mm' else 'input voxels'}"
    if len(spacing) == 3:
        grid += " (z, y, x)"
    if plan.slice_axis is not None:
        grid += " in plane, and seen slice by slice"
    scaled = "scaled to one size and " if plan.image_side else ""
    schemes = []
    for channel in plan.normalisation:
        window = f"clipped to the range {channel.clip[0]:g} to {channel.clip[1]:g} and " if channel.clip else ""
        owner = "each image's own" if channel.mean is None else "the training set's"
        schemes.append(f"{window}standardised by {owner} statistics")
    if len(set(schemes)) > 1:
        schemes = [f"{scheme} in the channel {name}" for scheme, name in zip(schemes, data.channels, strict=True)]
    return [f"Images were {scaled}resampled to {grid}.", f"Intensities were {_join(list(dict.fromkeys(schemes)))}."]


def _describe_network(plan: Plan, data: DataProfile) -> str:
    if plan.custom.network:
        return "The network was the authors' own."
    architecture = plan.architecture(data)
    size = f"{architecture.cost(plan.patch).parameters / 1e6:.2g} million parameters"
    kind = "transformer" if plan.transformer.enabled else "U-Net"
    dims = data.dims if plan.slice_axis is None else 2
    return f"The network was a {dims}D {kind} of {size} ({architecture.describe()})."


def _join(words: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))


def _describe_augmentation(plan: Plan) -> list[str]:
    config = plan.augmentation
    if config.recipe == "nnunet":
        return ["Augmentation followed nnU-Net."]
    used = {
        "mirroring": config.mirror_axes,
        "rotation": config.turn_axes or (config.warp_share and config.rotation_degrees),
        "scaling": config.warp_share and config.scale,
        **{name: getattr(config, name) for name in ("brightness", "contrast", "gamma", "noise")},
    }
    names = [name for name, amount in used.items() if amount]
    return [f"Patches were augmented by random {_join(names)}."] if names else []


def _describe_evaluation(scores: Scores, folds: int) -> list[str]:
    patients = len(set(list_patients(scores["cases"])))
    cases = f"{len(scores['cases'])} cases" + (f" of {patients} patients" if patients < len(scores["cases"]) else "")
    unit = "patients" if patients < len(scores["cases"]) else "cases"
    computed = {score for by_score in scores["statistics"].values() for score in by_score}
    sentences = [f"Predictions of {cases} were scored with Segwright {__version__}."]
    if folds > 1:
        sentences = [f"We scored the out-of-fold predictions of a {folds}-fold cross-validation, on {cases}."]
        sentences.append("All folds used the grid and the normalisation of the first.")
    tolerances = {name: format_tolerance(scores, name) for name in scores["statistics"]}
    by_class = [f"{tolerance} for {name}" for name, tolerance in tolerances.items()]
    listed = by_class if len(set(tolerances.values())) > 1 else list(tolerances.values())[:1]
    sentences += [
        f"The tolerance of surface Dice was {_join(listed)}.",
        "Surface Dice, the 95th-percentile Hausdorff distance (HD95, the larger of both directions) and the mean "
        "symmetric surface distance were measured between the centres of surface voxels.",
        "A structure that was wholly missed or invented had a Dice of 0 and no distances, and one in neither mask was "
        "left out.",
        "The volume error is the absolute difference as a percentage of the true volume.",
    ]
    if "lesion_dice" in computed:
        dilation, least = LESION_RULES[scores["lesion_rules"]]
        smallest = f", and true lesions of at most {least:g} cubic mm left out" * ("volume_difference_ml" in computed)
        sentences.append(f"Lesions were scored as in BraTS 2023, with a dilation of {dilation} voxel(s){smallest}.")
        sentences.append("As there, a case with no true and no predicted lesion had a lesion-wise Dice of 1.")
    if "cldice" in computed:
        sentences.append("Centrelines were scored with clDice.")
    if "panoptic_quality" in computed:
        sentences.append("Objects were matched at an IoU of 0.5 for accuracy and panoptic quality.")
    sentences.append(
        f"Intervals of means are 95% percentile intervals of {BOOTSTRAP_SAMPLES} bootstrap samples of {unit}."
    )
    if "comparison" in scores:
        sentences.append(
            f"The two sets of predictions were compared with two-sided Wilcoxon signed-rank tests over {unit}, with "
            "Holm's correction for the number of classes."
        )
    return sentences


def _format_span(numbers: Sequence[int]) -> str:
    return " to ".join(dict.fromkeys(f"{number:,}" for number in (min(numbers), max(numbers))))
