"""Read and write the files of shard folders and runs.

Read `shard.py` first, then `byte_table.py` and `manifest.py`. `dataset.py` opens them together for training.
This package needs only NumPy and SentencePiece, so that a record's script can carry it.
"""
