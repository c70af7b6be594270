"""This package holds the models that we train: BPE, WordPiece and characters. Read bpe.py first."""
