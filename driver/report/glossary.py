"""What the terms on a page mean, for a reader who has not read the manual."""

from __future__ import annotations

from tosakit.report.document import Block, Document, Graphs, Roofline, Summary, Table

_TERMS = {
    "layer": "The part of the source model that the work comes from. +2 after it means that two more are fused in.",
    "op": "One operation, of the source model or of TOSA, the set of operators that tosakit compiles.",
    "dispatch": "One kernel of the compiled model. It may do several fused ops.",
    "FLOPs": "Arithmetic operations, of floats or integers, in the plain algorithm. A multiply-add counts as two.",
    "FLOPs/byte": "Arithmetic intensity: operations for each byte read or written. A low one waits for memory.",
    "GFLOP/s": "Billions of operations a second.",
    "GB/s": "Billions of bytes read or written a second.",
    "roofline": "The best rate that the machine allows at an intensity: memory's slope, then arithmetic's flat peak.",
    "of roofline": "The rate reached, as a share of the best that the machine allows at this intensity.",
    "bound by": "What sets the time: arithmetic, or moving bytes.",
    "share": "This row's part of the total.",
    "weights read": "Bytes of the model's constants that are read.",
    "activations read": "Bytes of inputs and of other layers' results that are read.",
    "written": "Bytes of results.",
    "parameters": "The model's weights, as they are stored.",
    "peak activations": "The most memory that inputs, outputs and results in between need at one time.",
    "median": "The time that half of the calls stay under.",
    "spread": "How far the calls' times lie apart.",
    "latency": "The time of one call.",
    "profiled call": "One call with its kernels timed one by one.",
    "estimated time": "Computed from the device's description, and not measured.",
    "SNR so far": "Signal-to-noise ratio after this layer, in decibels. Each 20 dB makes the error ten times smaller.",
    "top-1": "Judged by the class with the highest score.",
    "graph": "A box is one op of the source model: its kind, its layer, the TOSA ops that it became, and its result.",
}
_MEANINGS = {term.lower(): meaning for term, meaning in _TERMS.items()}


def meaning_of(term: str) -> str:
    return _MEANINGS.get(term.lower(), "")


def terms_in(document: Document) -> dict[str, str]:
    used = {word.lower() for block in document.blocks for word in _headings(block)}
    return {term: meaning for term, meaning in _TERMS.items() if term.lower() in used}


def _headings(block: Block) -> list[str]:
    match block:
        case Table() if block.rows:
            return [column.title for column in block.columns]
        case Summary(facts):
            return [fact.label for fact in facts]
        case Roofline():
            return ["roofline", "FLOPs/byte"]
        case Graphs():
            return ["graph"]
    return []
