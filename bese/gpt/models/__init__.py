"""This package defines our GPT, and the contract that any model follows.

Read contract.py first, then model.py. kernels.py is the GPU's fast path, and model_file.py loads your own.
"""
