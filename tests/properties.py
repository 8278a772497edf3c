"""Hypothesis settings for tests that must be quick, and the same every time."""

from hypothesis import settings

quick = settings(max_examples=60, derandomize=True, deadline=None, database=None)
