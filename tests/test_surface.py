"""Everything public must work for good, so it is listed in tests/surface.txt and changes only on purpose.

After adding to it: python -m tests.test_surface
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
    r"\w+\.mlir|(Module|Partition)\.(bytecode|function|variable)|Function\.(describe|returns)|Origin\.(of|location)"
    r"|Peaks\.least_seconds|Signature\.(from_dict|padding)|DataSet\.(of|samples|examples)"
)
LISTED = set((ROOT / "tests/surface.txt").read_text(encoding="utf-8").splitlines())


def lines_of(whole, optional, alone):
    """A listed line stays as it is, and each part that has been added to it since gets a line of its own.

    `whole` writes the line with some of the `optional` parts, and `alone` writes one of them.
    """
    start = whole([]).removesuffix(")")
    for line in sorted((line for line in LISTED if line.startswith(start)), key=len, reverse=True):
        kept = [part for part in optional if re.search(rf"[ |]{re.escape(str(part))}([,)|]|$)", line)]
        if whole(kept) == line:
            return [line, *(alone(part) for part in optional if part not in kept)]
    return [whole(optional)]


def function_lines(name, function):
    found = inspect.signature(function).parameters.values()
    bare = [parameter.replace(annotation=parameter.empty) for parameter in found if parameter.name != "self"]
    optional = [p for p in bare if p.kind == p.KEYWORD_ONLY and p.default is not p.empty]

    def whole(kept):
        return name + str(inspect.Signature([p for p in bare if p in kept or p not in optional]))

    return lines_of(whole, optional, lambda parameter: f"{name}(..., {parameter})")


def flag_lines(name, choices):
    return lines_of(lambda kept: f"{name} {'|'.join(kept)}".rstrip(), choices, lambda choice: f"{name} ...|{choice}")


def classes_in(annotation, module):
    """Our classes that an annotation names."""
    found = (vars(sys.modules[module]).get(word) for word in re.findall(r"\w+", str(annotation)))
    return [kind for kind in found if inspect.isclass(kind) and kind.__module__.startswith("tosakit")]


def members(kind):
    """Each public member as its name, its function if it is called, its annotation and the module that defines it."""
    for base in (base for base in kind.__mro__ if base.__module__.startswith("tosakit")):
        for name, annotation in inspect.get_annotations(base).items():
            yield name, None, annotation, base.__module__
        for name, value in vars(base).items():
            function = value.fget if isinstance(value, property) else getattr(value, "func", getattr(base, name, None))
            if inspect.isroutine(function):
                called = None if isinstance(value, property | cached_property) else function
                yield name, called, getattr(function, "__annotations__", {}).get("return"), base.__module__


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
            yield from function_lines(f"{prefix}.{name}", value) if inspect.isfunction(value) else [f"{prefix}.{name}"]
    while pending:
        if (kind := pending.pop()) not in seen:
            seen.add(kind)
            for name, called, annotation, module in members(kind):
                if not name.startswith("_") and not INTERNAL.fullmatch(text := f"{kind.__name__}.{name}"):
                    pending += classes_in(annotation, module)
                    yield from function_lines(text, called) if called else [text]


def command_surface():
    [commands] = [a for a in cli.build_parser(list(cli.COMMANDS))._actions if isinstance(a, argparse._SubParsersAction)]
    for command, parser in commands.choices.items():
        for action in parser._actions:
            if action.dest != "help":
                name = f"tosakit {command} {' '.join(action.option_strings) or action.metavar}"
                yield from flag_lines(name, list(action.choices or ()))


def surface():
    return sorted({*python_surface(), *command_surface()})


def test_the_public_surface_is_the_listed_one():
    found = set(surface())
    assert sorted(LISTED - found) == [], "these were removed or changed, which breaks users"
    assert sorted(found - LISTED) == [], "list these if they are to be kept for good, or else make them private"


def test_what_is_added_to_a_listed_line_gets_a_line_of_its_own():
    def grown(function, *, extra=1): ...

    def changed(function, extra=1): ...

    name = "tosakit.passes.module_pass"
    assert function_lines(name, grown) == [f"{name}(function)", f"{name}(..., extra=1)"]
    assert function_lines(name, changed) == [f"{name}(function, extra=1)"]
    flag = "tosakit run --backend"
    assert flag_lines(flag, ["tuned", "new", "iree"]) == [f"{flag} tuned|iree", f"{flag} ...|new"]
    assert flag_lines(flag, ["tuned"]) == [f"{flag} tuned"]


if __name__ == "__main__":
    (ROOT / "tests/surface.txt").write_text("\n".join(surface()) + "\n", encoding="utf-8")
