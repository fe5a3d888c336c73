"""The key and the seed of a call: digests of its code and its arguments."""
