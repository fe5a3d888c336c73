"""Where a run gets its nodes. A new resource manager is a `Platform`, listed in `detect`."""
