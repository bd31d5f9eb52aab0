"""Measure a chip through its products alone."""
