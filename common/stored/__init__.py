"""How Ranktide's own classes and functions are named in keys, seeds and stored pickles."""
