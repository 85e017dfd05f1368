"""`fuse` and `kernel` on the programs in examples/, against eager torch and other ways to run a model."""

import functools
import io
import time
import warnings

import numpy as np
import torch

import conv_net
import mlp
import recurrent_cell
import seq2seq
import smallops
import spans
from smallops.tuning.timing import statement

from .races import QUICK, _Races, peer


def _without_grad(runner):
    return torch.no_grad()(runner)


def _onnx(model, args):
    runtime = peer("onnxruntime")
    if not (runtime and peer("onnx")):
        return None
    torch.onnx.export(model, args, file := io.BytesIO(), dynamo=False)
    options = runtime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    session = runtime.InferenceSession(file.getvalue(), options)
    return session, [each.name for each in session.get_inputs()]


@torch.no_grad()
def _models(model, args, compiles=True):
    """Return runners of one model in each form, having checked the fused one's answer."""
    warnings.simplefilter("ignore")  # TorchScript and its exporter are deprecated
    fused = smallops.fuse(model, strict=True)
    for _ in range(3):
        torch.testing.assert_close(fused(*args), model(*args), atol=2e-3, rtol=0)
    forms = {"smallops": fused, "torch": model, "TorchScript": torch.jit.freeze(torch.jit.trace(model.eval(), args))}
    if compiles and not QUICK:
        forms["torch.compile"] = torch.compile(model)
    names = {f"a{place}": each for place, each in enumerate(args)}
    runners = {
        rival: _without_grad(statement(f"f({', '.join(names)})", f=form, **names)) for rival, form in forms.items()
    }
    if onnx := _onnx(model, args):
        feed = {name: each.numpy() for name, each in zip(onnx[1], args, strict=True)}
        runners["ONNX Runtime"] = statement("run(None, feed)", run=onnx[0].run, feed=feed)
    return runners


def policy():
    model, obs = mlp.policy(), torch.randn(1, 4)
    weights = {name: each.detach().numpy().T.copy() for name, each in zip("UuVvWw", model.parameters(), strict=True)}
    by_hand = statement("tanh(tanh(x @ U + u) @ V + v) @ W + w", tanh=np.tanh, x=obs.numpy(), **weights)
    return {**_models(model, (obs,)), "NumPy": by_hand}


def acting():
    act = mlp.actor(mlp.policy())
    forms = {"smallops": smallops.fuse(act, strict=True), "torch": act}
    return {rival: statement("act(obs)", act=form, obs=torch.randn(1, 4)) for rival, form in forms.items()}


def lstm(batch, hidden, normalised=True):
    model, args = recurrent_cell.LSTM(hidden=hidden, normalised=normalised), recurrent_cell.inputs(batch, hidden)
    stock = statement("f(x)", f=torch.nn.LSTM(37, hidden), x=args[0])
    return {**_models(model, args, compiles=False), "nn.LSTM": _without_grad(stock)}


def decoding(hidden):
    torch.manual_seed(0)
    decoder, encoded = seq2seq.Decoder(hidden), torch.randn(20, hidden)
    return _models(decoder, (torch.tensor([0]), encoded[-1:].clone(), encoded))


def span_selection():
    args = spans.candidates(rows=2 if QUICK else 32)
    forms = {"smallops": spans.select_spans, "torch": spans.select_spans_by_item}
    torch.testing.assert_close(*(form(*args) for form in forms.values()))
    return {rival: statement("f(*args)", f=form, args=args) for rival, form in forms.items()}


def settling(make, args):
    """The calls up to the first replay, with the kernels loaded but nothing planned."""

    @torch.no_grad()
    def run(count):
        seconds = 0
        for _ in range(count):
            smallops.thresholds.reset()  # which discards every plan
            model, given = make(), args()
            start = time.perf_counter()
            fused = smallops.fuse(model, strict=True)
            for _ in range(3):
                fused(*given)
            seconds += time.perf_counter() - start
        return seconds

    return {"smallops": run}


span_selection.rounds = 3
CASES = {
    "policy MLP": policy,
    "policy MLP, sampling": acting,
    "LayerNorm LSTM, hidden 64, batch 1": functools.partial(lstm, 1, 64),
    "plain LSTM, hidden 64, batch 1": functools.partial(lstm, 1, 64, normalised=False),
    "LayerNorm LSTM, hidden 256, batch 128": functools.partial(lstm, 128, 256),
    "seq2seq token, hidden 64": functools.partial(decoding, 64),
    "seq2seq token, hidden 256": functools.partial(decoding, 256),
    "conv net": lambda: _models(conv_net.network(), (torch.rand(1, 1, 28, 28),)),
    "span selection": span_selection,
    "first three calls, policy MLP": functools.partial(settling, mlp.policy, lambda: [torch.ones(1, 4)]),
    "first three calls, LayerNorm LSTM": functools.partial(settling, recurrent_cell.LSTM, recurrent_cell.inputs),
}
RIVALS = ["torch", "NumPy", "TorchScript", "torch.compile", "ONNX Runtime", "nn.LSTM"]


class Fusion(_Races, cases=CASES, rivals=RIVALS):
    def setup_cache(self):
        return self.measure()

    setup_cache.timeout = 3600
