"""Other programs' tokenizers. A reader translates a file into the stages, or refuses it by name.

Read rank_file.py first, which is the simplest reader. hugging_face.py reads tokenizer.json, and library.py
runs the files that our kernels cannot. added_tokens.py and nfc.py are stages that only such files need.
"""
