"""Read a folder of shards, for the exporter, the verifier, the corpus reader and the trainer.

Read `manifest.py` first, then `folder.py`, which finds the shards of any format and checks them against their
manifest. `token_stream.py` cuts their tokens into documents. `dataset.py` is the part that a record's script
carries: it opens the challenge's format for training, with only NumPy and SentencePiece.
"""
