"""Upgrades of what earlier releases stored: one module for each format, called at load."""
