"""What a script calls to wrap its model, to meet the other ranks, and to show what it sees.

A script runs twice: on brigade, where its job writes down all that it shows, and then on an oracle,
whose job compares. After each mean the oracle goes on from brigade's bits. So rounding never adds
up, and every gradient is held to the precision of its own type.
"""

import collections
import contextlib
import copy
import fnmatch
import functools
import linecache
import sys
import threading
import weakref

import torch
from generator.checkpoints import leaves
from generator.idioms import Address, dense, descend, framework
from generator.models import WIDTH, Norm, random_from
from generator.optimizers import Torchs
from generator.readings import agree, read
from support import cards
from support.search import Failure

_SCALABLE = torch.float32, torch.float64


class Refused(Exception):
    """Ends a script whose ranks have rightly been refused a step."""


class Job:
    """One rank's run of a script. An oracle's job is given what brigade's has `seen`.

    `command` has the options of `brigade run`. Some methods here do what an oracle does, which is
    to take no risk, and `OnBrigade` has their real form.
    """

    optimizer, optim = Torchs, torch.optim

    def __init__(self, script, rank, size, seen=None, command=None):
        self.script, self.rank, self.size = script, rank, size
        self.is_oracle, self.seen = seen is not None, {} if seen is None else dict(seen)
        self.kept, self.options, self.difference = [], dict(command or {}), None
        self.stack = contextlib.ExitStack()  # which ends with the script
        self.patches = self.stack.enter_context(contextlib.ExitStack())
        self._optimizers, self._made = {}, {}
        self._random, self._visits, self._muted = random_from(100 + rank), {}, False

    def run(self):
        self._thread = threading.get_ident()
        # TorchScript would otherwise change its graph as the runs go by.
        with torch.jit.optimized_execution(False):
            with contextlib.suppress(Refused):
                self.script(self, self.rank)
            self.stack.close()
        self.kept.clear()
        self._optimizers.clear()
        vars(self).pop("scaler", None)
        for key, ours in self.seen.items() if self.is_oracle else ():
            self._fail(key, ours, "never seen")

    def wrap(self, net, subclass=False, **options):
        self.options = options | self.options
        model = self._wrap(framework(self.wrapper) if subclass else self.wrapper, net, **options)
        self._made = {"the wrapper": weakref.ref(model), "the model": weakref.ref(net)}
        self._made |= {name: weakref.ref(p) for name, p in net.named_parameters()}
        return model

    def left(self):
        """What is still in memory, of all that the script has wrapped."""
        return [name for name, made in self._made.items() if made() is not None]

    def __deepcopy__(self, _):
        return self

    def copy(self, model):
        return copy.deepcopy(model.module)

    def snapshot(self, state):
        """What brigade.optim's `state_dict()` gives, or its `load_state_dict` takes."""
        return copy.deepcopy(state)

    def monitor(self, model, optimizer, **options):
        """No result may depend on a monitor, so an oracle has none."""

    def disturbed(self, disturbance):
        return contextlib.nullcontext()

    def fork(self, look):
        """As the script ends, shows what `look` gives in a child that is forked now."""
        place, found = self.place("fork"), self._fork(lambda: _read_all(look()))
        self.stack.callback(lambda: self._show_all(place, "InChild", found()))

    def _fork(self, look):
        found = look()
        return lambda: found

    @contextlib.contextmanager
    def spoiling(self):
        """Around a step with a gradient that is not finite."""
        with self.muted():
            yield

    def stopped(self, optimizer, on_nonfinite):
        """A step that the monitor must stop."""
        if on_nonfinite == "skip":
            optimizer.zero_grad()
            optimizer.step()

    def data(self, grad=False):
        return self._random(4, WIDTH).requires_grad_(grad)

    def pause(self, rank):
        """Holds that rank up. No result may depend on it, so an oracle need not."""

    @contextlib.contextmanager
    def failing(self, guilty):
        """Around a backward that raises on the `guilty` ranks. What it leaves is unspecified."""
        self._muted, raised = True, None
        expected = (ZeroDivisionError, *filter(None, [self.aborted]))
        try:
            yield
        except expected as error:
            raised = type(error)
        self._muted = False
        if raised is not (right := ZeroDivisionError if self.rank in guilty else self.aborted):
            raise Failure.of_kind("WrongError", f"backward raised {raised}, and not {right}")

    @contextlib.contextmanager
    def muted(self):
        """Around a backward whose gradients are not finite."""
        self._muted = True
        try:
            yield
        finally:
            self._muted = False

    @functools.cached_property
    def scaler(self):
        return torch.amp.GradScaler(cards.first.type, init_scale=0.25, growth_interval=2)

    def scaled_descent(self, net):
        """Of the parameters that a scaler can take. Shows the scale."""
        taken = [p for p in dense(net) if p.dtype == p.grad.dtype and p.dtype in _SCALABLE]
        if taken:
            self.scaler.step(torch.optim.SGD(taken, lr=0.25, foreach=False))
            self.scaler.update()
        self.note(torch.tensor(self.scaler.get_scale()))

    def keep(self, view):
        """`see` shows this tensor or `Address` from now on."""
        if not self._muted:
            self.kept.append(view)

    def views(self):
        return [view.tensor() if isinstance(view, Address) else view for view in self.kept]

    def drop_pointers(self):
        self.kept = [view for view in self.kept if not isinstance(view, Address)]

    def averaged(self, net):
        """Says that the last backward was one that averages, and shows the gradients."""
        place = self.place("averaged")
        for name, p in net.named_parameters():
            wire = self._wire(net, p) if self.is_oracle else None
            kind = "Gradient" if name in ignored(net) else "Mean"
            ours = self._show((place, kind, name), p.grad, wire)
            if ours is not None and p.grad.is_sparse:
                p.grad = ours.tensor().to(p.device)
            elif ours is not None:
                p.grad.data.copy_(ours.tensor())

    def optimize(self, net, name):
        """A step of the optimizer of that name, if the ranks are alike. Shows the weights."""
        place, own = self.place("optimize"), ignored(net)
        key = place, "Alike", 0
        if not self.is_oracle:
            shared = [p for name, p in net.named_parameters() if name not in own]
            self.seen[key] = self.are_alike([(read(p), read(p.grad)) for p in shared])
        if not (self.seen.pop(key) if self.is_oracle else self.seen[key]):
            return descend(net)
        optimizer = self._optimizers.setdefault(name, self.optimizer(name))
        optimizer.step(
            net,
            lambda norm: self._show((place, "Mean", "the norm"), norm, torch.float32),
            {p for name, p in net.named_parameters() if name in own},
            self.all_reduce,
        )
        self._show_weights(place, net)

    def resume(self):
        """Each optimizer of `optimize`."""
        for optimizer in self._optimizers.values():
            optimizer.resume()

    def update(self, net, step, alike=True, refusable=False):
        """Calls `step`, and shows the weights. A refusal must change none, and ends the script."""
        place = self.place("update")
        key = place, "Refusal", 0
        if not self.is_oracle:
            self.seen[key] = True
            with contextlib.suppress(*[self.refusal] * refusable):
                step()
                self.seen[key] = False
        elif not self.seen.get(key):
            step()
        self._show_weights(place, net, alike)
        if self.seen.pop(key, False) if self.is_oracle else self.seen[key]:
            raise Refused

    def _show_weights(self, place, net, alike=True):
        for name, p in net.named_parameters():
            kind = "SharedWeight" if alike and name not in ignored(net) else "Weight"
            if (ours := self._show((place, kind, name), p)) is not None:
                p.data.copy_(ours.tensor())

    def show(self, held, kind):
        """All that is in nested dicts and lists."""
        self._show_all(self.place(kind), kind, _read_all(held))

    def _show_all(self, place, kind, readings):
        for path, reading in readings.items():
            self._show((place, kind, path), reading)

    def see(self, net, buffers_on=None):
        """Shows everything, but buffers only on those ranks, if they are given."""
        place = self.place("see")
        for name, p in net.named_parameters():
            self._show((place, "Weight", name), p)
            self._show((place, "Gradient", name), p.grad)
        for name, buffer in net.named_buffers():
            if buffers_on is None or self.rank in buffers_on:
                self._show((place, "Buffer", name), buffer)
        for index, view in enumerate(self.views()):
            self._show((place, "View", index), view)

    def peek(self, module):
        """Shows the dense gradients, from inside backward."""
        cards.settle()
        gradients = [p.grad for p in dense(module)]
        # Autograd has a thread for each card, so with two it is chance which have arrived.
        if not cards.paired:
            self.note(*gradients, kind="GradientInHook")

    def note(self, *tensors, kind="Result"):
        place = self.place(kind)
        for index, tensor in enumerate(tensors):
            self._show((place, kind, index), tensor)

    def place(self, purpose):
        """The line that the script is on, and how often it has come here for that purpose."""
        frame = sys._current_frames()[self._thread]  # a GPU's hooks run on another
        while frame.f_code is not self.script.__code__:
            frame = frame.f_back
        visits = self._visits.setdefault(purpose, collections.Counter())
        visits[frame.f_lineno] += 1
        return frame.f_lineno, visits[frame.f_lineno]

    def _show(self, key, tensor, wire=None):
        """On an oracle it returns brigade's reading, if that differs only by rounding."""
        if self._muted:
            return None
        if not self.is_oracle:
            self.seen[key] = read(tensor)
        elif (ours := self.seen.pop(key, "never seen")) != (right := read(tensor)):
            if agree(ours, right, wire):
                return ours
            self._fail(key, ours, right)
        return None

    def _fail(self, key, ours, right):
        (line, visit), kind, name = key
        code = self.script.__code__
        self.difference = self.difference or (
            f"Wrong{kind}",
            f"{name} on rank {self.rank}, at visit {visit} to line "
            f"{line - code.co_firstlineno} of the script's body: "
            f"{linecache.getline(code.co_filename, line).strip()}\n"
            f"brigade: {ours}\n{self.name}: {right}",
        )

    def _wire(self, net, parameter):
        """The 16-bit type that the options let this parameter's gradient travel in."""
        if self.options.get("hook") == "fp16":
            return torch.float16
        if (wire := self.options.get("wire_dtype")) is None:
            return None
        names = [n for n, p in net.named_parameters(remove_duplicate=False) if p is parameter]
        layer = getattr(net.layers, names[0].split(".")[1])

        def is_picked_by(selector):
            if isinstance(selector, str):
                return bool(fnmatch.filter(names, selector))
            return isinstance(layer, selector)

        if is_picked_by(self.options.get("wire_deny", ())):
            return None
        if "wire_allow" in self.options:
            return wire if is_picked_by(self.options["wire_allow"]) else None
        return None if is_picked_by(Norm) else wire


def ignored(net):
    """The names of the parameters that stay each rank's own."""
    return [*getattr(net, "_ddp_params_and_buffers_to_ignore", ()), *getattr(net, "experts", ())]


def _read_all(held):
    """An empty entry counts for nothing, since a mere look at `optimizer.state[p]` makes one."""
    values = {path: read(box[key]) for path, box, key in leaves(held)}
    return {path: value for path, value in values.items() if value not in ({}, [])}
