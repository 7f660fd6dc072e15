"""Records as TensorBoard's events."""

import io
import os
import time
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.types_pb2 import DT_STRING
from tensorboard.summary.writer.record_writer import RecordWriter

from brigade._monitor import files
from brigade._monitor.records import Alert, Block, Record, Scalar

_FIGURES = ("norm", "mean", "min", "max", "zero_fraction")
_EDGES = [centre + 0.05 for centre in files.BIN_CENTRES]


class TensorBoardWriter:
    def __init__(self) -> None:
        self._name = f"events.out.tfevents.{time.time_ns() / 1e9:.6f}.brigade.{os.getpid()}"

    def write(
        self, folder: Path, blocks: list[Block], scalars: list[Scalar], alerts: list[Alert]
    ) -> None:
        events = [*map(_of_block, blocks), *map(_of_scalar, scalars), *map(_of_alert, alerts)]
        self._append(folder, events)

    def resume(self, folder: Path, taken: int) -> None:
        """Has TensorBoard drop what it has of later steps."""
        start = SessionLog(status=SessionLog.START)
        self._append(folder, [Event(wall_time=time.time(), step=taken + 1, session_log=start)])

    def _append(self, folder: Path, events: list[Any]) -> None:
        if events:
            header = Event(wall_time=time.time(), file_version="brain.Event:2")
            files.append(folder / self._name, _framed([header]), _framed(events))


def _framed(events: list[Any]) -> bytes:
    buffer = io.BytesIO()
    writer = RecordWriter(buffer)
    for event in events:
        writer.write(event.SerializeToString())
    return buffer.getvalue()


def _of_block(block: Block) -> Any:
    event = Event(wall_time=time.time(), step=block.step)
    add = event.summary.value.add
    rank = "" if block.rank is None else f"/rank {block.rank}"
    found = {}
    for record in map(Record._make, block.rows()):
        found[record.name] = record
        counts = [figure for figure in ("nans", "infs") if getattr(record, figure)]
        for figure in ("mean",) if block.kind == "direction" else (*_FIGURES, *counts):
            tag = f"{block.kind}.{figure}/{record.name}{rank}"
            add(tag=tag, simple_value=getattr(record, figure))
    for name, bins in block.bins():
        if total := sum(bins):
            record, histogram = found[name], add(tag=f"{block.kind}/{name}").histo
            histogram.min, histogram.max, histogram.num = record.min, record.max, total
            histogram.sum, histogram.sum_squares = record.mean * total, record.norm * record.norm
            histogram.bucket_limit[:] = [*_EDGES[:-1], max(_EDGES[-1], record.max)]
            histogram.bucket[:] = bins
    return event


def _of_scalar(scalar: Scalar) -> Any:
    event = Event(wall_time=time.time(), step=scalar.step)
    event.summary.value.add(tag=f"scalar/{scalar.name}", simple_value=float(scalar.value))
    return event


def _of_alert(alert: Alert) -> Any:
    event = Event(wall_time=time.time(), step=alert.step)
    value = event.summary.value.add(tag="alerts")
    value.metadata.plugin_data.plugin_name = "text"
    value.tensor.dtype = DT_STRING
    # Indented, it is no Markdown.
    value.tensor.string_val.append(("    " + alert.message.replace("\n", " ")).encode())
    return event
