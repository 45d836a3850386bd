"""Opening .keras and .h5 files and SavedModel folders, with Keras's safe mode on."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from tosakit.compiler.frameworks.keras import framework
from tosakit.runtime.base.errors import FileError, UnsupportedError

_LOAD_IT_YOURSELF = "If you trust the file, load it yourself with keras.saving.load_model and give tosakit the model"


def load_model(path: Path) -> Any:
    """A Keras model, or what `tf.saved_model.load` returns."""
    is_saved_model = path.is_dir() and any((path / f"saved_model.{kind}").is_file() for kind in ("pb", "pbtxt"))
    tf, keras = framework.load()
    location = str(path.absolute())  # so that no name is taken for an address to download from
    try:
        with framework.quiet():
            if is_saved_model:
                return tf.saved_model.load(location)
            return keras.saving.load_model(location, compile=False, safe_mode=True)
    except Exception as error:  # the frameworks raise every kind
        text = str(error)
        if "safe_mode" in text:
            raise UnsupportedError(
                f"{path} holds Python code, such as a Lambda layer, which tosakit will not run. {_LOAD_IT_YOURSELF}"
            ) from None
        if "Could not locate" in text or "Unknown layer" in text:
            cause = framework.gist(error).partition(". ")[0]
            raise UnsupportedError(f"{path} needs your own Python code ({cause}). {_LOAD_IT_YOURSELF}") from None
        if "No model config found" in text:
            raise FileError(f"{path} holds weights but no model; save the whole model, with model.save") from None
        raise FileError(f"cannot read {path}: it is damaged, or from another Keras: {framework.gist(error)}") from error
