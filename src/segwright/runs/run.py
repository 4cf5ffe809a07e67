"""A run on images, as training, scoring and the report see it."""

from dataclasses import dataclass
from functools import cached_property

from segwright.data.reader import CaseReader
from segwright.data.splits.folds import Split
from segwright.planning.plan import Plan
from segwright.planning.settings import apply_observer_settings, changed_settings, read_settings
from segwright.reports.page import is_private
from segwright.runs.job import Job
from segwright.runs.run_folder import RunFolder, RunRecord

_SECONDS_TO_LEAVE = 0.6  # for the interpreter to unload torch


@dataclass(frozen=True)
class Run:
    """A run on images that has begun, with the job that works on it and a reader for its cases."""

    job: Job
    folder: RunFolder
    record: RunRecord
    split: Split
    reader: CaseReader

    @cached_property
    def plan(self) -> Plan:
        """The run's plan, with the settings that change no weight taken from this job or from an edited `plan.yaml`.

        A report that was made private stays so until the user says otherwise.
        """
        written = read_settings(self.folder.plan) if self.folder.plan.exists() else {}
        settings = changed_settings(self.record.plan, written)
        if is_private(self.folder.report):
            settings["report.private"] = True
        return apply_observer_settings(self.record.plan, settings | self.job.settings)

    @property
    def deadline(self) -> float:
        """When all work must be done, by `time.monotonic`."""
        return self.job.deadline - _SECONDS_TO_LEAVE
