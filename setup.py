"""The native kernels. Where they cannot be compiled, beamfed is installed without them."""

from pathlib import Path

import numpy
from setuptools import Extension, setup

FOLDER = Path("beamfed/backends/native")

machine = Extension(
    "beamfed.backends.native.machine",
    sources=sorted(map(str, FOLDER.glob("*.c"))),
    depends=sorted(map(str, FOLDER.glob("*.h"))),
    include_dirs=[numpy.get_include()],
    # No multiplication and addition are fused unasked, so the bits do not follow the compiler.
    extra_compile_args=[
        "-O3",
        "-g0",
        "-ffp-contract=off",
        "-fno-trapping-math",
        "-fvisibility=hidden",
    ],
    optional=True,
)

setup(ext_modules=[machine])
