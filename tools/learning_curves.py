"""Draws docs/learning.png, the PPO example with smallops and on plain torch: `python -m tools.learning_curves`."""

import json
import os
import statistics
import subprocess
import sys

from matplotlib.figure import Figure

from tools.generate import ROOT

SEEDS, SOLVED = range(5), 475
MODES = {"smallops": ("native", "#0072b2"), "plain torch": ("off", "#d55e00")}

# The clock starts after the imports, one of which torch makes only at its first optimizer.
PROGRAM = f"""
import json, sys, time, torch, torch._dynamo, ppo
torch.set_num_threads(1)
start, curve = time.perf_counter(), []
for steps, score in ppo.train(int(sys.argv[1])):
    curve.append((time.perf_counter() - start, score, steps))
    if score >= {SOLVED}:
        break
print(json.dumps(curve))
"""


def train(mode: str, seed: int) -> list[list[float]]:
    command, environment = [sys.executable, "-c", PROGRAM, str(seed)], {**os.environ, "SMALLOPS_MODE": mode}
    return json.loads(subprocess.check_output(command, cwd=ROOT / "examples", env=environment))


if __name__ == "__main__":
    train("native", 0)  # so that the kernels are compiled
    runs = [{name: train(mode, seed) for name, (mode, _) in MODES.items()} for seed in SEEDS]
    figure = Figure(figsize=(7.5, 3.2), layout="constrained")
    axes = figure.add_subplot(xlabel="seconds", ylabel="mean return of 20 episodes")
    for name, (_, colour) in MODES.items():
        for place, run in enumerate(runs):
            seconds, scores, steps = zip(*run[name], strict=True)
            axes.plot(seconds, scores, color=colour, linewidth=1.2, label=None if place else name)
            print(f"{name}, seed {place}: {scores[-1]:.0f} after {steps[-1]:,} steps and {seconds[-1]:.2f} s")
    axes.axhline(SOLVED, color="grey", linestyle=":")
    axes.set(title=f"PPO on CartPole, {len(SEEDS)} seeds each, until solved", xlim=(0, None), ylim=(0, 500))
    axes.legend(loc="lower right", frameon=False)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(ROOT / "docs" / "learning.png", dpi=100)
    ours, theirs = (statistics.median(run[name][-1][0] for run in runs) for name in MODES)
    print(f"Medians: {ours:.2f} s against {theirs:.2f} s, which is {theirs / ours:.1f}x.")
