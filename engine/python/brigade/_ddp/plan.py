"""brigade.Plan."""

import dataclasses
import json
import os
from pathlib import Path

from brigade import _C, _files
from brigade._C import UsageError

_MOST_MIB = 256  # as in engine/bucket/saved_plan.cpp


@dataclasses.dataclass(frozen=True, repr=False)
class Plan:
    """Which parameters share a bucket. The wrapper's `plan()` returns one, and `plan=` takes it."""

    _json: str

    @property
    def buckets(self) -> list[list[str]]:
        """The parameters' names in each bucket, in the order of launch."""
        return [[t["name"] for t in bucket] for bucket in json.loads(self._json)["buckets"]]

    @property
    def estimate(self) -> dict[str, float] | None:
        """What `bucket_cap_mb="auto"` measured and predicted, once it has chosen."""
        return json.loads(self._json).get("estimate")

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes it as JSON. Several ranks may write the same file."""
        _C.write_file(_files.path_of("path", path, "a file"), self._json)

    def __repr__(self) -> str:
        lines = [f"{'bucket':>6} {'tensors':>7} {'elements':>13}  first and last"]
        for index, bucket in enumerate(json.loads(self._json)["buckets"]):
            names = " .. ".join(
                dict.fromkeys(tensor["name"] for tensor in bucket[:1] + bucket[-1:])
            )
            elements = sum(tensor["elements"] for tensor in bucket)
            lines.append(f"{index:6} {len(bucket):7} {elements:13,}  {names}")
        if found := self.estimate:
            lines.append(
                f"A bucket costs {found['latency_seconds'] * 1e3:.3f} ms + "
                f"{found['seconds_per_byte'] * 2**20 * 1e3:.3f} ms/MiB. "
                f"Backward takes {found['backward_seconds'] * 1e3:.1f} ms, "
                f"and averaging is predicted to end at {found['step_seconds'] * 1e3:.1f} ms."
            )
        return "\n".join(lines)


Plan.__module__ = "brigade"  # pickles name it by this


def plan_text(plan: Plan | str | os.PathLike[str] | None) -> str | None:
    """The JSON of a plan or of its file, which is what a pickled wrapper keeps."""
    if plan is None:
        return None
    if isinstance(plan, Plan):
        return plan._json
    path = _files.path_of("plan", plan, "a saved plan, or what plan() returned")
    name = _files.printable(path)
    try:
        text = _files.as_text(_files.read_bytes(Path(path), _MOST_MIB)).read()
    except OSError as error:
        raise UsageError(f"cannot read the plan {name}: {error.strerror}.") from None
    except _files.Unreadable as error:
        raise UsageError(f"{name} is not a plan that brigade saved: {error}.") from None
    return _C.check_plan(text, name)
