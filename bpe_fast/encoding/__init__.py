"""Applying merges to text.

Read encoder.py first: it chooses between the piece cache and the automaton. merger.py does the merging.
"""
