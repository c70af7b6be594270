"""This package scores a model in bits per byte.

Read evaluation.py first. ttt.py adds test-time training, and bigram.py is a model that any GPT should beat.
"""
