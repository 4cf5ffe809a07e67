"""Score predicted masks by the overlap and the surface distances of each class, and format the scores."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from segwright.data.images.grids import match_grid
from segwright.data.labels.files import OverlapFound, enable_overlap
from segwright.data.labels.scheme import BACKGROUND, LabelScheme, Structure, list_structures
from segwright.data.labels.values import read_mask, unique_values
from segwright.data.naming import index_by_stem
from segwright.errors import InputError, format_list
from segwright.evaluation.caveats import find_caveat_facts
from segwright.evaluation.class_rules import ClassRules
from segwright.evaluation.evaluator import DEFAULT_TASK, Evaluation, Evaluator, Pair, Request, find_evaluator
from segwright.evaluation.mask_pairs import MaskPairs
from segwright.evaluation.score_tables import tabulate_statistics, tabulate_tests
from segwright.inference.prediction import Prediction
from segwright.logs import log
from segwright.metrics import scores as metrics
from segwright.metrics.intervals import Interval, judge_difference
from segwright.metrics.scores import ABSENT_CLASS, FURTHER_METRICS, Scores, ScoringRules, list_patients, mean_dice
from segwright.metrics.statistics import Columns, compare_columns, describe_columns
from segwright.reports import page
from segwright.reports.drawing import Legend
from segwright.reports.overlays import View, draw_overlays, draw_views, match_ids
from segwright.reports.tables import format_interval, format_number, format_table
from segwright.volumes.box import Array
from segwright.volumes.formats.names import image_files
from segwright.volumes.reading import read
from segwright.volumes.saving import was_edited
from segwright.volumes.volume import Volume

_SIDES = ("true", "predicted")
_MAX_CLASS_COLUMNS = 10
_MIN_VOXEL_ML = 1e-7  # with smaller voxels, volumes are shown in cubic micrometres
_HOW_TO_READ = (
    "Dice is the overlap of prediction and truth: 1 is perfect, and 0 is none. "
    "The interval shows how far the mean might move with other cases like these."
)


class MaskEvaluator(Evaluator):
    """The evaluator of a task that predicts masks of classes. Both masks are volumes of label values on one grid."""

    score_case = staticmethod(metrics.score_case)

    def compare(self, first: Scores, other: Scores) -> Scores:
        return metrics.compare(first, other) | {"statistics": self.compare_statistics(first, other)}

    def compare_statistics(self, first: Scores, other: Scores) -> Scores:
        """Return the paired difference in every score, with its test."""
        columns = [self.list_columns([side["cases"][name] for name in first["cases"]]) for side in (first, other)]
        return compare_columns(columns[0], columns[1], list_patients(first["cases"]))

    def list_columns(self, cases: Sequence[Scores]) -> Columns:
        """Return the scores that get statistics, with their value in each case."""
        return metrics.list_columns(cases)

    def score_files(self, request: Request) -> Evaluation:
        if request.target:
            raise InputError(f"{request.predictions}: holds no classes.csv, so target does not apply. Leave it out.")
        masks = MaskPairs(request)
        evaluator = find_evaluator(masks.task)  # the task may have been inferred from the masks
        assert isinstance(evaluator, MaskEvaluator)
        try:
            cases, structures = evaluator.score_pairs(masks)
        except OverlapFound:
            masks.description = enable_overlap(masks.description)
            cases, structures = evaluator.score_pairs(masks)
        for name, patient in masks.find_patients().items():
            cases[name]["patient"] = patient
        scores = evaluator.summarise(cases)
        scores["statistics"] = describe_columns(evaluator.list_columns(list(cases.values())), list_patients(cases))
        if any("lesions" in row for row in scores["classes"].values()):
            scores["lesion_rules"] = request.lesions or ScoringRules().lesion_rules
        files = {name: predicted for name, (predicted, _) in masks.paths.items()}
        scores |= find_caveat_facts(request, files, masks.missing, partial(evaluator.count_as_failures, scores))
        facts = {
            "edited": [name for name, path in files.items() if was_edited(path)],
            "without_truth": masks.without_truth,
            "settings": masks.rules.model_dump(mode="json", exclude_defaults=True, exclude={"labels"}),
        }
        scores |= {key: value for key, value in facts.items() if value}
        legend = evaluator.make_legend([s for s in structures if any(s.values)], (), masks.description.ignore)
        return Evaluation(scores, legend, lambda name: masks.add_image(name, *evaluator.read_pair(masks, name)))

    def read_pair(self, masks: MaskPairs, name: str) -> tuple[Volume, Volume]:
        """Return a case's predicted and true mask, on one grid."""
        return masks.read_classes(name)

    def score_pairs(self, masks: MaskPairs) -> tuple[dict[str, Scores], Sequence[Structure]]:
        """Return the scores of each pair of files, and the classes that occur in any of the masks."""
        description = masks.description
        background = [BACKGROUND] if masks.rules.background else []
        rules = ClassRules(masks.request, description.kinds, description.ignore)
        cases = {}
        predicted_values: set[int] = set()
        true_values: set[int] = set()
        for name in masks.paths:
            predicted, truth = self.read_pair(masks, name)
            in_prediction = set(unique_values(predicted.array))
            in_truth = set(unique_values(truth.array))
            structures = [*background, *list_structures(in_prediction | in_truth, description)]
            case_rules = rules.for_case(structures, truth)._replace(drawn=description.drawn.get(name))
            cases[name] = self.score_case(predicted, truth, case_rules)
            predicted_values |= in_prediction
            true_values |= in_truth
        structures = [*background, *list_structures(predicted_values | true_values, description)]
        rules.require_known_classes(structures)
        for name, case in cases.items():
            absent = rules.score_absent(structures, description.drawn.get(name))
            case["classes"] = {key: case["classes"].get(key, row) for key, row in absent.items()}
        rules.drop_needless_lesions(structures, cases.values())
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

    def summarise(self, cases: dict[str, Scores]) -> Scores:
        scores = metrics.summarise(cases)
        return scores if self.task == DEFAULT_TASK else {"task": self.task} | scores

    def headline(self, scores: Scores) -> tuple[str, float | None, Interval]:
        return "Mean Dice", scores["mean"].get("dice"), scores.get("dice_interval")

    def quality(self, scores: Scores, name: str) -> float | None:
        return mean_dice(scores["cases"][name])

    def missed_classes(self, scores: Scores) -> list[str]:
        return [name for name, row in scores["classes"].items() if row["missed"] and row["missed"] == row["cases"]]

    def is_error(self, scores: Scores) -> bool:
        """Return whether the headline is an error, for which 0 is perfect and 1 is worst."""
        return False

    def count_as_failures(self, scores: Scores, missing: Sequence[str]) -> Scores:
        """Return the headline as it would be if each missing case had the worst score."""
        title, value, _ = self.headline(scores)
        scored = sum(mean_dice(case) is not None for case in scores["cases"].values())
        fraction = scored / (scored + len(missing))
        if self.is_error(scores):
            return {"measure": title, "value": 1.0 if value is None else 1 - fraction * (1 - value)}
        return {"measure": title, "value": fraction * (value or 0)}

    def format_means(self, scores: Scores) -> str:
        """Return a table with a row for each class and for their mean, and notes on what the means exclude."""
        rows = [["Class", "Cases", *_metric_titles(scores).values(), "Dice, 95% interval"]]
        mean = scores["mean"] | {"cases": "", "dice_interval": scores.get("dice_interval")}
        for name, row in [*scores["classes"].items(), ("mean", mean)]:
            rows.append([name, str(row["cases"]), *_cells(row, scores), format_interval(row.get("dice_interval"))])
        table = format_table(rows if mean["dice_interval"] else [row[:-1] for row in rows], 1)
        return "\n".join([table, *_list_notes(scores)])

    def format_summary(self, scores: Scores) -> str:
        if "comparison" not in scores:
            return self.format_means(scores)
        table, verdict = _tabulate_comparison(scores["comparison"])
        tests = format_table(tabulate_tests(scores), 2)
        return f"{self.format_means(scores)}\n\n{tests}\n\n{format_table([table.header, *table.rows], 1)}\n{verdict}"

    def format_cases(self, scores: Scores) -> str:
        rows = [["Case", "Class", *_metric_titles(scores).values()]]
        for name, case in scores["cases"].items():
            scored = {key: row for key, row in case["classes"].items() if row["dice"] is not None}
            rows += [[name, key, *_cells(row, scores)] for key, row in scored.items()]
        return format_table(rows, 2)

    def csv_cells(self, case: Scores) -> dict[str, Any]:
        """Return extra columns for each of a case's rows in the CSV file."""
        return {}

    def csv_rows(self, scores: Scores) -> list[dict[str, Any]]:
        return [self._csv_row(scores, name, key) for name, case in scores["cases"].items() for key in case["classes"]]

    def _csv_row(self, scores: Scores, name: str, class_name: str) -> dict[str, Any]:
        case = scores["cases"][name]
        row = case["classes"][class_name]
        cells = {"case": name, "class": class_name}
        cells |= {f"hd95_{scores['unit']}" if metric == "hd95" else metric: row[metric] for metric in scores["mean"]}
        cells |= {f"{side}_voxels": row[f"{side}_voxels"] for side in _SIDES}
        # Volumes are blank for 2D images and unknown voxel sizes.
        cells |= {f"{side}_ml": case.get("voxel_ml") and row[f"{side}_voxels"] * case["voxel_ml"] for side in _SIDES}
        cells |= self.csv_cells(case)
        if "comparison" in scores:
            other = scores["comparison"]["other"]["cases"][name]
            cells["other_dice"] = other["classes"].get(class_name, ABSENT_CLASS)["dice"]
        if "tolerance" in scores:
            cells[f"tolerance_{scores['unit']}"] = row.get("tolerance", case["tolerance"])
        if "drawn_share" in scores:
            cells["drawn_share"] = case.get("drawn_share", 1)
        for metric in FURTHER_METRICS:
            if any(metric in by_score for by_score in scores.get("statistics", {}).values()):
                cells[f"assd_{scores['unit']}" if metric == "assd" else metric] = row.get(metric)
        if "patient" in next(iter(scores["cases"].values())):
            cells["patient"] = case.get("patient", name)
        return cells

    def summary_sections(self, scores: Scores, legend: Legend) -> list[page.Section]:
        header = ["Class", "Cases", note_annotated("Dice", scores), "95% interval", "0 to 1"]
        header += list(_metric_titles(scores).values())[1:]
        rows = []
        for name, row in sorted(scores["classes"].items(), key=lambda item: not item[1]["cases"]):
            dice, *others = _cells(row, scores, ".3f")
            interval = row.get("dice_interval")
            title = page.chip(legend.colours.get(name, "#000")) + name
            scale = page.bar(interval, row["dice"])
            rows.append([title, str(row["cases"]), page.bold(dice), format_interval(interval), scale, *others])
        table = page.Table("classes", header, rows, sortable=True)
        sections = [page.Section([table, page.Text(" ".join([_HOW_TO_READ, *_list_notes(scores)]), "faint")])]
        if "comparison" in scores:
            table, verdict = _tabulate_comparison(scores["comparison"])
            title, first, _ = self.headline(scores)
            _, other, _ = self.headline(scores["comparison"]["other"])
            text = page.bold(verdict) + (
                f" {title} is {format_number(first)} for these, the first, and {format_number(other)} for "
                "the other. The differences below are taken only where the truth holds the class."
            )
            sections.append(page.Section([page.Text(text), table], "Against the other predictions", "comparison"))
        if "statistics" in scores:
            tables = [tabulate_statistics(scores), *([tabulate_tests(scores)] if "comparison" in scores else [])]
            sections.append(page.Section([page.Table("", header, rows) for header, *rows in tables], "Every score"))
        return sections

    def case_cells(self, scores: Scores, name: str) -> list[tuple[str, str]]:
        case = scores["cases"][name]
        classes = case["classes"]
        scored = {key: row for key, row in classes.items() if row["dice"] is not None}
        titles = _metric_titles(scores)
        cells = [(note_annotated("Dice", scores), format_number(mean_dice(case))), *difference_cells(scores, name)]
        if len(scores["classes"]) > _MAX_CLASS_COLUMNS:
            weakest = min(scored, key=lambda key: scored[key]["dice"], default="")
            cells += [("Weakest class", weakest), ("Its Dice", format_number(scored.get(weakest, {}).get("dice")))]
        elif len(scores["classes"]) > 1:
            cells += [(key, format_number(classes[key]["dice"])) for key in scores["classes"]]
        if "hd95" in titles:
            distances = [row["hd95"] for row in scored.values()]
            mean = fmean(distances) if distances and None not in distances else None
            cells.append((titles["hd95"], format_number(mean, ".3g")))
        if len(scores["classes"]) == 1:
            (row,) = classes.values()
            cells += [_size_cell(scores, case, side, row[f"{side}_voxels"]) for side in _SIDES]
        return cells

    def describe_case(self, scores: Scores, name: str) -> str:
        """Return the score that is shown beside a case's pictures."""
        return f"Dice {format_number(self.quality(scores, name))}"

    def show_case(self, evaluation: Evaluation, name: str, caption: str, pair: Pair) -> tuple[str, list[View]]:
        scores, legend, _ = evaluation
        note = self.describe_case(scores, name)
        if "drawn_share" in scores:
            note += " on drawn voxels"
        if pair.image and pair.image.channels not in (1, 3):
            note += f"; the first of its {pair.image.channels} channels is shown"
        return f"{caption} " + page.faint(note), draw_views(pair.image, pair.truth, pair.predicted, legend)

    def draw(self, pair: Pair, legend: Legend) -> Array:
        assert pair.image
        if pair.truth is None:
            return draw_overlays(pair.image, {"prediction": pair.predicted}, legend)
        predicted = match_ids(pair.predicted, pair.truth) if legend.objects else pair.predicted
        return draw_overlays(pair.image, {"truth": pair.truth, "prediction": predicted}, legend)


def note_annotated(title: str, scores: Scores) -> str:
    """Return the title, with a note if only the annotated voxels are scored."""
    return f"{title} (drawn voxels)" if "drawn_share" in scores else title


def difference_cells(scores: Scores, name: str) -> list[tuple[str, str]]:
    """Return the cell with a case's difference from the compared predictions, or [] without a comparison."""
    if "comparison" not in scores:
        return []
    return [("Difference from the other", format_number(scores["comparison"]["cases"][name], "+.3f"))]


def _size_cell(scores: Scores, case: Scores, side: str, voxels: int) -> tuple[str, str]:
    cases = scores["cases"].values()
    if not all(each.get("voxel_ml") for each in cases):
        return f"{side.capitalize()} (voxels)", str(voxels)
    unit, per_ml = ("mL", 1) if next(iter(cases))["voxel_ml"] > _MIN_VOXEL_ML else ("\u00b5m\u00b3", 1e12)
    return f"{side.capitalize()} ({unit})", f"{voxels * case['voxel_ml'] * per_ml:.4g}"


def _tabulate_comparison(comparison: Scores) -> tuple[page.Table, str]:
    """Return the table of differences, and a verdict."""
    difference = f"{comparison.get('measure', 'Dice')}, first - other"
    rows = []
    for name, row in [*comparison["classes"].items(), ("mean", comparison["mean"])]:
        delta = [format_number(row["difference"], "+.4f"), format_interval(row["interval"], "+.4f")]
        rows.append([name, str(row["cases"]), *delta, str(row["better"]), str(row["worse"])])
    verdict = judge_difference(comparison["mean"]["cases"], comparison["mean"]["interval"])
    first, other = comparison["invented"]
    if first or other:
        verdict += f" Apart from that, the first invent a class {first} time(s), and the other {other}."
    return page.Table("", ["Class", "Cases", difference, "95% interval", "Better", "Worse"], rows), verdict


def _list_notes(scores: Scores) -> list[str]:
    notes = []
    if any(row["cases"] < len(scores["cases"]) for row in scores["classes"].values()):
        notes.append("Where a class is in neither the truth nor the prediction, that case is left out of its mean.")
    if any("drawn" in row for case in scores["cases"].values() for row in case["classes"].values()):
        notes.append("Each case is scored only on the classes that were drawn in it.")
    also = ", and HD95 leaves them out" if "hd95" in scores["mean"] else ""
    for kind in ("missed", "invented"):
        counts = [f"{name} (in {row[kind]} of {row['cases']})" for name, row in scores["classes"].items() if row[kind]]
        if counts:
            notes.append(f"Wholly {kind}: {format_list(counts)}. Those cases count as Dice 0{also}.")
    if "tolerance" in scores:
        notes.append("Surface Dice's tolerance is in its title. It is a voxel's size in plane, or --tolerance.")
    if scores["unit"] == "voxel":
        notes.append("Distances are in voxels where the files state no voxel size. --spacing gives one.")
    return notes


def _metric_titles(scores: Scores) -> dict[str, str]:
    """Return the title of each metric that was computed, with its unit, its tolerance, or the voxels that it covers."""
    tolerance = " to ".join(dict.fromkeys(f"{end:.3g}" for end in scores.get("tolerance", ())))
    titles = {"dice": note_annotated("Dice", scores), "iou": "IoU"}
    titles |= {"surface_dice": f"Surface Dice ({tolerance} {scores['unit']})", "hd95": f"HD95 ({scores['unit']})"}
    return {metric: titles[metric] for metric in scores["mean"]}


def _cells(row: Scores, scores: Scores, form: str = ".4f") -> list[str]:
    return [format_number(row[metric], ".3g" if metric == "hd95" else form) for metric in scores["mean"]]
