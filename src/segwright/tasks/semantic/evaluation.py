"""Score masks of classes."""

from segwright.evaluation.mask_evaluator import MaskEvaluator
from segwright.planning.plan import Plan


class ClassMaskEvaluator(MaskEvaluator):
    """Scores masks of classes, whose plan may ask to try keeping only each class's largest component."""

    def filters_components(self, plan: Plan) -> bool:
        return plan.postprocessing.enabled
