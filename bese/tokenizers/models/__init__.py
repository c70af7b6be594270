"""The models that we train ourselves: BPE, WordPiece and characters. Read bpe.py first."""
