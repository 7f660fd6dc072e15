"""What a script calls to wrap its model, to meet the other ranks, and to show what it sees.

A script runs twice: on brigade, where its job writes down all that it shows, and then on an oracle,
whose job compares. After each mean the oracle goes on from brigade's bits. So rounding never adds
up, and every gradient is held to the precision of its own type.
"""

import collections
import contextlib
import fnmatch
import functools
import linecache
import sys
import threading

import torch
from generator.idioms import Address, dense, descend, framework
from generator.models import WIDTH, Norm, random_from
from generator.optimizers import Torchs
from generator.readings import agree, read
from support import cards
from support.search import Failure

_SCALABLE = torch.float32, torch.float64


class Job:
    """One rank's run of a script. An oracle's job is given what brigade's has `seen`."""

    optimizer = Torchs

    def __init__(self, script, rank, size, seen=None):
        self.script, self.rank, self.size = script, rank, size
        self.is_oracle, self.seen = seen is not None, {} if seen is None else dict(seen)
        self.kept, self.options, self.difference = [], {}, None
        self._optimizers = {}
        self._random, self._visits, self._muted = random_from(100 + rank), {}, False

    def run(self):
        self._thread = threading.get_ident()
        # TorchScript would otherwise change its graph as the runs go by.
        with torch.jit.optimized_execution(False):
            self.script(self, self.rank)
        self.kept.clear()
        for key, ours in self.seen.items() if self.is_oracle else ():
            self._fail(key, ours, "never seen")

    def wrap(self, net, subclass=False, **options):
        self.options = options
        return self._wrap(framework(self.wrapper) if subclass else self.wrapper, net, **options)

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
        yield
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
        for name, p in net.named_parameters():
            if (
                ours := self._show((place, "Weight" if name in own else "Mean", name), p)
            ) is not None:
                p.data.copy_(ours.tensor())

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
    return getattr(net, "_ddp_params_and_buffers_to_ignore", ())
