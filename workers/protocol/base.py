"""The two kinds of structure that control messages are made of."""

from msgspec import Struct


class Message(Struct, array_like=True, tag=True, gc=False):
    pass


class Record(Struct, array_like=True, gc=False):
    pass
