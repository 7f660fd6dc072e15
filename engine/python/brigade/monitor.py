"""What extends `brigade.Monitor`, and what it hands out."""

from brigade._monitor.adapters import register_adapter
from brigade._monitor.adapters.base import Adapter, Moments, Shard
from brigade._monitor.records import Alert, Record
from brigade._monitor.state import register_metric

__all__ = [
    "Adapter",
    "Alert",
    "Moments",
    "Record",
    "Shard",
    "register_adapter",
    "register_metric",
]
