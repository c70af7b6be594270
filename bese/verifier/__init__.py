"""Checking, document by document, that shards count the bytes that their source has."""

from bese.verifier.api import verify
from bese.verifier.report import Report

__all__ = ["Report", "verify"]
