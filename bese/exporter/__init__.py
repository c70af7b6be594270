"""Turn a corpus into a folder of shards. An export that was cut off goes on where it stopped.

Read `api.py` first. Workers encode (`encoding.py`), and one thread lays their results into shards
(`writer.py`). What differs between trainers is in `bese.formats.shard_formats`.
"""

from bese.exporter.api import export

__all__ = ["export"]
