import json

from smallops.cli import main
from tests.support import NATIVE


def test_the_report(capsys):
    assert main(["doctor", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["mode"]["name"] == "native") == NATIVE
    assert {"torch", "numba", "numpy"} <= set(report["versions"])
    assert {"blas", "onednn", "instructions"} <= set(report["torch"])
    assert report["thresholds"]["in_use"] == "the file"
    assert [check["subject"] for check in report["checks"]] == ["blas", "threads"]


def test_it_says_why_a_file_is_not_used(capsys, monkeypatch, tmp_path):
    (tmp_path / "new.toml").write_text("version = 99")
    monkeypatch.setenv("SMALLOPS_THRESHOLDS", str(tmp_path / "new.toml"))
    assert main(["doctor"]) == 0
    printed = capsys.readouterr().out
    assert all(words in printed for words in ("the defaults", "newer smallops", "matrix products"))
