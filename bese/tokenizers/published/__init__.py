"""Other programs' tokenizers. A reader translates a file into the stages, or refuses it by name.

Read rank_file.py first, which is the simplest reader; tekken.py builds on it. tokenizer_json.py reads Hugging
Face's files into the stages of byte_level.py, and gives any other such file to library.py.
"""
