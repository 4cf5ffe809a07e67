"""Weak-to-strong consistency (Sohn et al. 2020), with a mean teacher and copy-paste (Bai et al. 2023)."""

from segwright.config import UnitInterval
from segwright.methods.pseudo_labels import PseudoLabels


class Consistency(PseudoLabels):
    """Learns on strongly changed unlabelled patches what a teacher, which keeps up with it, says of the plain ones."""

    apply_order = 45
    freezes_teacher = False
    start: UnitInterval = 0.25
