"""This package turns a corpus into a folder of shards, and resumes an export that was interrupted.

Read `api.py` first. Workers encode the documents (`encoding.py`), and one thread assigns their tokens to
shards (`writer.py`). `folder.py` and `resume.py` handle restarts. Each trainer's file format is in
`bese.formats.shard_formats`.
"""

from bese.exporter.api import export

__all__ = ["export"]
