"""Detection: a bounding box, a class and a score for each object."""

from segwright.tasks import Task
from segwright.tasks.detect.evaluation import BoxEvaluator
from segwright.tasks.detect.labels import BoxLabels
from segwright.tasks.detect.planning import DetectPlanning
from segwright.tasks.detect.prediction import BoxPrediction
from segwright.tasks.detect.training import DetectTraining

task = Task(
    labels=BoxLabels(),
    planning=DetectPlanning(),
    training=DetectTraining,
    prediction=BoxPrediction,
    evaluation=BoxEvaluator,
)
