"""The keeper's side of a dataset: from arriving rows to finished shards."""
