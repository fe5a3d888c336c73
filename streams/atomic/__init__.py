"""Holding back the samples of a member until it has succeeded."""
