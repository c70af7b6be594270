"""Record folders in the challenge's format: make one from runs, or check anyone's. Needs no torch."""

from bese.submission.check import check_record
from bese.submission.pack import AccountingError, pack_record
from bese.submission.report import RecordReport

__all__ = ["AccountingError", "RecordReport", "check_record", "pack_record"]
