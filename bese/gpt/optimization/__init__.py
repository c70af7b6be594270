"""This package trains a model's weights. It has the loader, the optimizers, the schedule and checkpoints.

Read loop.py first, then learner.py, which takes one step.
"""
