"""Dot products of rows rounded to 16-bit integers, of which AVX2 multiplies twice as many per cycle as of floats.

A row is scaled to the norm MAX_NORM, so that no sum overflows 32 bits, and the error of a product of two rows is about
1e-5 of the product of their norms. Two integers share one 32-bit word. Words are stored and moved as floats, so that
the float32 kernels can transpose them. A quantized row is its words, followed by its scale.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from bigkge.kernels.config import DOT, KernelConfig
from bigkge.kernels.cpu.jit import CPU_FEATURES, jit_inline
from bigkge.kernels.cpu.simd import (
    LANES,
    Pointer,
    broadcast_scalar,
    call_llvm,
    define_lowering,
    load,
    round_to_nearest,
    shuffle_lanes,
    store,
    zeros,
)
from bigkge.kernels.cpu.vector_ops import EPSILON_FP32, dot

# With AVX-512 the float32 products are as fast.
IS_FASTER_THAN_FLOAT32 = "+avx2" in CPU_FEATURES and "+avx512f" not in CPU_FEATURES
MIN_PADDED_DIM = 64
MAX_NORM = np.float32(32_000)
WORDS_PER_REGISTER = 8

_WORDS = ir.VectorType(ir.IntType(32), LANES)
_REGISTER_WORDS = ir.VectorType(ir.IntType(32), WORDS_PER_REGISTER)
_REGISTER_HALF_WORDS = ir.VectorType(ir.IntType(16), 2 * WORDS_PER_REGISTER)


@jit_inline
def uses_quantized_dot(config: KernelConfig) -> bool:
    return IS_FASTER_THAN_FLOAT32 and config.distance == DOT and config.padded_dim >= MIN_PADDED_DIM


@jit_inline
def get_word_count(config: KernelConfig) -> int:
    return (config.padded_dim + LANES) // (2 * LANES) * LANES


@intrinsic
def pack_words(_: Any, low: Any, high: Any) -> Any:
    """Return the words whose halves are the whole numbers in the same lanes of `low` and `high`."""

    def build_ir(builder: Any, low_value: Any, high_value: Any) -> Any:
        low_bits = builder.and_(builder.fptosi(low_value, _WORDS), ir.Constant(_WORDS, [0xFFFF] * LANES))
        high_bits = builder.shl(builder.fptosi(high_value, _WORDS), ir.Constant(_WORDS, [16] * LANES))
        return builder.bitcast(builder.or_(low_bits, high_bits), low.llvm_type)

    return define_lowering(low(low, high), build_ir)


@intrinsic
def add_word_products(_: Any, sums: Any, words: Any, word: Any) -> Any:
    """Add to each int32 lane of `sums` the dot product of that lane's two halves in `words` with those of `word`."""

    def build_ir(builder: Any, sum_values: Any, word_values: Any, word_value: Any) -> Any:
        if not IS_FASTER_THAN_FLOAT32:  # never executed, but compiled before the branch is removed
            return sum_values
        right = builder.bitcast(broadcast_scalar(builder, word_value, WORDS_PER_REGISTER), _REGISTER_HALF_WORDS)
        products = []
        for first in range(0, LANES, WORDS_PER_REGISTER):
            register = shuffle_lanes(builder, word_values, word_values, list(range(first, first + WORDS_PER_REGISTER)))
            left = builder.bitcast(register, _REGISTER_HALF_WORDS)
            products.append(call_llvm(builder, "llvm.x86.avx2.pmadd.wd", _REGISTER_WORDS, left, right))
        all_products = shuffle_lanes(builder, products[0], products[1], list(range(LANES)))
        return builder.bitcast(builder.add(builder.bitcast(sum_values, _WORDS), all_products), sums.llvm_type)

    return define_lowering(sums(sums, words, types.float32), build_ir)


@intrinsic
def fill_sums(_: Any, template: Any, value: Any) -> Any:
    """Return a vector like `template` with the int32 `value` in each lane."""

    def build_ir(builder: Any, _template: Any, scalar: Any) -> Any:
        return builder.bitcast(broadcast_scalar(builder, scalar, template.lane_count), template.llvm_type)

    return define_lowering(template(template, types.int32), build_ir)


@intrinsic
def convert_sums(_: Any, sums: Any) -> Any:
    """Return the int32 lanes of `sums` as floats."""

    def build_ir(builder: Any, sum_values: Any) -> Any:
        integer_type = ir.VectorType(ir.IntType(32), sums.lane_count)
        return builder.sitofp(builder.bitcast(sum_values, integer_type), sums.llvm_type)

    return define_lowering(sums(sums), build_ir)


@jit_inline
def quantize_row(config: KernelConfig, row: Pointer, quantized: Pointer) -> None:
    # Another thread may change the row meanwhile, so that an integer wraps around. That only perturbs one update.
    scale = max(np.sqrt(dot(config, row, row)), EPSILON_FP32) / MAX_NORM
    word_count = get_word_count(config)
    for k in range(0, word_count, LANES):
        low = load(row, k)
        high = load(row, word_count + k) if word_count + k < config.padded_dim else zeros(LANES)
        store(quantized, k, pack_words(round_to_nearest(low / scale), round_to_nearest(high / scale)))
    quantized[word_count] = scale
