import pytest

from smallops.cli import main
from tests.support import run_python

pytestmark = pytest.mark.native


def test_a_warmed_cache_needs_no_compiler(tmp_path):
    warm_up = "from smallops.cli import main; assert not main('warmup --ops sub sum --dtypes float32'.split())"
    assert "Added" in run_python(warm_up, SMALLOPS_CACHE_DIR=str(tmp_path)).stdout
    program = """
        import sys, torch, smallops
        x = torch.ones(3, 4)
        with smallops.profile() as profile:
            smallops.sub(x, x[0]), smallops.sub(1, x)
            smallops.sub(x, 1), smallops.sub(x[0, 0], x[0, 1]), smallops.sum(x, 0)
        assert set(profile.routes) == {"numba"} and "smallops.compiler.backend" not in sys.modules
    """
    run_python(program, SMALLOPS_CACHE_DIR=str(tmp_path))


def test_a_cache_that_cannot_be_written_is_an_error(tmp_path, monkeypatch, capsys):
    (tmp_path / "file").touch()
    monkeypatch.setenv("SMALLOPS_CACHE_DIR", str(tmp_path / "file" / "cache"))
    assert main(["warmup"]) == 1
    assert "cannot write" in capsys.readouterr().err
