"""Training a model's weights: the batches, the optimizers, the schedule and checkpoints.

Read loop.py first, then learner.py, which takes one step.
"""
