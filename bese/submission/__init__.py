"""Make a record folder in the challenge's format from runs, or check anyone's. Neither needs torch.

Read `pack.py` first for making a record, and `check.py` for checking one. The check reads a folder
(`folder.py`, `logs.py`, `claims.py`), finds the runs behind its claim (`matching.py`), and judges those
(`check_*.py`, `significance.py`).
"""

from bese.errors import AccountingError
from bese.submission.check import check_record, check_records
from bese.submission.pack import pack_record
from bese.submission.report import Leaderboard, RecordReport

__all__ = ["AccountingError", "Leaderboard", "RecordReport", "check_record", "check_records", "pack_record"]
