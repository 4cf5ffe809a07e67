"""Semantic segmentation: a class for each voxel."""

from segwright.tasks import Task
from segwright.tasks.semantic.training import SemanticTraining

task = Task(
    training=SemanticTraining,
)
