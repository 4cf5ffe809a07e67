"""Whether a model was trained on an image that it predicts, so that `evaluate` can say so."""

from collections.abc import Callable, Sequence
from pathlib import Path

from segwright.data.case import Case
from segwright.inference.model import Model
from segwright.inference.preprocessor import PlanPreprocessor
from segwright.planning.checksums import Checksums


def training_image_test(model: Model) -> Callable[[Sequence[Path]], bool]:
    """Return a function that tells whether a case's files, under any name, trained the model in whole or in part."""
    profiles = [part.recipe.data for part in model.parts if isinstance(part.recipe, PlanPreprocessor)]
    trained = {checksum for data in profiles if data.provenance for checksum in data.provenance.trained_checksums}
    checksums = Checksums()

    def has_trained(paths: Sequence[Path]) -> bool:
        return bool(trained) and checksums.of_image(Case("", tuple(paths), paths[0])) in trained

    return has_trained
