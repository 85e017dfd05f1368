"""`%load_ext smallops` in a real IPython kernel."""

import sys
import threading

import pytest

pytestmark = pytest.mark.native

MODEL = """
class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(3, 3)
    def forward(self, x):
        return torch.tanh(self.layer(x)) * {factor}
net, x = Net(), torch.ones(1, 3)
"""
CALLS = """
with torch.no_grad():
    for _ in range(400):
        y = net(x)
    with smallops.profile() as p:
        y = net(x)
print(round((y / net.layer(x).tanh()).mean().item()), *{name for name, _, _ in p.calls})
"""


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    managers = pytest.importorskip("jupyter_client.manager")
    folder = tmp_path_factory.mktemp("notebook")
    manager = managers.KernelManager(transport="tcp" if sys.platform == "win32" else "ipc")
    manager.ip = manager.ip if sys.platform == "win32" else str(folder / "socket")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("IPYTHONDIR", str(folder))
        manager.start_kernel(cwd=str(folder))
    client = manager.client()
    client.start_channels()
    client.wait_for_ready(timeout=120)

    def run(cell, on_output=lambda: None):
        """Return what a cell prints, the name of its error, and the HTML that it displays."""
        outputs = []

        def note(message):
            content = message["content"]
            outputs.append(content.get("text") or content.get("ename") or content.get("data", {}).get("text/html", ""))
            if content.get("text"):
                on_output()

        client.execute_interactive(cell, output_hook=note, timeout=300)
        return "".join(outputs).strip()

    run.interrupt = manager.interrupt_kernel
    assert run("%load_ext smallops\nimport torch, smallops") == ""
    yield run
    client.stop_channels()
    manager.shutdown_kernel(now=True)


def test_a_cell_may_run_again_and_a_class_be_redefined(kernel):
    for factor in (2, 2, 3):
        kernel(MODEL.format(factor=factor))
        assert [kernel(CALLS) for _ in range(2)] == [f"{factor} Net.forward"] * 2


def test_a_fused_function_and_a_kernel_may_be_redefined(kernel):
    for factor in (2, 3):
        kernel(f"@smallops.kernel\ndef scale(x):\n    return x * {factor}")
        kernel(f"@smallops.fuse(strict=True)\ndef f(x):\n    return scale(x) + {factor}")
        assert kernel("print([f(torch.ones(1)).item() for _ in range(4)])") == str([2.0 * factor] * 4)


def test_an_interrupt_leaves_it_working(kernel):
    kernel(MODEL.format(factor=2))
    for delay in (0, 0.05, 0.3):
        loop = "print('begun', flush=True)\nwhile True:\n    net(x).sum().backward()"
        assert kernel(loop, threading.Timer(delay, kernel.interrupt).start) == "begun\nKeyboardInterrupt"
        assert kernel("print(torch.is_grad_enabled())") == "True"
    assert kernel(CALLS) == "2 Net.forward"


def test_explain_and_profile_display_as_tables(kernel):
    kernel("def f(x):\n    return x * 2\nf.__name__ = '<b>'\nf = smallops.fuse(f)")
    explained = kernel("smallops.explain(f, torch.ones(1))")
    assert explained.startswith("<table>")
    assert ">mul</td>" in explained
    profile = kernel("with smallops.profile() as p:\n    f(torch.ones(1))\np")
    assert ">fuse(&lt;b&gt;)</td>" in profile


def test_it_can_be_unloaded_and_loaded_again(kernel):
    count = "with smallops.profile() as p:\n    x * 2\nprint(p.routes.total())"
    kernel("x = torch.ones(1)")
    steps = ["%reload_ext smallops", "%unload_ext smallops", "%load_ext smallops"]
    assert [kernel(f"{magic}\n{count}") for magic in steps] == ["1", "0", "1"]
