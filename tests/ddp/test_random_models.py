"""Random graphs, types, cuts and ways of clearing, against one process in float64."""

import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import ranks
from support.oracle import check_rule_one, data
from torch import nn
from torch.utils.checkpoint import checkpoint

LAYERS = 5
TYPES = [torch.float64, torch.float32, torch.bfloat16, torch.float16]

# A node applies a layer to the sum of two earlier values, perhaps under a checkpoint.
node = st.tuples(st.integers(0, LAYERS - 1), st.integers(0, 9), st.integers(0, 9), st.booleans())
graph = st.lists(node, min_size=1, max_size=6)
# What a rank does in a step: how it clears, and its micro-batches, of which the last synchronises.
turn = st.tuples(st.sampled_from(["none", "zero", "keep"]), st.lists(graph, min_size=1, max_size=2))
cut = st.one_of(
    st.fixed_dictionaries({"bucket_tensors": st.integers(1, 6)}),
    st.fixed_dictionaries({"bucket_cap_mb": st.floats(1e-5, 2e-3)}),
    st.fixed_dictionaries({"bucket_splits": st.sets(st.integers(0, 2 * LAYERS - 1)).map(sorted)}),
)


@st.composite
def jobs(draw):
    size = draw(st.integers(2, 4))
    types = draw(st.lists(st.sampled_from(TYPES), min_size=LAYERS, max_size=LAYERS))
    steps = draw(st.lists(st.lists(turn, min_size=size, max_size=size), min_size=2, max_size=4))
    return size, types, draw(cut), steps


class Graph(nn.Module):
    def __init__(self, types):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(nn.Linear(6, 6, dtype=dtype) for dtype in types)

    def forward(self, x, nodes):
        values = [x.requires_grad_()]
        for index, left, right, checkpointed in nodes:
            layer = self.layers[index]
            x = (values[left % len(values)] + values[right % len(values)]).to(layer.weight.dtype)
            x = checkpoint(layer, x, use_reentrant=True) if checkpointed else layer(x)
            values.append(x.double().tanh())
        return sum(value.mean() for value in values[1:])


def check(types, options, steps):
    def script(wrap, rank):
        model = wrap(Graph(types), **options)
        for number, step in enumerate(steps):
            clearing, graphs = step[rank]
            if clearing != "keep":
                model.zero_grad(set_to_none=clearing == "none")
            with model.no_sync():
                for nodes in graphs[:-1]:
                    model(data(rank, number, 1), nodes).backward()
            model(data(rank, number), graphs[-1]).backward()
            yield model.module

    # A late part is rounded apart from the rest, so the error follows the parts' size, about 1.
    check_rule_one(script, units=4)


@settings(max_examples=40, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(jobs(), st.sampled_from(["shm", "gloo"]))
def test_random_jobs_match_one_process(job, transport):
    size, *arguments = job
    ranks.run(check, size, *arguments, backend="gloo", env={"BRIGADE_TRANSPORT": transport})
