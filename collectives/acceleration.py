"""Loads the C extension, if it was built and is wanted. numpy can replace all of it."""

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from . import _native as native

    why_absent = ""
elif os.environ.get("RANKTIDE_NATIVE") == "0":
    native, why_absent = None, "RANKTIDE_NATIVE is 0. Unset it to use the C extension."
else:
    try:
        import importlib

        native, why_absent = importlib.import_module("._native", __package__), ""
    except ImportError as error:
        native = None
        why_absent = (
            f"the C extension did not load ({error}). For full speed, install Ranktide again "
            "where there is a C compiler and Python's headers."
        )

available = native is not None

__all__ = ["available", "native", "why_absent"]
