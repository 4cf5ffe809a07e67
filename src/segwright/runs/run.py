"""A run, as the command that works on it sees it."""

import time
from dataclasses import dataclass
from functools import cached_property

from segwright.data.splits import Split
from segwright.planning.plan import Plan
from segwright.planning.settings import flatten_plan, observed_by, read_settings
from segwright.planning.survey import CaseReader
from segwright.reports.page import is_private
from segwright.reports.palette import Legend
from segwright.runs.job import Job
from segwright.runs.run_folder import RunFolder, RunRecord

_SECONDS_TO_LEAVE = 0.6  # for the interpreter to unload torch


@dataclass(frozen=True)
class Run:
    job: Job
    folder: RunFolder
    record: RunRecord
    split: Split
    reader: CaseReader
    earlier: float
    """The seconds that earlier commands spent on it."""

    @cached_property
    def plan(self) -> Plan:
        """Its own, with the settings for what is shown from this command, or from an edited `plan.yaml`.

        A report that was made private stays so until the user says otherwise.
        """
        own, written = (
            flatten_plan(self.record.plan),
            read_settings(self.folder.plan) if self.folder.plan.exists() else {},
        )
        edited = {key: value for key, value in written.items() if value != own.get(key)}
        kept = {"report.private": True} if is_private(self.folder.report) else {}
        return observed_by(self.record.plan, edited | kept | self.job.settings)

    @property
    def legend(self) -> Legend:
        labels = self.record.data.labels
        if self.record.task == "instances":
            return Legend.of_objects(labels.structures)
        return Legend.of(labels.structures, self.plan.pictures.palette, labels.ignore)

    @property
    def deadline(self) -> float:
        return self.job.deadline - _SECONDS_TO_LEAVE - self.earlier

    def elapsed(self) -> float:
        return self.earlier + time.monotonic() - self.job.began
