"""This package proves a score: it range-codes a file with a run's model, and restores the file.

No byte table and no evaluator can fake a file's size. Read `coding.py` first. `range_coder.py` turns
logits into bits, and `container.py` writes the file.
"""
