"""This package turns a corpus into a folder of shards, and resumes an export that was interrupted.

Read `api.py` first. `bese.corpus.selection` says which documents are validation. Workers encode the others
and look for leaks (`encoding.py`). One thread puts them in order (`mixing.py`, `shuffling.py`) and assigns
their tokens to shards (`writer.py`). `folder.py` and `plan.py` handle restarts.
"""

from bese.exporter.api import export

__all__ = ["export"]
