"""Score a run's validation cases as `predict` and `evaluate` would: whole, and on their own grids."""

import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

from segwright.data.case import Case
from segwright.data.labels.scheme import BACKGROUND
from segwright.errors import InputError, format_list
from segwright.evaluation.evaluator import Pair, find_evaluator
from segwright.evaluation.output import add_caveats, write_cases
from segwright.inference.model import Model
from segwright.inference.options import Options
from segwright.inference.prediction import BlendedScores, Prediction
from segwright.inference.preprocessor import LoadedImage
from segwright.inference.task import build_task
from segwright.logs import log
from segwright.metrics.scores import Scores, ScoringRules
from segwright.predictions.destinations import Destination
from segwright.predictions.earlier_results import clear_validation
from segwright.predictions.tables import write_result_table
from segwright.randomness import generator
from segwright.reports.drawing import save_picture
from segwright.runs.run_folder import Run, RunFolder
from segwright.runs.scoring_time import Scoring
from segwright.storage.atomic import make_folder
from segwright.storage.checkpoint import Checkpoint, read_checkpoint
from segwright.storage.formats import write_json
from segwright.storage.origins import Origin
from segwright.volumes.orientation import canonical_orientation
from segwright.volumes.volume import Volume


class ValidationCases:
    """A run's validation cases: reads them, scores predictions, and reads back the predictions that the run wrote."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.cases = {case.name: case for case in run.split.validation}
        self.evaluator = find_evaluator(run.record.task)
        self.task = build_task(run.plan, run.record.data)
        labels = run.record.data.labels
        self.legend = self.evaluator.make_legend(labels.structures, run.plan.pictures.palette, labels.ignore)
        background = [BACKGROUND] if self.task.label_record().background else []
        self._rules = ScoringRules([*background, *labels.structures], labels.ignore)

    def read(self, name: str) -> tuple[Volume, Any]:
        """Return a case's image and ground truth. If the files have no voxel size, the `spacing` setting is used."""
        case = self.cases[name]
        image, label = self.run.reader.read(replace(case, label=case.dense_label or case.label))
        if image.unit != "mm" and self.run.plan.spacing and isinstance(label, Volume):
            affine = image.affine.copy()
            affine[:, list(canonical_orientation(image, self.run.record.data.dims).order)] *= self.run.plan.spacing
            image = replace(image, affine=affine, unit="mm")
            label = replace(label, affine=affine, unit="mm")
        return image, self.evaluator.convert_label(label, image)

    def rules(self, name: str) -> ScoringRules:
        """Return the scoring rules for a case."""
        return self._rules._replace(drawn=self.cases[name].drawn if self.run.plan.partial_labels else None)

    def save_and_score(self, name: str, prediction: Prediction, truth: Any) -> Scores:
        """Write a case's prediction into the run's folder, and return its scores."""
        destination = Destination(self.run.folder.masks, name, self.cases[name].images[0], self.task, Options())
        if not self.task.object_classes:  # `evaluate` reads those from the table
            destination.case_table = None
        destination.write(prediction, Origin())
        scores = self.evaluator.score_case(self.evaluator.convert_prediction(prediction), truth, self.rules(name))
        if name in self.run.record.patients:
            scores["patient"] = self.run.record.patients[name]
        return scores if prediction.confidence is None else scores | {"confidence": prediction.confidence}

    def load_pair(self, name: str) -> Pair | None:
        """Return a case's saved prediction with its ground truth and image, or None if the prediction is missing."""
        image, truth = self.read(name)
        predicted = self._read_prediction(name, image)
        return None if predicted is None else Pair(predicted, truth, image)

    @cached_property
    def _read_prediction(self) -> Callable[[str, Volume], Any]:
        return self.evaluator.open_predictions(self.run.folder.masks, self.run.record.data.labels)


def score_run(run: Run, model: Model, scoring: Scoring) -> Scores:
    """Tune the model if its task supports that, and score it. Write the predictions, the scores and a figure."""
    validation = ValidationCases(run)
    order = _scoring_order(run.split.validation)
    # Training may have used some of the reserved time.
    scoring = replace(scoring, deadline=max(scoring.deadline, time.monotonic() + scoring.seconds))
    tuning_cases = _predict_scores(model, validation, order)
    tuned, predicted = model.task.tune(tuning_cases, len(order), scoring.deadline, scoring.tuning)
    if tuned:
        model = _save_tuning(run, model, tuned)
    tuned_on = set(predicted)
    facts: Scores = {"split": run.split.how, "tta": Options().tta, **model.task.describe_tuning(len(predicted))}
    clear_validation(run.folder.masks)
    make_folder(run.folder.masks)
    model.task.label_record().write(run.folder.masks)
    cases: dict[str, Scores] = {}
    rows: dict[str, Prediction] = {}
    durations: list[float] = []
    for name in order:
        prediction = predicted.pop(name, None)
        if cases and not prediction and not scoring.has_time(len(cases), len(order) - len(cases), durations):
            break  # only under a very short budget
        began = time.monotonic()
        try:
            image, truth = validation.read(name)
            if prediction is None:
                loaded = LoadedImage(image, validation.cases[name].images[0])
                prediction = model.predict_case(loaded, Options(confidence=model.has_confidence))
            cases[name] = validation.save_and_score(name, prediction, truth)
        except InputError as error:  # under a short budget, its image is first decoded here
            log.warning("A validation case is not scored. %s", error)
            facts.setdefault("unreadable", []).append(name)
            continue
        if not rows:
            pair = Pair(validation.evaluator.convert_prediction(prediction), truth, image)
            save_picture(run.folder.picture, validation.evaluator.draw(pair, validation.legend))
        rows[name] = Prediction(values=prediction.values)
        if name not in tuned_on:
            durations.append(time.monotonic() - began)
    if not cases:
        raise InputError(f"{run.folder.root}: has its model, but no validation case could be scored. Fix their files.")
    write_result_table(run.folder.masks, model, rows)
    scores = validation.evaluator.summarise({name: cases[name] for name in validation.cases if name in cases}) | facts
    return save_scores(run.folder, add_validation_facts(run, scores))


def add_validation_facts(run: Run, scores: Scores) -> Scores:
    """Return the scores with keys for unscored cases, and for any way that validation data influenced the model."""
    facts: Scores = {"held_out": run.record.is_held_out}
    missing = [name for name in run.record.validation if name not in scores["cases"]]
    if missing:
        facts |= {"missing": missing, "sampled": len(missing) > len(scores.get("unreadable", ()))}
    if not {case.images for case in run.split.train if case.box}.isdisjoint(c.images for c in run.split.validation):
        facts["same_image"] = True
    return add_tuning_facts(scores | facts, run.plan.methods)


def add_tuning_facts(scores: Scores, methods: Collection[str]) -> Scores:
    """Return the scores with `tuned`, the list of what their cases chose in a run with those methods, if anything."""
    choices = {
        "the decoder's thresholds": scores.get("tuned_on"),
        "the classes of which only the largest part is kept": scores.get("largest_only"),
        "the network's growth": "dendrites" in methods,
        "when training stopped": "early_stopping" in methods,
    }
    tuned = [choice for choice, is_made in choices.items() if is_made]
    return scores | {"tuned": tuned} if tuned else scores


def save_scores(folder: RunFolder, scores: Scores) -> Scores:
    """Write `validation.csv` and `validation.json`, warn of missed classes, and return the scores with caveats."""
    for warning in describe_missed_classes(scores):
        log.warning("%s", warning)
    scores = add_caveats(scores)
    write_cases(folder.sheet, scores)
    write_json(folder.scores, scores)
    return scores


def describe_missed_classes(scores: Scores) -> list[str]:
    """Return a warning about the classes that were never predicted, or nothing."""
    missed = find_evaluator(scores.get("task")).missed_classes(scores)
    warning = f"The final model never predicts {format_list(missed, 8)} in the validation cases."
    return [f"{warning} Give a larger budget, or more cases with it."] if missed else []


def _scoring_order(cases: Sequence[Case]) -> list[str]:
    """Shuffle the cases and interleave their strata, so that any prefix has the same proportions."""
    strata = defaultdict(list)
    for index in generator(0, "scoring").permutation(len(cases)):
        strata[cases[index].stratum].append(cases[index].name)
    positions = {name: (n + 0.5) / len(names) for names in strata.values() for n, name in enumerate(names)}
    return sorted(positions, key=positions.__getitem__)


def _predict_scores(
    model: Model, validation: ValidationCases, names: Sequence[str]
) -> Iterator[tuple[str, BlendedScores, Any]]:
    for name in names:
        with suppress(InputError):  # it is reported when the case is scored
            image, truth = validation.read(name)
            values, inverse = model.preprocessor.preprocess(LoadedImage(image, validation.cases[name].images[0]))
            slabs = model.predict_slabs(values, inverse.resize.new, Options())
            yield name, BlendedScores(slabs, inverse, image, Options()), truth


def _save_tuning(run: Run, model: Model, tuned: dict[str, Any]) -> Model:
    """Add the tuned values to the final checkpoint, and return the tuned model."""
    stored = read_checkpoint(run.folder.final)
    Checkpoint({**stored.record, **tuned}, stored.tensors).write(run.folder.final)
    task = replace(model.task, tuned={**model.task.tuned, **tuned})
    return replace(model, task=task, postprocessing=task.postprocessing())
