"""Score a model of texts on its validation cases, and write the run's report."""

import json

from segwright.data.findings import Prediction
from segwright.data.labels import Structure
from segwright.inference.texts import TextModel
from segwright.metrics.finding_scores import score_finding, summarise_findings
from segwright.metrics.scores import Scores
from segwright.planning.settings import Settings
from segwright.reports.caveats import with_caveats
from segwright.reports.history import read_history, seconds_by_part
from segwright.reports.page import Contents, Training, write_report
from segwright.reports.palette import Legend
from segwright.reports.sheets import write_cases
from segwright.runs.job import Job
from segwright.runs.run_folder import RunFolder
from segwright.runs.texts.dataset import Texts
from segwright.runs.texts.prediction import table_of
from segwright.storage.atomic import make_folder, write_text
from segwright.version import __version__


def score_texts(folder: RunFolder, model: TextModel, data: Texts) -> Scores:
    """Classify the validation texts, and save and return their scores."""
    found = {case.name: model.finding(data.texts[case.name]) for case in data.split.validation}
    cases = {
        name: score_finding("classify", own, Prediction(name=data.classes[name]), model.recipe.classes)
        for name, own in found.items()
    }
    facts = {"split": data.split.how, "held_out": set(data.split.train).isdisjoint(data.split.validation)}
    scores = with_caveats(summarise_findings("classify", cases) | facts)
    make_folder(folder.masks)
    table_of(model, folder.masks).add(found)
    write_cases(folder.sheet, scores)
    write_text(folder.scores, json.dumps(scores, indent=1) + "\n")
    return scores


def report_texts(job: Job, folder: RunFolder, data: Texts, scores: Scores, settings: Settings) -> None:
    """Write the report of a run on texts, which trained with those settings."""
    private = job.settings.get("report.private", False)
    history = read_history(folder.log)
    classes = sorted(set(data.classes.values()))
    contents = Contents(
        title="Segwright report",
        scores=scores,
        basis=f"Trained on {len(data.split.train)} texts: {data.split.how}.",
        legend=Legend.of([Structure(name=name, values=(n,)) for n, name in enumerate(classes, 1)]),
        warnings=(),
        facts={"Command": job.command(private=private), "Versions": f"Segwright {__version__}"},
        training=Training(
            history=history,
            plan=[(key, str(value), "Set by you." if key in job.settings else "") for key, value in settings.items()],
            seconds=seconds_by_part(history, 0) if history else {},
            on_training_cases=job.fold == "all",
            task="classify",
        ),
        private=private,
    )
    write_report(folder.report, contents)
