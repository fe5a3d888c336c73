"""Kept streams: folders of HDF5 shards. streams/datasets/FORMAT.md specifies them."""
