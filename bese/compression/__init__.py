"""This package proves a score: it range-codes a file with a run's model, and restores the file.

No byte table and no evaluator can fake a file's size. Read `coding.py` first. `prediction.py` asks the model,
`range_coder.py` turns its logits into bits, and `container.py` writes the file.
"""
