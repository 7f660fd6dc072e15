"""One parameter's state, between torch's format and the engine's."""

import sys
from typing import Any

import torch
from torch import Tensor

from brigade import _C

MASTER = "master_weight"

Entry = dict[str, Any]
Device = torch.device | str


class Keys:
    """An optimizer's names for the engine's count of steps and for its arrays."""

    def __init__(self, steps: str | None = None, *arrays: str) -> None:
        self.steps = steps
        self.arrays = {name: index for index, name in enumerate(arrays)} | {MASTER: 3}
        self.needed = [steps, *arrays[:2]] if steps else []  # an entry has all of these, or none
        self.all = {*self.needed, *self.arrays}


class Kept:
    """A state in the engine, for a parameter as it is at the time."""

    def __init__(self, parameter: Tensor, names: Keys, master_weights: bool) -> None:
        master = master_weights and parameter.dtype in (torch.float16, torch.bfloat16)
        self.native = _C.OptimizerState()
        self.form = self.form_of(parameter, master_weights)
        # It has the shape, strides and type of each array, and no memory.
        dtype = torch.float32 if master else parameter.dtype
        self.template = torch.empty_like(parameter.detach(), dtype=dtype, device="meta")
        self._names = names
        self._arrays = {name: i for name, i in names.arrays.items() if master or name != MASTER}

    @staticmethod
    def form_of(parameter: Tensor, master_weights: bool) -> tuple[Any, ...]:
        return parameter.dtype, parameter.shape, parameter.stride(), master_weights

    def is_empty(self) -> bool:
        return not any(map(self.native.has, self._arrays.values()))

    @torch.inference_mode(False)
    def read(self, device: Device) -> Entry:
        found = {}
        if self._names.steps and not self.is_empty():
            dtype = torch.promote_types(torch.get_default_dtype(), torch.float32)
            found[self._names.steps] = torch.tensor(self.native.steps, dtype=dtype, device="cpu")
        for name, array in self._arrays.items():
            if self.native.has(array):
                self.native.read(array, values := torch.empty_like(self.template, device="cpu"))
                found[name] = values.to(device)
        return found

    def renew(self, entry: Entry | None, device: Device) -> Entry:
        entry = {} if entry is None else entry
        for name, values in self.read(device).items():
            _write(entry, name, values)
        return entry

    def load(self, entry: Entry) -> None:
        arrays: list[Tensor | None] = [None] * 4
        for name, array in self._arrays.items():
            if entry.get(name) is not None:
                arrays[array] = self._like_template(name, entry[name])
        lacking = [name for name in self._names.needed if entry.get(name) is None]
        if 0 < len(lacking) < len(self._names.needed):
            raise _C.UsageError(
                f"the optimizer's state for a parameter of shape {list(self.template.shape)} lacks "
                f"{' and '.join(lacking)}. Was it saved by another kind of optimizer?"
            )
        counter = self._names.steps
        steps = entry[counter] if counter and not lacking else arrays[0] is not None
        self.native.load(float(steps), arrays)

    def _like_template(self, name: str, values: object) -> Tensor:
        """On the host, with the template's strides and type."""
        template = self.template
        if not isinstance(values, Tensor) or values.shape != template.shape:
            found = f"shape {list(values.shape)}" if isinstance(values, Tensor) else repr(values)
            raise _C.UsageError(
                f"the optimizer's {name} for a parameter of shape {list(template.shape)} has "
                f"{found}. Was it saved for another model, or has the parameter been resized?"
            )
        values = values.detach().to_dense().resolve_conj().resolve_neg()
        if values.is_cpu and (values.dtype, values.stride()) == (template.dtype, template.stride()):
            return values
        return torch.empty_like(template, device="cpu").copy_(values)


class Snapshot:
    """The copy `of` an entry that state_dict() has returned, and what it held when last seen."""

    def __init__(self, of: Entry, copy: Entry, names: Keys) -> None:
        self.of, self._copy, self._names = of, copy, names
        self._seen = self._fingerprints()

    def has_changed(self) -> bool:
        return self._fingerprints()[1] != self._seen[1]

    def apply_to(self, entry: Entry, device: Device) -> None:
        """Repeats the script's changes in `entry`, with copies of the tensors."""
        (old, old_marks), (new, marks) = self._seen, self._fingerprints()
        for name in old.keys() - new.keys():
            entry.pop(name, None)
        changed = {name: new[name] for name in new if marks[name] != old_marks.get(name)}
        for name, value in copy_of(changed, self._names, device).items():
            if new[name] is old.get(name):
                _write(entry, name, value)
            else:
                entry[name] = value
        self._seen = new, marks

    def _fingerprints(self) -> tuple[Entry, dict[str, Any]]:
        """The values, which are kept so that their ids stay theirs, and a fingerprint of each."""
        values = dict(self._copy)
        return values, {
            name: (id(value), name in self._names.all and _checksum(value))
            for name, value in values.items()
        }


@torch.inference_mode(False)
def copy_of(entry: Entry, names: Keys, device: Device) -> Entry:
    """The entry with copies of the engine's tensors. The count of steps stays on the host."""
    return entry | {
        name: values.detach().to("cpu" if name == names.steps else device, copy=True)
        for name, values in entry.items()
        if name in names.all and isinstance(values, Tensor)
    }


def references(owner: dict[Any, Any], key: Any) -> int:
    """How many references there are to one value of a dictionary.

    A script gets plain dicts as entries, as from torch. Those take no weak references, so only this
    count shows whether the script still holds one.
    """
    return sys.getrefcount(dict.__getitem__(owner, key)) - 1


def is_dense(value: object) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided


def _checksum(value: object) -> int | None:
    if not isinstance(value, Tensor):
        return None
    return _C.checksum_of_dense(value.detach().to_dense().cpu().contiguous())


def _write(entry: Entry, name: str, values: Tensor) -> None:
    """Writes in place if it can, so that the script's aliases follow."""
    old: Any = entry.get(name)
    if is_dense(old) and (old.shape, old.dtype) == (values.shape, values.dtype):
        with torch.inference_mode():
            old.copy_(values)
    else:
        entry[name] = values
