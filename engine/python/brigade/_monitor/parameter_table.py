"""The model's tensors by name: which the user wants, and which rank counts each piece."""

import dataclasses
import difflib
import fnmatch
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from brigade import _C, _torch
from brigade._C import MismatchError, UsageError
from brigade._monitor.optimizers import Optimizers
from brigade._monitor.peers import Peers
from brigade._monitor.records import WHOLE_MODEL, Array, Block
from brigade._monitor.wrappers import plain


@dataclasses.dataclass(eq=False)
class Held:
    """A parameter of this rank, until it is renamed, resized, converted or replaced."""

    name: str
    path: str  # in the user's module
    parameter: nn.Parameter
    shape: tuple[int, ...]  # of the whole parameter
    dtype: torch.dtype
    elements: int  # of this rank's shard
    has_shard: bool
    row: int = -1  # until the ranks have agreed on one
    counts: bool = False  # whether this rank counts the shard, for all ranks that have it
    split: bool = False  # whether other ranks have other shards of it
    everywhere: bool = False  # whether all ranks have this same shard


class ParameterTable:
    """A row for each parameter that any rank has. Making one is collective.

    It follows the model in two steps. `rescan` finds this rank's parameters, at any time. If that
    leaves any rank's parameter table `outdated`, all ranks `agree` on new rows.
    """

    def __init__(
        self,
        module: nn.Module,
        optimizers: Optimizers,
        peers: Peers,
        targets: Sequence[str] | None,
        unaveraged: Collection[str],
    ) -> None:
        """Each rank's copy of a parameter in `unaveraged` is a parameter of its own."""
        self.module = module
        self.optimizers = optimizers
        self.peers = peers
        self._targets = targets
        self._unaveraged = unaveraged
        self._fingerprint = b""
        self._agreed: dict[str, Held] = {}
        self.held: list[Held] = []
        self.outdated = False
        if any(map(nn.parameter.is_lazy, module.parameters())):
            raise UsageError("a lazy module has no parameters yet. Run one forward first.")
        self.rescan()
        self.agree()
        for target in self.unmatched:
            _refuse(target, [*(held.name for held in self.held), *layers_of(module)])

    def rescan(self) -> bool:
        """Whether `held` has changed. A lazy parameter counts from when it has values."""
        fingerprint = _C.fingerprint(self.module)
        if fingerprint == self._fingerprint:
            return False
        self._fingerprint = fingerprint
        named = [(n, p) for n, p in self.module.named_parameters() if not nn.parameter.is_lazy(p)]
        before = {held.path: held for held in self.held}
        self.held = [self._hold(path, p, before.get(path)) for path, p in named]
        shapes = {held.name: held.shape for held in self.held}
        self.outdated = shapes != {name: held.shape for name, held in self._agreed.items()}
        return self.held != list(before.values())

    def agree(self) -> None:
        """Collective. It makes new lists and arrays, since earlier records refer to the old."""
        name_of = {id(held.parameter): held.name for held in self.held}
        # A target may be any name of a tied parameter, or that of a module that contains it.
        known: dict[str, list[str]] = defaultdict(list)
        aliases = self.module.named_parameters(remove_duplicate=False)
        for path, parameter in [*aliases, *((held.path, held.parameter) for held in self.held)]:
            parts = plain(path).split(".")
            owners = [".".join(parts[:end]) for end in range(1, len(parts) + 1)]
            if (name := name_of.get(id(parameter))) is not None:
                for label in {name, *owners}:
                    known[label].append(name)
        labels = [*known, *layers_of(self.module)]
        matches = {target: _matching(target, labels) for target in self._targets or ()}
        chosen = {name for found in matches.values() for at in found for name in known.get(at, ())}
        by_rank: dict[int, dict[str, Any]] = self.peers.gather(
            {
                "shapes": {held.name: held.shape for held in self.held},
                "chosen": chosen,
                "unmatched": {target for target, found in matches.items() if not found},
                "modules": any(map(can_be_hooked, self.modules().values())),
            }
        )
        shapes = _union_of_shapes({rank: theirs["shapes"] for rank, theirs in by_rank.items()})
        if WHOLE_MODEL in shapes:
            raise UsageError(f'the name "{WHOLE_MODEL}" is taken. Rename that parameter.')
        chosen = set().union(*(theirs["chosen"] for theirs in by_rank.values()))
        self.names = list(shapes)
        self.shapes = list(shapes.values())
        self.wanted: Array = np.array([not matches or name in chosen for name in shapes], bool)
        self.unmatched = [
            t for t in matches if all(t in each["unmatched"] for each in by_rank.values())
        ]
        self.any_modules = any(theirs["modules"] for theirs in by_rank.values())
        rows = {name: row for row, name in enumerate(self.names)}
        for held in self.held:
            held.row = rows[held.name]
        self.outdated = False
        self.assign()

    def modules(self) -> dict[str, nn.Module]:
        """This rank's modules whose activations are wanted, as the model is now."""
        layers = layers_of(self.module)
        if self._targets is None:
            return {
                name: layer
                for name, layer in layers.items()
                if not _torch.children(layer)
                or any(p is not None for p in _torch.own_parameters(layer).values())
            }
        owners = {
            label: name
            for name, layer in layers.items()
            for label in [name, *(f"{name}.{key}" for key, _ in layer.named_parameters("", False))]
        }
        labels = list(owners)
        matched = {owners[label] for target in self._targets for label in _matching(target, labels)}
        return {name: layer for name, layer in layers.items() if name in matched}

    def block(
        self,
        step: int,
        kind: str,
        rank: int | None,
        table: Array,
        types: Array,
        all_rows: bool = True,
    ) -> Block:
        """Figures in this table's rows. Without `all_rows`, only the wanted rows were measured."""
        whole = all_rows or bool(self.wanted.all())
        return Block(step, kind, rank, self.names, self.shapes, table, types, self.wanted, whole)

    def gradient(self, held: Held) -> torch.Tensor | None:
        """All ranks must ask for the same ones, because an adapter may communicate to get one."""
        return self.optimizers.of(held.parameter).gradient(held.parameter)

    def trainable(self) -> Array:
        """A flag for each row. For another rank's parameter it dates from the last `assign`."""
        trainable = self._trainable.copy()
        for held in self.held:
            trainable[held.row] = held.parameter.requires_grad
        return trainable

    def _hold(self, path: str, parameter: nn.Parameter, before: Held | None) -> Held:
        # While FSDP2 has gathered a parameter, the module has a whole copy in its place.
        mesh = getattr(before and before.parameter, "device_mesh", None)
        if before and mesh is not None and getattr(parameter, "device_mesh", None) != mesh:
            return before
        name = f"rank{self.peers.rank}." * (path in self._unaveraged)
        adapter = self.optimizers.of(parameter)
        name += adapter.name(plain(path), parameter)
        shard = adapter.shard(parameter)
        form = (tuple(shard.shape), parameter.dtype)
        if before and before.parameter is parameter and (before.shape, before.dtype) == form:
            return before
        if (agreed := self._agreed.get(name)) is not None and agreed.shape == form[0]:
            return dataclasses.replace(agreed, path=path, parameter=parameter, dtype=form[1])
        elements = shard.stop - shard.start
        return Held(name, path, parameter, *form, elements, elements > 0 or 0 in shard.shape)

    def assign(self) -> None:
        """Gives each shard to one of the ranks that have it, so that they share the work."""
        shards = [self.optimizers.of(held.parameter).shard(held.parameter) for held in self.held]
        pieces = [(h.row, s.part, s.start, s.stop) for h, s in zip(self.held, shards, strict=True)]
        mine = {
            piece: (shard.has_state, held.parameter.requires_grad)
            for piece, shard, held in zip(pieces, shards, self.held, strict=True)
            if shard.stop > shard.start or 0 in shard.shape
        }
        holders: dict[Any, dict[int, bool]] = defaultdict(dict)
        self._trainable: Array = np.zeros(len(self.names), bool)
        for rank, theirs in self.peers.gather(mine).items():
            for piece, (has_state, trainable) in theirs.items():
                holders[piece][rank] = has_state
                self._trainable[piece[0]] |= trainable

        counters = {}
        pieces_in_row: dict[int, int] = defaultdict(int)
        load: dict[int, int] = defaultdict(int)
        for piece, ranks in holders.items():
            row, _, start, stop = piece
            counter = counters[piece] = min((not ranks[r], load[r], r) for r in ranks)[2]
            load[counter] += (stop - start) * bool(self.wanted[row])
            pieces_in_row[row] += 1
        for held, piece in zip(self.held, pieces, strict=True):
            held.has_shard, held.elements = piece in mine, piece[3] - piece[2]
            held.counts = counters.get(piece) == self.peers.rank
            held.split = pieces_in_row[held.row] > 1
            held.everywhere = len(holders.get(piece, ())) == len(self.peers.ranks)
        self._agreed = {held.name: held for held in self.held}

    def counted(self, held: Held) -> bool:
        """Whether this rank measures the shard."""
        return held.counts or (held.has_shard and self.peers.apart)


def layers_of(module: nn.Module) -> dict[str, nn.Module]:
    layers = {name: layer for path, layer in module.named_modules() if (name := plain(path))}
    return layers or {"(model)": module}


def can_be_hooked(layer: nn.Module) -> bool:
    return not isinstance(layer, torch.jit.ScriptModule)


def _matching(target: str, labels: list[str]) -> list[str]:
    """A target may also begin as the names of a wrapped model do."""
    for glob in (target, target.removeprefix("module.")):
        if found := [name for name in labels if name == glob or fnmatch.fnmatchcase(name, glob)]:
            return found
    return []


def _union_of_shapes(shapes: dict[int, dict[str, tuple[int, ...]]]) -> dict[str, tuple[int, ...]]:
    first: dict[str, tuple[int, tuple[int, ...]]] = {}
    for rank, theirs in shapes.items():
        for name, shape in theirs.items():
            other, expected = first.setdefault(name, (rank, tuple(shape)))
            if tuple(shape) != expected:
                raise MismatchError(
                    f"{name} has the shape {list(expected)} on rank {other}, but {list(shape)} on "
                    f"rank {rank}. If they train different models, give each its own process_group."
                )
    return {name: shape for name, (_, shape) in first.items()}


def _refuse(target: str, names: list[str]) -> None:
    close = difflib.get_close_matches(target, names, 3)
    hint = f"Did you mean {' or '.join(close)}?" if close else f"Names: {', '.join(names[:5])}, ..."
    raise UsageError(f'the target "{target}" matches no parameter and no module. {hint}')
