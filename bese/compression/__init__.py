"""Proof by compression: a file is range-coded with a run's model, and restored from it.

No byte table and no evaluator can fake a file's size. Read `coding.py` first. `prediction.py` asks the model,
`range_coder.py` turns its logits into bits, and `container.py` is the file. The two `version1` modules only
open old files.
"""
