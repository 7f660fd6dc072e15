"""Records as TensorBoard's events."""

import functools
import os
import struct
import time
from collections.abc import Sequence
from typing import Any

import google_crc32c
import numpy as np
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.compat.proto.types_pb2 import DT_STRING

from brigade import _C
from brigade._files import printable
from brigade._monitor import files
from brigade._monitor.records import Alert, Array, Block, Labels, Record, Scalar

_COLUMNS = Record._fields[4:11]  # of a block's figures
_FIGURES = ("norm", "mean", "min", "max", "zero_fraction")
_EDGES = [centre + 0.05 for centre in files.BIN_CENTRES]


class TensorBoardWriter:
    def __init__(self, folder: _C.Folder) -> None:
        self._folder = folder
        self._name = f"events.out.tfevents.{time.time_ns() / 1e9:.6f}.brigade.{os.getpid()}"
        first = Event(wall_time=time.time(), file_version="brain.Event:2")
        self._header = _framed([first.SerializeToString()])

    def write(
        self,
        blocks: Sequence[Block] = (),
        scalars: Sequence[Scalar] = (),
        alerts: Sequence[Alert] = (),
    ) -> None:
        self._append([*map(_of_block, blocks), *map(_of_scalar, scalars), *map(_of_alert, alerts)])

    def resume(self, taken: int) -> None:
        """Has TensorBoard drop what it has of later steps."""
        start = SessionLog(status=SessionLog.START)
        event = Event(wall_time=time.time(), step=taken + 1, session_log=start)
        self._append([event.SerializeToString()])

    def _append(self, events: list[bytes]) -> None:
        if events:
            self._folder.append_events(self._name, self._header, _framed(events))


def _framed(events: list[bytes]) -> bytes:
    """As TensorBoard's own writer frames them, which is too slow: its checksums are in Python."""
    parts = (part for event in events for part in (struct.pack("<Q", len(event)), event))
    return b"".join(piece for part in parts for piece in (part, _checksum(part)))


def _checksum(data: bytes) -> bytes:
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def _tag(kind: str, figure: str, name: str, rank: int | None) -> str:
    return printable(f"{kind}.{figure}/{name}" + ("" if rank is None else f"/rank {rank}"))


@functools.lru_cache(64)
def _form(labels: Labels, kind: str, rank: int | None) -> tuple[Array, Array, list[int]]:
    """An event's bytes, the places of its values' bytes, and the columns that go there."""
    figures = ("mean",) if kind in ("direction", "noise_scale") else _FIGURES
    event, sizes = Event(), []
    for name, *_ in labels.rows:
        for figure in figures:
            value = event.summary.value.add(tag=_tag(kind, figure, name, rank), simple_value=0)
            sizes.append(Summary(value=[value]).ByteSize())  # the number comes last in each
    form = np.frombuffer(event.SerializeToString(), np.uint8)
    ends = len(form) - sum(sizes) + np.cumsum(sizes, dtype=int)
    return form, (ends[:, None] + np.arange(-4, 0)).ravel(), list(map(_COLUMNS.index, figures))


def _of_block(block: Block) -> bytes:
    """Protocol buffers that are joined are read as one."""
    form, places, columns = _form(block.labels, block.kind, block.rank)
    filled = form.copy()
    with np.errstate(over="ignore"):
        filled[places] = block.figures[:, columns].astype("<f4", order="C").ravel().view(np.uint8)
    event = Event(wall_time=time.time(), step=block.step)
    if block.histograms is not None or block.figures[:, -2:].any():
        _add_counts(event, block)
    return event.SerializeToString() + filled.tobytes()


def _add_counts(event: Any, block: Block) -> None:
    add = event.summary.value.add
    found = {record.name: record for record in map(Record._make, block.rows())}
    for name, record in found.items():
        for figure in ("nans", "infs") if block.kind != "direction" else ():
            if count := getattr(record, figure):
                add(tag=_tag(block.kind, figure, name, block.rank), simple_value=count)
    for name, bins in block.bins():
        if total := sum(bins):
            record, histogram = found[name], add(tag=printable(f"{block.kind}/{name}")).histo
            histogram.min, histogram.max, histogram.num = record.min, record.max, total
            histogram.sum, histogram.sum_squares = record.mean * total, record.norm * record.norm
            histogram.bucket_limit[:] = [*_EDGES[:-1], max(_EDGES[-1], record.max)]
            histogram.bucket[:] = bins


def _of_scalar(scalar: Scalar) -> bytes:
    event = Event(wall_time=time.time(), step=scalar.step)
    event.summary.value.add(
        tag=printable(f"scalar/{scalar.name}"), simple_value=float(scalar.value)
    )
    return event.SerializeToString()


def _of_alert(alert: Alert) -> bytes:
    event = Event(wall_time=time.time(), step=alert.step)
    value = event.summary.value.add(tag="alerts")
    value.metadata.plugin_data.plugin_name = "text"
    value.tensor.dtype = DT_STRING
    # Indented, it is no Markdown.
    value.tensor.string_val.append(printable("    " + alert.message.replace("\n", " ")).encode())
    return event.SerializeToString()
