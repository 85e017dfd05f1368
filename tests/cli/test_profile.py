"""`smallops run --profile` on real processes. Only shares that hold on any machine are asserted."""

import json
import signal
import sys
from textwrap import dedent

import pytest

from smallops.profiling.advice import best_changes
from smallops.profiling.samples import BACKWARD, Activity, Cost, Kind, Line
from tests.cli.test_run import outcome

pytestmark = pytest.mark.native

BURN = """
import time, torch
def burn(seconds):
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        sum(range(1000))
"""


@pytest.fixture
def profile(tmp_path):
    def run(program):
        (tmp_path / "own.py").write_text(BURN + dedent(program))
        done = outcome([sys.executable, "-m", "smallops", "run", "--json", "out.json", "own.py"], tmp_path)
        return done, json.loads((tmp_path / "out.json").read_text())

    return run


def test_each_kind_of_time_is_found(profile):
    done, summary = profile("""
        def for_a_while(work):
            end = time.thread_time() + 0.3
            while time.thread_time() < end:
                work()
        small, large = torch.ones(4), torch.ones(300, 300)
        torch.set_num_threads(1)
        [torch.add(small, small) for _ in range(10_000)]  # so that it is compiled
        for_a_while(lambda: [torch.add(small, small) for _ in range(100)])
        for_a_while(lambda: torch.linalg.eigvalsh(large))
        burn(1.0)
        time.sleep(0.3)
    """)
    time = summary["time"]
    assert time["native"]["parts"]["torch.add"] > 0.03
    assert time["recording"]["seconds"] > 0
    assert time["torch"]["seconds"] > 0.2
    assert time["other"]["parts"]["waiting"] > 0.2
    assert summary["seconds"] == pytest.approx(sum(each["seconds"] for each in time.values()))
    assert summary["estimated_seconds_saved"] + time["recording"]["seconds"] > 0
    [change] = [each for each in summary["changes"] if "`burn` is plain Python" in each["edit"]]
    assert change["source"] in ("sum(range(1000))", "while time.thread_time() < end:")
    assert f"own.py, line {change['line']}: " in done.stderr
    assert "By a rough estimate" in done.stderr


@pytest.mark.parametrize("method", ["spawn", *["fork"] * (sys.platform == "linux")])
def test_a_worker_that_is_terminated_counts(profile, method):
    done, summary = profile(f"""
        import multiprocessing
        if __name__ == "__main__":
            with multiprocessing.get_context("{method}").Pool(1) as pool:
                pool.map(burn, [1.0])
    """)
    parts = summary["time"]["other"]["parts"]
    assert summary["processes"] >= 2
    assert parts["your own code"] > 0.25
    assert done.stderr.count("summed over") == 1


@pytest.mark.skipif(sys.platform == "win32", reason="it has no such signal")
def test_the_programs_own_timer_and_its_death_by_a_signal_are_as_without(profile):
    done, summary = profile("""
        import signal
        alarms = []
        signal.signal(signal.SIGALRM, lambda *_: alarms.append(1))
        signal.setitimer(signal.ITIMER_REAL, 0.1)
        burn(0.6)
        print(alarms, flush=True)
        signal.raise_signal(signal.SIGTERM)
    """)
    assert (done.stdout, done.returncode) == ("[1]\n", -signal.SIGTERM)
    assert summary["seconds"] > 0.2


def test_a_program_without_torch(tmp_path):
    done = outcome([sys.executable, "-m", "smallops", "run", "--profile", "-c", "exit(3)"], tmp_path)
    assert done.returncode == 3
    assert "there is no profile" in done.stderr


def test_a_file_that_cannot_be_written_is_refused_before_the_run(tmp_path):
    done = outcome([sys.executable, "-m", "smallops", "run", "--json=absent/out.json", "-c", "print(1)"], tmp_path)
    assert (done.returncode, done.stdout) == (1, "")
    assert "cannot write" in done.stderr


@pytest.mark.skipif(sys.platform == "win32", reason="it has no such signal")
def test_signals_and_system_calls_are_as_without(profile):
    done, _ = profile("""
        import asyncio, ctypes, signal
        async def main():
            handled = asyncio.Event()
            asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, handled.set)
            burn(0.6)
            signal.raise_signal(signal.SIGTERM)
            await asyncio.wait_for(handled.wait(), 10)
        asyncio.run(main())
        print(ctypes.CDLL(None).usleep(50_000))
    """)
    assert (done.stdout, done.returncode) == ("0\n", 0)


def test_neither_a_tracer_nor_torch_compile_sees_the_samples(profile):
    done, summary = profile("""
        import sys
        seen = set()
        sys.setprofile(lambda frame, *_: seen.add(frame.f_code.co_name))
        burn(0.3)
        sys.setprofile(None)
        compiled = torch.compile(lambda x: (x * 2).sum(), backend="eager", fullgraph=True)
        print(sorted(seen), {compiled(torch.ones(3)).item() for _ in range(10_000)})
    """)
    assert done.stdout == "['<module>', 'burn'] {6.0}\n"
    assert summary["time"]["other"]["parts"]["your own code"] > 0.2


def test_a_large_op_with_a_small_result_is_not_overhead(profile):
    _, summary = profile("""
        large = torch.rand(700, 700)
        def work():
            return torch.linalg.svd(large), torch.linalg.eigvalsh(large)
        for _ in range(8):
            work()
    """)
    assert summary["time"]["torch"]["seconds"] > summary["time"]["other"]["seconds"]
    assert not [each for each in summary["changes"] if each["line"]]


def test_a_program_on_the_command_line_gets_advice(tmp_path):
    program = "import time, torch\nend = time.thread_time() + 1\nwhile time.thread_time() < end: sum(range(1000))"
    done = outcome([sys.executable, "-m", "smallops", "run", "--profile", "-uc", program], tmp_path)
    assert "while time.thread_time() < end: sum(range(1000))\n   This is plain Python" in done.stderr


def test_a_program_on_the_command_line_may_change_its_arguments(tmp_path):
    program = "import sys; sys.argv += list('abcde'); import torch; print('ran')"
    done = outcome([sys.executable, "-m", "smallops", "run", "--profile", "-c", program], tmp_path)
    assert (done.returncode, done.stdout) == (0, "ran\n")
    assert "smallops: where" in done.stderr


def test_a_line_that_has_a_library_do_the_whole_training_gets_no_advice():
    def costs_under(*activities):
        lines = (Line("train.py", 3, "<module>"),)
        return {Activity(kind, name, "", kind is Kind.NATIVE, lines): Cost(1, 0) for kind, name in activities}

    library = Kind.OTHER, "gymnasium"
    assert "gymnasium" in best_changes(costs_under(library), 3)[0].edit
    assert not best_changes(costs_under(library, (Kind.NATIVE, "Net.forward"), (Kind.TORCH, BACKWARD)), 3)
