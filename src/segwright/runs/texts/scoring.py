"""Evaluate a text classifier on its validation cases, and write the run's report."""

from collections.abc import Collection

from segwright.choices import FROM_FILE, SET_BY_USER
from segwright.evaluation.evaluator import Evaluation, find_evaluator
from segwright.evaluation.table_evaluator import number_classes
from segwright.inference.model import Model
from segwright.metrics.scores import Scores, ScoringRules
from segwright.networks.structure import Cells
from segwright.planning.settings import Settings
from segwright.predictions.tables import write_result_table
from segwright.reports.drawing import Legend
from segwright.reports.history import read_history
from segwright.reports.page import Page, Text, write_page
from segwright.reports.training_sections import plan_section, structure_section, time_section
from segwright.runs.final_scores import add_tuning_facts, save_scores
from segwright.runs.job import Job
from segwright.runs.run_folder import RunFolder, is_held_out
from segwright.runs.run_report import add_training
from segwright.runs.texts.dataset import Texts
from segwright.storage.atomic import make_folder
from segwright.version import __version__


def score_texts(folder: RunFolder, model: Model, data: Texts, methods: Collection[str]) -> Scores:
    """Classify the validation texts of a run with those methods, and save and return their scores."""
    evaluator = find_evaluator(model.task.name)
    rules = ScoringRules(model.labels.structures)
    predictions = {case.name: model.predict_case(data.texts[case.name]) for case in data.split.validation}
    cases = {
        name: evaluator.score_case(evaluator.convert_prediction(prediction), data.classes[name], rules)
        for name, prediction in predictions.items()
    }
    make_folder(folder.masks)
    write_result_table(folder.masks, model, predictions)
    facts = {"split": data.split.how, "held_out": is_held_out(data.split)}
    return save_scores(folder, add_tuning_facts(evaluator.summarise(cases) | facts, methods))


def report_texts(job: Job, folder: RunFolder, data: Texts, scores: Scores, settings: Settings) -> None:
    """Write a text classifier's report. `settings` are the resolved values, `job.settings` only the user's."""
    private = job.settings.get("report.private", False)
    page = Page(
        title="Segwright report",
        summary=[Text(f"Trained on {len(data.split.train)} texts: {data.split.how}.")],
        facts={"Command": job.command(private=private), "Versions": f"Segwright {__version__}"},
        private=private,
    )
    history = read_history(folder.log)
    page.sections.append(structure_section(history, Cells()))
    evaluation = Evaluation(scores, Legend(number_classes(sorted(set(data.classes.values())))), lambda name: None)
    add_training(page, history, evaluation, scores["task"], held_out=is_held_out(data.split))
    reasons = dict.fromkeys(job.settings, SET_BY_USER) | dict.fromkeys(job.config.file_keys, FROM_FILE)
    plan = [(key, str(value), reasons.get(key, "")) for key, value in settings.items()]
    page.sections += [plan_section(plan), time_section(history, 0)]
    write_page(folder.report, page)
