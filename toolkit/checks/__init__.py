"""Finding the mistakes that raise nothing, before they cost a run."""

from toolkit._checking.report import CheckReport, Finding
from toolkit.checks._outputs.compare import compare_outputs
from toolkit.checks._outputs.result import OutputDiff, OutputRow
from toolkit.checks._run import check_run

__all__ = ["CheckReport", "Finding", "OutputDiff", "OutputRow", "check_run", "compare_outputs"]
