"""Fast BPE, training shards and checkable bits per byte."""
