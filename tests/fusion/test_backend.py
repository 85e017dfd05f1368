"""`torch.compile(backend="smallops")`."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from tests.fusion.support import CLOSE, replayed


class Broken(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(3, 4), nn.Linear(4, 2)

    def forward(self, x):
        hidden = self.first(x).tanh()
        print(end="x")
        return self.second(hidden.view(len(x), 4))


@pytest.fixture(autouse=True)
def _fresh_compiler():
    yield
    torch.compiler.reset()


@pytest.mark.parametrize("sizes", [[2] * 5, [2, 3, 4] * 12])
def test_each_piece_between_graph_breaks_is_fused(sizes, capsys):
    model = Broken()
    reference, compiled = copy.deepcopy(model), torch.compile(model, backend="smallops")
    for size in sizes:
        compiled(torch.randn(size, 3))
    with replayed():
        (result := compiled(x := torch.randn(size, 3))).sum().backward()
    assert capsys.readouterr().out == "x" * (len(sizes) + 1)
    (expected := reference(x)).sum().backward()
    assert_close((result, model.first.weight.grad), (expected, reference.first.weight.grad), **CLOSE)
