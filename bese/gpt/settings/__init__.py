"""This package declares the settings of a run, with their defaults and checks.

Read config.py first. presets.py holds the sets of defaults, and techniques.py the record's switches.
"""
