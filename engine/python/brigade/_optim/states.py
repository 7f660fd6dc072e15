"""An optimizer's `state`, whose tensors are cut among the ranks of a host.

Reading an entry gathers whole copies of its tensors. The next step takes back whatever the script
has changed in them, and lets them go, unless the script still holds one: that is brought up to date.
"""

import contextlib
import dataclasses
import weakref
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor

from brigade import _C

MASTER = "master_weight"


class Entry(dict[str, Any]):
    """Unlike a dict, it can be referred to weakly."""


@dataclasses.dataclass(frozen=True)
class Keys:
    """An optimizer's names for the engine's count of steps and first three arrays."""

    steps: str | None
    arrays: tuple[str | None, str | None, str | None]

    def of_arrays(self, master: bool) -> dict[str, int]:
        return {key: i for i, key in enumerate([*self.arrays, MASTER * master]) if key}


@dataclasses.dataclass
class Kept:
    """A state in the engine, and what its parameter was like at the time."""

    native: _C.OptimizerState
    form: tuple[Any, ...]
    template: Tensor  # has the shape, strides and type of each array, and no memory
    arrays: dict[str, int]


class States(MutableMapping[Any, Any]):
    """Like torch's, it makes an empty entry for a key that it lacks."""

    def __init__(self, keys: Keys) -> None:
        self._keys = keys
        self.master_weights = False
        self.kept: dict[Tensor, Kept] = {}
        self._entries: dict[Any, Any] = {}
        self._whole: set[Any] = set()  # the entries that have their tensors, and decide over `kept`
        self._lent: set[Any] = set()  # of those, the ones that the script has asked for
        self._lends = True

    def __getitem__(self, key: Any) -> Any:
        if self._lends:
            self._lent.add(key)
        return self._gather(key)

    def __setitem__(self, key: Any, entry: Any) -> None:
        self._entries[key] = entry
        self._whole.add(key)

    def __delitem__(self, key: Any) -> None:
        del self._entries[key]
        self.kept.pop(key, None)
        self._whole.discard(key)
        self._lent.discard(key)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __contains__(self, key: object) -> bool:
        return key in self._entries

    def __repr__(self) -> str:
        return f"<the state of {len(self)} parameters>"

    def __reduce__(self) -> tuple[Any, ...]:
        with self.snapshot():
            return dict, ({key: plain(entry) for key, entry in self.items()},)

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else default

    def pop(self, key: Any, *default: Any) -> Any:  # type: ignore[override]
        return super().pop(key) if key in self else {}.pop(key, *default)

    def setdefault(self, key: Any, default: Any = None) -> Any:
        if key not in self:
            self[key] = default
        return self[key]

    def clear(self) -> None:
        for key in list(self):
            del self[key]

    @contextlib.contextmanager
    def snapshot(self) -> Iterator[None]:
        """What is read meanwhile is not brought up to date by later steps."""
        lends, self._lends = self._lends, False
        try:
            yield
        finally:
            self._lends = lends

    def replace(self, entries: Mapping[Any, Any]) -> None:
        """A state that turns out to be what it was stays in place, so one rank alone may load it."""
        entries = {k: Entry(v) if isinstance(v, dict) else v for k, v in entries.items()}
        for key in [key for key in self if key not in entries]:
            del self[key]
        self.update(entries)
        self._lent.clear()

    def peek(self, parameter: Tensor) -> dict[str, Any]:
        """A copy that nothing keeps."""
        if parameter in self._whole or parameter not in self.kept:
            return dict(self._entries.get(parameter, {}))
        return self._read(parameter, {})

    def steps(self) -> float:
        """The most that any parameter has taken."""
        if (key := self._keys.steps) is None:
            return 0
        loaded = (
            float(entry.get(key, 0)) for entry in map(self._entries.get, self._whole) if entry
        )
        placed = (kept.native.steps for p, kept in self.kept.items() if p not in self._whole)
        return max((*loaded, *placed), default=0)

    def before_step(self, parameter: Tensor) -> _C.OptimizerState | None:
        kept = self.kept.get(parameter)
        fits = kept is not None and kept.form == self._form_of(parameter)
        if parameter not in self._whole and (kept is None or fits):
            return kept and kept.native
        loaded = self._load(parameter, self._gather(parameter))
        return kept.native if kept and fits and loaded and loaded.equals(kept.native) else loaded

    def after_step(self, parameters: list[Tensor], natives: list[_C.OptimizerState]) -> None:
        for parameter, native in zip(parameters, natives, strict=True):
            if (kept := self.kept.get(parameter)) is None or kept.native is not native:
                self.kept[parameter] = kept = self._describe(parameter, native)
                if any(map(native.has, kept.arrays.values())):
                    self._entries.setdefault(parameter, Entry())
        for parameter in self._whole.intersection(parameters) if self._whole else ():
            self._let_go(parameter)
        # The others have had no gradient. A copy that is unchanged need not stay.
        for parameter in [p for p in self._whole if p in self.kept and p not in self._lent]:
            if self.before_step(parameter) is self.kept[parameter].native:
                self._let_go(parameter)

    def _form_of(self, parameter: Tensor) -> tuple[Any, ...]:
        return parameter.dtype, parameter.shape, parameter.stride(), self.master_weights

    def _describe(self, parameter: Tensor, native: Any) -> Kept:
        master = self.master_weights and parameter.dtype in (torch.float16, torch.bfloat16)
        dtype = torch.float32 if master else parameter.dtype
        template = torch.empty_like(parameter.detach(), dtype=dtype, device="meta")
        return Kept(native, self._form_of(parameter), template, self._keys.of_arrays(master))

    def _gather(self, key: Any) -> Any:
        if key not in self._whole:
            found = self._read(key, {}) if key in self.kept else {}
            self._entries.setdefault(key, Entry()).update(found)
            self._whole.add(key)
        return self._entries[key]

    def _read(self, parameter: Tensor, into: Mapping[str, Any]) -> dict[str, Any]:
        """Where `into` has a tensor of the same name, that gets the values."""
        kept, found = self.kept[parameter], {}
        with torch.inference_mode(False), torch.no_grad():
            if self._keys.steps and kept.native.steps:
                found[self._keys.steps] = torch.tensor(kept.native.steps, device="cpu")
            for key, array in kept.arrays.items():
                if kept.native.has(array):
                    values = torch.empty_like(kept.template, device="cpu")
                    kept.native.read(array, values)
                    found[key] = values.to(parameter.device)
            return {key: into[key].copy_(v) if key in into else v for key, v in found.items()}

    def _load(self, parameter: Tensor, entry: Mapping[str, Any]) -> _C.OptimizerState | None:
        wanted = self._describe(parameter, None)
        arrays: list[Tensor | None] = [None] * 4
        for key, array in wanted.arrays.items():
            if (values := entry.get(key)) is not None:
                arrays[array] = _like(wanted.template, values, key)
        steps = float(arrays[0] is not None)
        if (key := self._keys.steps) is not None:
            needed = [name for name in (key, *self._keys.arrays[:2]) if name]
            lacking = [name for name in needed if entry.get(name) is None]
            if 0 < len(lacking) < len(needed):
                raise _C.UsageError(
                    f"the optimizer's state for a parameter of shape {list(parameter.shape)} lacks "
                    f"{' and '.join(lacking)}. Was it saved by another kind of optimizer?"
                )
            steps = float(entry.get(key, 0))
        return _C.OptimizerState(steps, arrays) if any(a is not None for a in arrays) else None

    def _let_go(self, parameter: Tensor) -> None:
        """Drops the entry's tensors, unless that shows that the script holds it or one of them."""
        own = {self._keys.steps, *self.kept[parameter].arrays}
        entry = self._entries[parameter]
        self._entries[parameter] = Entry({k: v for k, v in entry.items() if k not in own})
        self._whole.discard(parameter)
        if parameter not in self._lent:
            return
        whole = weakref.ref(entry) if isinstance(entry, Entry) else lambda: None
        held = weakref.WeakValueDictionary(
            {k: v for k, v in entry.items() if k in own and _is_dense(v)}
        )
        del entry
        if (alive := whole()) is not None:
            self._entries[parameter] = alive
        elif not held:
            return self._lent.discard(parameter)
        self._entries[parameter].update(self._read(parameter, held))
        self._whole.add(parameter)


def plain(entry: Any) -> Any:
    return dict(entry) if isinstance(entry, Entry) else entry


def _is_dense(value: object) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided


def _like(template: Tensor, values: object, key: str) -> Tensor:
    """On the host, with the template's strides and type."""
    if not isinstance(values, Tensor) or values.shape != template.shape:
        found = f"shape {list(values.shape)}" if isinstance(values, Tensor) else repr(values)
        raise _C.UsageError(
            f"the optimizer's {key} for a parameter of shape {list(template.shape)} has {found}. "
            "Was it saved for another model, or has the parameter been resized?"
        )
    values = values.detach().to_dense().resolve_conj().resolve_neg()
    if values.is_cpu and (values.dtype, values.stride()) == (template.dtype, template.stride()):
        return values
    return torch.empty_like(template, device="cpu").copy_(values)
