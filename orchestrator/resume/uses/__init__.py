"""Records what each call used, and finds out in a later start whether that has changed."""
