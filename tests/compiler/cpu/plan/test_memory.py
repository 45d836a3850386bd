"""Variables, loops and scatters share memory wherever that is safe, and nowhere else."""

import random

import numpy as np
import pytest

from tests.building import build, run
from tests.compiler.cpu.stages import plan_of
from tests.compiler.frontends.tflite.harness import rand
from tosakit.compiler import tosa
from tosakit.compiler.backend import compile_module
from tosakit.compiler.cpu.codegen.elementwise import RULES
from tosakit.compiler.cpu.plan.accounting import work_of
from tosakit.compiler.tosa.core.module import Module
from tosakit.runtime.abi.signature import TensorSpec
from tosakit.runtime.executable import Executable, manifest_of

SHAPE = (1, 8, 5)
ROW, AT = TensorSpec("row", (1, 1, 64), np.float32), TensorSpec("at", (1, 1), np.int32)


def bytes_written(module):
    [launch] = plan_of(module).functions[0].launches
    return sum(work_of(phase).bytes_written for phase in launch.phases)


UPDATES = {
    "scatter": lambda cache, row, at: tosa.scatter(cache, at, row),
    "reshaped": lambda cache, row, at: tosa.scatter(cache.reshape(1, -1, 32), at, row[:, :, :32]).reshape(cache.shape),
    "slices": lambda cache, row, at: tosa.concat([cache[:, :7], row, cache[:, 8:]], 1),
}


@pytest.mark.parametrize("update", UPDATES.values(), ids=UPDATES)
def test_writing_a_row_of_the_state_copies_nothing_else(update):
    module = Module()
    cache = module.variable("cache", np.zeros((1, 1000, 64), np.float32))
    with module.function("main", [ROW, AT]) as function:
        row, at = function.arguments
        updated = update(cache.read(), row, at)
        cache.write(updated)
        function.returns([tosa.gather(updated, at)])
    assert 0 < bytes_written(module) < 3 * 64 * 4


def test_a_scatter_works_in_place_only_if_its_source_dies():
    x, row, at = rand((1, 100, 64)), rand(ROW.shape), np.int32([[3]])

    def dying(x, row, at):
        return tosa.scatter(x + 1, at, row)

    def needed(x, row, at):
        old = x + 1
        return tosa.scatter(old, at, row) * old

    assert bytes_written(build(dying, x, row, at)) // x.nbytes == 1
    assert bytes_written(build(needed, x, row, at)) // x.nbytes == 3


class InNumpy:
    def __init__(self, initial):
        self.state = list(initial)

    def read(self, number):
        return self.state[number]

    def write(self, number, value):
        self.state[number] = value

    def scatter(self, rows, at, source):
        return np.where(np.arange(8)[:, None] == at, source[:, :1], rows)

    def splice(self, rows, source):
        return np.concatenate([rows[:, :2], source[:, 5:6], rows[:, 3:]], 1)

    def reverse(self, rows):
        return rows[:, ::-1]

    def choose(self, x, branches, values):
        return branches[0 if x[0, 0, 0] & 1 else 1](values)

    def repeat(self, x, body, values):
        for _ in range(x[0, 0, 0] & 3):
            values = body(values)
        return values


class InTosa:
    def __init__(self, variables):
        self.variables = variables

    def read(self, number):
        return self.variables[number].read()

    def write(self, number, value):
        self.variables[number].write(value)

    def scatter(self, rows, at, source):
        return tosa.scatter(rows, tosa.const(np.int32([[at]])), source[:, :1])

    def splice(self, rows, source):
        return tosa.concat([rows[:, :2], source[:, 5:6], rows[:, 3:]], 1)

    def reverse(self, rows):
        return tosa.reverse(rows, 1)

    def choose(self, x, branches, values):
        return tosa.cond_if((x[0, 0, 0] & 1) > 0, *(lambda *xs, f=f: f(list(xs)) for f in branches), values)

    def repeat(self, x, body, values):
        trip = lambda left, *xs: [left - 1, *body(list(xs))]  # noqa: E731
        return tosa.while_loop(lambda left, *_: left > 0, trip, [x[0, 0, 0] & 3, *values])[1:]


def random_program(machine, seed, values, depth=0):
    """Three values to three others, through the variables and control flow of either machine."""
    dice, values = random.Random(seed), list(values)

    def inner():
        inner_seed = dice.random()
        return lambda given: random_program(machine, inner_seed, given, depth + 1)

    for _ in range(dice.randint(0, 12 >> depth)):
        a, b, variable = dice.choice(values), dice.choice(values), dice.randrange(2)
        match dice.randrange(9 if depth < 2 else 7):
            case 0:
                values.append(machine.read(variable))
            case 1:
                machine.write(variable, a)
            case 2:
                values.append(machine.scatter(a, dice.randrange(8), b))
            case 3:
                values.append(machine.splice(a, b))
            case 4:
                values.append(machine.reverse(a))
            case 5:
                values.append(a + b + 1)
            case 6:
                values.append(abs(a - b))
            case 7:
                values += machine.choose(a, [inner(), inner()], dice.choices(values, k=3))
            case 8:
                values += machine.repeat(a, inner(), dice.choices(values, k=3))
    return dice.choices(values[-4:], k=3)


@pytest.mark.parametrize(("seeds", "leaves_ops"), [(range(40), False), (range(100, 105), True)])
@pytest.mark.slow
def test_random_programs(seeds, leaves_ops, monkeypatch):
    if leaves_ops:
        monkeypatch.delitem(RULES, "tosa.abs")
    initial = [rand(SHAPE, "int32", 0, 99, seed=seed) for seed in range(2)]
    module = Module()
    for seed in seeds:
        machine = InTosa([module.variable(str(seed), array) for array in initial])
        with module.function(f"f{seed}", [TensorSpec(name, SHAPE, np.int32) for name in "abc"]) as function:
            function.returns(random_program(machine, seed, function.arguments))
    executable = Executable(compile_module(module, threads=1))
    assert bool(manifest_of(executable).kernels.left_to_iree) == leaves_ops
    for _ in range(2):
        for seed in seeds:
            machine = InNumpy(initial)
            for call in range(4):
                inputs = [rand(SHAPE, "int32", 0, 99, seed=10 * call + i) for i in range(3)]
                got = executable.signatures[f"f{seed}"](*inputs)
                np.testing.assert_array_equal(got, random_program(machine, seed, inputs), f"seed {seed}")
        executable.reset()


def test_a_tensor_that_is_put_together_on_both_sides_of_an_op_of_iree(monkeypatch):
    monkeypatch.delitem(RULES, "tosa.abs")
    x = rand((4, 6))
    module = build(lambda x: tosa.concat([x + 1, abs(x * 2) - 1], 1), x)
    assert len(plan_of(module).functions[0].launches) == 2
    np.testing.assert_array_equal(run(module, x)[0], np.concatenate([x + 1, abs(x * 2) - 1], 1))
