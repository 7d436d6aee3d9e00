"""The processor that kernels are compiled for."""

import os
from typing import Any, NamedTuple

from llvmlite import binding as llvm


class Target(NamedTuple):
    """A processor, in LLVM's names."""

    triple: str
    cpu: str
    features: str

    @property
    def lanes(self) -> int:
        """How many floats a vector register holds."""
        features = self.features.split(",")
        return 16 if "+avx512f" in features else 8 if "+avx" in features else 4

    @property
    def registers(self) -> int:
        return 32 if self.lanes == 16 or self.triple.startswith(("aarch64", "arm64")) else 16

    def machine(self) -> Any:
        target = llvm.Target.from_triple(self.triple)
        return target.create_target_machine(self.cpu, self.features, opt=3, codemodel="jitdefault", jit=True)


def host_target() -> Target:
    """This machine's, unless Numba's own variables name another."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    cpu, features = os.environ.get("NUMBA_CPU_NAME"), os.environ.get("NUMBA_CPU_FEATURES")
    if features is None:
        features = "" if cpu else llvm.get_host_cpu_features().flatten()
    return Target(llvm.get_process_triple(), cpu or llvm.get_host_cpu_name(), features)
