"""Our GPT, and what any model must offer.

Read contract.py first, then model.py. kernels.py is the GPU's fast path, and model_file.py loads your own.
"""
