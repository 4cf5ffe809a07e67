"""Score masks of object ids: by matching their objects, and as one class."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from segwright.data.labels.scheme import Structure, list_structures
from segwright.data.labels.values import FILLED_SHARE, IGNORED_ID, renumber_objects, require_sharp
from segwright.evaluation import mask_tables
from segwright.evaluation.evaluator import Request, ScoringRules
from segwright.evaluation.mask_evaluator import MaskEvaluator, scored_share
from segwright.evaluation.mask_pairs import MaskPairs
from segwright.metrics.intervals import Interval, bootstrap
from segwright.metrics.objects import THRESHOLDS, Contingency
from segwright.metrics.scores import Scores, mean_dice
from segwright.reports import page
from segwright.reports.palette import Legend
from segwright.reports.tables import format_interval, format_number, format_table
from segwright.volumes.volume import Volume

_TITLES = {
    "accuracy_50": "Accuracy at IoU 0.5",
    "accuracy_75": "Accuracy at IoU 0.75",
    "accuracy": "Accuracy, mean of IoU 0.5 to 0.95",
    "ap75": "AP75",
    "adapted_rand_error": "Adapted Rand error",
    "voi_split": "VOI split",
    "voi_merge": "VOI merge",
}
_HOW_TO_READ = (
    "Accuracy is the matched objects, over those that are matched, missed or extra: 1 is perfect, as it is for AP75. "
    "For the Rand error and for VOI, in bits, 0 is perfect. Split grows as true objects are cut up, and merge as they "
    "are joined. The next table takes all objects as one class."
)


class _ObjectPairs(MaskPairs):
    def read_values(self, predicted_path: Path, truth_path: Path) -> tuple[Volume, Volume]:
        predicted = self.read_prediction(predicted_path)
        truth = self.read_truth(truth_path)
        require_sharp(truth.array[0], self.description.values, truth_path)
        true_ids = renumber_objects(truth.array[0], self.description.ignore)
        return predicted.holding(renumber_objects(predicted.array[0], None)[None]), truth.holding(true_ids[None])


class ObjectEvaluator(MaskEvaluator):
    """Scores masks of object ids, in which negative true ids do not count. The objects' scores lie under `objects`."""

    def adapt_reading(self, masks: MaskPairs, request: Request) -> MaskPairs:
        masks = replace(masks, description=replace(masks.description, overlap=False))
        if request.known.threshold is not None:  # the model's threshold was for its labels, and would erase ids
            masks = replace(masks, prediction_threshold=None)
        return _ObjectPairs(**vars(masks))

    def score_pairs(self, masks: MaskPairs, tolerance: float | None) -> tuple[dict[str, Scores], Sequence[Structure]]:
        rules = ScoringRules(
            list_structures({1}, masks.description.merge_objects()), surfaces=True, tolerance=tolerance
        )
        return {name: self.score_case(*masks.read(name), rules) for name in masks.paths}, rules.structures

    def score_case(self, predicted: Volume, truth: Volume, rules: ScoringRules) -> Scores:
        foreground = Structure(name=rules.structures[-1].name, values=(1,))
        rules = rules._replace(structures=[foreground], ignore=IGNORED_ID, drawn=None)
        scores = super().score_case(_merge_objects(predicted), _merge_objects(truth), rules)
        return scores | {"objects": score_objects(Contingency.from_masks(truth.array, np.maximum(predicted.array, 0)))}

    def summarise(self, cases: dict[str, Scores]) -> Scores:
        return {"objects": _summarise_objects([case["objects"] for case in cases.values()])} | super().summarise(cases)

    def compare(self, first: Scores, other: Scores) -> Scores:
        """Compare the headline, as if it were the Dice of one class."""
        headline = first["objects"]["headline"]

        def recast(scores: Scores) -> Scores:
            cases = {}
            for name, case in scores["cases"].items():
                (row,) = case["classes"].values()
                cases[name] = {"classes": {"objects": row | {"dice": _quality(case["objects"], headline)}}}
            (row,) = scores["classes"].values()
            return {"classes": {"objects": row}, "cases": cases}

        measure = _TITLES[headline] if headline == "accuracy_50" else "Rand F-score"
        return super().compare(recast(first), recast(other)) | {"other": other, "measure": measure}

    def headline(self, scores: Scores) -> tuple[str, float | None, Interval]:
        objects = scores["objects"]
        key = objects["headline"]
        return _TITLES[key], objects[key], objects["intervals"][key]

    def quality(self, scores: Scores, name: str) -> float | None:
        return _quality(scores["cases"][name]["objects"], scores["objects"]["headline"])

    def count_as_failures(self, scores: Scores, missing: Sequence[str]) -> Scores:
        key = scores["objects"]["headline"]
        value = scored_share(scores, missing) * (_quality(scores["objects"], key) or 0)
        return {"measure": _TITLES[key], "value": value if key == "accuracy_50" else 1 - value}

    def make_legend(
        self, structures: Sequence[Structure], palette: Sequence[str] = (), ignore: int | None = None
    ) -> Legend:
        return replace(Legend.for_classes(structures, ignore=IGNORED_ID), objects=True)

    def format_summary(self, scores: Scores) -> str:
        objects = scores["objects"]
        rows = [[mask_tables.mark_drawn("Objects", scores), "Mean", "95% interval"], *_mean_rows(objects, ".4f")]
        table = format_table(rows if any(objects["intervals"].values()) else [row[:2] for row in rows], 1)
        text = f"{table}\n{_describe_matches(objects)} Accuracy is TP / (TP + FP + FN)."
        return "\n\n".join([mask_tables.format_classes(scores), text, *mask_tables.format_comparison(scores)])

    def format_cases(self, scores: Scores) -> str:
        keys = ("accuracy_50", "ap75", "adapted_rand_error", "voi_split", "voi_merge")
        rows = [["Case", "True", "Predicted", *(_TITLES[key] for key in keys)]]
        for name, case in scores["cases"].items():
            row = case["objects"]
            rows.append([name, str(row["true"]), str(row["predicted"]), *(format_number(row[k], ".4f") for k in keys)])
        return format_table(rows, 1)

    def csv_rows(self, scores: Scores) -> list[list[Any]]:
        columns = {"true_objects": "true", "predicted_objects": "predicted"} | {key: key for key in _TITLES}
        return mask_tables.csv_rows(
            scores, lambda case: {title: case["objects"][key] for title, key in columns.items()}
        )

    def summary_sections(self, scores: Scores, legend: Legend) -> list[page.Section]:
        objects = scores["objects"]
        rows = [[title, page.bold(mean), interval] for title, mean, interval in _mean_rows(objects, ".3f")]
        table = page.Table("objects", ["Objects", "Mean of the cases", "95% interval"], rows)
        blocks: list[page.Block] = [page.Text(_describe_matches(objects)), table, page.Text(_HOW_TO_READ, "faint")]
        return [page.Section(blocks), *super().summary_sections(scores, legend)]

    def case_cells(self, scores: Scores, name: str) -> list[tuple[str, str]]:
        case = scores["cases"][name]
        return [
            ("True objects", str(case["objects"]["true"])),
            ("Predicted", str(case["objects"]["predicted"])),
            *((title, format_number(case["objects"][key])) for key, title in _TITLES.items()),
            ("Dice", format_number(mean_dice(case))),
            *mask_tables.difference_cells(scores, name),
        ]

    def describe_case(self, scores: Scores, name: str) -> str:
        key = scores["objects"]["headline"]
        return f"{_TITLES[key]}: {format_number(scores['cases'][name]['objects'][key])}"


def score_objects(table: Contingency) -> Scores:
    """Return the scores of one case's objects."""
    true, predicted = table.counts
    split, merge = table.variation_of_information()
    return {
        "true": true,
        "predicted": predicted,
        "matched": {f"{threshold:g}": table.matches(threshold) for threshold in THRESHOLDS},
        "filled": float(table.true_sizes[1:].sum() / max(table.voxels.sum(), 1)),
        "accuracy_50": table.accuracy(0.5),
        "accuracy_75": table.accuracy(0.75),
        "accuracy": fmean(table.accuracy(threshold) or 0 for threshold in THRESHOLDS) if true + predicted else None,
        "ap75": table.average_precision(),
        "adapted_rand_error": table.adapted_rand_error(),
        "voi_split": split,
        "voi_merge": merge,
    }


def _summarise_objects(rows: Collection[Scores]) -> Scores:
    """Take means over the cases that have a score. `headline` names the one that suits these objects."""
    table = np.array([[row[key] for key in _TITLES] for row in rows], float)
    means = (float(np.nanmean(column)) if np.isfinite(column).any() else None for column in table.T)
    return {
        "headline": "adapted_rand_error"
        if np.median([row["filled"] for row in rows]) > FILLED_SHARE
        else "accuracy_50",
        **dict(zip(_TITLES, means, strict=True)),
        "intervals": dict(zip(_TITLES, bootstrap(table)[0], strict=True)),
        "true": sum(row["true"] for row in rows),
        "predicted": sum(row["predicted"] for row in rows),
        "matched": {key: sum(row["matched"][key] for row in rows) for key in next(iter(rows))["matched"]},
    }


def _merge_objects(ids: Volume) -> Volume:
    return ids.holding(np.sign(ids.array).astype(np.int8))


def _quality(row: Scores, headline: str) -> float | None:
    return row[headline] if row[headline] is None or headline == "accuracy_50" else 1 - row[headline]


def _mean_rows(objects: Scores, form: str) -> list[list[str]]:
    return [
        [title, format_number(objects[key], form), format_interval(objects["intervals"][key])]
        for key, title in _TITLES.items()
    ]


def _describe_matches(objects: Scores) -> str:
    matched = objects["matched"]["0.5"]
    return f"{objects['true']} true objects, {objects['predicted']} predicted, {matched} matched at IoU 0.5."
