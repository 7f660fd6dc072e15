"""Optimizers that a script keeps from step to step: brigade's, and torch's as their oracle."""

import torch
from generator.checkpoints import saved

import brigade

# The class and its arguments. A large eps keeps rounding from deciding the sign of an update.
OPTIMIZERS = {
    "sgd": ("SGD", {"lr": 0.25, "momentum": 0.5, "dampening": 0.25}),
    "clipped sgd": ("SGD", {"lr": 0.25, "momentum": 0.5, "nesterov": True, "max_grad_norm": 0.5}),
    "adamw": ("AdamW", {"lr": 0.1, "eps": 0.1, "max_grad_norm": 0.5}),
    "adam": ("Adam", {"lr": 0.1, "eps": 0.1, "amsgrad": True, "master_weights": True}),
    "muon": ("Muon", {"lr": 0.1}),
}


class Kept:
    """New parameters become further groups. It starts afresh if one of its own has changed."""

    def __init__(self, name):
        self.kind, self.options = OPTIMIZERS[name]
        self.forms, self.optimizer = {}, None

    def follow(self, net):
        """Returns the parameters."""
        forms = {
            p: (p.shape, p.dtype)
            for p in net.parameters()
            if self.kind != "Muon" or (p.dim() == 2 and p.dtype == p.grad_dtype == torch.float64)
        }
        if any(forms.get(p) != form for p, form in self.forms.items()):
            self.forms, self.optimizer = {}, None
        if new := [self.stand_in(p) for p in forms if p not in self.forms]:
            if self.optimizer is None:
                self.optimizer = self.make(new)
            else:
                self.optimizer.add_param_group({"params": new})
        self.forms = forms
        return list(forms)

    def resume(self):
        """Goes on from a checkpoint, which must change nothing."""


class Ours(Kept):
    def stand_in(self, p):
        return p

    def make(self, parameters):
        return getattr(brigade.optim, self.kind)(parameters, **self.options)

    def resume(self):
        """In an optimizer that is not given brigade's own settings again."""
        if (old := self.optimizer) is not None:
            groups = [{"params": group["params"]} for group in old.param_groups]
            torchs = self.options.keys() - {"max_grad_norm", "master_weights"}
            self.optimizer = type(old)(groups, **{name: self.options[name] for name in torchs})
            self.optimizer.load_state_dict(saved(old.state_dict()))

    def step(self, net, show_norm, *_):
        if self.follow(net):
            self.optimizer.step()
            if self.optimizer.grad_norm is not None:
                show_norm(self.optimizer.grad_norm.double())


class Torchs(Kept):
    """It updates copies that are in fp32 at least, and rounds them as the kernel does."""

    def __init__(self, name):
        super().__init__(name)
        self.options = dict(self.options)
        self.clip = self.options.pop("max_grad_norm", None)
        self.master = self.options.pop("master_weights", False)
        self.copies = {}

    def stand_in(self, p):
        self.copies[p] = p.detach().to(torch.promote_types(p.dtype, torch.float32), copy=True)
        return self.copies[p]

    def make(self, parameters):
        return getattr(torch.optim, self.kind)(parameters, **self.options)

    @torch.no_grad()
    def step(self, net, show_norm, own, all_reduce):
        """`own` has the parameters that are not averaged. Once shown, brigade's norm is used."""
        parameters = self.follow(net)
        gradients = {p: p.grad.to_dense() for p in parameters if p.grad is not None}
        factor = 1
        if self.clip is not None:
            squares = torch.zeros(2, dtype=torch.float64)
            for p, gradient in gradients.items():
                squares[int(p in own)] += gradient.to(torch.complex128).abs().square().sum().item()
            all_reduce(squares[1:])
            ours = show_norm(norm := squares.sum().sqrt())
            factor = min(1, self.clip / ((ours.tensor() if ours else norm).item() + 1e-6))
        for p in parameters:
            copy = self.copies[p]
            copy.copy_(copy.where(copy.to(p.dtype) == p, p) if self.master else p)
            copy.grad = gradients[p].to(copy.dtype) * factor if p in gradients else None
        if parameters:
            self.optimizer.step()
        for p in gradients:
            p.copy_(self.copies[p])
            for key, moment in self.optimizer.state[self.copies[p]].items():
                if key != "step" and not self.master:
                    moment.copy_(moment.to(p.dtype))
