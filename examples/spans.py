"""Span selection: a loop that depends on values at every step, which no tensor op expresses."""

import heapq

import numpy as np
import torch

import smallops


@smallops.kernel
def take_best(taken, scores, starts, ends, suppress_crossing):
    """Fill `taken` with a row's best candidates as far as they go, and return how many there are."""
    queue = [(-score, index) for index, score in enumerate(scores)]
    heapq.heapify(queue)
    found, taken_starts, taken_ends = 0, np.empty_like(taken), np.empty_like(taken)
    while queue and found < len(taken):
        index = heapq.heappop(queue)[1]
        start, end, crosses = starts[index], ends[index], False
        for position in range(found if suppress_crossing else 0):
            s, e = taken_starts[position], taken_ends[position]
            crosses |= ((start < s) & (s <= end) & (end < e)) | ((s < start) & (start <= e) & (e < end))
        if not crosses:
            taken[found], taken_starts[found], taken_ends[found] = index, start, end
            found += 1
    return found


@smallops.kernel
def select_spans(scores, starts, ends, counts, suppress_crossing=True, sort_spans=True):
    """Take each row's best `counts[row]` candidates. Pad with the row's last index, or 0 if it has none."""
    chosen = np.zeros((len(counts), counts.max() if len(counts) else 0), np.int64)
    for row in range(len(counts)):
        taken = chosen[row]
        found = take_best(taken[: counts[row]], scores[row], starts[row], ends[row], suppress_crossing)
        if sort_spans:
            for position, span in enumerate(sorted([(starts[row, at], ends[row, at], at) for at in taken[:found]])):
                taken[position] = span[2]
        if found:
            taken[found:] = taken[found - 1]
    return chosen


def select_spans_by_item(scores, starts, ends, counts, suppress_crossing=True, sort_spans=True):
    """The same, as it would be written on tensors."""
    rows = []
    for row in range(len(counts)):
        taken = []
        for index in scores[row].argsort(descending=True, stable=True).tolist():
            if len(taken) >= counts[row].item():
                break
            start, end = starts[row][index].item(), ends[row][index].item()
            others = ((starts[row][other].item(), ends[row][other].item()) for other in taken)
            if not (suppress_crossing and any(start < s <= end < e or s < start <= e < end for s, e in others)):
                taken.append(index)
        if sort_spans:
            taken.sort(key=lambda at, row=row: (starts[row][at].item(), ends[row][at].item(), at))
        rows.append(taken + (taken[-1:] or [0]) * (counts.max().item() - len(taken)))
    return torch.tensor(rows)


def candidates(rows=32, count=1000, wanted=100):
    starts = torch.randint(count, (rows, count))
    counts = torch.randint(wanted * 9 // 10, wanted * 11 // 10 + 1, (rows,))
    return torch.rand(rows, count), starts, starts + torch.randint(10, (rows, count)), counts


if __name__ == "__main__":
    args = candidates(rows=4)
    assert select_spans(*args).equal(select_spans_by_item(*args))
    print(select_spans(*args)[:, :8])
