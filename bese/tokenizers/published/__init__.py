"""This package reads and writes other programs' tokenizers.

A reader translates a file into our stages, or names the feature that it cannot support. Read rank_file.py
first, which is the simplest reader; tekken.py builds on it. tokenizer_json.py translates Hugging Face's files
into our stages, and hands those that do not fit to library.py.
"""
