"""This package turns files, folders, URLs, tables and strings into batches of documents.

Read `reading.py` first: every command reads through its `Corpus`. The text then passes these parts in order.

- `listing.py` finds the files that a name stands for. `python_inputs.py` checks what a Python caller passes.
- `bese.storage` opens a file on a disk, in an object store or on a web server.
- `readers/` parses each file format, and cuts the file into the chunks that `chunks.py` describes.
- `workers.py` loads the chunks on threads or on a Dask cluster.

`selection.py` decides which documents are validation, and `leaks.py` finds their copies among the others.
"""
