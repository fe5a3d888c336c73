"""Keeps what one call does to a worker's process from failing the calls after it."""
