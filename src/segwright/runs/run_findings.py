"""The final scores and pictures of a run whose results are a table."""

import logging
from dataclasses import replace
from functools import cache

from segwright.data.case import Case
from segwright.data.findings import TABLES, Prediction
from segwright.data.marks import as_read
from segwright.errors import InputError
from segwright.evaluation.finding_evaluation import density_beside, truth_of
from segwright.inference.findings import TableModel
from segwright.inference.options import Options
from segwright.metrics.finding_scores import score_finding
from segwright.metrics.scores import Scores
from segwright.predictions.destinations import Destination
from segwright.predictions.finding_files import findings_in
from segwright.predictions.whole_cases import save_beside_table
from segwright.reports.finding_page import Draw
from segwright.reports.finding_pictures import finding_picture
from segwright.runs.run import Run
from segwright.storage.origins import Origin
from segwright.volumes.box import Array
from segwright.volumes.volume import Volume

log = logging.getLogger(__name__)


def score_case_finding(run: Run, model: TableModel, case: Case, findings: dict[str, Prediction]) -> Scores:
    """Writes what `predict` would beside the table, and adds to `findings`."""
    image, options = run.reader.read(case)[0], Options()
    result = model.infer(image, case.images[0], options)
    assert result.finding
    save_beside_table(
        model,
        image,
        result,
        Destination.of(run.folder.masks, case.name, case.images[0], model, options, overlay=False),
        Origin(),
    )
    findings[case.name] = result.finding
    return score_finding(model.task, result.finding, _truth(run, case, image), model.names)


def case_drawer(run: Run) -> Draw:
    cases, table = (
        {case.name: case for case in run.split.validation},
        run.folder.masks / TABLES.get(run.record.task, ""),
    )
    found = cache(lambda: findings_in(table)[1])

    def draw(name: str) -> Array | None:
        try:
            if table.is_file() and name in found():
                image = run.reader.read(cases[name])[0]
                truth, density = _truth(run, cases[name], image), density_beside(table, name, image)
                return finding_picture(run.record.task, image, truth, found()[name], density, run.legend)
        except InputError as error:  # the user may have changed the files
            log.warning("The report lacks a picture. %s", error)
        return None

    return draw


def _truth(run: Run, case: Case, image: Volume) -> Prediction:
    marks = run.reader.marks(case)
    return truth_of(run.record.task, replace(marks, ends=as_read(marks.ends, image)))
