"""Choose, on the validation cases, the classes of which only the largest connected component is kept."""

from collections.abc import Sequence
from statistics import fmean

from segwright.errors import InputError, format_list
from segwright.evaluation.evaluator import Pair, find_evaluator
from segwright.inference.components import keep_largest
from segwright.inference.prediction import Prediction
from segwright.logs import log
from segwright.metrics.scores import Scores, mean_dice
from segwright.runs.final_scores import ValidationCases, add_validation_facts, save_scores
from segwright.runs.run_folder import Run
from segwright.storage.checkpoint import Checkpoint, read_checkpoint
from segwright.volumes.volume import Volume

_MIN_DICE_GAIN = 1e-4


def needs_filters(run: Run, scores: Scores) -> bool:
    """Return whether the run's plan asks for component filtering, and `choose_filters` has not run yet."""
    return find_evaluator(run.record.task).filters_components(run.plan) and "largest_only" not in scores


def choose_filters(runs: Sequence[Run], scores: Sequence[Scores]) -> list[Scores]:
    """Choose the classes of which all the runs' models keep only the largest component, and return the new scores."""
    folds = list(zip(map(ValidationCases, runs), scores, strict=True))
    chosen = read_checkpoint(runs[0].folder.final).record.get("largest_only")
    if chosen is None:  # otherwise a command was killed after its choice, and some masks are filtered already
        chosen = _find_improved_classes(folds)
    log.info("Keeping only the largest part helps the validation cases for: %s.", format_list(chosen, 8) or "no class")
    return [_apply_filters(*fold, chosen) for fold in folds]


def _find_improved_classes(folds: Sequence[tuple[ValidationCases, Scores]]) -> list[str]:
    gains: dict[str, list[float]] = {}
    for validation, scores in folds:
        for name in scores["cases"]:
            predicted, truth, _ = _load_pair(validation, name)
            for structure in validation.task.labels.structures:
                rules = validation.rules(name)._replace(structures=[structure])
                before = mean_dice(validation.evaluator.score_case(predicted, truth, rules))
                class_gains = gains.setdefault(structure.name, [])
                if before is not None:
                    filtered = _filter(validation, predicted, [structure.name])
                    after = mean_dice(validation.evaluator.score_case(filtered, truth, rules))
                    class_gains.append((after or 0) - before)
    return [name for name, class_gains in gains.items() if class_gains and fmean(class_gains) > _MIN_DICE_GAIN]


def _apply_filters(validation: ValidationCases, scores: Scores, chosen: list[str]) -> Scores:
    run = validation.run
    final = read_checkpoint(run.folder.final)
    Checkpoint({**final.record, "largest_only": chosen}, final.tensors).write(run.folder.final)
    cases = dict(scores["cases"])
    if chosen:
        for name, case in cases.items():
            predicted, truth, _ = _load_pair(validation, name)
            filtered = Prediction(mask=_filter(validation, predicted, chosen))
            cases[name] = case | validation.save_and_score(name, filtered, truth)
    scores = scores | validation.evaluator.summarise(cases) | {"largest_only": chosen}
    return save_scores(run.folder, add_validation_facts(run, scores))


def _load_pair(validation: ValidationCases, name: str) -> Pair:
    pair = validation.load_pair(name)
    if not pair:
        raise InputError(f"{validation.run.folder.masks}: the mask of {name} is gone. Put it back, or train again.")
    return pair


def _filter(validation: ValidationCases, mask: Volume, names: Sequence[str]) -> Volume:
    values = mask.array.copy()
    keep_largest(values[0], validation.task.labels, names)
    return mask.holding(values)
