"""Check, document by document, that shards count the bytes that their source has.

Read `api.py` first. `inputs.py` opens the shards, the tokenizer and the byte table. Workers reduce each
document to a few numbers (`shard_digests.py`, `source_digests.py`). `comparison.py` compares those in order,
and fills a `SplitStats` for each split. `leaks.py` looks for validation text in training. `checks.py` turns
all that into findings, with `counts.py` and `validation.py`, and `report.py` prints them.
"""

from bese.verifier.api import verify
from bese.verifier.report import Report

__all__ = ["Report", "verify"]
