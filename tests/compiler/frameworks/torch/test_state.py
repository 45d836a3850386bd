"""What a model remembers between calls is state of the compiled model, or else the model is refused."""

import copy
import functools
import itertools
import pickle
import random
import sys
import sysconfig
import types
import warnings

import numpy as np
import pytest

import tosakit
from tests.compiler.frontends.torch.harness import assert_agree, floats, torch

nn = torch.nn
CALLS = [floats(1, 3) for _ in range(4)]


class Stream(nn.Module):
    """`step(self, x)` is its forward. Attributes whose names start with `buffer` are registered."""

    def __init__(self, step, **attributes):
        super().__init__()
        self.step = step
        for name, value in attributes.items():
            self.register_buffer(name, value) if name.startswith("buffer") else setattr(self, name, value)

    def forward(self, x):
        return self.step(self, x)


class Box:
    def __init__(self, value):
        self.value = value


def rebound_buffer(self, x):
    self.buffer = self.buffer + x
    return self.buffer


def previous_input(self, x):
    y, self.h = self.h, x
    return y


def written_attribute(self, x):
    self.h[:, 1:].add_(x[:, 1:])
    return self.h * 2


def advanced(self, x):
    self.position += 1
    return x + self.position


def averaged_weight(self, x):
    self.weight.data.mul_(0.5).add_(x)
    return self.weight * 2


def swapped(self, x):
    self.a, self.b = self.b + x, self.a
    return self.a - 2 * self.b


def lstm_state(self, x):
    y, self.state = self.lstm(x, self.state)
    return y


def in_containers(self, x):
    self.frames.append(x)
    self.table["box"].value = self.table["box"].value * 0.5 + self.frames.pop(0)
    return self.table["box"].value


def buffer_known_twice(self, x):
    self.box.value.add_(x)
    return self.buffer + 1


def through_data(self, x):
    self.buffer.data += x
    return self.buffer + 1


def data_replaced(self, x):
    self.buffer.data = self.buffer + x
    return self.buffer + 1


def streams():
    def zeros():
        return torch.zeros(1, 3)

    shared, known_twice = zeros(), zeros()
    return nn.ModuleList(
        [
            Stream(rebound_buffer, buffer=zeros()),
            Stream(previous_input, h=zeros()),
            Stream(written_attribute, h=zeros()),
            Stream(swapped, a=shared, b=shared),
            Stream(lstm_state, lstm=nn.LSTM(3, 3), state=(zeros(), zeros())),
            Stream(in_containers, frames=[zeros(), zeros() + 1], table={"box": Box(zeros())}),
            Stream(buffer_known_twice, buffer=known_twice, box=Box(known_twice)),
            Stream(advanced, position=torch.zeros(1)),
            Stream(averaged_weight, weight=nn.Parameter(zeros(), requires_grad=False)),
            Stream(through_data, buffer=zeros()),
        ]
    )


def eager_results(model):
    with torch.no_grad():
        return [[y.clone() for y in model(x)] for x in CALLS]


@pytest.mark.parametrize("backend", ["tuned", pytest.param("iree", marks=pytest.mark.slow)])
def test_tensors_that_outlive_a_call_are_state(backend):
    model = Stream(lambda self, x: [part(x) for part in self.parts], parts=streams())
    expected = eager_results(copy.deepcopy(model))
    exe = tosakit.compile(model, (CALLS[0],), backend=backend, threads=1)
    for _ in range(2):
        for x, results in zip(CALLS, expected, strict=True):
            assert_agree(exe(x), results)
        exe.reset()
    assert tosakit.verify(model, (CALLS[0],)).ok
    for got, results in zip(eager_results(model), expected, strict=True):  # the model is as it was
        assert_agree([y.numpy() for y in got], results)


TOTAL = torch.zeros(1, 3)


def test_a_closure_and_a_global_are_state():
    previous, inner = torch.ones(1, 3), Stream(rebound_buffer, buffer=torch.zeros(1, 3))

    def step(x):
        global TOTAL
        nonlocal previous
        TOTAL, previous = TOTAL + previous, x
        return [TOTAL + inner(x)]

    exe = tosakit.compile(step, (CALLS[0],), threads=1)
    for x, results in zip(CALLS, eager_results(step), strict=True):
        assert_agree(exe(x), results)


def test_a_class_a_slot_and_a_default_argument_are_state():
    class Slotted:
        __slots__ = ("h",)

    class Model(nn.Module):
        total = torch.zeros(1, 3)

        def __init__(self):
            super().__init__()
            self.slotted = Slotted()
            self.slotted.h = torch.ones(1, 3)

        def forward(self, x, previous=[torch.zeros(1, 3)]):  # noqa: B006, B008
            Model.total, self.slotted.h, previous[0] = Model.total + previous[0], self.slotted.h * x, x
            return [Model.total, self.slotted.h]

    model = Model()
    exe = tosakit.compile(model, (CALLS[0],), threads=1)
    for x, results in zip(CALLS, eager_results(model), strict=True):
        assert_agree(exe(x), results)


STORE = """
total = torch.zeros(1, 3)

def add(x):
    def inner():
        global total
        total = total + x
    inner()
    return total

class Adder(torch.nn.Module):
    def forward(self, x):
        return [add(x)]
"""


def imports_it(x):
    import store

    return [store.add(x)]


@pytest.mark.parametrize("installed", [False, True])
def test_a_variable_of_another_module_is_state(installed, monkeypatch):
    store = types.ModuleType("store")
    store.torch, store.__file__ = torch, f"{sysconfig.get_path('purelib') if installed else ''}/store.py"
    monkeypatch.setitem(sys.modules, "store", store)
    exec(compile(STORE, store.__file__, "exec"), vars(store))
    before = store.total
    exe = tosakit.compile(store.Adder() if installed else imports_it, (CALLS[0],), threads=1)
    assert store.total is before
    assert_agree([exe(x) for x in CALLS], list(torch.stack(CALLS).cumsum(0)))


def test_a_failed_load_leaves_the_model_as_it_was():
    def step(self, x):
        self.seen.add(1)
        return x if advanced(self, x).sum() > 0 else -x

    model = Stream(step, position=torch.zeros(1), seen=set())
    with pytest.raises(tosakit.Error, match="depends on a tensor's values"):
        tosakit.load(model, (CALLS[0],))
    assert (model.position.item(), model.seen) == (0, set())


def test_verify_leaves_alone_what_its_first_call_happens_not_to_change():
    model = Stream(through_data, buffer=torch.zeros(1, 3))
    assert tosakit.verify(model, (torch.zeros(1, 3),)).ok
    assert not model.buffer.any()


def test_memos_and_hooks_keep_no_traced_tensor():
    table, seen = functools.cache(lambda size: torch.arange(size)), {}
    model = Stream(lambda self, x: x + table(3))
    model.register_forward_hook(lambda layer, inputs, y: seen.update(y=y))
    tosakit.load(model, (CALLS[0],))
    assert not seen
    assert table(3).tolist() == [0, 1, 2]


def test_gradients_carry_state_too():
    model = Stream(lambda self, x: x * rebound_buffer(self, x.detach()), buffer=torch.zeros(1, 3))
    exe = tosakit.compile(tosakit.load(model, (CALLS[0],), gradients=True), threads=1)
    gradients = [exe(x, torch.ones(1, 3))[1] for x in CALLS]
    assert_agree(gradients, list(torch.stack(CALLS).cumsum(0)))


def starts_as_none(self, x):
    self.h = x if self.h is None else self.h + x
    return self.h


def counted(self, x):
    self.h += 1
    return x * float(self.h)


def growing(self, x):
    self.h = torch.cat([self.h, x])
    return self.h.sum(0)


def listed(self, x):
    self.h.append(x)
    return torch.stack(self.h).mean(0)


def first_call_differs(self, x):
    y, self.h = x * (1 if self.h else 2), False
    return y


def counts_to_a_hundred(self, x):
    self.h += 1
    return x * (2 if self.h > 100 else 1)


def in_a_set(self, x):
    self.h.add(len(self.h))
    return x * (2 if len(self.h) > 100 else 1)


def against_the_first_input(self, x):
    self.h = x if self.h is None else self.h
    return x - self.h


def read_by_another_name(self, x):
    self.h[0].append(0)
    return x * (2 if len(self.h[1]) > 100 else 1)


@pytest.mark.parametrize(
    ("step", "start"),
    [
        (starts_as_none, None),
        (counted, 0),
        (counted, np.zeros(())),
        (growing, torch.zeros(1, 3)),
        (listed, []),
        (first_call_differs, True),
        (counts_to_a_hundred, 0),
        (in_a_set, set()),
        (against_the_first_input, None),
        (read_by_another_name, [[]] * 2),
        (lambda self, x: x * next(self.h), itertools.cycle([1, 1, 2])),
        (lambda self, x: x * self.h(), iter([1, 1, 2]).__next__),
        (lambda self, x: x * (self.h.random() < 2), random.Random(0)),
        (lambda self, x: x * self.h.random(), np.random.default_rng(0)),
    ],
)
def test_state_that_is_no_tensor_of_one_shape_is_refused(step, start):
    def described(value):
        return value.tolist() if isinstance(value, torch.Tensor) else pickle.dumps(value)

    model, before = Stream(step, h=start), described(start)
    with pytest.raises(tosakit.Error, match=r"results depend on (the iterator )?h\b.*keep state in tensors"):
        tosakit.load(model, (CALLS[0],))
    assert described(model.h) == before


def test_pythons_own_random_numbers_are_refused():
    before = random.getstate()
    with pytest.raises(tosakit.Error, match=r"results depend on .*random"):
        tosakit.load(lambda x: x * random.random(), (CALLS[0],))
    assert random.getstate() == before


def test_assigning_to_data_is_refused():
    with pytest.raises(tosakit.Error, match="use copy_"):
        tosakit.load(Stream(data_replaced, buffer=torch.zeros(1, 3)), (CALLS[0],))


def test_state_that_overlaps_other_state_is_refused():
    whole = torch.zeros(2, 3)
    with pytest.raises(tosakit.Error, match="shares its memory"):
        tosakit.load(Stream(written_attribute, h=whole[:1], whole=whole), (CALLS[0],))


@pytest.mark.filterwarnings("error::UserWarning")
def test_what_is_remembered_to_no_effect_is_not_state():
    def step(self, x):
        if self.grid is None:
            self.grid = torch.arange(3.0)
        self.last = self.dense(x + self.grid)
        self.calls += 1
        self.log.append(self.last.mean())
        return self.last

    with warnings.catch_warnings(action="ignore"):
        dense = nn.utils.weight_norm(nn.Linear(3, 3))
    model = Stream(step, grid=None, last=torch.zeros(1, 3), calls=0, log=[], dense=dense)
    module = tosakit.load(model, (CALLS[0],))
    assert "tosa.variable" not in str(module)
    assert_agree(tosakit.compile(module, threads=1)(CALLS[1]), model(CALLS[1]))


def in_place(cache, x):
    cache["h"] += x
    return cache["h"] * 2


def replaced(cache, x):
    cache["h"] = cache["h"] + x
    return cache["h"] * 2


@pytest.mark.parametrize("step", [in_place, replaced])
def test_a_write_to_an_input_is_refused_unless_it_is_returned(step):
    examples = ({"h": torch.zeros(1, 3)}, CALLS[0])
    with pytest.raises(tosakit.Error, match=r"changes its input cache\.h"):
        tosakit.load(step, examples)
    returning = tosakit.load(lambda cache, x: (step(cache, x), cache), examples)
    assert len(returning.signatures[0].outputs) == 2
