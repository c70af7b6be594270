"""The files of shard folders and runs. Read shard.py first, then byte_table.py and manifest.py.

This package needs only NumPy and SentencePiece, so that a record's script can carry it.
"""
