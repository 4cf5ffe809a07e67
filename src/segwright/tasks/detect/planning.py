"""The outputs of a detection network."""

from segwright.planning.plan import DataProfile, Plan
from segwright.planning.task import TaskPlanning


class DetectPlanning(TaskPlanning):
    """Plans a network with a map of centres for each class, and then a box's size and offset along each axis."""

    def output_names(self, plan: Plan, data: DataProfile) -> list[str]:
        geometry = [f"{quantity} along {axis}" for quantity in ("size", "offset") for axis in "zyx"[-data.dims :]]
        return [structure.name for structure in data.labels.structures] + geometry
