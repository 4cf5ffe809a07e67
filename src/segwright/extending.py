"""The public names for writing a task or an encoder. `docs/how-to/new-task.md` and `new-encoder.md` show their use."""

from segwright.config import Config
from segwright.data.image_labels import ImageLabels
from segwright.engine.terms import ratio
from segwright.evaluation.mask_evaluator import MaskEvaluator
from segwright.evaluation.table_evaluator import TableEvaluator
from segwright.inference.prediction import Prediction
from segwright.inference.task import TablePrediction, TaskPrediction
from segwright.networks.encoder import Encoder
from segwright.planning.task import TaskPlanning, WholeImagePlanning
from segwright.sampling.batch import Target
from segwright.tasks import Task
from segwright.tasks.semantic.labels import ClassMasks
from segwright.training.base import Training

__all__ = [
    "ClassMasks",
    "Config",
    "Encoder",
    "ImageLabels",
    "MaskEvaluator",
    "Prediction",
    "TableEvaluator",
    "TablePrediction",
    "Target",
    "Task",
    "TaskPlanning",
    "TaskPrediction",
    "Training",
    "WholeImagePlanning",
    "ratio",
]
