"""The model's tensors by name: which the user wants, and which rank counts each piece."""

import dataclasses
import difflib
import fnmatch
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from torch import nn

from brigade._C import MismatchError, UsageError
from brigade._monitor.adapters.base import Adapter
from brigade._monitor.peers import Peers
from brigade._monitor.records import WHOLE_MODEL, Array
from brigade._monitor.wrappers import plain


@dataclasses.dataclass
class Held:
    """A parameter of this rank."""

    row: int
    path: str  # in the user's module
    parameter: nn.Parameter
    has_shard: bool = False
    counts: bool = False  # of the ranks that have this shard, whether this is the one to count it
    split: bool = False  # whether other ranks have other shards of it
    everywhere: bool = False  # whether all ranks have this same shard


class Roster:
    """A row for each parameter that any rank has. Making one is collective."""

    def __init__(
        self,
        module: nn.Module,
        adapter: Adapter,
        peers: Peers,
        targets: Sequence[str] | None,
        unaveraged: Collection[str],
    ) -> None:
        """Each rank's copy of a parameter in `unaveraged` is a parameter of its own."""
        self._adapter = adapter
        self._peers = peers
        parameters = dict(module.named_parameters())
        name_of = {
            p: f"rank{peers.rank}." * (path in unaveraged) + adapter.name(plain(path), p)
            for path, p in parameters.items()
        }

        # A target may be any name of a tied parameter, or that of a module that contains it.
        known: dict[str, list[str]] = defaultdict(list)
        for path, parameter in module.named_parameters(remove_duplicate=False):
            parts = plain(path).split(".")
            owners = [".".join(parts[:end]) for end in range(1, len(parts) + 1)]
            for label in {name_of[parameter], *owners}:
                known[label].append(name_of[parameter])
        layers = {plain(path): layer for path, layer in module.named_modules() if plain(path)}
        layers = layers or {"(model)": module}
        matches = {target: _matching(target, [*known, *layers]) for target in targets or ()}
        matched = {label for labels in matches.values() for label in labels}
        chosen = {name for label in matched for name in known.get(label, ())}

        self.modules = {
            name: layer
            for name, layer in layers.items()
            if _has_activations(layer, name, matched if targets is not None else None)
        }
        told: dict[int, dict[str, Any]] = peers.gather(
            {
                "shapes": {name: adapter.shard(p).shape for p, name in name_of.items()},
                "chosen": chosen,
                "unmatched": {target for target, labels in matches.items() if not labels},
                "modules": bool(self.modules),
            }
        )
        for target in targets or ():
            if all(target in theirs["unmatched"] for theirs in told.values()):
                _refuse(target, [*name_of.values(), *layers])

        shapes = _union_of_shapes({rank: theirs["shapes"] for rank, theirs in told.items()})
        if WHOLE_MODEL in shapes:
            raise UsageError(f'the name "{WHOLE_MODEL}" is taken. Rename that parameter.')
        chosen = set().union(*(theirs["chosen"] for theirs in told.values()))
        self.names = list(shapes)
        self.shapes = list(shapes.values())
        self.wanted: Array = np.array([targets is None or name in chosen for name in shapes], bool)
        self.any_modules = any(theirs["modules"] for theirs in told.values())
        rows = {name: row for row, name in enumerate(self.names)}
        self.held = [Held(rows[name_of[p]], path, p) for path, p in parameters.items()]
        self.assign()

    def assign(self) -> None:
        """Gives each shard to one of the ranks that have it, so that they share the work."""
        shards = [self._adapter.shard(held.parameter) for held in self.held]
        pieces = [(h.row, s.part, s.start, s.stop) for h, s in zip(self.held, shards, strict=True)]
        mine = {
            piece: (shard.has_state, held.parameter.requires_grad)
            for piece, shard, held in zip(pieces, shards, self.held, strict=True)
            if shard.stop > shard.start or 0 in shard.shape
        }
        holders: dict[Any, dict[int, bool]] = defaultdict(dict)
        self.trainable: Array = np.zeros(len(self.names), bool)
        for rank, theirs in self._peers.gather(mine).items():
            for piece, (has_state, trainable) in theirs.items():
                holders[piece][rank] = has_state
                self.trainable[piece[0]] |= trainable

        counters = {}
        pieces_in_row: dict[int, int] = defaultdict(int)
        load: dict[int, int] = defaultdict(int)
        for piece, ranks in holders.items():
            row, _, start, stop = piece
            counter = counters[piece] = min((not ranks[r], load[r], r) for r in ranks)[2]
            load[counter] += (stop - start) * bool(self.wanted[row])
            pieces_in_row[row] += 1
        for held, piece in zip(self.held, pieces, strict=True):
            held.has_shard = piece in mine
            held.counts = counters.get(piece) == self._peers.rank
            held.split = pieces_in_row[held.row] > 1
            held.everywhere = len(holders.get(piece, ())) == len(self._peers.ranks)

    def counted(self, held: Held) -> bool:
        return held.counts or (held.has_shard and self._peers.apart)


def _matching(target: str, labels: list[str]) -> list[str]:
    """A target may also begin as the names of a wrapped model do."""
    for glob in (target, target.removeprefix("module.")):
        if found := [name for name in labels if name == glob or fnmatch.fnmatchcase(name, glob)]:
            return found
    return []


def _has_activations(layer: nn.Module, name: str, matched: set[str] | None) -> bool:
    own = [f"{name}.{key}" for key, _ in layer.named_parameters(recurse=False)]
    if matched is not None:
        return name in matched or any(label in matched for label in own)
    return bool(own) or not layer._modules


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
