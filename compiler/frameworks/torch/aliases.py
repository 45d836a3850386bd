"""The graph of a .pt2 with none of the file's text in it.

torch pastes a program's names, strings and sizes into Python source, and runs that. So each name becomes an alias,
each operator and option is looked up in a closed set, and a string in any other place is an error.
"""

from __future__ import annotations

import ast
import re
import string
from typing import Any

import torch
from torch._export.serde import serialize
from torch._functorch import predispatch

from tosakit.runtime.base.errors import FileError

_NAMES = {
    *("name", "as_name", "fqn", "user_input_name", "parameter_name", "buffer_name", "tensor_constant_name"),
    "as_string",  # outside an op's arguments it is an input or an output, which nothing computes with
}
_KEYED_BY_NAME = {"tensor_values", "sym_int_values", "sym_bool_values", "sym_float_values"}
_FUNCTIONS = {
    f"{function.__module__}.{function.__name__}"
    for function in (*serialize._SYM_OPS, *vars(predispatch).values())
    if not isinstance(function, torch._ops.OpOverload | type)
    and getattr(function, "__module__", "") in ("_operator", "math", "torch", predispatch.__name__)
}
_OPTIONS = {
    *("", "none", "tanh", "floor", "trunc", "constant", "reflect", "replicate", "circular", "same", "valid", "ij"),
    *("sum", "prod", "mean", "amax", "amin", "add", "multiply", "left", "right", "forward", "backward", "ortho", "xy"),
    *("fro", "nuc", "linear", "lower", "higher", "midpoint", "nearest", "U", "L", "reduced", "complete", "r"),
    *("cpu", "cuda"),
    *("error", "different", "SYMMETRIC", "SYMMETRIC_NO_CLIPPING_ERR", "ASYMMETRIC", "INT", "FLOAT", "NONE"),
}
_FLOATS = {"Infinity", "-Infinity", "NaN"}
_SIZE_WORDS = {
    *("Symbol", "Integer", "Rational", "Float", "true", "false", "Identity", "Add", "Mul", "Pow", "Max", "Min", "Abs"),
    *("Mod", "PythonMod", "FloorDiv", "CleanDiv", "CeilDiv", "IntTrueDiv", "FloatTrueDiv", "FloatPow", "PowByNatural"),
    *("Equality", "Unequality", "LessThan", "StrictLessThan", "GreaterThan", "StrictGreaterThan", "And", "Or", "Not"),
    *("ToFloat", "TruncToInt", "CeilToInt", "FloorToInt", "RoundToInt", "TruncToFloat", "Where"),
    *("integer", "positive", "nonnegative", "real", "precision"),
}
SYMBOL = re.compile(r"(s|u|zf|zuf)[0-9]+")


class Aliases:
    def __init__(self) -> None:
        self._aliases = {"": ""}

    @property
    def text(self) -> dict[str, str]:
        """What each alias stands for."""
        return {alias: text for text, alias in self._aliases.items()}

    def __call__(self, text: str) -> str:
        return self._aliases.setdefault(text, f"t{len(self._aliases)}")

    def rewritten(self, value: Any, key: str = "") -> Any:
        """A part of the graph's JSON, which stands under `key`."""
        if isinstance(value, list):
            return [self.rewritten(item, key) for item in value]
        if key in _KEYED_BY_NAME:
            return {self(name): self.rewritten(item) for name, item in value.items()}
        if key in ("device", "as_device"):
            return {"type": "cpu", "index": None}
        if key == "nodes":
            return self._node(value)
        if key in ("as_custom_obj", "custom_obj", "as_string_to_argument", "custom_obj_values") and value:
            raise FileError("its graph uses objects that are not tensors; export a model of tensors and torch's ops")
        if isinstance(value, dict):  # torch looks these keys up among its fields, and never keeps them
            return {field: self.rewritten(item, field) for field, item in value.items()}
        if not isinstance(value, str) or (key.startswith("as_float") and value in _FLOATS):
            return value
        if key in _NAMES:
            return self(value)
        if key == "expr_str":
            return _size_formula(ast.parse(value, mode="eval").body)
        raise FileError(f"it is damaged: its graph has the text {value!r} where none belongs")

    def _node(self, node: dict[str, Any]) -> dict[str, Any]:
        target, parameters = _operator(node["target"])
        inputs = []
        for item in node["inputs"]:
            if "as_string" not in item["arg"]:
                argument = self.rewritten(item["arg"])
            else:
                argument = {"as_string": _option(target, item["arg"]["as_string"])}
            if item["name"] and parameters is not None and item["name"] not in parameters:
                raise FileError(f"it is damaged: {target} has no argument {item['name']!r}")
            name = self(item["name"]) if parameters is None else item["name"]
            inputs.append({"name": name, "arg": argument, **self.rewritten({"kind": item.get("kind")})})
        rest = self.rewritten({key: node.get(key) for key in ("name", "outputs", "is_hop_single_tensor_return")})
        return {"target": target, "inputs": inputs, "metadata": self._place(node["metadata"]), **rest}

    def _place(self, metadata: dict[str, str]) -> dict[str, str]:
        layers = [entry.split(",") for entry in metadata.get("nn_module_stack", "").split(";")]
        stack = ";".join(f"m{i},{self(layer[1])},m" for i, layer in enumerate(layers) if len(layer) > 2)
        return {"stack_trace": self(metadata.get("stack_trace", "")), "nn_module_stack": stack or "m,,m"}


def _operator(target: str) -> tuple[str, set[str] | None]:
    """The operator's name, and those of its arguments if it has a schema."""
    if target in _FUNCTIONS:
        return target, None
    match target.split("."):
        case ["torch", "ops", "higher_order", name] if name in torch._ops._higher_order_ops:
            return target, None
        case ["torch", "ops", namespace, name, overload]:
            op = getattr(getattr(getattr(torch.ops, namespace), name, None), overload, None)
            if isinstance(op, torch._ops.OpOverload):
                return f"torch.ops.{op}", {argument.name for argument in op._schema.arguments}
    raise FileError(f"it calls {target!r}, which is not a torch operator; if a package adds it, import that first")


def _option(target: str, text: str) -> str:
    if text in _OPTIONS:
        return text
    if "assert" in target or "_print" in target:  # a message
        return ""
    if "aten.einsum" in target and re.fullmatch(r"[A-Za-z,.\-> ]*", text):
        letters = "".join(sorted(set(text) & set(string.ascii_letters)))  # in order, which an implicit result follows
        return text.translate(str.maketrans(letters, "".join(sorted(string.ascii_letters))[: len(letters)]))
    raise FileError(f"it gives {target} the option {text!r}, which tosakit does not know; pass the program in memory")


def _size_formula(node: ast.AST) -> str:
    """Written anew from numbers, symbols and SymPy's functions."""
    match node:
        case ast.Name(word) if word in _SIZE_WORDS:
            return word
        case ast.Constant(int() | float() as number):
            return repr(number)
        case ast.Call(ast.Name("Float"), [ast.Constant(number), *_]):
            return f"Float('{float(str(number))}')"
        case ast.Constant(str() as symbol) if SYMBOL.fullmatch(symbol):
            return repr(symbol)
        case ast.UnaryOp(ast.USub(), operand):
            return f"-{_size_formula(operand)}"
        case ast.keyword(word, value) if word in _SIZE_WORDS:
            return f"{word}={_size_formula(value)}"
        case ast.Call(function, operands, keywords):
            return f"{_size_formula(function)}({', '.join(map(_size_formula, [*operands, *keywords]))})"
    raise FileError(f"a size holds {ast.unparse(node)!r}, which is not plain arithmetic")
