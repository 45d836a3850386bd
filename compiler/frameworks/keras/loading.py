"""Opening .keras and .h5 files and SavedModel folders, so that a file does nothing to the machine."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from tosakit.compiler.frameworks.keras import framework
from tosakit.runtime.base.errors import FileError, UnsupportedError

_LOAD_IT_YOURSELF = "If you trust the file, load it yourself with keras.saving.load_model and give tosakit the model"
_TRUST_SAVED_MODEL = "Export it without them; or, if you trust it, give tosakit what tf.saved_model.load returns"


def load_model(path: Path) -> Any:
    """A Keras model, or what `tf.saved_model.load` returns."""
    is_saved_model = path.is_dir() and any((path / f"saved_model.{kind}").is_file() for kind in ("pb", "pbtxt"))
    tf, keras = framework.load()
    from tosakit.compiler.frameworks.keras import keras2, screening  # they need TensorFlow to be loaded

    location = str(path.absolute())  # so that no name is taken for an address to download from
    try:
        with framework.quiet():
            if is_saved_model:
                screening.screen(Path(location))
                return tf.saved_model.load(location)
            if keras2.is_keras2(path):
                return keras2.load_keras2(path)
            return keras.saving.load_model(location, compile=False, safe_mode=True)
    except UnsupportedError as error:
        remedy = _TRUST_SAVED_MODEL if is_saved_model else "Save the model without that call"
        raise UnsupportedError(f"tosakit will not run {path}: {error}. {remedy}") from None
    except Exception as error:  # the frameworks raise every kind
        text = str(error)
        if "safe_mode" in text:
            raise UnsupportedError(
                f"{path} holds Python code, such as a Lambda layer, or names another file. tosakit will not run or "
                f"open those. {_LOAD_IT_YOURSELF}"
            ) from None
        if "Could not locate" in text or "Unknown layer" in text:
            cause = framework.gist(error).partition(". ")[0]
            raise UnsupportedError(f"{path} needs your own Python code ({cause}). {_LOAD_IT_YOURSELF}") from None
        if "No model config found" in text:
            raise FileError(f"{path} holds weights but no model; save the whole model, with model.save") from None
        raise FileError(f"cannot read {path}: it is damaged, or from another Keras: {framework.gist(error)}") from error
