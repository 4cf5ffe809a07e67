"""Counting: a density map, whose sum is the number of objects."""

from segwright.tasks import Task
from segwright.tasks.count.evaluation import CountEvaluator
from segwright.tasks.count.labels import PointLabels
from segwright.tasks.count.planning import CountPlanning
from segwright.tasks.count.prediction import CountPrediction
from segwright.tasks.count.training import CountTraining

task = Task(
    labels=PointLabels(),
    planning=CountPlanning(),
    training=CountTraining,
    prediction=CountPrediction,
    evaluation=CountEvaluator,
)
