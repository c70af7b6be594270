"""This package decides which files a path, a folder, a glob or a URL adds to the corpus.

Read `selector.py` first. It gets the candidates from `listing.py`, and leaves out copies and the files that
`metadata_files.py` recognises.
"""
