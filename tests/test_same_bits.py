"""No route depends on an address, a hash order, what the process did before, or when the collector runs."""

import collections
import gc
import random

import pytest
import torch

import smallops
from smallops.autograd import fused_nodes
from tests.fusion.support import recorded
from tests.support import run_python

pytestmark = [pytest.mark.native, pytest.mark.filterwarnings("ignore:smallops")]

TRAINING = """
    import gc, hashlib, os, random
    noise = random.Random(os.environ["PYTHONHASHSEED"])
    junk = [type("Junk", (), {"bytes": bytearray(noise.randrange(2000))}) for _ in range(noise.randrange(2000))][::2]
    import torch, smallops
    gc.set_threshold(int(os.environ["THRESHOLD"]))

    class Cell(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = torch.nn.Linear(4, 4)

        def forward(self, x, state):
            return (self.linear(x).tanh().mean(0) * state[0] + state[1]).sigmoid()

    smallops.accelerate()
    torch.manual_seed(0)
    net, sizes = Cell(), random.Random(0)
    optimizer = torch.optim.Adam(net.parameters())
    with smallops.profile() as profile:
        for _ in range(700):
            state = tuple(torch.randn(2, sizes.randrange(2, 4), 4))
            optimizer.zero_grad()
            net(torch.randn(sizes.randrange(2, 5), 4), state).mean().backward()
            optimizer.step()
    assert any(call[:2] == ("Cell.forward", "numba") and "one plan" in call[2] for call in profile.calls)
    print(sorted(profile.calls.items()), hashlib.sha256(net.linear.weight.detach().numpy().tobytes()).hexdigest())
"""


def test_processes_that_differ_in_all_but_the_seed():
    first = run_python(TRAINING, PYTHONHASHSEED="1", THRESHOLD="100")
    assert run_python(TRAINING, PYTHONHASHSEED="2", THRESHOLD="0").stdout == first.stdout


def routes(function, calls):
    """Return what became of each call."""
    found = []
    for args in calls:
        with smallops.profile() as profile:
            function(*args)
        found.append(list(profile.calls))
    return found


def test_neither_the_address_of_a_class_nor_earlier_functions_decide_when_a_size_is_recorded():
    def run(pair):
        sizes = random.Random(0)
        calls = [[pair(torch.ones(sizes.randrange(2, 12), 1), torch.ones(sizes.randrange(2, 12)))] for _ in range(1500)]
        return routes(smallops.fuse(lambda both: both[0] * both[1]), calls)

    first, second = map(run, [collections.namedtuple("Pair", "a b") for _ in range(2)])
    assert first == second
    assert {route for [(_, route, _)] in first} == {"numba", "torch"}


def replace_last(items, make, at_its_address):
    address, kept = id(items[-1]), [] if at_its_address else [items[-1]]
    items[-1] = None
    gc.collect()
    while len(kept) < 100_000 and (not kept or (id(kept[-1]) == address) != at_its_address):
        kept.append(make())
    if (id(kept[-1]) == address) != at_its_address:
        pytest.skip("the address was not used again")
    items[-1] = kept[-1]


@pytest.mark.parametrize(
    ("make", "read"),
    [(lambda: torch.ones(2), sum), (lambda: [random.random()], lambda items: items[0][0])],
    ids=["a tensor", "the holder of a number"],
)
def test_a_new_object_is_not_taken_for_a_dead_one_at_its_address(make, read):
    def run(at_its_address):
        items = [make()]
        function = smallops.fuse(lambda x: (read(items) * x).view(2))
        with pytest.raises(RuntimeError):  # so that no recording keeps the object
            function(torch.ones(2, 2))
        replace_last(items, make, at_its_address)
        found = []
        for _ in range(4):
            found += routes(function, [[torch.ones(2)]])
            holder = items[0] if type(items[0]) is list else items
            holder[0] = holder[0] + 1
        return found

    assert run(at_its_address=True) == (found := run(at_its_address=False))
    assert "one plan" in found[-1][0][2]


def test_garbage_is_not_charged_for_a_graph_too_large_for_the_survey(monkeypatch):
    function, charges = recorded(lambda x: x.exp().sin() * x, x := torch.ones(1, requires_grad=True)), []
    total = function(x)
    for _ in range(140_000):
        total = -total
    monkeypatch.setattr(fused_nodes.NodeCredit, "charge", lambda account: charges.append(account))
    gc.collect()
    gc.disable()
    try:
        cycle = [function(x)]
        cycle.append(cycle)
        del cycle
        total.backward()
    finally:
        gc.enable()
    assert len(charges) == 1
