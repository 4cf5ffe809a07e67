"""Models whose result is a table: a count, boxes, or a class. Each reads it from the blended scores of all windows."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import max_pool2d, max_pool3d

from segwright.data.findings import Prediction
from segwright.data.marks import Marks, as_read
from segwright.errors import InputError
from segwright.inference.ensemble import Head
from segwright.inference.model import NO_LIMIT, Allowance, Model, Result
from segwright.inference.options import Options
from segwright.inference.preprocessor import PlanPreprocessor
from segwright.metrics.boxes import non_maximum_suppression
from segwright.planning.plan import DataProfile, Plan
from segwright.preprocessing.inverse import InverseTransform
from segwright.sampling.mark_targets import OFFSET_GAIN
from segwright.volumes.box import Array
from segwright.volumes.ids import components
from segwright.volumes.resampling import Resize
from segwright.volumes.volume import Volume

LEAST_SCORE = 0.01
_DOUBLE_ABOVE = 0.5  # IoU
_NO_MASK = np.zeros(0, np.uint8)


class TableModel(Model):
    recipe: PlanPreprocessor

    @staticmethod
    def head(plan: Plan, data: DataProfile) -> Head:
        raise NotImplementedError

    def read_off(self, scores: Tensor, frame: InverseTransform, image: Volume) -> Result:
        raise NotImplementedError

    @property
    def task(self) -> str:
        return self.recipe.plan.task

    @property
    def names(self) -> list[str]:
        return [structure.name for structure in self.labels.structures]

    def require(self, options: Options) -> None:
        more, usual = options.more, Options()
        for what, is_asked in (
            (
                "Probability maps, uncertainty and confidence are",
                options.probabilities or options.uncertainty or options.confidence,
            ),
            (f"The {options.combine} of the passes is", options.combine != usual.combine),
            ("output_scale and store are", more.output_scale or more.store != usual.more.store),
            ("window, stride and pad are", self.task == "classify" and (more.window or more.stride or more.pad)),
        ):
            if is_asked:
                raise InputError(f"{what} not for a model of the task {self.task}. Leave that out.")
        super().require(options)

    def infer(
        self,
        image: Volume,
        name: object,
        options: Options,
        allowance: Allowance = NO_LIMIT,
        prepared: tuple[Tensor, InverseTransform] | None = None,
    ) -> Result:
        self.require(options)
        values, frame = prepared or self.prepare(image, name)
        scores = torch.cat([slab.cpu() for slab in self.scores(values, frame.resize.new, options, allowance)], 1)
        return self.read_off(scores, frame, image)


class CountModel(TableModel):
    @staticmethod
    def head(plan: Plan, data: DataProfile) -> Head:
        gain = plan.count.gain(plan.target_spacing)
        return Head(3, lambda logits: torch.cat([logits[:2].softmax(0), logits[2:] / gain]))

    def read_off(self, scores: Tensor, frame: InverseTransform, image: Volume) -> Result:
        """The density keeps its sum on the way back to the image's grid."""
        mask = frame.restore([scores[1:2]], lambda tile: (tile[0] > 0.5).byte())
        density, total = Resize(frame.resize.new, frame.resize.old).values(scores[2:]), scores[2].double().sum().item()
        density = density * (scores[2].numel() / density.numel())
        density += (total - density.double().sum().item()) * density.abs() / density.abs().sum().clamp_min(1e-12)
        has_mask = any(goal.name == "segmentation" and goal.weight for goal in self.recipe.plan.count.objectives)
        finding = Prediction(count=max(total, 0), components=int(components(mask != 0).max()) if has_mask else None)
        return Result(mask * has_mask, {"density": frame.uncropped(density.numpy())}, finding=finding)

    def answer(self, image: Volume, result: Result) -> dict[str, Any]:
        assert result.finding
        density, mask = image.holding(result.maps["density"]), self.mask(image, result.classes)
        return {"count": result.finding.count, "density": density, "mask": mask}


class BoxModel(TableModel):
    @staticmethod
    def head(plan: Plan, data: DataProfile) -> Head:
        count = len(data.labels.structures)
        return Head(plan.outputs(data), lambda x: torch.cat([x[:count].sigmoid(), x[count:]]), True)

    def read_off(self, scores: Tensor, frame: InverseTransform, image: Volume) -> Result:
        rows, confidences, ends = boxes_in(scores, len(self.names))
        ends = as_read(frame.to_input(ends), image).round(2)
        boxes = Marks(tuple(self.names[row] for row in rows), ends, scores=tuple(confidences.round(5).tolist()))
        return Result(_NO_MASK, finding=Prediction(boxes=boxes.only((np.ptp(ends, axis=1) > 0).all(1))))

    def answer(self, image: Volume, result: Result) -> dict[str, Any]:
        assert result.finding
        return {"boxes": result.finding.rows(self.task)}


class ClassModel(TableModel):
    @staticmethod
    def head(plan: Plan, data: DataProfile) -> Head:
        return Head(plan.outputs(data), lambda logits: logits.softmax(0))

    def read_off(self, scores: Tensor, frame: InverseTransform, image: Volume) -> Result:
        each = dict(zip(self.names, scores.flatten(1).mean(1)[self.labels.structure_outputs()].tolist(), strict=True))
        return Result(_NO_MASK, finding=Prediction(name=max(each, key=each.__getitem__), probabilities=each))

    def answer(self, image: Volume, result: Result) -> dict[str, Any]:
        assert result.finding
        return {"class": result.finding.name, "probabilities": result.finding.probabilities}


MODELS: dict[str, type[TableModel]] = {"count": CountModel, "detect": BoxModel, "classify": ClassModel}


def boxes_in(scores: Tensor, classes: int) -> tuple[Array, Array, Array]:
    """The class, the score and the corners of a box at each peak, the best first."""
    heat, dims = scores[:classes], scores.ndim - 1
    is_peak = (heat == (max_pool2d if dims == 2 else max_pool3d)(heat, 3, 1, 1)) & (heat >= LEAST_SCORE)
    order = heat[is_peak].argsort(descending=True, stable=True)
    peaks, confidences = is_peak.nonzero()[order].numpy(), heat[is_peak][order].double().numpy()
    log_sizes, offsets = np.split(scores[classes:].numpy()[:, *peaks[:, 1:].T].T.astype(float), 2, 1)
    sizes = np.exp(np.minimum(log_sizes, np.log(2 * max(heat.shape[1:]))))
    centres = peaks[:, 1:] + 0.5 + offsets * sizes / OFFSET_GAIN
    ends, kept = (
        np.stack([centres - sizes / 2, centres + sizes / 2], 1).clip(0, heat.shape[1:]),
        np.ones(len(peaks), bool),
    )
    for row in range(classes):
        kept[peaks[:, 0] == row] = non_maximum_suppression(ends[peaks[:, 0] == row], _DOUBLE_ABOVE)
    return peaks[kept, 0], confidences[kept], ends[kept]
