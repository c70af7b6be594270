"""SentencePiece models. reading.py turns one into stages, so read it first; writing.py makes one of our BPE.

Between the normalizer and the model, the sign U+2581 that SentencePiece writes for a space is a plain space.
"""
