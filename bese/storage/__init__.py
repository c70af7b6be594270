"""This package opens a corpus file wherever it is stored, and raises if the file changes during a command.

Read `stored_file.py` first. `local.py`, `object_store.py` and `web.py` each implement its `StoredFile`.
`download.py` retries and resumes HTTP transfers, for `web.py` and for `bese fetch`.
"""
