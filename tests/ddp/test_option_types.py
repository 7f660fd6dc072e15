"""The wrapper's own options, given values of a wrong type."""

import contextlib
import fractions
import inspect

import numpy as np
import pytest
import torch
from support import ranks
from torch import nn

import brigade

SIGNATURE = inspect.signature(brigade.DistributedDataParallel.__init__).parameters.values()
OPTIONS = ["bucket_cap_mb", *(p.name for p in SIGNATURE if p.kind is p.KEYWORD_ONLY)]


def wrap(option, value):
    others = {"wire_dtype": "bf16"} if option in ("wire_allow", "wire_deny") else {}
    return brigade.DistributedDataParallel(nn.Linear(2, 2), **{option: value}, **others)


@pytest.mark.parametrize("option", OPTIONS)
def test_a_value_of_a_wrong_type_is_an_error_that_names_the_option(option):
    def work():
        arrays = [torch.tensor(0.5), torch.ones(2), np.array(0.5), np.ones(2)]
        for value in [object(), [[]], [None], {(): 1}, b"\0", 1j, float("nan"), print, *arrays]:
            with pytest.raises(brigade.UsageError, match=option):
                wrap(option, value)
        # Each of these suits some option, or is past its range.
        for value in [[], {}, "", "\0", -(10**400), 10**400, fractions.Fraction(1, 3)]:
            with contextlib.suppress(brigade.UsageError):
                wrap(option, value)

    ranks.run(work, 1)
