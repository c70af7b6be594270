"""This package reads a folder of token shards in any format.

Read `folder.py` first: it finds the shards and checks them against their manifest. `token_stream.py` cuts
their tokens into documents, and `as_corpus.py` decodes those, so that shards can serve as a corpus.
"""
