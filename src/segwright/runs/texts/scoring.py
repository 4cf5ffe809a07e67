"""Score a model of texts on its validation cases, and write the run's report."""

from segwright.evaluation.evaluator import Evaluation, ScoringRules, find_evaluator
from segwright.evaluation.table_evaluator import number_classes
from segwright.inference.model import Model
from segwright.metrics.scores import Scores
from segwright.planning.settings import Settings
from segwright.predictions.tables import write_result_table
from segwright.reports.page import Page, Text
from segwright.reports.palette import Legend
from segwright.runs.final_scores import save_scores
from segwright.runs.job import Job
from segwright.runs.run_folder import RunFolder, is_held_out
from segwright.runs.run_report import write_run_report
from segwright.runs.texts.dataset import Texts
from segwright.storage.atomic import make_folder
from segwright.version import __version__


def score_texts(folder: RunFolder, model: Model, data: Texts) -> Scores:
    """Classify the validation texts, and save and return their scores."""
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
    return save_scores(folder, evaluator.summarise(cases) | facts)


def report_texts(job: Job, folder: RunFolder, data: Texts, scores: Scores, settings: Settings) -> None:
    """Write the report of a run on texts, which trained with those settings."""
    private = job.settings.get("report.private", False)
    page = Page(
        title="Segwright report",
        summary=[Text(f"Trained on {len(data.split.train)} texts: {data.split.how}.")],
        facts={"Command": job.command(private=private), "Versions": f"Segwright {__version__}"},
        private=private,
    )
    legend = Legend.for_classes(number_classes(sorted(set(data.classes.values()))))
    write_run_report(
        folder,
        page,
        Evaluation(scores, legend, lambda name: None),
        task=scores["task"],
        plan=[(key, str(value), "Set by you." if key in job.settings else "") for key, value in settings.items()],
        on_training_cases=not is_held_out(data.split),
    )
