"""What a model knows of how its labels were read and scored."""

from segwright.data.label_record import LabelRecord
from segwright.data.labels import LabelScheme
from segwright.data.task_names import TABLE_TASKS
from segwright.inference.model import Model
from segwright.inference.preprocessor import PlanPreprocessor
from segwright.planning.plan import Plan

_NEVER_TAKEN_FOR_OBJECTS = 3  # classes


def label_record(model: Model) -> LabelRecord:
    """Return the record that goes beside the model's predictions."""
    plan = model.recipe.plan if isinstance(model.recipe, PlanPreprocessor) else None
    return record_of(model.labels, plan)


def record_of(labels: LabelScheme, plan: Plan | None) -> LabelRecord:
    """Return the record for those labels. An nnU-Net model has no plan."""
    values = {s.name: s.values[0] if s.bit is None else s.bit + 1 for s in labels.structures}
    if plan and plan.task in TABLE_TASKS:
        return LabelRecord(threshold=plan.threshold)
    record = LabelRecord(
        task="semantic" if len(labels.structures) > _NEVER_TAKEN_FOR_OBJECTS else None,
        labels=values if labels.by_name else {},
        regions={s.name: s.values for s in labels.structures} if labels.paint else {},
        regions_class_order=labels.paint or (),
        ignore=labels.ignore,
        overlap=labels.overlap or None,
    )
    if plan is None:
        return record
    settings = {
        "task": "instances" if plan.task == "instances" else record.task,
        # For objects and overlapping masks, the labels hold a value of ours in place of the user's.
        "ignore": labels.ignore if plan.ignore is None else plan.ignore,
        "threshold": plan.threshold,
        "soft_labels": plan.soft_labels,
        "spacing": plan.spacing or (),
        "trust_grid": plan.trust_grid,
        "background": scores_background(labels, plan),
    }
    return record.model_copy(update=settings)


def scores_background(labels: LabelScheme, plan: Plan) -> bool:
    """Return whether the value 0 is scored as a class, as for membranes drawn in black.

    With an ignore label, a rare 0 only says that little background was drawn.
    """
    return plan.loss.dice_background and labels.values[0] == 0 and not labels.regions and labels.ignore is None
