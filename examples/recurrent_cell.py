"""A hand-written LSTM, with or without layer normalisation. The whole loop over time becomes one call."""

import torch
from torch import nn

import smallops


class LSTM(nn.Module):
    def __init__(self, inputs=37, hidden=64, normalised=True):
        super().__init__()
        self.from_input, self.from_hidden = nn.Linear(inputs, 4 * hidden), nn.Linear(hidden, 4 * hidden, bias=False)
        norm = nn.LayerNorm if normalised else nn.Identity
        self.input_norm, self.hidden_norm, self.cell_norm = norm(4 * hidden), norm(4 * hidden), norm(hidden)

    def forward(self, sequence, h, c):
        outputs = []
        for x in sequence.unbind():
            gates = self.input_norm(self.from_input(x)) + self.hidden_norm(self.from_hidden(h))
            admit, forget, candidate, emit = gates.chunk(4, 1)
            c = forget.sigmoid() * c + admit.sigmoid() * candidate.tanh()
            h = emit.sigmoid() * self.cell_norm(c).tanh()
            outputs.append(h)
        return torch.stack(outputs), h, c


def inputs(batch=1, hidden=64, steps=60):
    return torch.randn(steps, batch, 37), torch.zeros(batch, hidden), torch.zeros(batch, hidden)


if __name__ == "__main__":
    lstm, args = LSTM(), inputs()
    fused = smallops.fuse(lstm)
    with torch.no_grad():
        torch.testing.assert_close(fused(*args), lstm(*args), atol=1e-3, rtol=0)
        print(smallops.explain(fused, *args).reason)
