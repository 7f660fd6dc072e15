"""torch's optimizers, with the update and the state split among the ranks of a host.

Each takes the arguments of torch's class, and two more:

    max_grad_norm: Update as if `clip_grad_norm_` had been called on the optimizer's parameters.
        `.grad` is not rewritten. After a step, `grad_norm` is the norm before clipping.
    master_weights: Update 16-bit parameters in an fp32 copy, with fp32 state.
"""

from brigade._optim.algorithms import SGD, Adam, AdamW, Muon

__all__ = ["SGD", "Adam", "AdamW", "Muon"]
