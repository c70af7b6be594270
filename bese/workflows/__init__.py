"""These jobs chain several stages. Read demo.py first: it goes from text to a score in one page."""
