"""This package turns files, folders, URLs, tables and strings into batches of documents.

Read `reading.py` first: every command reads through its `Corpus`. From there, the text passes these modules.

- `listing` finds the files that a name stands for, and `selection` decides which of them are the corpus.
  `python_objects` does the same for what a Python caller passes.
- `storage` describes one file. `local`, `object_store` and `web` read one version of it, or refuse.
- `content` undoes the compression and the encoding, and `files` picks a reader by `names` and `signatures`:
  `text`, `jsonl`, `json_array`, `delimited`, `parquet` or `arrow`.
- A reader yields `chunks`, which `workers` load on threads or on a `cluster`.
"""
