"""Turn the tallies of a finished comparison into findings. Read `run.py` first: it calls all the others."""
