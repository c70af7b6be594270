"""This package applies a model's merges to text. Read encoder.py first: it chooses among three methods.

1. Most pieces have been seen before, so piece_encoding.py looks their ids up in piece_cache.py. It merges the
   new ones by the usual rule: merge_short.py does many short pieces at once, and merge_long.py a long one.
2. A text with no split is cut into fragments for that cache (fragments.py). If the fragments are long, an
   automaton reads the text instead (automaton.py, then automaton_walk.py).
3. late_merges.py applies the merges that cross words, and those that do not fit the automaton.

ranked.py and fallback.py serve the vocabularies of other libraries.
"""
