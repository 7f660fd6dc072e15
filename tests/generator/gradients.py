"""Writes the ways to clear, keep, view and edit gradients, between backwards and in hooks."""

from generator.script import Stock

_CLEARS = [
    *["model.zero_grad()"] * 4,
    *["model.zero_grad(set_to_none=False)"] * 3,
    "for p in net.parameters(): p.grad = None",
    "for p in net.parameters(): del p.grad",
    "for p in dense(net): p.grad.data.zero_()",
    "for p in dense(net): p.grad = torch.zeros_like(p.grad)",
    "job.drop_pointers()\nfor p in dense(net): p.grad.data = torch.zeros_like(p.grad)",
]
_VIEWS = [
    "p.grad",
    "p.grad.detach()",
    "p.grad.data",
    "p.grad[None][..., :1]",
    "through_numpy(p.grad)",
    "through_storage(p.grad)",
    "Exported(p.grad)",
    "Exported(p.grad)",
    "Pointer(p)",
    "Pointer(p)",
]
_EDITS = [
    "for p in dense({}): p.grad.mul_(0.5)",
    "for p in dense({}): p.grad.data.add_(0.25)",
    "for p in dense({}): p.grad = p.grad * 0.5",
    "for p in dense({}): p.grad = p.grad.t().contiguous().t()",
    "for p in dense({}): through_numpy(p.grad).mul_(0.5)",
    "for p in {}.parameters(): p.grad = None",
    "nn.utils.clip_grad_norm_(dense({}), 0.25)",
    "share_one_tensor(dense({}))",
]
_THROUGH_VIEWS = "for view in job.views(): view is None or view.mul_(0.5)"


def clear(script):
    line = script.choose(_CLEARS)
    script.write(*line.split("\n"))
    script.equal_gradients |= "dense" not in line


def keep(script):
    ranks = script.some_ranks() if script.one_in(4) else script.ranks
    with script.on(ranks):
        script.write(f"for p in dense({script.part()}): job.keep({script.choose(_VIEWS)})")


def edit(script):
    """Stock's flag leaves a gradient alone that no rank has used, even if ranks differ on it."""
    if script.dare(5, Stock.WITHOUT_FLAG):
        script.write(_THROUGH_VIEWS)
        script.equal_gradients = False
    else:
        ranks = script.some_ranks() if script.dare(3, Stock.WITHOUT_FLAG) else script.ranks
        with script.on(ranks):
            script.write(script.choose(_EDITS).format(script.part()))
        script.equal_gradients &= ranks == script.ranks
    script.see()


def hook(script):
    """Hooks that stay on the parameters."""
    with script.block(f"for p in trainable({script.part()}):"):
        if script.one_in(5):
            script.write("p.register_hook(lambda g: None if g.is_sparse else job.keep(g.detach()))")
            return
        actions = ["job.note(p.grad, kind='GradientInHook')", "p.grad.mul_(0.5)"]
        action = script.choose([*actions * 3, *(f"job.keep({view})" for view in _VIEWS)])
        script.write(
            "def hook(p):",
            f"    if p.grad is not None and not p.grad.is_sparse: {action}",
            "p.register_post_accumulate_grad_hook(hook)",
        )
