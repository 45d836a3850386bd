"""Kernels that do nothing but multiply and add, or nothing but read, for measuring a CPU's roofline."""

from __future__ import annotations

from collections.abc import Callable, Collection

_CHAINS = 12  # enough independent sums to hide the latency of two pipelines, and few enough for 16 registers
_ROUNDS = 400_000
_BYTES_READ = 192 << 20  # by each bandwidth kernel, and the largest working set
_CACHE_SIZES = (12 << 10, 192 << 10, 3 << 20)  # for each thread: within the first, second and third levels
_SEED = 16 * _CHAINS  # floats for each thread, enough for the widest vectors

# One step of a chain, from its number: the text that defines %next<n> from %sum<n>.
_Step = Callable[[int], str]


def read_sizes(threads: int) -> list[int]:
    return [*(size * threads for size in _CACHE_SIZES if size * threads < _BYTES_READ // 4), _BYTES_READ]


def seed_shape(threads: int) -> tuple[int, int]:
    return threads, _SEED


def probe_module(features: Collection[str], threads: int) -> tuple[str, dict[str, int]]:
    """The MLIR text, and for each of its exports the operations that it does or the bytes that it reads."""
    lanes = 16 if "avx512bw" in features else 8 if "avx2" in features else 4
    floats, share = f"vector<{lanes}xf32>", _BYTES_READ // 4 // threads
    seed, data = f"{threads}x{_SEED}xf32", f"{threads}x{share}xf32"
    dot, products = _integer_step(features, lanes)

    def multiply_add(n: int) -> str:
        return f"%next{n} = llvm.intr.fmuladd(%sum{n}, %factor, %factor) : ({floats}, {floats}, {floats}) -> {floats}"

    def read(n: int) -> str:
        return f"""%offset{n} = arith.constant {n * lanes} : index
          %at{n} = arith.addi %i, %offset{n} : index
          %read{n} = vector.load %data[%thread, %at{n}] : {_memref(data)}, {floats}
          %next{n} = arith.addf %sum{n}, %read{n} : {floats}"""

    chains = _CHAINS * lanes * threads
    bodies = {
        "float": _loops(multiply_add, lanes, seed, 1, _ROUNDS, 1),
        "integer": _loops(dot, lanes, seed, 1, _ROUNDS, 1),
    }
    work = {"float": 2 * chains * _ROUNDS, "integer": 2 * products * chains * _ROUNDS}
    for size in read_sizes(threads):
        steps, repeats = size // 4 // chains, _BYTES_READ // size
        bodies[f"read_{size}"] = _loops(read, lanes, seed, repeats, steps, _CHAINS * lanes)
        work[f"read_{size}"] = 4 * chains * steps * repeats

    fill = f"""%end = arith.constant {share} : index
        %one = arith.constant 1.0 : f32
        scf.for %i = %c0 to %end step %c1 {{ memref.store %one, %out[%thread, %i] : {_memref(data)} }}"""
    executables = [_executable("fill", {"seed": seed, "out": data}, fill, threads)]
    executables += [
        _executable(name, {"seed": seed, "data": data, "out": seed}, body, threads) for name, body in bodies.items()
    ]
    # Each kernel takes the result of the one before, so that no two run at once.
    calls = [
        f"%x{n + 1} = flow.dispatch @{name}::@{name}(%x{n}, %data) : (tensor<{seed}>, tensor<{data}>) -> tensor<{seed}>"
        for n, name in enumerate(bodies)
    ]
    main = f"""func.func @main(%x0: tensor<{seed}>) -> tensor<{seed}> {{
      %data = flow.dispatch @fill::@fill(%x0) : (tensor<{seed}>) -> tensor<{data}>
      {" ".join(calls)}
      return %x{len(calls)} : tensor<{seed}>
    }}"""
    return "\n".join([*executables, main]), work


def _integer_step(features: Collection[str], lanes: int) -> tuple[_Step, int]:
    """The CPU's best exact multiply-add of 8-bit integers, and how many products it adds to each 32-bit lane."""
    words, floats = f"vector<{lanes}xi32>", f"vector<{lanes}xf32>"
    if "dotprod" in features:
        intrinsic, products = "llvm.aarch64.neon.sdot", 4
    elif ("avx512vnni" if lanes == 16 else "avxvnni") in features:
        intrinsic, products = f"llvm.x86.avx512.vpdpbusd.{32 * lanes}", 4
    elif "sse3" in features:
        names = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}
        intrinsic, products = f"llvm.x86.{names[lanes]}", 2
    else:
        intrinsic, products = "", 1
    parts = f"vector<{lanes * products}xi{32 // products}>"

    def step(n: int) -> str:
        call = f'llvm.call_intrinsic "{intrinsic}"'
        product = f"{call}(%a{n}, %b{n}) : ({parts}, {parts}) ->" if intrinsic else f"arith.muli %a{n}, %b{n} :"
        added = f"%product{n} = {product} {words}\n%total{n} = arith.addi %old{n}, %product{n} : {words}"
        if products == 4:
            added = f"%total{n} = {call}(%old{n}, %b{n}, %b{n}) : ({words}, {parts}, {parts}) -> {words}"
        return f"""%old{n} = vector.bitcast %sum{n} : {floats} to {words}
          %a{n} = vector.bitcast %sum{n} : {floats} to {parts}
          %b{n} = vector.bitcast %factor : {floats} to {parts}
          {added}
          %next{n} = vector.bitcast %total{n} : {words} to {floats}"""

    return step, products


def _loops(step: _Step, lanes: int, seed: str, repeats: int, steps: int, stride: int) -> str:
    """`repeats` times `steps` steps of every chain, with %i going up by `stride`."""
    vector, chains = f"vector<{lanes}xf32>", range(_CHAINS)

    def listed(pattern: str, separator: str = ", ") -> str:
        return separator.join(pattern.format(n=n, offset=n * lanes) for n in chains)

    kinds, place = listed(vector), f"[%thread, %lane{{n}}] : {_memref(seed)}, {vector}"
    outer, inner = listed("%outer{n} = %first{n}"), listed("%sum{n} = %outer{n}")
    return f"""%repeats = arith.constant {repeats} : index
        %end = arith.constant {steps * stride} : index
        %stride = arith.constant {stride} : index
        %factor = arith.constant dense<0.37> : {vector}
        {listed("%lane{n} = arith.constant {offset} : index %first{n} = vector.load %seed" + place, " ")}
        %last:{_CHAINS} = scf.for %r = %c0 to %repeats step %c1 iter_args({outer}) -> ({kinds}) {{
          %inner:{_CHAINS} = scf.for %i = %c0 to %end step %stride iter_args({inner}) -> ({kinds}) {{
            {" ".join(map(step, chains))}
            scf.yield {listed("%next{n}")} : {kinds}
          }}
          scf.yield {listed("%inner#{n}")} : {kinds}
        }}
        {listed("vector.store %last#{n}, %out" + place, " ")}"""


def _memref(kind: str) -> str:
    return f"memref<{kind}, strided<[{kind.split('x')[1]}, 1], offset: ?>>"


def _executable(name: str, buffers: dict[str, str], body: str, threads: int) -> str:
    arguments = ", ".join(f"%{buffer}_binding: !stream.binding" for buffer in buffers)
    views = (
        f"%{buffer} = stream.binding.subspan %{buffer}_binding[%c0] : !stream.binding -> {_memref(kind)}"
        for buffer, kind in buffers.items()
    )
    return f"""stream.executable private @{name} {{
      stream.executable.export public @{name} workgroups() -> (index, index, index) {{
        %threads = arith.constant {threads} : index
        %one = arith.constant 1 : index
        stream.return %threads, %one, %one : index, index, index
      }}
      builtin.module {{
        func.func @{name}({arguments})
            attributes {{translation_info = #iree_codegen.translation_info<pipeline = #iree_codegen.no_pipeline>}} {{
          %c0 = arith.constant 0 : index
          %c1 = arith.constant 1 : index
          %thread = stream.dispatch.workgroup.id[0] : index
          {" ".join(views)}
          {body}
          return
        }}
      }}
    }}"""
