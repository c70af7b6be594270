"""This package turns trained weights into the artifact that a record ships.

Read quantization.py first. gptq.py rounds with calibration, and artifact.py writes the file.
"""
