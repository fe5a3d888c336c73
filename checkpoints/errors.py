"""What saving and restoring raise."""


class CheckpointLost(Exception):
    """Something was saved, and none of it can be read."""


class CheckpointMismatch(Exception):
    """The state does not fit the checkpoint. Nothing was changed."""


class Preempted(BaseException):
    """The allocation is ending and the state is saved. `except Exception` lets it pass."""


class Unreadable(Exception):
    """One generation is damaged or incomplete. An older one may still be readable."""


class OtherFormat(Unreadable):
    """The file may be sound, but another version wrote it."""
