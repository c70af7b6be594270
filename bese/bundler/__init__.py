"""Make the one file that a record ships and counts, and read such a file without running it.

`source.py` joins the trainer's modules into one readable program; read it first. `modules.py` finds the
statements that the program needs, `minify.py` shortens the program, and `packed.py` compresses it into a
file that unpacks itself. None of them imports torch or the trainer.
"""
