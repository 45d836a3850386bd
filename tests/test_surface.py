"""What the manual shows must work for good, so it is listed in tests/surface.txt and changes only on purpose.

After adding to the manual: python -m tests.test_surface
"""

import argparse
import inspect
import itertools
import re
import sys
from functools import cache, cached_property

import tosakit
from tests.environment import ROOT
from tosakit import cli, passes

LIST = ROOT / "tests/surface.txt"
# The manual has these words for something else.
NOT_SHOWN = re.compile(
    r"\w+\.mlir|Module\.(bytecode|function|variable)|Function\.(describe|returns)|Origin\.(of|location)"
    r"|Signature\.padding|DataSet\.(of|samples|examples)|Exported\.(functions|notes)|Snapshot\.(model|arrays)"
)


@cache
def shown():
    """The words and flags of the manual's code."""
    pages = [path.read_text(encoding="utf-8") for path in (ROOT / "README.md", *(ROOT / "docs").glob("*.md"))]
    code = [piece for page in pages for piece in re.findall(r"```.*?```|`[^`]+`", page, re.DOTALL)]
    return set(re.findall(r"(?<![\w-])--?[a-z][\w-]*|\w+", " ".join(code)))


def parameters_of(function):
    """The positional ones as one promise, since their order is part of it, and each keyword as another."""
    found = inspect.signature(function).parameters.values()
    bare = [parameter.replace(annotation=parameter.empty) for parameter in found if parameter.name != "self"]
    keywords = [p for p in bare if p.kind == p.KEYWORD_ONLY and p.default is not p.empty]
    return [str(inspect.Signature([p for p in bare if p not in keywords])), *map(str, keywords)]


def classes_in(annotation, module):
    """Our classes that an annotation names."""
    found = (vars(sys.modules[module]).get(word) for word in re.findall(r"\w+", str(annotation)))
    return [kind for kind in found if inspect.isclass(kind) and kind.__module__.startswith("tosakit")]


def members(kind):
    """Each member that the class itself defines: its name, its function if it is called, and its annotation."""
    for name, annotation in inspect.get_annotations(kind).items():
        yield name, None, annotation
    for name, value in vars(kind).items():
        function = value.fget if isinstance(value, property) else getattr(value, "func", getattr(kind, name, None))
        if inspect.isroutine(function):
            called = None if isinstance(value, property | cached_property) else function
            yield name, called, getattr(function, "__annotations__", {}).get("return")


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
            if name in shown():
                is_function = inspect.isfunction(value)
                yield (f"{prefix}.{name}", parameters_of(value)) if is_function else (prefix, [name])
    while pending:
        if (kind := pending.pop()) not in seen and kind.__module__.startswith("tosakit"):
            seen.add(kind)
            pending += kind.__bases__
            for name, called, annotation in members(kind):
                if name in shown() and name[0] != "_" and not NOT_SHOWN.fullmatch(text := f"{kind.__name__}.{name}"):
                    pending += classes_in(annotation, kind.__module__)
                    yield (text, parameters_of(called)) if called else (kind.__name__, [name])


def command_surface():
    """Each flag with the commands that take it, and its choices."""
    [commands] = [a for a in cli.build_parser(list(cli.COMMANDS))._actions if isinstance(a, argparse._SubParsersAction)]
    yield "commands", list(commands.choices)
    for command, parser in commands.choices.items():
        for action in parser._actions:
            for flag in shown().intersection(action.option_strings) - {"--help", "-h"}:
                yield flag, [command, *(f"={choice}" for choice in action.choices or ())]


def surface():
    return {(name, part) for name, parts in (*python_surface(), *command_surface()) for part in parts}


def test_what_the_manual_shows_is_what_is_listed():
    lines = [line.partition(": ") for line in LIST.read_text(encoding="utf-8").splitlines()]
    listed, found = {(name, part) for name, _, parts in lines for part in parts.split("; ")}, surface()
    assert sorted(listed - found) == [], "these were removed or changed, which breaks users"
    assert sorted(found - listed) == [], "list these if they are to be kept for good, or take them out of the manual"


def test_a_new_keyword_keeps_the_promise_and_a_new_position_breaks_it():
    before = set(parameters_of(lambda function: None))
    assert before < set(parameters_of(lambda function, *, extra=1: None))
    assert not before <= set(parameters_of(lambda extra, function: None))


if __name__ == "__main__":
    groups = itertools.groupby(sorted(surface()), lambda promise: promise[0])
    LIST.write_text("".join(f"{name}: {'; '.join(x[1] for x in group)}\n" for name, group in groups), encoding="utf-8")
