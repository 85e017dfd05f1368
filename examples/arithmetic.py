"""Tiny arithmetic, one op at a time."""

import torch

import smallops

if __name__ == "__main__":
    a, b, c = torch.rand(3, 5).unbind()
    with smallops.profile() as profile:
        assert smallops.mul(a, 2).equal(2 * a)
        assert smallops.mul(b, a, out=c).equal(b * a)
    print(profile)
