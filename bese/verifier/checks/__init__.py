"""Turn the all_stats of a finished comparison into findings. Read `run.py` first: it calls all the others."""
