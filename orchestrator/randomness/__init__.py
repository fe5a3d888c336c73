"""The workflow's side of randomness: finds its seeds, and refuses generators that calls share.

The worker's side, which seeds each call, is `ranktide.workers.calls.randomness`.
"""
