"""Self-training with a noisy student (Xie et al. 2020)."""

from segwright.config import UnitInterval
from segwright.methods.pseudo_labels import PseudoLabels


class SelfTraining(PseudoLabels):
    """Learns the labels alone at first. The model of that moment then labels the unlabelled images for good."""

    apply_order = 46
    freezes_teacher = True
    start: UnitInterval = 0.4
