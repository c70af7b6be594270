"""Make the one file that a record ships and counts, and read such a file without running it.

`source.py` joins the trainer's files into one readable program; read it first. `packed.py` compresses that
into a file that unpacks itself, and `requirements.py` finds the libraries that it needs. None imports torch.
"""
