"""Stream control: a state machine that decides when each stream's writers and consumers run.

Events are the `on_` methods of `coordinator.StreamCoordinator`, and its decisions come out as
`commands`. It knows calls by number, and has no thread, clock or file.
"""
