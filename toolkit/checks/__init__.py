"""Finding the mistakes that raise nothing, before they cost a run."""

from toolkit._checking.report import CheckReport, Finding
from toolkit.checks._run import check_run

__all__ = ["CheckReport", "Finding", "check_run"]
