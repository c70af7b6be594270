"""The files of a shard folder. Needs only NumPy and SentencePiece, so a submission can carry it."""
