"""This package runs and writes SentencePiece models. Read reading.py first, which builds the stages.

writing.py saves a BPE of ours as a .model. SentencePiece writes the sign U+2581 for a space, but our
normalizer hands the model plain spaces.
"""
