"""This package parses each corpus format into chunks of documents.

Read `dispatch.py` first. It opens a file through `decoding.py`, which undoes compression and encoding,
and calls one reader: `text`, `jsonl`, `json_array`, `csv_file`, `parquet` or `arrow`.
"""
