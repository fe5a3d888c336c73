"""Measuring the algorithms, and choosing between them."""
