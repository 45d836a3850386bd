"""Telling what a file really is, so that a mistaken one gets an error that names the cause."""

from __future__ import annotations

import re

_LOOK_AT = 4096
_LFS = "a Git LFS pointer, not the file it stands for; run `git lfs pull`"
_BY_PREFIX = {
    b"version https://git-lfs": _LFS,
    b"/annex/objects/": "a git-annex pointer, not the file it stands for; run `git annex get`",
    b"\x1f\x8b": "compressed with gzip; unpack it with gunzip or tar first",
    b"BZh": "compressed with bzip2; unpack it first",
    b"\xfd7zXZ\x00": "compressed with xz; unpack it first",
    b"\x28\xb5\x2f\xfd": "compressed with zstd; unpack it first",
    b"7z\xbc\xaf\x27\x1c": "a 7-Zip archive; unpack it first",
    b"\x89HDF\r\n\x1a\n": "an HDF5 file; if it is a Keras model, name it .h5",
    b"ML\xefR": "MLIR bytecode; name it .mlirbc",
    b"\x93NUMPY": "a NumPy array; give it as an input, with the extension .npy",
    b"GGUF": "a GGUF file, which tosakit does not read; export the model from PyTorch or Keras",
    b"LITERTLM": "a LiteRT-LM bundle; take the .tflite out of it first",
    b"\x89PNG": "a PNG image",
    b"\xff\xd8\xff": "a JPEG image",
    b"%PDF": "a PDF document",
    b"\x7fELF": "a program or a shared library",
}
_BY_IDENTIFIER = {  # a flatbuffer's comes after the offset of its root
    b"TFL3": "a TFLite model; name it .tflite",
    b"TOSA": "a TOSA flatbuffer; name it .tosa",
    b"ET12": "an ExecuTorch program, which tosakit does not read; use the .pt2 that it was made from",
    b"ORTM": "an ONNX Runtime model, which tosakit does not read; use the .onnx that it was made from",
}
_BY_ZIP_MEMBER = {
    b"module.fb": "a compiled IREE module; name it .vmfb",
    b"model.weights.h5": "a Keras model; name it .keras",
    b"archive_format": "a torch.export archive; name it .pt2",
    b"data.pkl": "a PyTorch checkpoint or TorchScript file; export the model with torch.export, as a .pt2",
    b".npy": "an archive of NumPy arrays; give it as an input, with the extension .npz",
    b".tflite": "a zip archive that holds a .tflite, such as a MediaPipe task; unzip it first",
}
# Field 1 (ir_version), then a producer, a version, a domain, a docstring or the graph.
_ONNX = re.compile(rb"\x08[\x01-\x20][\x12\x1a\x22\x28\x32\x3a]")
_WEB_PAGE = re.compile(rb"(\xef\xbb\xbf)?\s*<(!doctype|html|head|body|\?xml|!--)", re.IGNORECASE)
_MLIR_TEXT = re.compile(rb'^\s*(module\b|func\.func\b|"builtin\.module")', re.MULTILINE)


def describe(data: bytes) -> str | None:
    """What a file is and what to do about it, to follow "it is", or None if there is no telling.

    Call this once the file has turned out not to be of the kind that was expected.
    """
    head = data[:_LOOK_AT]
    if not head:
        return "empty; the download or the export probably failed"
    if line_endings_converted(data):
        return "damaged by a conversion of line endings (LF to CRLF); fetch it again as a binary file"
    if head[4:8] in _BY_IDENTIFIER:
        return _BY_IDENTIFIER[head[4:8]]
    for prefix, description in _BY_PREFIX.items():
        if head.startswith(prefix):
            return description
    if b"PK\x03\x04" in head[:8]:  # MediaPipe pads its archives
        directory = data[-16 * _LOOK_AT :]
        found = (description for member, description in _BY_ZIP_MEMBER.items() if member in directory)
        return next(found, "a zip archive; unpack it first")
    if head[257:262] == b"ustar":
        return "a tar archive; unpack it first"
    if head.startswith(b"\x08\x01\x12") and (b"serve" in head or b"tensorflow" in head or b"NoOp" in head):
        return "the saved_model.pb of a SavedModel; give the folder that holds it"
    if is_onnx(head):
        return "an ONNX model; name it .onnx"
    if head[8:10] == b'{"':
        return "a safetensors file, which holds weights but no graph; export the model with torch.export"
    if re.match(rb"\x80[\x02-\x05]", head):
        return "a Python pickle, which tosakit never loads; export the model with torch.export or Keras"
    if not head.strip(b"\0"):
        return "filled with zeros; the download probably did not finish"
    return _describe_text(head)


def is_onnx(data: bytes) -> bool:
    """Whether it starts as an ONNX model does. Protobuf has no magic number."""
    return bool(_ONNX.match(data)) and not line_endings_converted(data)


def line_endings_converted(data: bytes) -> bool:
    """Whether a binary file has had every line feed turned into CRLF, as Git or FTP in text mode do."""
    return b"\0" in data[:_LOOK_AT] and 1 < data.count(b"\n") == data.count(b"\r\n")


def _describe_text(head: bytes) -> str | None:
    if _WEB_PAGE.match(head):
        return "an HTML page saved in place of the file; download the raw file, not the page that shows it"
    if re.search(rb"[\x00-\x08\x0e-\x1f]", head):
        return None
    if _MLIR_TEXT.search(head):
        return "MLIR text; name it .mlir"
    return "JSON text" if head.lstrip().startswith((b"{", b"[")) else "plain text"
