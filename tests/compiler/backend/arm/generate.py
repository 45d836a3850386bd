"""Write a seeded sample of Arm's TOSA tests, with the reference model's results. It runs in tosa-tools' own Python.

The generator lists far more than can be run. This takes some for each op, set of types and kind of data, such as random
numbers, special values, and the specification's data sets for dot products.
"""

import random
import re
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

from tosa_tools.conformance import model_files, tosa_cts_versions
from tosa_tools.generator import tosa_verif_build_tests
from tosa_tools.generator.tosa_test_gen import TosaTestGen
from tosa_tools.generator.tosa_test_select import TosaTestSelect

EXTENSIONS = ["controlflow", "doubleround", "dynamic", "fft", "inexactround", "int16"]
TYPES = ["bool", "int8", "int16", "int32", "int48", "fp16", "fp32"]  # the floats come last
NEWER_THAN_1_0 = "adaptive|block_scaled|matmul_t|row_gather|argmin|_shape$|^dim$"
# The data sets for dot products need a thousand results.
LARGE = {"fft2d": [2, 16, 64], "matmul": [3, 40, 70], "reduce_sum": [36, 36, 300], "avg_pool2d": [1, 21, 21, 12]}
LARGE |= {"conv2d": [1, 25, 25, 9], "conv3d": [1, 9, 11, 11, 5]}
MORE = {"cast": 6, "rescale": 5, "resize": 2}  # their attributes and result types make them many ops in one


def main(folder, seed):
    flags = ["-o", folder, "--seed", seed, "--tosa-version", "1.0", "--profile", "tosa-pro-int", "tosa-pro-fp"]
    flags += ["--extension", *(f"tosa-ext-{name}" for name in EXTENSIONS), "--target-dtype", *TYPES]
    flags += ["--tensor-dim-range", "1,12", "--fp-values-range=-max,max", "--conv-kernel", "1,1", "3,3", "2,1,2"]
    options = tosa_verif_build_tests.parseArgs(flags)
    options.generate_lib_path = model_files.find_tosa_file(model_files.TosaFileType.GENERATE_LIBRARY, None, False)
    generator = TosaTestGen(options, tosa_cts_versions.get_matching_schema_version("1.0", None).version)
    chooser = random.Random(seed)
    for op in (op for op in generator.TOSA_OP_LIST if not re.search(NEWER_THAN_1_0, op)):
        options.random_const_inputs = not re.match("cond_if|while_loop", op)  # for which it makes invalid graphs
        kinds = defaultdict(list)
        large = [shape for name, shape in LARGE.items() if name in op] or None
        for shapes, dtypes in ((None, options.target_dtypes[:-2]), (large, options.target_dtypes[-2:])):
            for test in generator.genOpTestList(op, shapes, None, dtypes, "positive"):
                if TosaTestSelect(test).isSupported(options.profile, options.extension):
                    kind = test.dtypeList, test.argsDict.get("dg_type"), test.name().endswith("dyn")
                    kinds[str(kind)].append(test)
        for tests in kinds.values():
            for test in chooser.sample(tests, min(MORE.get(op, 1), len(tests))):
                generator.serializeTest(test)
    reference = model_files.find_tosa_file(model_files.TosaFileType.REF_MODEL, None, False)
    Path(folder, "bin").symlink_to(reference.parent)  # the programs on PATH start a Python first
    for description in Path(folder).glob("*/*/desc.json"):
        subprocess.run([reference, "--test_desc", description, "--precise_mode=1"], check=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
