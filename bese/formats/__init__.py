"""Read and write single files: a shard, a byte table, a run's summary.

Read `shard.py` first, then `byte_table.py`. `shard_formats` has other trainers' shards.
This package needs only NumPy and SentencePiece, so that a record's script can carry it.
"""
