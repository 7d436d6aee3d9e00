"""Compiles the kernels into one object file, which needs neither Numba nor Python to run."""

import inspect
from collections.abc import Callable
from typing import Any

from llvmlite import binding as llvm
from llvmlite import ir
from numba import cfunc, types

from rltrain.models.kernels.cpu.source import attention, layers, linear, linear_nf4, sampling, tree_attention
from rltrain.models.kernels.cpu.source.vectors import FLOAT, INT64
from rltrain.models.kernels.cpu.target import Target

_KERNELS: list[Callable[..., None]] = [
    attention.paged_attention,
    attention.write_slots,
    layers.gated_activation,
    layers.gated_activation_backward,
    layers.rms_norm,
    layers.rms_norm_backward,
    layers.rotary,
    linear.linear,
    linear_nf4.linear_nf4,
    sampling.sample,
    tree_attention.tree_attention,
    tree_attention.tree_attention_backward,
]
_POINTER = ir.IntType(8).as_pointer()
# For an annotation: Numba's type, LLVM's, and the `struct` module's code. Any other annotation is a pointer's type.
_NUMBERS = {int: (types.int64, INT64, "q"), float: (types.float32, FLOAT, "f")}


def optimised_module(target: Target) -> Any:
    """For each kernel it exports `rltrain_NAME(begin, end, arguments)`, and the arguments' `rltrain_NAME_format`."""
    module = llvm.parse_assembly("")
    for kernel in _KERNELS:
        for text in _compile(kernel):
            part = llvm.parse_assembly(text)
            part.triple, part.data_layout = target.triple, str(target.machine().target_data)
            module.link_in(part)
    # Seen whole, no kernel can raise, so the code by which Numba reports an exception goes.
    for value in [*module.functions, *module.global_variables]:
        if not (value.is_declaration or value.name.startswith(("rltrain_", "llvm."))):
            value.linkage = "internal"
    tuning = llvm.create_pipeline_tuning_options(speed_level=3)
    tuning.loop_vectorization = False
    passes = llvm.create_pass_builder(target.machine(), tuning)
    passes.getModulePassManager().run(module, passes)
    # LLVM ends the process when it cannot find a function.
    if outside := [f.name for f in module.functions if f.is_declaration and not f.name.startswith("llvm.")]:
        raise RuntimeError(f"the kernels call {', '.join(outside)}")
    return module


def object_code(target: Target) -> bytes:
    code: bytes = target.machine().emit_object(optimised_module(target))
    return code


def _compile(kernel: Callable[..., None]) -> tuple[str, str]:
    """LLVM's text for the kernel, and for the function that unpacks its arguments."""
    annotations = [parameter.annotation for parameter in inspect.signature(kernel).parameters.values()]
    numba_types, llvm_types, codes = zip(*(_NUMBERS.get(a, (a, _POINTER, "P")) for a in annotations), strict=True)
    compiled = cfunc(types.void(*numba_types), error_model="numpy", _nrt=False)(kernel)

    module, name = ir.Module(), f"rltrain_{kernel.__name__}"
    inner = ir.Function(module, ir.FunctionType(ir.VoidType(), llvm_types), compiled.native_name)
    packed = ir.LiteralStructType(llvm_types[2:])
    entry = ir.Function(module, ir.FunctionType(ir.VoidType(), [INT64, INT64, packed.as_pointer()]), name)
    builder, (begin, end, arguments) = ir.IRBuilder(entry.append_basic_block()), entry.args
    fields = [builder.gep(arguments, [ir.IntType(32)(0), ir.IntType(32)(i)]) for i in range(len(packed))]
    builder.call(inner, [begin, end, *map(builder.load, fields)])
    builder.ret_void()

    text = bytearray("".join(codes[2:]).encode() + b"\0")
    layout = ir.GlobalVariable(module, ir.ArrayType(ir.IntType(8), len(text)), f"{name}_format")
    layout.initializer = layout.value_type(text)
    return compiled.inspect_llvm(), str(module)
