"""This package learns merges. Each merge costs time in proportion to its occurrences, not to the text.

The reference counts all pairs again for each merge. Here each pair keeps its count and a list of its
positions, and a merge visits only those positions and corrects the counts of their neighbours.

Read trainer.py first, then cells.py (the text), pair_index.py (the counts and lists) and merge_step.py (one
merge). counting.py and initial_index.py prepare their input. whole_characters.py is a variant of training.
"""
