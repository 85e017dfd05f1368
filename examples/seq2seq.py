"""Greedy decoding with attention: one fused call for each token, and the test for the end outside it."""

import torch
from torch import nn

import smallops

WORDS, START, END = 1000, 0, 1


class Decoder(nn.Module):
    def __init__(self, hidden=64):
        super().__init__()
        self.embedding, self.cell = nn.Embedding(WORDS, hidden), nn.GRUCell(hidden, hidden)
        self.projection = nn.Linear(2 * hidden, WORDS)

    def forward(self, token, state, encoded):
        state = self.cell(self.embedding(token), state)
        context = (state @ encoded.T).softmax(1) @ encoded
        return self.projection(torch.cat([state, context], 1)).argmax(1), state


def decode(step, encoded, limit=20):
    token, state, tokens = torch.tensor([START]), encoded[-1:].clone(), []
    while len(tokens) < limit and END not in tokens[-1:]:
        token, state = step(token, state, encoded)
        tokens.append(token.item())
    return tokens


if __name__ == "__main__":
    torch.manual_seed(0)
    decoder, encoded = Decoder(), torch.randn(20, 64)
    with torch.no_grad():
        tokens = decode(smallops.fuse(decoder), encoded)
        assert tokens == decode(decoder, encoded)
    print(tokens)
