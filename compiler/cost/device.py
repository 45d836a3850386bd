"""An accelerator as data: what it runs, within which limits, and how fast. docs/accelerators.md lists the keys."""

from __future__ import annotations

import difflib
import math
import os
import tomllib
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import MISSING, dataclass, field, fields
from pathlib import Path
from typing import Any, NoReturn, TypeAlias

from tosakit.compiler.formats import profiles
from tosakit.runtime.base.errors import FileError, UsageError
from tosakit.runtime.base.files import decoded, open_file

CHOICES = ("axis", "mode", "rounding_mode", "stride", "scale", "offset")  # limits that list the values allowed

_BUILT_IN = Path(__file__).with_name("devices")
_OPS = (*profiles.MODES, "cond_if", "while_loop", "custom")
_TYPES = ("bool", "int8", "int16", "int32", "int48", "float16", "float32")
_MAXIMA = (
    "max_rank",
    "max_kernel",
    "max_padded_kernel",
    "max_stride",
    "max_padded_stride",
    "max_dilation",
    "max_dilated_stride",
    "max_kernel_height",
    "max_kernel_area",
    "max_channels",
    "max_size",
    "max_batch",
    "max_pixel_count",
    "max_weight_sum",
    "max_bias",
)
_NEEDED_RATES = ("multiply_adds_per_second", "on_chip_bytes_per_second", "off_chip_bytes_per_second")
_RATES = (*_NEEDED_RATES, "depthwise_multiply_adds_per_second", "elements_per_second", "cycles_per_second")
_BLOCKS = ("input_channel_block", "output_channel_block")


@dataclass(frozen=True, kw_only=True)
class Device:
    """An accelerator. The arguments are the keys of its TOML file, which `Device.load` reads.

    `limits` holds for every op, except where it has a table of its own under the op's name.
    """

    name: str
    ops: Sequence[str]
    types: Sequence[str]
    passes: Any = "default"
    limits: Mapping[str, Any] = field(default_factory=dict)
    speed: Mapping[str, Any] = field(default_factory=dict)
    on_chip_bytes: int | None = None

    def __post_init__(self) -> None:
        _require(isinstance(self.name, str) and self.name.strip() != "", "name", "some text", self.name)
        _require(self.name != "host", "name", "another than that of the host's own parts", self.name)
        _check_names("ops", self.ops, _OPS, "a TOSA 1.0 op")
        _check_names("types", self.types, _TYPES, "a type")
        _check_table("limits", self.limits, _LIMITS | dict.fromkeys(self.ops, _check_limits))
        _check_table("speed", self.speed, _SPEEDS)
        if self.speed and (missing := [key for key in _NEEDED_RATES if key not in self.speed]):
            raise UsageError(f"speed.{missing[0]} is missing")
        if self.on_chip_bytes is not None:
            _check_count("on_chip_bytes", self.on_chip_bytes)
        listed = self.passes if isinstance(self.passes, list | tuple) else [self.passes]
        is_pass = all(isinstance(step, str) or hasattr(step, "with_options") for step in listed)
        _require(is_pass, "passes", "a list of passes", self.passes)

    @classmethod
    def load(cls, device: DeviceLike) -> Device:
        """A built-in device by its name, or the one that a TOML file describes."""
        if isinstance(device, Device):
            return device
        if not isinstance(device, str | os.PathLike):
            raise UsageError(f"a device is a name, the path of a TOML file or a tosakit.Device, not {device!r}")
        built_in = {path.stem: path for path in sorted(_BUILT_IN.glob("*.toml"))}
        path = built_in.get(os.fspath(device).lower(), Path(device))
        if not os.path.exists(path):
            raise UsageError(f"there is no device {os.fspath(device)!r}; give a TOML file, or {' or '.join(built_in)}")
        try:
            with open_file(path) as file:
                keys: dict[str, Any] = {"name": path.stem} | tomllib.loads(decoded(file.read()))
            _check_keys("", keys, [known.name for known in fields(cls)])
            for known in fields(cls):
                if known.name not in keys and known.default is known.default_factory is MISSING:
                    raise UsageError(f"{known.name} is missing")
            return cls(**keys)
        except UnicodeDecodeError:
            raise FileError(f"the device file {path} is not UTF-8, as TOML must be; save it again as that") from None
        except tomllib.TOMLDecodeError as error:
            raise FileError(f"the device file {path} is not valid TOML: {error}") from None
        except UsageError as error:
            raise FileError(f"in the device file {path}, {error}") from None

    def limits_of(self, op: str) -> dict[str, Any]:
        return {key: value for key, value in self.limits.items() if key in _LIMITS} | dict(self.limits.get(op, {}))


DeviceLike: TypeAlias = Device | str | os.PathLike[str]
Checker: TypeAlias = Callable[[str, Any], None]


def _require(holds: bool, key: str, kind: str, value: Any) -> None:
    if not holds:
        raise UsageError(f"{key} must be {kind}, not {value!r}")


def _refuse(complaint: str, word: Any, known: Collection[str]) -> NoReturn:
    close = difflib.get_close_matches(str(word).lower().removeprefix("tosa."), known, 1)
    raise UsageError(f"{complaint}; " + (f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(known)}"))


def _check_names(key: str, names: Any, known: Collection[str], kind: str) -> None:
    _require(isinstance(names, list | tuple) and len(names) > 0, key, "a list of names", names)
    for name in names:
        if not isinstance(name, str) or name not in known:
            _refuse(f"{key} has {name!r}, which is not {kind}", name, known)


def _check_keys(prefix: str, table: Mapping[str, Any], known: Collection[str]) -> None:
    for key in table:
        if key not in known and key in _OPS and prefix == "limits.":
            raise UsageError(f"limits.{key} is for an op that is not in ops")
        if key not in known and not prefix and (key in _LIMITS or key in _SPEEDS):
            raise UsageError(f"{key} belongs under [{'limits' if key in _LIMITS else 'speed'}]")
        if key not in known and prefix and key in Device.__dataclass_fields__:
            raise UsageError(f"{prefix}{key} belongs at the top, before any table")
        if key not in known:
            _refuse(f"{prefix}{key} is not a key", key, known)


def _check_table(key: str, table: Any, checkers: Mapping[str, Checker]) -> None:
    _require(isinstance(table, Mapping), key, "a table", table)
    _check_keys(f"{key}.", table, checkers)
    for name, value in table.items():
        checkers[name](f"{key}.{name}", value)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < math.inf


def _check_count(key: str, value: Any) -> None:
    _require(_is_number(value) and value > 0 and value == int(value), key, "a whole number above zero", value)


def _check_rate(key: str, value: Any) -> None:
    _require(_is_number(value) and value > 0, key, "a number above zero", value)


def _check_seconds(key: str, value: Any) -> None:
    _require(_is_number(value), key, "a number of seconds", value)


def _check_switch(key: str, value: Any) -> None:
    _require(isinstance(value, bool), key, "true or false", value)


def _check_choices(key: str, value: Any) -> None:
    _require(isinstance(value, list | tuple) and len(value) > 0, key, "a list of the values allowed", value)


def _check_limits(key: str, table: Any) -> None:
    types: dict[str, Checker] = {"types": lambda key, names: _check_names(key, names, _TYPES, "a type")}
    _check_table(key, table, _LIMITS | types | dict.fromkeys(CHOICES, _check_choices))


_LIMITS: dict[str, Checker] = {
    **dict.fromkeys(_MAXIMA, _check_count),
    "constant_weights": _check_switch,
}
_SPEEDS: dict[str, Checker] = {
    **dict.fromkeys(_RATES, _check_rate),
    **dict.fromkeys(_BLOCKS, _check_count),
    **dict.fromkeys(("seconds_per_op", "seconds_per_fetch"), _check_seconds),
    "compresses_weights": _check_switch,
}
