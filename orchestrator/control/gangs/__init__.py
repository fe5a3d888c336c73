"""Starts gangs, sends them calls, and judges how each attempt ended."""
