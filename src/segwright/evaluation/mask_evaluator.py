"""Score predictions that are masks, by the overlap and the surface distances of each class."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from segwright.data.images.grids import match_grid
from segwright.data.images.loading import read_image
from segwright.data.labels.files import OverlapFound, enable_overlap
from segwright.data.labels.scheme import BACKGROUND, LabelScheme, Structure, list_structures
from segwright.data.labels.values import read_mask, unique_values
from segwright.data.naming import index_by_stem
from segwright.errors import InputError, format_list
from segwright.evaluation import mask_tables
from segwright.evaluation.caveats import missing_facts, training_facts
from segwright.evaluation.evaluator import (
    DEFAULT_TASK,
    Evaluation,
    Evaluator,
    Pair,
    Request,
    ScoringRules,
    find_evaluator,
)
from segwright.evaluation.mask_pairs import MaskPairs, open_pairs
from segwright.evaluation.pairing import find_images
from segwright.inference.prediction import Prediction
from segwright.metrics import scores as metrics
from segwright.metrics.intervals import Interval
from segwright.metrics.scores import Scores
from segwright.reports import page
from segwright.reports.overlays import draw_overlays
from segwright.reports.palette import Legend
from segwright.reports.tables import format_number
from segwright.reports.views import match_ids, views
from segwright.volumes.box import Array
from segwright.volumes.formats.names import image_files
from segwright.volumes.reading import read
from segwright.volumes.saving import was_edited
from segwright.volumes.volume import Volume

log = logging.getLogger(__name__)


class MaskEvaluator(Evaluator):
    """The evaluator of a task that predicts masks of classes. Both masks are volumes of label values on one grid."""

    compare = staticmethod(metrics.compare)
    format_cases = staticmethod(mask_tables.format_cases)
    case_cells = staticmethod(mask_tables.case_cells)

    # Reading

    def score_files(self, request: Request) -> Evaluation:
        if request.target:
            raise InputError(f"{request.predictions}: holds no classes.csv, which target is for. Leave it out.")
        masks, task = open_pairs(request)
        evaluator = find_evaluator(task)  # the masks themselves may show what they are for
        assert isinstance(evaluator, MaskEvaluator)
        try:
            masks = evaluator.adapt_reading(masks, request)
            cases, structures = evaluator.score_pairs(masks, request.tolerance)
        except OverlapFound:
            masks = replace(masks, description=enable_overlap(masks.description))
            cases, structures = evaluator.score_pairs(masks, request.tolerance)
        scores = evaluator.summarise(cases)
        scores |= missing_facts(masks.missing, request.fold, partial(evaluator.count_as_failures, scores))
        scores |= training_facts({name: predicted for name, (predicted, _) in masks.paths.items()})
        facts = {
            "edited": [name for name, (predicted, _) in masks.paths.items() if was_edited(predicted)],
            "without_truth": masks.without_truth,
            "settings": masks.rules.model_dump(mode="json", exclude_defaults=True, exclude={"labels"}),
        }
        scores |= {key: value for key, value in facts.items() if value}
        legend = evaluator.make_legend([s for s in structures if any(s.values)], ignore=masks.description.ignore)
        return Evaluation(scores, legend, _pair_loader(masks, request))

    def adapt_reading(self, masks: MaskPairs, request: Request) -> MaskPairs:
        """Return the pairs as this task reads them."""
        return masks

    def score_pairs(self, masks: MaskPairs, tolerance: float | None) -> tuple[dict[str, Scores], Sequence[Structure]]:
        """Return the scores of each pair of files, and the classes that any of them holds."""
        description = masks.description
        background = [BACKGROUND] if masks.rules.background else []
        cases = {}
        predicted_values: set[int] = set()
        true_values: set[int] = set()
        for name in masks.paths:
            predicted, truth = masks.read(name)
            in_prediction = set(unique_values(predicted.array))
            in_truth = set(unique_values(truth.array))
            structures = [*background, *list_structures(in_prediction | in_truth, description)]
            rules = ScoringRules(structures, description.ignore, description.drawn.get(name), True, tolerance)
            cases[name] = self.score_case(predicted, truth, rules)
            predicted_values |= in_prediction
            true_values |= in_truth
        structures = [*background, *list_structures(predicted_values | true_values, description)]
        for case in cases.values():
            case["classes"] = {s.name: case["classes"].get(s.name) or metrics.absent_class_scores() for s in structures}
        predicted_values -= {0, description.ignore}
        true_values -= {0, description.ignore}
        if predicted_values and true_values and predicted_values.isdisjoint(true_values):
            log.warning(
                "The predictions hold %s and the truth %s, so nothing matches. "
                "If both are one class, give --threshold 0.",
                format_list(sorted(predicted_values)),
                format_list(sorted(true_values)),
            )
        return cases, structures

    def open_predictions(self, folder: Path, labels: LabelScheme) -> Callable[[str, Volume], Any]:
        paths = index_by_stem(image_files(folder), []) if folder.is_dir() else {}

        def read_prediction(name: str, image: Volume) -> Volume | None:
            if name not in paths:
                return None
            mask = read(paths[name]) if labels.overlap else read_mask(paths[name])
            if labels.overlap:  # from a channel for each class to a bit for each
                mask = mask.holding(np.tensordot(1 << np.arange(mask.channels), mask.array, 1)[None])
            return match_grid(mask, image, (paths[name], "its image"), trust_grid=None)

        return read_prediction

    def convert_prediction(self, prediction: Prediction) -> Volume:
        assert prediction.mask
        return prediction.mask

    # Scoring

    def score_case(self, predicted: Volume, truth: Volume, rules: ScoringRules) -> Scores:
        return metrics.score_case(predicted, truth, **rules._asdict())

    def summarise(self, cases: dict[str, Scores]) -> Scores:
        scores = metrics.summarise(cases)
        return scores if self.task == DEFAULT_TASK else {"task": self.task} | scores

    def headline(self, scores: Scores) -> tuple[str, float | None, Interval]:
        return "Mean Dice", scores["mean"].get("dice"), scores.get("dice_interval")

    def quality(self, scores: Scores, name: str) -> float | None:
        return metrics.mean_dice(scores["cases"][name])

    def missed_classes(self, scores: Scores) -> list[str]:
        return [name for name, row in scores["classes"].items() if row["missed"] and row["missed"] == row["cases"]]

    def count_as_failures(self, scores: Scores, missing: Sequence[str]) -> Scores:
        """Return the headline as it would be if each missing case had the worst score."""
        title, value, _ = self.headline(scores)
        return {"measure": title, "value": scored_share(scores, missing) * (value or 0)}

    # Showing

    def format_summary(self, scores: Scores) -> str:
        return "\n\n".join([mask_tables.format_classes(scores), *mask_tables.format_comparison(scores)])

    def csv_rows(self, scores: Scores) -> list[list[Any]]:
        return mask_tables.csv_rows(scores)

    def summary_sections(self, scores: Scores, legend: Legend) -> list[page.Section]:
        return [page.Section(mask_tables.class_blocks(scores, legend)), *mask_tables.comparison_sections(scores, self)]

    def describe_case(self, scores: Scores, name: str) -> str:
        """Return the score that stands beside a case's pictures."""
        return f"Dice {format_number(self.quality(scores, name))}"

    def picture_blocks(self, evaluation: Evaluation) -> list[page.Block]:
        scores, legend, load_pair = evaluation
        cases = []
        for name, caption in self.choose_pictures(scores).items():
            pair = load_pair(name)
            if not pair:
                continue
            note = self.describe_case(scores, name)
            if "drawn_share" in scores:
                note += " on drawn voxels"
            if pair.image and pair.image.channels not in (1, 3):
                note += f"; the first of its {pair.image.channels} channels is shown"
            cases.append((f"{caption} " + page.faint(note), views(pair.image, pair.truth, pair.predicted, legend)))
        return [page.MaskViewer(cases, "object" if legend.objects else "class")] if cases else []

    def draw(self, pair: Pair, legend: Legend) -> Array:
        assert pair.image
        if pair.truth is None:
            return draw_overlays(pair.image, {"prediction": pair.predicted}, legend)
        predicted = match_ids(pair.predicted, pair.truth) if legend.objects else pair.predicted
        return draw_overlays(pair.image, {"truth": pair.truth, "prediction": predicted}, legend)


def scored_share(scores: Scores, missing: Sequence[str]) -> float:
    """Return the share of the cases that have a score, among those and the missing ones."""
    scored = sum(metrics.mean_dice(case) is not None for case in scores["cases"].values())
    return scored / (scored + len(missing))


def _pair_loader(masks: MaskPairs, request: Request) -> Callable[[str], Pair | None]:
    images = cache(lambda: find_images(request.truth, masks.paths, request.images))

    def load_pair(name: str) -> Pair:
        predicted, truth = masks.read(name)
        files = images().get(name)
        try:
            if not files:
                raise InputError("--images gives their folder.")
            image = match_grid(read_image(files), truth, (files[0], masks.paths[name][1]), trust_grid=masks.remedy)
        except InputError as error:
            log.warning("%s", f"The report shows masks without their image. {error}")
            image = None
        return Pair(predicted, truth, image)

    return load_pair
