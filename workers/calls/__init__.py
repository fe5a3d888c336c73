"""What a rank does for one call: it loads the code, binds the arguments and serves its streams."""
