"""Write the folder of `evaluate --paper`."""

from collections.abc import Sequence
from pathlib import Path

from segwright.errors import InputError
from segwright.evaluation import score_tables as tables
from segwright.evaluation.caveats import find_caveats
from segwright.evaluation.output import write_cases
from segwright.evaluation.paper.bland_altman import draw_bland_altman
from segwright.evaluation.paper.methods import TrainedFold, write_methods
from segwright.metrics.scores import Scores, list_patients
from segwright.predictions.placement import require_safe_file
from segwright.reports.tables import write_csv
from segwright.storage.origins import Origin, delete, write_recorded_text, write_with_origin

_TABLES = [f"{name}.{extension}" for name in ("table", "comparison") for extension in ("csv", "md", "tex")]
_FILES = (*_TABLES, "scores.csv", "bland_altman.svg", "methods.txt")


def require_safe_paper(folder: Path) -> None:
    """Refuse a folder in which any of the files would replace one of the user's."""
    if folder.suffix.lower() in (".csv", ".md", ".tex", ".html") or folder.is_file():
        raise InputError(f"--paper {folder}: is a file's name. Give a folder, which gets the tables in every form.")
    for name in _FILES:
        require_safe_file(folder / name)


def write_paper(folder: Path, scores: Scores, folds: Sequence[TrainedFold]) -> None:
    """Write the tables, each case's scores, the plot of volumes and the methods."""
    if "statistics" not in scores:
        raise InputError(f"--paper is for masks, and these are results of the task {scores['task']}. Give --csv.")
    if not any(scores["statistics"].values()):
        raise InputError("Neither the predictions nor the truth hold any class, so there is nothing to tabulate.")
    for name in _TABLES:  # an earlier comparison must not pass for this one's
        delete(folder / name)
    cases = f"{len(scores['cases'])} cases of {len(set(list_patients(scores['cases'])))} patients"
    notes = [f"Scores of {cases}. Intervals are of the mean, resampled by patient."]
    notes += [caveat.text for caveat in find_caveats(scores)]
    _write_table(
        folder / "table", scores["statistics"], tables.tabulate_statistics(scores), notes + _note_classes(scores)
    )
    if any(scores.get("comparison", {}).get("statistics", {}).values()):
        notes.append(
            "The other predictions are those given to --compare. "
            "p is from Wilcoxon's signed-rank test over patients, and is corrected for the classes by Holm's method."
        )
        _write_table(folder / "comparison", scores["comparison"]["statistics"], tables.tabulate_tests(scores), notes)
    with write_with_origin(folder / "scores.csv", Origin()) as temporary:
        write_cases(temporary, scores)
    write_recorded_text(folder / "bland_altman.svg", draw_bland_altman(scores), Origin())
    write_recorded_text(folder / "methods.txt", write_methods(scores, folds), Origin())


def _write_table(path: Path, statistics: Scores, rows: tables.Rows, notes: Sequence[str]) -> None:
    with write_with_origin(path.with_suffix(".csv"), Origin()) as temporary:
        write_csv(temporary, tables.list_csv_rows(statistics))
    write_recorded_text(path.with_suffix(".md"), tables.format_markdown(rows, notes), Origin())
    write_recorded_text(path.with_suffix(".tex"), tables.format_latex(rows, notes), Origin())


def _note_classes(scores: Scores) -> list[str]:
    notes = []
    for name, row in scores["classes"].items():
        if row["missed"] or row["invented"]:
            counts = f"wholly missed in {row['missed']} case(s) and invented in {row['invented']}"
            notes.append(f"The class {name} was {counts}, which have a Dice of 0 and no distances.")
        if "lesions" in row:
            lesions = row["lesions"]
            counts = f"{lesions['found_lesions']} of {lesions['true_lesions']} lesions were found"
            notes.append(f"In the class {name}, {counts}, with {lesions['false_positives']} false positive(s).")
    return notes
