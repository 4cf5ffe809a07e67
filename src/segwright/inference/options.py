"""What a prediction is asked for."""

from dataclasses import dataclass

from segwright.errors import InputError

TTA = ("auto", "none", "mirror", "4", "8", "16")
COMBINE = ("mean", "min", "max")
MAPS = ("variance", "entropy", "mutual_information")
_MOST_REPEATS = 1000


@dataclass(frozen=True, kw_only=True)
class Options:
    tta: str = "auto"
    combine: str = "mean"
    repeats: int = 1
    """Of all the transforms, each time with other units dropped."""
    probabilities: bool = False
    uncertainty: bool = False
    confidence: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "tta", str(self.tta).lower())
        for name, value, known in (("tta", self.tta, TTA), ("combine", self.combine, COMBINE)):
            if value not in known:
                raise InputError(f"{name} cannot be '{value}'. Give one of {', '.join(known)}.")
        if not isinstance(self.repeats, int) or not 1 <= self.repeats <= _MOST_REPEATS:
            raise InputError(f"repeats cannot be {self.repeats}. Give 1 to {_MOST_REPEATS}.")
        if self.uncertainty and self.combine != "mean":
            raise InputError("Uncertainty is measured about the mean, so it cannot go with a minimum or a maximum.")

    @property
    def is_plain(self) -> bool:
        """Whether each pass can simply be added to the others, so that no window's scores are ever held whole."""
        return not self.tta.isdecimal() and self.combine == "mean" and self.repeats == 1 and not self.uncertainty
