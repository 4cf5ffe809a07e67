"""Instance segmentation: an id for each object."""

from segwright.tasks import Task
from segwright.tasks.instances.evaluation import ObjectEvaluator
from segwright.tasks.instances.labels import ObjectMasks
from segwright.tasks.instances.planning import InstancePlanning
from segwright.tasks.instances.prediction import InstancePrediction
from segwright.tasks.instances.training import InstancesTraining

task = Task(
    labels=ObjectMasks(),
    planning=InstancePlanning(),
    training=InstancesTraining,
    prediction=InstancePrediction,
    evaluation=ObjectEvaluator,
)
