"""The journal and the lease: what lets a run start again where it stopped."""
