"""Turn Vela's command streams into the C functions that a partitioned model's library calls.

Usage: python samples/ethos_u/embed_streams.py NAME FOLDER > streams.c. NAME is the library's, and FOLDER has what
`vela --output-format raw` wrote for each part. See docs/cortex-m.md.
"""

import math
import sys
import textwrap
from pathlib import Path

import numpy as np

WEIGHTS, SCRATCH = 0, 1  # the regions, as stream.c gives them to the driver


def array(name: str, data: np.ndarray) -> str:
    numbers = textwrap.fill(", ".join(map(str, data.tobytes() or b"\0")), 120)
    return f"static const _Alignas(16) uint8_t {name}[] = {{\n{numbers}}};"


def ports(stream: np.lib.npyio.NpzFile, side: str) -> list[str]:
    if (
        stream["weight_region"] != WEIGHTS
        or set(stream[f"{side}_region"]) != {SCRATCH}
        or len(stream["variable_region"])
    ):
        sys.exit("this sample needs a stream with no variables, whose inputs and outputs lie in its scratch")
    tensors = zip(stream[f"{side}_offset"], stream[f"{side}_shape"], stream[f"{side}_elem_size"], strict=True)
    return [f"{{{offset}, {math.prod(shape) * size}}}" for offset, shape, size in tensors]


def function(library: str, part: str, stream: np.lib.npyio.NpzFile) -> str:
    sides = {"input": ports(stream, "input"), "output": ports(stream, "output")}
    inputs, outputs = ([f"{side}{i}" for i in range(len(found))] for side, found in sides.items())
    typed = [f"{library}_RUN_{part}_{tensor}_TYPE".upper() + f" *{tensor}" for tensor in (*inputs, *outputs)]
    parameters = ", ".join("const " * (i < len(inputs)) + text for i, text in enumerate(typed))
    return f"""
{array(f"{part}_commands", stream["cmd_data"])}
{array(f"{part}_weights", stream["weight_data"])}

int {library}_run_{part}(void *memory, {parameters}) {{
  static const struct port ports[] = {{{", ".join(sides["input"] + sides["output"])}}};
  static const struct stream stream = {{
      {{{part}_commands, sizeof {part}_commands}}, {{{part}_weights, sizeof {part}_weights}},
      {{scratch, sizeof scratch}}, {{fast_scratch, sizeof fast_scratch}}, {len(inputs)}, {len(outputs)}, ports}};
  (void)memory;
  return run_stream(&stream, (const void *const[]){{{", ".join(inputs)}}}, (void *const[]){{{", ".join(outputs)}}});
}}"""


def main(library: str, folder: Path) -> None:
    streams = {path.name.removesuffix("_vela.npz"): np.load(path) for path in sorted(folder.glob("*_vela.npz"))}
    if not streams:
        sys.exit(f"{folder} has no *_vela.npz; run vela on each part, with --output-format raw")
    print(f'#include "{library}.h"\n#include "stream.h"\n\n/* Link these where the NPU can reach them. */')
    for name, key in (("scratch", "scratch_size"), ("fast_scratch", "scratch_fast_size")):
        print(f"static _Alignas(16) uint8_t {name}[{max(1, *(stream[key] for stream in streams.values()))}];")
    for part, stream in streams.items():
        print(function(library, part, stream))


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(sys.argv[1], Path(sys.argv[2]))
