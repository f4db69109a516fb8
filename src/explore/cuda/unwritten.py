"""Memory from `torch.empty`, which is undefined until it is written.

It is filled with a pattern that is NaN in every float of 16 bits or more. A kernel that reads the
pattern reads what nothing has written, be it torch, NumPy or another kernel.
"""

from typing import Any

import numpy as np

_PATTERN = 0x7FF5
_MOST_BYTES = 1 << 28  # a larger tensor is left alone, since filling it would use its memory


def fill(tensor: Any) -> None:
    storage = tensor.untyped_storage()
    if 2 <= storage.nbytes() <= _MOST_BYTES:
        tensor.new_empty(0).short().set_(storage).fill_(_PATTERN)
        storage.from_empty = True


def pattern_in(array: Any) -> np.unsignedinteger[Any] | None:
    """The word that marks it as unwritten, if it is from `torch.empty` or computed from such.

    One or two bytes of integer data often equal the pattern by chance, so four have to.
    """
    if not hasattr(array, "untyped_storage") or not hasattr(array.untyped_storage(), "from_empty"):
        return None
    is_half = array.is_floating_point() and array.element_size() == 2
    return np.uint16(_PATTERN) if is_half else np.uint32(_PATTERN * 0x10001)
