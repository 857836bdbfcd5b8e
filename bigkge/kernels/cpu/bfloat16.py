"""Conversion between rows of float32 and records of bfloat16, which are the upper halves of float32 values."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from bigkge.kernels.cpu.jit import jit_inline
from bigkge.kernels.cpu.simd import (
    LANES,
    Pointer,
    Vector,
    broadcast_scalar,
    define_lowering,
    load,
    load_like,
    shuffle_lanes,
    store,
    zeros,
)

_INT16 = ir.IntType(16)
_INT32 = ir.IntType(32)


def _get_address(builder: Any, record: Any, offset: Any, length: int) -> Any:
    element = builder.gep(builder.bitcast(record, _INT16.as_pointer()), [offset])
    return builder.bitcast(element, ir.VectorType(_INT16, length).as_pointer())


@intrinsic
def _load_bfloat16(_: Any, template: Any, record: Any, offset: Any, result_template: Any) -> Any:
    """Load as many values as `template` has into a vector like `result_template`, whose other lanes are zero."""
    lane_count = result_template.lane_count

    def build_ir(builder: Any, _template: Any, base: Any, index: Any, _result_template: Any) -> Any:
        halves = builder.load(_get_address(builder, base, index, template.length), align=2)
        order = [min(lane, template.length) for lane in range(lane_count)]
        padded = shuffle_lanes(builder, halves, ir.Constant(halves.type, None), order)
        words = builder.zext(padded, ir.VectorType(_INT32, lane_count))
        bits = builder.shl(words, broadcast_scalar(builder, _INT32(16), lane_count))
        return builder.bitcast(bits, result_template.llvm_type)

    return define_lowering(result_template(template, record, types.int64, result_template), build_ir)


@intrinsic
def _store_bfloat16(_: Any, record: Any, offset: Any, vector: Any) -> Any:
    """Round to the nearest value, with ties to even."""

    def build_ir(builder: Any, base: Any, index: Any, value: Any) -> None:
        def broadcast(constant: int) -> Any:
            return broadcast_scalar(builder, _INT32(constant), vector.lane_count)

        bits = builder.bitcast(value, ir.VectorType(_INT32, vector.lane_count))
        parity = builder.and_(builder.lshr(bits, broadcast(16)), broadcast(1))
        rounded = builder.lshr(builder.add(builder.add(bits, parity), broadcast(0x7FFF)), broadcast(16))
        halves = builder.trunc(rounded, ir.VectorType(_INT16, vector.lane_count))
        unpadded = shuffle_lanes(builder, halves, halves, list(range(vector.length)))
        builder.store(unpadded, _get_address(builder, base, index, vector.length), align=2)

    return define_lowering(types.void(record, types.int64, vector), build_ir)


@jit_inline
def encode_row(padded_dim: int, last_block: Vector, row: Pointer, record: Pointer) -> None:
    """Write `row` to `record`. Of its last LANES floats, write only as many as the vector `last_block` has."""
    last_start = padded_dim - LANES
    for k in range(0, last_start, LANES):
        _store_bfloat16(record, k, load(row, k))
    _store_bfloat16(record, last_start, load_like(last_block, row, last_start))


@jit_inline
def decode_row(padded_dim: int, last_block: Vector, record: Pointer, row: Pointer) -> None:
    """The inverse of `encode_row`. It fills the rest of `row` with zeros."""
    last_start = padded_dim - LANES
    for k in range(0, last_start, LANES):
        store(row, k, _load_bfloat16(zeros(LANES), record, k, zeros(LANES)))
    store(row, last_start, _load_bfloat16(last_block, record, last_start, zeros(LANES)))
