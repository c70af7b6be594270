"""Check, document by document, that shards count the bytes that their source has.

Read `api.py` first. `comparison.py` walks the shards and the source together and fills a `Tally` for each
split. `judge.py` then runs the checks that turn the tallies into findings, and `report.py` prints them.
"""

from bese.verifier.api import verify
from bese.verifier.report import Report

__all__ = ["Report", "verify"]
