"""Trains random modules until the fast paths are in use, and then asks something new of their gradients.

    python -m tests.fuzz.surprises FIRST_SEED COUNT

Each program runs in torch, and again under `fuse`, under `accelerate` or under both. All that it can find out goes
into a log: values, `None`s, the types of errors, the order of hooks, and what is still alive. The logs must agree.
"""

import contextlib
import functools
import random
import sys
import weakref

import numpy as np
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn import functional
from torch.utils._pytree import tree_flatten, tree_map_only

import smallops
from tests.fuzz.gradients import KINKED, SMOOTH, VALUES
from tests.fuzz.support import tally
from tests.patching.support import impatient

# {v} is the new variable, and the others are as in `gradients`. All these are exact.
STATEMENTS = [
    *("{v} = {x} * 1; {v}[0].mul_({y}[1])", "{v} = {x} + 0; {v}[:, 1] = {y}[2]", "{v} = ({x} + {y}).relu_()"),
    *("{v} = {x} + 0; {v}[1].relu_()", "{v} = ({x} - 1).mul_({y})", "{v} = {x}.data * {y}", "{v} = {x}.detach()"),
    *("{v} = torch.stack({x}.unbind()[::-1])", "{v} = {x}.reshape(9).view(3, 3)", "{v} = {x}[index[0]]"),
    *("{v} = {x}.max(0)[0] * {y}", "{v} = {x}.max() * {y}", "{v} = {x}[0].expand(3, 3)", "{v} = {x}.T @ {y}"),
    "{v} = torch.zeros(3, 3, dtype=x.dtype); {v}[1] = {x}[0]; {v}[2] += {y}[0]",
    "{v} = {x} * torch.ones(3, dtype=x.dtype, requires_grad=True)",
    "{v} = {x} * torch.from_numpy(array)",
    "{v} = {x} * torch.from_numpy(array).float()",
    "{v} = {x} * ({y} > 0)",
    *("{v} = Surrogate.apply({x}, 2, {y})", "{v} = Surrogate.apply({x}, {n}, w) + {y}", "{v} = Reversed.apply({x})"),
    "with torch.no_grad(): {v} = {x} * {y}",
    "with torch.no_grad(): row = w[0]\n        {v} = {x} * row",
    "{v} = {x} + 0; {v}, _ = {v} * {y}, {v}.add_(1)",  # which spoils what the product saved
]
INEXACT = ["{v} = {x} + 0; {v}[1].tanh_()", "{v} = ({x} + 0).sigmoid_()", "{v} = {x}.tanh().T"]
RESULTS = ["{x}"] * 8 + ["{x}[1]", "{x}[:, :2]", "{x}.T", "{x}.unbind()[2]", "{x}.sum()", "{x}.detach()", "{x}.data"]
RESULTS_WITHOUT_GRAD = ["(pair := {x}.detach() * 2), pair[0]", "{x}[:, 1].detach()"]
NUMBERS = ["0.5", "2", "c"]


def program_of(chance):
    lines, exact, names = [], ["u", "w", "x"], ["u", "w", "x"]
    for place in range(chance.randint(2, 7)):
        is_exact = chance.random() < 0.65
        templates = chance.choice([KINKED, STATEMENTS] if is_exact else [SMOOTH] * 3 + [INEXACT])
        template, pool, name = chance.choice(templates), exact if is_exact else names, f"v{place}"
        operands = {"x": chance.choice(pool[-3:]), "y": chance.choice(pool), "n": chance.choice(NUMBERS)}
        lines.append((template if "{v}" in template else "{v} = " + template).format(v=name, **operands))
        names.append(name)
        exact += [name] * is_exact
    lines.append(f"last = torch.mul({names[-1]}, {chance.choice(['u', 'w'])}) + {chance.choice(names)}")
    kinds = RESULTS + RESULTS_WITHOUT_GRAD
    others = [chance.choice(kinds).format(x=chance.choice([*names[1:], "last"])) for _ in range(chance.randrange(3))]
    results = ", ".join([chance.choice(RESULTS[:-2]).format(x="last"), *others])
    body = "".join(f"        {line}\n" for line in ["u, w = self.u, self.w", *lines, f"return [{results}]"])
    return f"class Net(torch.nn.Module):\n    def forward(self, x, array, c):\n{body}"


class Undefined(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x.clone())
    backward = staticmethod(lambda _, grad: None)


class Surrogate(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, slope, y):
        ctx.slope = slope
        ctx.save_for_backward(x, result := (x > y).to(x.dtype))
        return result

    @staticmethod
    def backward(ctx, grad):
        x, result = ctx.saved_tensors
        return grad * x * ctx.slope, None, grad * result if ctx.needs_input_grad[2] else None


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x.view_as(x))
    backward = staticmethod(lambda _, grad: -grad)


class Step:
    """One call of a module, and what is then done. Each `before_`, `with_` and `pass_` method is one surprise."""

    def __init__(self, net, call, chance, log):
        self.net, self.call, self.chance, self.log = net, call, chance, log
        self.undo, self.during_call = contextlib.ExitStack(), contextlib.ExitStack()
        self.array, self.memory = self.matrix(), self.matrix()
        self.leaf = self.x = torch.from_numpy(self.memory)
        self.results, self.watched = [], []

    def matrix(self):
        return np.array([[self.chance.choice(VALUES) for _ in range(3)] for _ in range(3)])

    def note(self, what, value=None):
        self.log.append((what, tree_map_only(torch.Tensor, _copy, value)))

    def attempt(self, name):
        state = self.chance.random()
        try:
            self.note(name, getattr(self, name)())
        except (RuntimeError, AttributeError, IndexError) as error:
            self.note(f"{name} raises {type(error).__name__}")
        self.chance.seed(state)

    def run(self, kind_of_input, before, between, passes):
        with self.undo:
            if kind_of_input:
                self.x = self.leaf.requires_grad_() * 1 if kind_of_input == 2 else self.leaf.requires_grad_()
            with self.during_call:
                for name in before:
                    self.attempt(name)
                self.results = self.call(self.x, self.array, self.chance.choice(VALUES))
            self.note("results", [(each, each.requires_grad, each.is_leaf) for each in self.results])
            for name in (*between, *passes):
                self.attempt(name)
                self.attempt("gradients")
                self.note("alive", [is_alive() for is_alive in self.watched])
            self.note("drawn", torch.rand(()))
            self.net.requires_grad_()

    def gradients(self):
        holders = [self.net.u, self.net.w, self.leaf, self.x, *self.results]
        return [each.grad for each in holders if each is not None and (each.is_leaf or each.retains_grad)]

    # Choices

    def weight(self):
        return self.chance.choice([self.net.u, self.net.w])

    def result(self):
        return self.chance.choice([each for each in self.results if each.requires_grad] or self.results)

    def tensors(self):
        candidates = [self.net.u, self.net.w, self.leaf, self.x, *self.results]
        return list({id(each): each for each in candidates if each is not None and each.requires_grad}.values())

    def some(self, items):
        return self.chance.sample(items, self.chance.randint(1, len(items))) if items else []

    def loss(self):
        terms = self.some([each for each in self.results if each.requires_grad]) or self.results
        return sum((each * each if self.chance.random() < 0.5 else each * 2).sum() for each in terms)

    def hook(self, name, change=lambda *_: None):
        log = self.log  # and not the step, or the graph would keep the step's tensors alive

        def hook(*args):
            first = args[0] if isinstance(args[0], tuple) else args[:1]
            log.append((name, [_copy(each) for each in first if each is not None]))
            return change(*args)

        return hook

    # Surprises

    def before_hooks_on_the_weights(self):
        for name, each in self.net.named_parameters():
            noisy = self.hook(name, lambda grad: None if grad is None else grad + torch.rand(()))
            self.undo.enter_context(each.register_hook(noisy))

    def before_saved_tensors_hooks(self):
        self.during_call.enter_context(torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda saved: saved * 2))

    def before_an_input_without_a_node(self):
        with torch.no_grad():
            self.x = self.leaf.requires_grad_()[:]

    def before_a_frozen_weight(self):
        self.weight().requires_grad_(False)

    def before_no_gradients(self):
        self.net.zero_grad()

    with_hooks_on_the_weights = before_hooks_on_the_weights
    with_a_frozen_weight = before_a_frozen_weight

    def with_a_hook_that_steps(self):
        for name, each in self.net.named_parameters():
            step = self.hook(name, lambda weight: [weight.detach().add_(1), None][1])
            self.undo.enter_context(each.register_post_accumulate_grad_hook(step))

    def with_a_hook_on_a_weights_node(self):
        node = torch.autograd.graph.get_gradient_edge(self.weight()).node
        self.undo.enter_context(node.register_prehook(self.hook("accumulator", _doubled)))

    def with_a_hook_on_a_tensor(self):
        hook = self.hook("tensor", lambda grad: None if grad is None else grad * 2)
        self.undo.enter_context(self.chance.choice(self.tensors() or self.results).register_hook(hook))

    def with_a_retained_gradient(self):
        self.chance.choice(self.tensors() or self.results).retain_grad()

    def with_a_hook_after_a_node(self):
        self.result().grad_fn.register_hook(self.hook("after", _doubled))

    def with_a_hook_before_a_node(self):
        self.result().grad_fn.register_prehook(self.hook("before", _doubled))

    def with_a_write_to_the_input(self):
        if self.x is not None:
            self.chance.choice([self.x.detach(), self.x.data]).add_(1)

    def with_a_write_by_numpy(self):
        self.chance.choice([self.array, self.memory])[...] = self.matrix()

    def with_a_write_to_a_result(self):
        result = self.chance.choice(self.results)
        self.chance.choice([result, result.detach(), result.data]).mul_(2)

    def with_a_write_that_needs_grad(self):
        self.result().mul_(self.weight()[0, 0])

    def with_a_write_that_gives_a_result_grad(self):
        result = self.chance.choice(self.results)
        if any(each is result._base or each._base is result for each in self.results):
            result.add_(self.weight()[0, 0])

    def with_a_write_to_a_weight(self):
        self.chance.choice([(weight := self.weight()).detach(), weight.data]).add_(0.5)

    def with_other_memory_for_a_weight(self):
        self.weight().data = torch.from_numpy(self.matrix())

    def with_a_result_detached(self):
        if (result := self.result()).requires_grad:
            result.detach_()

    def with_an_undefined_gradient(self):
        place = self.chance.randrange(len(self.results))
        self.results[place] = Undefined.apply(self.results[place])

    def with_a_saved_gradient(self):
        weight = self.weight()
        weight.grad = torch.from_numpy(self.matrix())
        self.results.append((self.net.w * weight.grad).sum())

    def with_a_sparse_gradient(self):
        if (result := self.results[0]).dim() == 2:
            self.results[0] = functional.embedding(torch.tensor([1, 1]), result, sparse=True)

    def with_the_input_dropped(self):
        if self.x is not None:
            reference, storage = weakref.ref(self.x), StorageWeakRef(self.x.untyped_storage())
            self.watched += lambda: reference() is not None, lambda: not storage.expired()
        self.x = self.leaf = None

    def with_a_result_dropped(self):
        if len(self.results) > 1 and (result := self.results.pop(0)).requires_grad:
            reference = weakref.ref(result)
            self.watched.append(lambda: reference() is not None)

    def pass_plain(self):
        self.loss().backward()

    def pass_retained(self):
        self.loss().backward(retain_graph=True)

    def pass_from_several(self):
        roots = self.some(self.results)
        torch.autograd.backward(roots, [torch.ones_like(each) for each in roots], self.chance.random() < 0.5)

    def pass_to_some(self):
        self.loss().backward(inputs=self.some(self.tensors()) or None, retain_graph=self.chance.random() < 0.3)

    def pass_returning(self):
        keeps = self.chance.random() < 0.3
        return torch.autograd.grad(self.loss(), self.some(self.tensors()), allow_unused=True, retain_graph=keeps)

    def pass_of_second_order(self):
        slopes = torch.autograd.grad(self.loss(), self.some(self.tensors()), allow_unused=True, create_graph=True)
        self.note("slopes", slopes)
        penalty = sum(each.square().sum() for each in slopes if each is not None and not each.is_sparse)
        if not torch.is_tensor(penalty) or self.chance.random() < 0.3:
            return (penalty + self.loss()).backward()
        return torch.autograd.grad(penalty, self.tensors(), allow_unused=True)

    def pass_of_a_batch(self):
        rows = torch.arange(2.0 * (result := self.result()).numel(), dtype=result.dtype).view(2, *result.shape)
        return torch.autograd.grad(result, self.tensors(), rows, True, is_grads_batched=True, allow_unused=True)

    def pass_under_vmap(self):
        rows = torch.arange(2.0 * (result := self.result()).numel(), dtype=result.dtype).view(2, *result.shape)
        weight = self.weight()
        return torch.vmap(lambda row: torch.autograd.grad(result, weight, row, retain_graph=True)[0])(rows)

    def pass_in_anomaly_mode(self):
        with torch.autograd.set_detect_anomaly(True):
            self.loss().backward()


def _copy(tensor):
    """A hook gets a batched tensor as it is, which is of no use outside its `vmap`."""
    is_batched = torch._C._functorch.is_legacy_batchedtensor(tensor) or torch._C._functorch.is_batchedtensor(tensor)
    return torch.tensor(tensor.shape) if is_batched else tensor.detach().to_dense().clone()


def _doubled(grads, *_):
    return tuple(None if each is None else each * 2 for each in grads)


BEFORE, BETWEEN, PASSES = (
    [name for name in vars(Step) if name.startswith(each)] for each in ("before_", "with_", "pass_")
)
WARM_UP, SURPRISING = 8, 4  # steps


def run(seed, text, fuses):
    """Return a program's log, and whether the last plain step had a fused node."""
    chance, log = random.Random(seed), []
    scope = {"torch": torch, "F": functional, "smallops": smallops, "index": torch.tensor([[0, 0, 2]] * 3)}
    exec(text, scope := scope | {"Surrogate": Surrogate, "Reversed": Reversed})
    net, kind_of_input, was_fused = scope["Net"](), chance.randrange(3), False
    call = smallops.fuse(net) if fuses else net
    torch.default_generator.manual_seed(seed)
    for count in range(WARM_UP + SURPRISING):
        step = Step(net, call, random.Random(chance.random()), log)
        if not count:
            net.u, net.w = (torch.nn.Parameter(torch.from_numpy(step.matrix())) for _ in range(2))
        if count < WARM_UP:
            step.run(kind_of_input, ["before_no_gradients"], [], ["pass_plain"])
            was_fused = any(type(each.grad_fn).__name__ == "FusedBackward" for each in _with_bases(step.results))
            continue
        before = chance.sample(BEFORE, chance.choice([0, 0, 0, 1]))
        passes = chance.choices([*PASSES, *["pass_plain"] * 3], k=chance.randint(1, 3))
        step.run(kind_of_input, before, chance.choices(BETWEEN, k=chance.randrange(4)), passes)
    return log, was_fused


def _with_bases(tensors):
    return [each if each._base is None else each._base for each in tensors]


def check(seed):
    """Return the way in which a program was sped up, and whether it came to have a fused node."""
    text, way = program_of(random.Random(seed)), ("fuse", "accelerate", "both")[seed % 3]
    expected, _ = run(seed, text, fuses=False)
    with contextlib.nullcontext() if way == "fuse" else impatient(record=way == "accelerate"):
        found, was_fused = run(seed, text, fuses=way != "accelerate")
    for place, (ours, theirs) in enumerate(zip([*found, None], [*expected, None], strict=False)):
        try:
            (values, form), (right_values, right_form) = tree_flatten(ours), tree_flatten(theirs)
            assert (values[:1], form) == (right_values[:1], right_form), f"{ours} is not {theirs}"
            torch.testing.assert_close(values[1:], right_values[1:], rtol=1e-7, atol=1e-8, equal_nan=True)
        except (AssertionError, TypeError) as error:
            start = max((at for at in range(place) if expected[at][0] == "drawn"), default=0)
            steps = [what for what, _ in expected[start + 1 : place + 1] if what not in ("gradients", "alive")]
            raise AssertionError(
                f"{error}\n{ours}\n{theirs}\n# seed {seed}, under {way}, after {steps}\n{text}"
            ) from None
    return way, was_fused


fuzz = functools.partial(tally, check)


if __name__ == "__main__":
    torch.set_num_threads(1)
    first, count = map(int, sys.argv[1:])
    print("Programs by their way, and by whether they had a fused node:", dict(fuzz(range(first, first + count))))
