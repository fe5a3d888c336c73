"""Computes a call's key, under which its result is stored, from its code and its arguments.

`fingerprint` digests code, `value_digest` digests values, and `call_key` puts the key together.
"Format 1" is the journal of the first release, whose keys must still be found.
"""
