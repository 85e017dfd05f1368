"""Recurrent networks, written by hand."""

import random

import torch
from torch import nn
from torch.nn import functional

from .parts import descend


class Cell(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.outer = nn.Linear(57, 128), nn.Linear(128, 18)
        self.recurrent = nn.Linear(128, 128)

    def forward(self, letter, hidden):
        hidden = torch.tanh(self.inner(letter) + self.recurrent(hidden))
        return functional.log_softmax(self.outer(hidden), 1), hidden


def rnn():
    """A hand-written cell over words of 3 to 12 letters, and SGD by hand."""
    cell, letters = Cell(), torch.eye(57)[:, None]
    while True:
        hidden, word = torch.zeros(1, 128), random.choices(range(57), k=random.randint(3, 12))
        for letter in word:
            guess, hidden = cell(letters[letter], hidden)
        cell.zero_grad()
        functional.nll_loss(guess, torch.tensor([word[-1] % 18])).backward()
        for weight in cell.parameters():
            weight.data.add_(weight.grad, alpha=-0.005)
        yield


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.cell, self.out = nn.Embedding(40, 32), nn.GRUCell(96, 64), nn.Linear(64, 40)
        self.query, self.key, self.score = nn.Linear(64, 64), nn.Linear(64, 64), nn.Linear(64, 1)

    def forward(self, token, hidden, memory):
        weights = self.score(torch.tanh(self.query(hidden) + self.key(memory))).softmax(0)
        hidden = self.cell(torch.cat([self.embedding(token), weights.T @ memory], 1), hidden)
        return self.out(hidden), hidden


def attention():
    """A GRU decoder with attention learns to reverse sequences of 4 to 30 tokens."""
    embedding, encoder, decoder = nn.Embedding(40, 32), nn.GRUCell(32, 64), Decoder()
    optimizer = torch.optim.Adam(nn.ModuleList([embedding, encoder, decoder]).parameters(), 1e-3)
    while True:
        source, hidden, states = torch.randint(1, 40, (random.randint(4, 30), 1)), torch.zeros(1, 64), []
        for token in source:
            states.append(hidden := encoder(embedding(token), hidden))
        memory, previous, loss = torch.cat(states), torch.zeros(1, dtype=torch.int64), 0
        for token in source.flip(0):
            scores, hidden = decoder(previous, hidden, memory)
            loss, previous = loss + functional.cross_entropy(scores, token), token
        yield descend(optimizer, loss / len(source))
