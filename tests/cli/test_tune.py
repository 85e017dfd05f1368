import json
import os

import pytest
import torch

from smallops.cli import main
from smallops.dispatch import machine, threshold_file, thresholds
from smallops.dispatch.threshold_file import Key
from smallops.ops import OPS
from smallops.tuning import asv_results, crossover

pytestmark = pytest.mark.native

OLD = "version = 1\n[threads.1.float32.numba]\nadd = 77\nmul = 88\n"


@pytest.fixture
def file(tmp_path):
    before = thresholds.chosen()
    (tmp_path / "thresholds.toml").write_text(OLD)
    yield tmp_path / "thresholds.toml"
    thresholds.choose(before)


def tune(file, *flags):
    return main(["tune", "--output", str(file), *map(str, flags)])


def numba(op, threads=1):
    return Key(threads, torch.float32, "numba", op)


def test_it_measures_shows_merges_and_plots(file, capsys):
    plot, threads = file.with_name("plot.png"), torch.get_num_threads()
    assert tune(file, "--quick", "--ops", "mul", "argmax", "--threads", 1, "--plot", plot) == 0
    saved = threshold_file.read(file, OPS)
    assert set(saved.entries) == {numba("add"), numba("mul"), numba("argmax"), numba("argmax")._replace(route="numpy")}
    assert saved.entries[numba("add")] == 77
    assert saved.machine["cpu"] == machine.hardware()["cpu"]
    assert ["mul", "float32", "1", "numba", "88", f"{saved.entries[numba('mul')]:,}"] in map(
        str.split, capsys.readouterr().out.splitlines()
    )
    assert plot.read_bytes().startswith(b"\x89PNG")
    assert torch.get_num_threads() == threads


@pytest.mark.parametrize(("owner", "step"), [(crossover, "time_routes"), (os, "fsync")])
def test_an_interrupted_run_leaves_the_old_file_whole(owner, step, file, monkeypatch):
    def interrupt(*args):
        raise KeyboardInterrupt

    tune(file.with_name("compiles.toml"), "--quick", "--ops", "item")
    monkeypatch.setattr(owner, step, interrupt)
    assert tune(file, "--quick", "--ops", "item") == 130
    assert file.read_text() == OLD
    assert not list(file.parent.glob("*.tmp"))


@pytest.mark.parametrize("old", ["version = 9", OLD + "[machine]\ncpu = 'Z80'"])
def test_a_file_that_cannot_be_built_on_is_kept(old, file):
    file.write_text(old)
    assert tune(file, "--quick", "--ops", "item", "--threads", 1) == 0
    assert set(threshold_file.read(file, OPS).entries) == {numba("item")}
    assert file.with_suffix(".toml.bak").read_text() == old


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--ops", "mull"], "did you mean 'mul'"),
        (["--threads", "0"], "--threads"),
        (["--plot", "plot.txt"], "--plot"),
        (["--output", "."], "cannot write"),
        (["--ops", "bitwise_not", "--dtypes", "float32"], "none of those ops"),
        (["--from-asv", "missing"], "no asv results"),
        pytest.param(
            ["--cuda"], "needs a GPU", marks=pytest.mark.skipif(torch.cuda.is_available(), reason="has a GPU")
        ),
    ],
)
def test_a_mistake_is_named(flags, message, file, capsys):
    assert tune(file, *flags) == 1
    assert message in capsys.readouterr().err
    assert file.read_text() == OLD


def test_from_asv_takes_the_newest_commit(file, tmp_path):
    folder = tmp_path / "results" / "here"
    folder.mkdir(parents=True)
    (folder / "machine.json").write_text("{}")
    for date, works in ((2, [1000, 0, None, 5]), (1, [1, 2, 3, 4])):
        values = [work if work is None else asv_results.to_tracked(work) for work in works]
        run = {
            "commit_hash": f"commit{date}",
            "date": date,
            "python": "3.11",
            "params": machine.hardware(),
            "requirements": {"torch": "2.13.0", "numba": ""},
            "result_columns": ["result", "params", "version"],
            "results": {asv_results.BENCHMARK: [values, [["'mul float32 numba'", "'exp float32 numba'"], ["1", "2"]]]},
        }
        (folder / f"{date}.json").write_text(json.dumps(run))
    assert tune(file, "--from-asv", folder.parent) == 0
    assert threshold_file.read(file, OPS).entries == {
        numba("add"): 77,
        numba("mul"): 1000,
        numba("mul", 2): 0,
        numba("exp", 2): 5,
    }


def test_a_better_crossover_reads_as_an_improvement_in_asv():
    assert asv_results.to_tracked(2000) < asv_results.to_tracked(1000)
    assert all(asv_results.from_tracked(asv_results.to_tracked(work)) == work for work in (0, 1, 4097, 1 << 30))
