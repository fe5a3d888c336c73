"""The calls that Ranktide runs for itself: the keeper and the loader of a kept stream."""
