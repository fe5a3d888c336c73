"""The control messages between the controller, its agents and their ranks."""

from msgspec import Struct


class Message(Struct, array_like=True, tag=True, gc=False):
    """Travels with its class's name, so that the receiver can tell which message it is."""


class Record(Struct, array_like=True, gc=False):
    """A part of a message."""
