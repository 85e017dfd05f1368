"""`smallops.thresholds`, and the files that it reads."""

import dataclasses
import sys
import threading

import numpy as np
import pytest
import torch

import smallops
from smallops import thresholds
from smallops.dispatch import machine, threshold_file
from smallops.dispatch import thresholds as store
from smallops.ops import OPS
from smallops.thresholds import Crossovers
from smallops.tuning.crossover import torch_threads
from tests.support import check, routed

FILE = """\
version = 1

[threads.any.float32.numba]
mul = 4096
"functional.linear" = 7
"""


@pytest.fixture(autouse=True)
def _restored():
    before = store.chosen()
    yield
    store.choose(before)


def test_a_change_takes_effect_on_the_next_call():
    x, large = torch.ones(100), torch.ones(200_000, 1).expand(-1, 2)
    check(smallops.mul, x, 2)
    check(smallops.mul, large, 2, route="torch")
    thresholds.set(smallops.mul, numba=99)
    check(smallops.mul, x, 2, route="torch")
    check(smallops.add, x, 2)
    thresholds.set("mul", numba=16 * 400_000)  # a strided element counts as 16
    check(smallops.mul, x, 2)
    check(smallops.mul, large, 2)


@pytest.mark.parametrize(("x", "limit"), [(torch.ones(100), 50), (torch.ones(200)[::2], 16 * 50)])
def test_a_new_thread_count_takes_effect_on_the_next_call(x, limit):
    thresholds.set("mul", numba=limit, threads=2)
    for threads, route in ((1, "numba"), (2, "torch"), (1, "numba"), (3, "numba")):
        with torch_threads(threads):
            check(smallops.mul, x[:50], 2)
            check(smallops.mul, x, 2, route=route)


def test_the_ranges_of_the_routes():
    thresholds.set("argmax", numba=600, numpy=700)
    assert thresholds.get("argmax") == Crossovers(600, 700)
    for length, route in ((600, "numba"), (601, "numpy"), (700, "numpy"), (701, "torch")):
        check(smallops.argmax, torch.rand(length), route=route)


def test_the_latest_setting_wins():
    thresholds.set("mul", numba=1, dtype=torch.int64, threads=2)
    assert [thresholds.get("mul", torch.int64, threads).numba for threads in (1, 2)] == [1 << 15, 1]
    thresholds.set("mul", numba=2)
    assert thresholds.get("mul", torch.int64, 2).numba == 2


def test_overrides_nest_and_end_after_an_error():
    before = thresholds.get("mul")
    with thresholds.override(numba=10):
        with pytest.raises(ZeroDivisionError), thresholds.override("mul", numba=0):
            check(smallops.mul, torch.ones(5), 1 / thresholds.get("mul").numba)
        assert thresholds.get("mul").numba == 10
    assert thresholds.get("mul") == before


def test_calls_stay_right_while_another_thread_changes_thresholds():
    done, x = threading.Event(), torch.arange(9.0)

    def flip():
        while not done.is_set():
            with thresholds.override("mul", numba=0):
                pass

    flipper = threading.Thread(target=flip)
    flipper.start()
    try:
        assert all(smallops.mul(x, 2).equal(x * 2) for _ in range(300))
    finally:
        done.set()
        flipper.join()
    with routed("numba"):
        smallops.mul(x, 2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"op": "mull", "numba": 1}, "did you mean 'mul'"),
        ({"op": torch.mul, "numba": 1}, "op must be"),
        ({"op": "mul"}, "at least one"),
        ({"numba": -1}, "numba must be"),
        ({"numba": 1, "numpy": 1.5}, "numpy must be"),
        ({"numba": True}, "numba must be"),
        ({"numba": 2**40}, "numba must be"),
        ({"op": "mul", "cuda": 5}, "no cuda route"),
        ({"numba": 1, "dtype": torch.half}, "dtype must be"),
        ({"numba": 1, "threads": 0}, "threads must be"),
    ],
)
def test_a_bad_argument_is_named_and_changes_nothing(arguments, message):
    before = dict(store.chosen())
    with pytest.raises((TypeError, ValueError), match=message):
        thresholds.set(**arguments)
    assert store.chosen() == before


def test_the_defaults_are_small_where_they_are_not_measured():
    thresholds.reset()
    defaults = threshold_file.read(store.DEFAULTS_FILE, OPS)
    assert defaults.machine["cpu"]
    assert all(key.route != "cuda" for key in defaults.entries)
    two, many = (thresholds.get("cumsum", threads=threads).numba for threads in (2, 64))
    assert 5 < many < two


@pytest.mark.skipif(sys.platform != "linux", reason="needs OpenMP on Linux")
def test_ops_that_use_threads_have_the_same_defaults_at_every_count():
    thresholds.reset()
    for name in ("mul", "mm", "sum", "optim.adam_"):
        assert len({thresholds.get(name, threads=threads) for threads in (1, 2, 64)}) == 1


def test_serial_is_saved_and_loaded(tmp_path):
    thresholds.set("mm", serial=5000, threads=8)
    path = thresholds.save(tmp_path / "saved.toml")
    thresholds.reset()
    thresholds.load(path)
    assert [thresholds.get("mm", threads=threads).serial for threads in (2, 8)] == [None, 5000]


def test_what_is_saved_loads_again(tmp_path):
    thresholds.set("mm", cuda=10**9, threads=4)
    saved = dict(store.chosen())
    path = thresholds.save(tmp_path / "new" / "mine.toml")
    thresholds.reset()
    thresholds.load(path)
    assert store.chosen() == saved
    assert threshold_file.read(path, OPS).machine["torch"] == torch.__version__


@pytest.fixture
def start_with(tmp_path, monkeypatch):
    """Read a user's file as a new process would, and return its threshold for `mul`."""

    def start(content, named=True):
        path = tmp_path / "thresholds.toml"
        if content is not None:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        monkeypatch.setattr(store, "user_path", lambda: path)
        monkeypatch.setenv("SMALLOPS_THRESHOLDS", str(path) if named else "")
        monkeypatch.setattr(store, "_chosen", None)
        monkeypatch.setattr(store, "_looked_up", {})
        return thresholds.get("mul").numba

    return start


@pytest.mark.parametrize(
    "content",
    [
        FILE,
        "\ufeff" + FILE,
        FILE.replace("\n", "\r\n"),
        FILE.replace("\n", "\r"),
        FILE.upper(),
        FILE.replace("4096", "4_096"),
        FILE.replace("4096", "4096.0"),
        FILE.replace('"', ""),
        FILE.encode("utf-16"),
        "# caf\xe9\n".encode("latin-1") + FILE.encode(),
    ],
)
def test_an_edited_file_reads_the_same(content, start_with):
    assert start_with(content) == 4096
    assert thresholds.get("functional.linear").numba == 7


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (FILE[:-9], "not valid TOML"),
        (b"\x00\xff" * 9, "not valid TOML"),
        ("", "version = 1"),
        (None, "cannot be read"),
        (FILE + "#" * 2**20, "larger than"),
        (FILE + "a = " + "[" * 9999, "not valid TOML"),
        (FILE.replace("version = 1", "version = 2"), "newer smallops"),
        (FILE.replace("version = 1", 'version = "1"'), "must be a whole number without quotes"),
        (FILE + "mull = 1", "unknown op 'mull'"),
        (FILE + "MUL = 1", "twice"),
        (FILE + "add = -1", "numba.add: numba must be a whole number"),
        (FILE + "add = '4,096'", "whole number"),
        (FILE.replace("float32", "half"), "unknown dtype"),
        (FILE.replace("numba", "gpu"), "unknown route"),
        (FILE.replace("any", "0"), "thread count"),
        (FILE.replace(".numba", ""), "expected"),
        (FILE.replace("threads", "thread"), "unknown section"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 40 else "",
)
def test_a_bad_file_gives_one_warning_and_the_defaults(content, cause, start_with, tmp_path):
    thresholds.reset()
    default = thresholds.get("mul").numba
    with pytest.warns(RuntimeWarning, match=cause) as caught:
        assert (start_with(content), thresholds.get("mul").numba) == (default, default)
    [warning] = caught
    assert str(tmp_path / "thresholds.toml") in str(warning.message)
    with pytest.raises(ValueError, match=cause):
        thresholds.load(tmp_path / "thresholds.toml")


def test_a_file_from_another_machine_is_used_only_when_named(start_with):
    foreign = FILE + '[machine]\ncpu = "Z80"\n'
    with pytest.warns(RuntimeWarning, match=r"another machine \(Z80"):
        assert start_with(foreign, named=False) != 4096
    assert start_with(foreign, named=True) == 4096
    assert start_with(foreign.replace("Z80", machine.hardware()["cpu"].upper()), named=False) == 4096


def test_no_file_gives_no_warning(start_with):
    assert start_with(None, named=False) > 5


def test_overrides_can_end_in_any_order():
    before = thresholds.get("mul"), thresholds.get("add")
    first, second = thresholds.override(numba=1), thresholds.override("add", numba=2)
    first.__enter__(), second.__enter__()
    first.__exit__(None, None, None)
    assert (thresholds.get("mul"), thresholds.get("add").numba) == (before[0], 2)
    second.__exit__(None, None, None)
    assert (thresholds.get("mul"), thresholds.get("add")) == before


@pytest.mark.parametrize("op", ["mul", "argmax", smallops.optim.clip_grad_norm_])
def test_what_get_gives_can_be_set(op):
    found = thresholds.get(op, threads=np.int64(1))
    thresholds.set(op, numba=np.int64(7))
    assert thresholds.get(op).numba == 7
    thresholds.set(op, **dataclasses.asdict(found))
    assert thresholds.get(op) == found


@pytest.mark.parametrize("old", [FILE + "typo = 1", FILE.replace("1", "9"), FILE + '[machine]\ncpu = "Other"', FILE])
def test_saving_keeps_a_file_that_was_not_in_use(old, tmp_path):
    (path := tmp_path / "thresholds.toml").write_text(old)
    thresholds.save(path)
    assert [each.read_text() for each in tmp_path.glob("*.bak")] == ([] if old == FILE else [old])


def test_a_name_without_its_module_is_pointed_to_it():
    with pytest.raises(ValueError, match=r"did you mean 'functional\.linear'"):
        thresholds.get("linear")


def test_a_change_within_a_block_lasts_as_long_as_it():
    before = thresholds.get("mul")
    with thresholds.override("add", numba=0):
        thresholds.set("mul", numba=7)
        with thresholds.override("sub", numba=0):
            thresholds.reset()
        assert thresholds.get("mul").numba == 7
    assert thresholds.get("mul") == before


def test_the_defaults_fall_to_a_floor_with_more_threads():
    thresholds.reset()
    works = [thresholds.get("functional.linear", threads=threads).numba for threads in (1, 2, 4, 64, 1000)]
    assert works == sorted(works, reverse=True)
    assert works[-1] > 0.9 * works[-2] > 8 * 64 * 64


def test_large_products_are_torchs_where_its_blas_may_be_quicker(monkeypatch):
    monkeypatch.setattr(store.platform, "machine", lambda: "arm64")
    thresholds.reset()
    assert thresholds.get("mm", threads=1).numba == store.MOST_FOR_BLAS


def test_a_tiny_layer_is_native_with_any_number_of_threads():
    thresholds.reset()
    assert thresholds.get("functional.linear", threads=64).numba >= 64 * 64


@pytest.mark.native
def test_cpus_that_have_no_name_are_told_apart_by_their_cores():
    assert "neoverse-n1" in store.other_hardware(store.threshold_file.Contents(machine={"core": "neoverse-n1"}))
