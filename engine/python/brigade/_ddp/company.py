"""What else a process has on its GPUs: engine/bucket/overlap.h says why that matters."""

import weakref
from typing import TYPE_CHECKING

import torch
from torch.distributed import distributed_c10d

if TYPE_CHECKING:
    from brigade._ddp.reducer import Reducer

# The number of collectives so far, if known, and whether another reducer is armed.
Company = tuple[int | None, bool]

_CUDA = torch.device("cuda")
reducers: "weakref.WeakSet[Reducer]" = weakref.WeakSet()  # those that are connected


class Lookout:
    """Called as one reducer's round opens and closes. It does not keep that reducer alive."""

    def __init__(self, reducer: "Reducer") -> None:
        self._reducer = weakref.ref(reducer)

    def __call__(self) -> Company | None:
        own = self._reducer()
        if own is None or own.static_graph:
            return None
        return _collectives(), any(other is not own and other.native.armed for other in reducers)


def _collectives() -> int | None:
    groups = [group for group in distributed_c10d._world.pg_map if _CUDA in group._device_types]
    try:
        return sum(group._get_backend(_CUDA)._get_sequence_number_for_group() for group in groups)  # type: ignore[attr-defined]
    except RuntimeError:  # a backend that does not count
        return None
