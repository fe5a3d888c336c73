from .samples import Array

def is_finite(code: int, array: Array, /) -> bool:
    """`code` is the place of the array's dtype in `schema.DTYPES`. Its byte order is native."""
