"""Everything public must work for good, so it is listed in tests/surface.txt and changes only on purpose.

After adding to it: python -m tests.test_surface > tests/surface.txt
"""

import argparse
import inspect
import re
import sys
from functools import cached_property

import tosakit
from tests.environment import ROOT
from tosakit import cli, passes

# Other packages of ours use these, so they have no underscore. The manual does not offer them.
INTERNAL = re.compile(
    r"\w+\.mlir|Module\.(bytecode|function|variable)|Function\.(describe|returns)|Origin\.(of|location)"
    r"|Peaks\.least_seconds"
)


def parameters(function):
    found = inspect.signature(function).parameters.values()
    bare = [parameter.replace(annotation=parameter.empty) for parameter in found if parameter.name != "self"]
    return str(inspect.Signature(bare))


def classes_in(annotation, module):
    """Our classes that an annotation names."""
    found = (vars(sys.modules[module]).get(word) for word in re.findall(r"\w+", str(annotation)))
    return [kind for kind in found if inspect.isclass(kind) and kind.__module__.startswith("tosakit")]


def members(kind):
    """Each public member as its text, its annotation and the module that defines it."""
    for base in (base for base in kind.__mro__ if base.__module__.startswith("tosakit")):
        for name, annotation in inspect.get_annotations(base).items():
            yield name, annotation, base.__module__
        for name, value in vars(base).items():
            function = value.fget if isinstance(value, property) else getattr(value, "func", getattr(base, name, None))
            if inspect.isroutine(function):
                called = "" if isinstance(value, property | cached_property) else parameters(function)
                yield name + called, getattr(function, "__annotations__", {}).get("return"), base.__module__


def python_surface():
    """The exported names, and the members of every class that they lead to."""
    from tosakit.compiler.frontends.tflite import CustomOp
    from tosakit.pipeline.optimize import PassReport

    pending, seen = [CustomOp, PassReport], set()  # these are handed to callbacks
    for prefix, module in (("tosakit", tosakit), ("tosakit.passes", passes), ("tosakit.passes.tosa", passes.tosa)):
        for name in module.__all__:
            value = getattr(module, name)
            if inspect.isfunction(value):
                pending += classes_in(value.__annotations__.get("return"), value.__module__)
            elif inspect.isclass(value):
                pending.append(value)
            yield f"{prefix}.{name}{parameters(value) if inspect.isfunction(value) else ''}"
    while pending:
        if (kind := pending.pop()) not in seen:
            seen.add(kind)
            for text, annotation, module in members(kind):
                if not text.startswith("_") and not INTERNAL.fullmatch(f"{kind.__name__}.{text.partition('(')[0]}"):
                    pending += classes_in(annotation, module)
                    yield f"{kind.__name__}.{text}"


def command_surface():
    [commands] = [a for a in cli.build_parser(list(cli.COMMANDS))._actions if isinstance(a, argparse._SubParsersAction)]
    for command, parser in commands.choices.items():
        for action in parser._actions:
            if action.dest != "help":
                choices = f" {'|'.join(action.choices)}" if action.choices else ""
                yield f"tosakit {command} {' '.join(action.option_strings) or action.metavar}{choices}"


def surface():
    return sorted({*python_surface(), *command_surface()})


def test_the_public_surface_is_the_listed_one():
    listed, found = set((ROOT / "tests/surface.txt").read_text(encoding="utf-8").splitlines()), set(surface())
    assert sorted(listed - found) == [], "these were removed or changed, which breaks users"
    assert sorted(found - listed) == [], "list these if they are to be kept for good, or else make them private"


if __name__ == "__main__":
    print("\n".join(surface()))
