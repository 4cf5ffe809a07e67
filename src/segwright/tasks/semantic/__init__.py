"""Semantic segmentation: a class for each voxel."""

from segwright.tasks import Task
from segwright.tasks.semantic.evaluation import ClassMaskEvaluator
from segwright.tasks.semantic.labels import ClassMasks
from segwright.tasks.semantic.planning import SemanticPlanning
from segwright.tasks.semantic.prediction import SemanticPrediction
from segwright.tasks.semantic.training import SemanticTraining

task = Task(
    labels=ClassMasks(),
    planning=SemanticPlanning(),
    training=SemanticTraining,
    prediction=SemanticPrediction,
    evaluation=ClassMaskEvaluator,
)
