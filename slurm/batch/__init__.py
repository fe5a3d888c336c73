"""Batch jobs: their scripts, and submitting, requeuing and succeeding them."""
