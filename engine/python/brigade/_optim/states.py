"""An optimizer's `state`, whose tensors are cut among the ranks of a host.

An entry is in one of three conditions:

    cut      its tensors are in the engine, and the entry holds only keys of the script's own
    loaded   it holds whole tensors from a checkpoint, on the host
    lent     the script has asked for it, so it holds whole copies on the parameter's device

Whole tensors take precedence over the engine's. A parameter's next step takes them in, and leaves
its entry cut, unless the script still holds the entry or a tensor: those are brought up to date.
A GPU may lack the room for the whole state, so an entry that the script has let go of leaves it.
"""

import contextlib
import dataclasses
import weakref
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor

from brigade import _C, _torch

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
        self._whole: set[Any] = set()  # loaded or lent
        self._lent: set[Any] = set()
        self._on_gpus: list[Tensor] = []  # the last two of a GPU that were lent
        self._lends = True
        # The tensors of the latest snapshot since the last step, with their versions at the time.
        self._copies: dict[Tensor, dict[str, tuple[Tensor, int]]] = {}

    def __getitem__(self, key: Any) -> Any:
        if not self._lends:
            return self._copy(key)
        entry = self._gather(key)
        if key not in self._lent and isinstance(key, Tensor):
            entry.update(self._tensors_in(entry, key.device))  # so that a checkpoint stays as it is
        self._lent.add(key)
        if isinstance(key, Tensor) and key.is_cuda and not any(key is p for p in self._on_gpus):
            # A loop over the state still holds the last entry as it asks for the next.
            if len(self._on_gpus) == 2:
                self._return_to_host(self._on_gpus.pop(0))
            self._on_gpus.append(key)
        return entry

    def __setitem__(self, key: Any, entry: Any) -> None:
        self._entries[key] = entry
        self._whole.add(key)
        self._lent.add(key)
        self._copies.pop(key, None)

    def __delitem__(self, key: Any) -> None:
        del self._entries[key]
        self.kept.pop(key, None)
        self._copies.pop(key, None)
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
            return dict, (self.copy(),)

    def copy(self) -> dict[Any, Any]:
        return dict(self.items())

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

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
        """Meanwhile, entries are read as copies on the host, which later steps leave alone."""
        lends, self._lends = self._lends, False
        try:
            yield
        finally:
            self._lends = lends

    def replace(self, entries: Mapping[Any, Any]) -> None:
        """A state that turns out to be unchanged stays in place, so one rank alone may load it."""
        entries = dict(entries)
        for key in [key for key in self if key not in entries]:
            del self[key]
        for key, entry in entries.items():
            self[key] = Entry(entry) if isinstance(key, Tensor) else entry
            self.load(key, entry)

    def load(self, key: Any, values: Mapping[str, Any], dtype: torch.dtype | None = None) -> None:
        """Puts the arrays among a checkpoint's `values` into an entry that replace() has made."""
        if isinstance(key, Tensor):
            arrays = self._arrays_in(values)
            self._entries[key].update({name: t.to("cpu", dtype) for name, t in arrays.items()})
            self._lent.discard(key)

    def without_arrays(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """A checkpoint's entry, with None in the place of each array."""
        return {**values, **dict.fromkeys(self._arrays_in(values))}

    def peek(self, parameter: Tensor) -> dict[str, Any]:
        """A copy that nothing keeps."""
        self._take_edits(parameter)
        entry = dict(self._entries.get(parameter, {}))
        if parameter in self.kept and parameter not in self._whole:
            entry |= self._read(parameter, parameter.device)
        return entry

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
        if self._copies:
            self._take_edits(parameter)
        kept = self.kept.get(parameter)
        fits = kept is not None and kept.form == self._form_of(parameter)
        if parameter not in self._whole and (kept is None or fits):
            return kept.native if kept else None
        loaded = self._load(parameter, self._gather(parameter))
        if kept is None or not fits:
            return loaded
        unchanged = (loaded or _C.OptimizerState(0, [None] * 4)).equals(kept.native)
        return kept.native if unchanged else loaded

    def after_step(self, parameters: list[Tensor], natives: list[_C.OptimizerState]) -> None:
        for parameter in list(self._copies):
            self._take_edits(parameter)
        self._copies.clear()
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

    def _arrays_in(self, entry: Mapping[str, Any]) -> dict[str, Tensor]:
        names = self._keys.of_arrays(master=True)
        return {name: t for name, t in entry.items() if name in names and isinstance(t, Tensor)}

    def _return_to_host(self, parameter: Tensor) -> None:
        """Makes a lent entry a loaded one, unless the script holds it or any of its memory."""
        if not isinstance(self._entries.get(parameter), Entry) or parameter not in self._lent:
            return
        entry = self._entries[parameter]
        arrays = self._arrays_in(entry)
        if any(not _is_dense(t) or _torch.users_of_storage(t) > 1 for t in arrays.values()):
            return
        self._entries[parameter] = Entry(entry | self._tensors_in(arrays, "cpu"))
        whole, held = weakref.ref(entry), weakref.WeakValueDictionary(arrays)
        del entry, arrays
        if (alive := whole()) is not None:
            self._entries[parameter] = alive
        elif held:
            copies = self._entries[parameter]
            copies.update(self._tensors_in(self._arrays_in(copies), parameter.device) | dict(held))
        else:
            self._lent.discard(parameter)

    def _form_of(self, parameter: Tensor) -> tuple[Any, ...]:
        return parameter.dtype, parameter.shape, parameter.stride(), self.master_weights

    def _describe(self, parameter: Tensor, native: Any) -> Kept:
        master = self.master_weights and parameter.dtype in (torch.float16, torch.bfloat16)
        dtype = torch.float32 if master else parameter.dtype
        template = torch.empty_like(parameter.detach(), dtype=dtype, device="meta")
        return Kept(native, self._form_of(parameter), template, self._keys.of_arrays(master))

    def _gather(self, key: Any) -> Any:
        self._take_edits(key)
        if key not in self._whole:
            found = self._read(key, key.device) if key in self.kept else {}
            self._entries.setdefault(key, Entry()).update(found)
            self._whole.add(key)
        return self._entries[key]

    def _copy(self, key: Any) -> Any:
        if not isinstance(key, Tensor):
            return self._entries[key]
        self._take_edits(key)
        entry = self._entries[key]
        cut = key in self.kept and key not in self._whole
        tensors = self._read(key, "cpu") if cut else self._tensors_in(entry, "cpu")
        self._copies[key] = {name: (t, _torch.version_of(t)) for name, t in tensors.items()}
        return {**tensors, **entry, **tensors}

    def _take_edits(self, key: Any) -> None:
        """torch's state_dict() is no copy, so scripts load a checkpoint by writing into it."""
        copies = self._copies.get(key, {})
        edited = {name: t for name, (t, then) in copies.items() if _torch.version_of(t) != then}
        if edited:
            del self._copies[key]
            entry = self._gather(key)
            entry.update(self._tensors_in(edited, key.device if key in self._lent else "cpu"))
            self._copies[key] = {name: (t, _torch.version_of(t)) for name, (t, _) in copies.items()}

    def _tensors_in(self, entry: Mapping[str, Any], device: torch.device | str) -> dict[str, Any]:
        """Copies of those that the engine keeps. The count of steps stays on the host."""
        places = dict.fromkeys(self._keys.of_arrays(master=True), device)
        if self._keys.steps:
            places[self._keys.steps] = "cpu"
        with torch.inference_mode(False):
            return {
                name: values.detach().to(places[name], copy=True)
                for name, values in entry.items()
                if name in places and isinstance(values, Tensor)
            }

    def _read(self, parameter: Tensor, device: torch.device | str) -> dict[str, Any]:
        kept, found = self.kept[parameter], {}
        with torch.inference_mode(False):
            if self._keys.steps and (steps := kept.native.steps):
                dtype = torch.promote_types(torch.get_default_dtype(), torch.float32)
                found[self._keys.steps] = torch.tensor(steps, dtype=dtype, device="cpu")
            for key, array in kept.arrays.items():
                if kept.native.has(array):
                    kept.native.read(array, values := torch.empty_like(kept.template, device="cpu"))
                    found[key] = values.to(device)
        return found

    def _load(self, parameter: Tensor, entry: Mapping[str, Any]) -> _C.OptimizerState | None:
        wanted = self._describe(parameter, None)
        arrays: list[Tensor | None] = [None] * 4
        for key, array in wanted.arrays.items():
            if (values := entry.get(key)) is not None:
                arrays[array] = _like(wanted.template, values, key)
        steps = float(arrays[0] is not None)
        if (counter := self._keys.steps) is not None:
            needed = [name for name in (counter, *self._keys.arrays[:2]) if name]
            lacking = [name for name in needed if entry.get(name) is None]
            if 0 < len(lacking) < len(needed):
                raise _C.UsageError(
                    f"the optimizer's state for a parameter of shape {list(parameter.shape)} lacks "
                    f"{' and '.join(lacking)}. Was it saved by another kind of optimizer?"
                )
            steps = float(entry.get(counter, 0))
        return _C.OptimizerState(steps, arrays) if any(a is not None for a in arrays) else None

    def _let_go(self, parameter: Tensor) -> None:
        """Cuts the entry. If weak references then show that the script holds a part, it is lent."""
        own = {self._keys.steps, *self._keys.of_arrays(master=True)}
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
        for key, values in self._read(parameter, parameter.device).items():
            old = held.get(key)
            fits = old is not None and (old.shape, old.dtype) == (values.shape, values.dtype)
            if old is not None and fits:
                old.detach().copy_(values)
            self._entries[parameter][key] = old if fits else values
        self._whole.add(parameter)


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
