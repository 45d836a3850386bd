"""Running the `tosakit` command in this process, which is much quicker than starting one."""

import contextlib
import io
import json
from dataclasses import dataclass

from tosakit.cli import main


@dataclass
class Outcome:
    status: int
    out: str
    err: str


def tosakit(*arguments, status=0):
    """Run the command, and check its exit status and that it shows no traceback."""
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
        try:
            found = main(list(map(str, arguments)))
        except SystemExit as stop:
            found = stop.code
    outcome = Outcome(found, out.getvalue(), err.getvalue())
    assert outcome.status == status and "Traceback" not in outcome.err, outcome.err
    return outcome


def as_json(command, *arguments, status=0):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    result = json.loads(tosakit(command, *arguments, "--json", status=status).out, parse_constant=refuse)
    assert (result["schema"], result["version"]) == (f"tosakit.{command}", 1)
    return result


def refusal(*arguments):
    """The message of a command that must exit with 2 and print no result."""
    outcome = tosakit(*arguments, status=2)
    assert outcome.out == ""
    return outcome.err
