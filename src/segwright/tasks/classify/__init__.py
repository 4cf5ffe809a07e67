"""Classification: one class for a whole image."""

from segwright.tasks import Task
from segwright.tasks.classify.evaluation import ClassEvaluator
from segwright.tasks.classify.labels import ClassLabels
from segwright.tasks.classify.planning import ClassifyPlanning
from segwright.tasks.classify.prediction import ClassPrediction
from segwright.tasks.classify.training import ClassifyTraining

task = Task(
    labels=ClassLabels(),
    planning=ClassifyPlanning(),
    training=ClassifyTraining,
    prediction=ClassPrediction,
    evaluation=ClassEvaluator,
)
