"""Learning merges, each at a cost in proportion to its occurrences.

Read trainer.py first, then cells.py, pair_index.py and merge_step.py.
"""
