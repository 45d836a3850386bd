"""TensorFlow and Keras, loaded on first use and kept from filling the terminal."""

from __future__ import annotations

import functools
import importlib
import io
import logging
import os
import re
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from typing import Any

from tosakit.runtime.base.errors import UsageError

_STREAMS_LOCK = threading.RLock()  # the process has one stderr


@contextmanager
def quiet() -> Iterator[None]:
    """TensorFlow logs from C++, where no Python setting reaches, so stderr itself is pointed elsewhere."""
    with _STREAMS_LOCK, ExitStack() as stack:
        _flush()
        original = os.dup(2)
        stack.callback(os.close, original)
        stack.callback(os.dup2, original, 2)
        stack.callback(_flush)
        os.dup2(stack.enter_context(open(os.devnull, "wb")).fileno(), 2)
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.ERROR)  # a notebook shows these by another route
        stack.enter_context(redirect_stdout(io.StringIO()))
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        yield


def _flush() -> None:
    for stream in filter(None, (sys.stdout, sys.stderr)):
        stream.flush()


@functools.cache
def load() -> tuple[Any, Any]:
    """The modules `tensorflow` and `keras`."""
    if "keras" not in sys.modules:  # Keras reads this once, and otherwise follows the user's keras.json
        os.environ["KERAS_BACKEND"] = "tensorflow"
    try:
        with quiet():
            tensorflow, keras = map(importlib.import_module, ("tensorflow", "keras"))
    except ImportError as error:
        raise UsageError(
            f'TensorFlow does not load ({error}); in your clone of tosakit, run: pip install ".[keras]"'
        ) from None
    if (backend := keras.backend.backend()) != "tensorflow":
        raise UsageError(
            f"Keras is running on {backend}, and tosakit converts through TensorFlow; set KERAS_BACKEND=tensorflow "
            "before importing Keras, or save the model as .keras and give that to the tosakit command"
        )
    return tensorflow, keras


def gist(error: BaseException) -> str:
    """A framework's message without its tracebacks, colours and dumps of configurations."""
    text = str(error)
    text = emphasised[1] if (emphasised := re.search(r"\x1b\[1m(.*?)\x1b\[0m", text, re.DOTALL)) else text
    text = re.sub(r"\A.*in user code:.*?\n\s*(?=\w+(Error|Exception))", "", text, flags=re.DOTALL)
    text = text.rpartition("Exception encountered: ")[2].partition("Full object config")[0]
    text = " ".join(re.sub(r"\x1b\[\d+m", "", text).split()).rstrip(".") or type(error).__name__
    return text if len(text) <= 400 else f"{text[:400]}..."
