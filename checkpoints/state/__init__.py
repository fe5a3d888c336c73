"""Turning the caller's state into bytes and a description of them."""
