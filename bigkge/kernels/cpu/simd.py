"""A float32 SIMD vector type for numba, and pointers to load it from.

LLVM maps a vector onto the processor's registers (AVX-512, AVX2, NEON), so kernels are independent of the instruction
set. The first parameter of every `@intrinsic` is numba's typing context, which callers omit. The other parameters are
numba types; those of its inner `build_ir` are the corresponding LLVM values.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from bigkge.kernels.config import FLOATS_PER_CACHE_LINE
from bigkge.kernels.cpu.jit import CPU_FEATURES, jit_inline

# Annotations for values that exist only in compiled code.
Pointer = Any  # to an array element
Vector = Any  # a value of `VectorType`
Float32 = Any

LANES = FLOATS_PER_CACHE_LINE  # the default vector length
# The longest vector for which four accumulators and their operands fit in registers.
PANEL_WIDTH = 64 if "+avx512f" in CPU_FEATURES else 16
LOWEST_BIT = np.uint64(1)

_FLOAT32 = ir.FloatType()
_INT32 = ir.IntType(32)
_INT64 = ir.IntType(64)
_FAST_MATH = ("fast",)
_MANTISSA_BITS = 23


class VectorType(types.Type):
    """A vector of `length` floats.

    In registers it has `lane_count` lanes, the next power of two, since LLVM splits any other size in every iteration.
    """

    def __init__(self, length: int) -> None:
        self.length = length
        self.lane_count = 1 << (length - 1).bit_length()
        self.llvm_type = ir.VectorType(_FLOAT32, self.lane_count)
        super().__init__(f"Vector{length}")

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return VectorType, (self.length,)


@register_model(VectorType)
class _VectorDataModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector_type: VectorType) -> None:
        super().__init__(manager, vector_type, vector_type.llvm_type)


def define_lowering(signature: Any, build_ir: Callable[..., Any]) -> Any:
    """Return the result of an `@intrinsic` whose code is `build_ir(builder, *arguments)`."""

    def generate_code(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        result = build_ir(builder, *arguments)
        return context.get_dummy_value() if signature.return_type == types.void else result

    return signature, generate_code


def call_llvm(builder: Any, name: str, return_type: Any, *arguments: Any, **flags: Any) -> Any:
    function_type = ir.FunctionType(return_type, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), arguments, **flags)


def shuffle_lanes(builder: Any, left: Any, right: Any, order: list[int]) -> Any:
    return builder.shuffle_vector(left, right, ir.Constant(ir.VectorType(_INT32, len(order)), order))


def _drop_padding_lanes(builder: Any, value: Any, vector_type: VectorType) -> Any:
    return shuffle_lanes(builder, value, value, list(range(vector_type.length)))


def broadcast_scalar(builder: Any, value: Any, lane_count: int) -> Any:
    """Repeat a scalar in every lane. A vector is returned unchanged."""
    if isinstance(value.type, ir.VectorType):
        return value
    undefined = ir.Constant(ir.VectorType(value.type, lane_count), ir.Undefined)
    first_lane = builder.insert_element(undefined, value, _INT32(0))
    return shuffle_lanes(builder, first_lane, first_lane, [0] * lane_count)


def _get_vector_address(builder: Any, pointer: Any, offset: Any, length: int = LANES) -> Any:
    return builder.bitcast(builder.gep(pointer, [offset]), ir.VectorType(pointer.type.pointee, length).as_pointer())


def _get_operand_type(numba_type: Any) -> Any:
    return numba_type if isinstance(numba_type, VectorType) else types.float32


@intrinsic
def offset_pointer(_: Any, memory: Any, offset: Any) -> Any:
    """Return a pointer `offset` elements past `memory`, which is a pointer or a C-contiguous array of any shape."""
    is_array = isinstance(memory, types.Array)
    if is_array and memory.layout != "C":
        return None

    def generate_code(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        memory_value, offset_value = arguments
        base = context.make_array(memory)(context, builder, memory_value).data if is_array else memory_value
        return builder.gep(base, [offset_value])

    return types.CPointer(memory.dtype)(memory, types.int64), generate_code


@intrinsic(prefer_literal=True)
def allocate_stack(_: Any, length: Any) -> Any:
    """Allocate a constant number of floats on the stack. LLVM keeps them in registers if they fit."""

    def build_ir(builder: Any, _length: Any) -> Any:
        memory = cgutils.alloca_once(builder, ir.ArrayType(_FLOAT32, length.literal_value))
        memory.align = 64
        return builder.bitcast(memory, _FLOAT32.as_pointer())

    return define_lowering(types.CPointer(types.float32)(length), build_ir)


@intrinsic(prefer_literal=True)
def zeros(_: Any, length: Any) -> Any:
    """Return a zero vector of a constant length."""
    vector_type = VectorType(length.literal_value)
    return define_lowering(vector_type(length), lambda *_: ir.Constant(vector_type.llvm_type, None))


@intrinsic
def load_like(_: Any, template: Any, pointer: Any, offset: Any) -> Any:
    """Load a vector of the same length as `template`. Its padding lanes are undefined, so they cost no instruction."""

    def build_ir(builder: Any, _template: Any, base: Any, index: Any) -> Any:
        value = builder.load(_get_vector_address(builder, base, index, template.length), align=4)
        order = [min(lane, template.length) for lane in range(template.lane_count)]
        return shuffle_lanes(builder, value, ir.Constant(value.type, ir.Undefined), order)

    return define_lowering(template(template, pointer, types.int64), build_ir)


@jit_inline
def load(pointer: Pointer, offset: int) -> Vector:
    """Load LANES floats."""
    return load_like(zeros(LANES), pointer, offset)


@intrinsic
def store(_: Any, pointer: Any, offset: Any, vector: Any) -> Any:
    def build_ir(builder: Any, base: Any, index: Any, value: Any) -> None:
        unpadded = _drop_padding_lanes(builder, value, vector)
        builder.store(unpadded, _get_vector_address(builder, base, index, vector.length), align=4)

    return define_lowering(types.void(pointer, types.int64, vector), build_ir)


@intrinsic
def prefetch(_: Any, pointer: Any, offset: Any) -> Any:
    """Prefetch a cache line for writing."""

    def build_ir(builder: Any, base: Any, index: Any) -> Any:
        address = builder.bitcast(builder.gep(base, [index]), ir.IntType(8).as_pointer())
        for_writing = _INT32(1)
        max_locality = _INT32(3)
        data_cache = _INT32(1)
        return call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), address, for_writing, max_locality, data_cache)

    return define_lowering(types.void(pointer, types.int64), build_ir)


def _register_operator(python_operator: Any, instruction: str) -> None:
    """Define `vector <operator> vector or scalar`. An `@overload` would compile a function for each use."""

    @type_callable(python_operator)
    def infer_type(_: Any) -> Any:
        return lambda left, right: left if isinstance(left, VectorType) else None

    @lower_builtin(python_operator, VectorType, types.Any)
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        left_type, right_type = signature.args
        left, right = arguments
        right = context.cast(builder, right, right_type, _get_operand_type(right_type))
        right = broadcast_scalar(builder, right, left_type.lane_count)
        return getattr(builder, instruction)(left, right, flags=_FAST_MATH)


_register_operator(operator.add, "fadd")
_register_operator(operator.sub, "fsub")
_register_operator(operator.mul, "fmul")
_register_operator(operator.truediv, "fdiv")


@intrinsic
def maximum(_: Any, left: Any, right: Any) -> Any:
    """Return the lane-wise maximum of the vector `left` and the vector or scalar `right`."""

    def build_ir(builder: Any, left_value: Any, right_value: Any) -> Any:
        right_value = broadcast_scalar(builder, right_value, left.lane_count)
        is_greater = builder.fcmp_ordered(">", left_value, right_value, flags=_FAST_MATH)
        return builder.select(is_greater, left_value, right_value)

    return define_lowering(left(left, _get_operand_type(right)), build_ir)


def _define_unary(llvm_name: str) -> Any:
    @intrinsic
    def apply_unary(_: Any, vector: Any) -> Any:
        def build_ir(builder: Any, value: Any) -> Any:
            symbol = f"llvm.{llvm_name}.v{vector.lane_count}f32"
            return call_llvm(builder, symbol, value.type, value, fastmath=_FAST_MATH)

        return define_lowering(vector(vector), build_ir)

    return apply_unary


absolute = _define_unary("fabs")
sqrt = _define_unary("sqrt")
round_to_nearest = _define_unary("rint")


def _define_reduction(llvm_name: str, *initial_value: Any) -> Any:
    @intrinsic
    def apply_reduction(_: Any, vector: Any) -> Any:
        def build_ir(builder: Any, value: Any) -> Any:
            symbol = f"llvm.vector.reduce.{llvm_name}.v{vector.length}f32"
            unpadded = _drop_padding_lanes(builder, value, vector)
            return call_llvm(builder, symbol, _FLOAT32, *initial_value, unpadded, fastmath=_FAST_MATH)

        return define_lowering(types.float32(vector), build_ir)

    return apply_reduction


reduce_sum = _define_reduction("fadd", _FLOAT32(-0.0))
reduce_max = _define_reduction("fmax")


@intrinsic
def multiply_by_sign(_: Any, factor: Any, vector: Any) -> Any:
    """Return the scalar `factor` times the sign of each lane, with sign(0) = 0."""

    def build_ir(builder: Any, scalar: Any, value: Any) -> Any:
        zero = ir.Constant(vector.llvm_type, None)
        bits_type = ir.VectorType(_INT32, vector.lane_count)
        sign_mask = broadcast_scalar(builder, _INT32(-(1 << 31)), vector.lane_count)
        sign_bits = builder.and_(builder.bitcast(value, bits_type), sign_mask)
        factor_bits = builder.bitcast(broadcast_scalar(builder, scalar, vector.lane_count), bits_type)
        product = builder.bitcast(builder.xor(factor_bits, sign_bits), vector.llvm_type)
        return builder.select(builder.fcmp_ordered("!=", value, zero), product, zero)

    return define_lowering(vector(types.float32, vector), build_ir)


@intrinsic
def _ldexp(_: Any, vector: Any, exponents: Any) -> Any:
    """Return vector * 2^exponents, for integer-valued `exponents` that keep the result a normal number."""

    def build_ir(builder: Any, value: Any, exponent_values: Any) -> Any:
        bits_type = ir.VectorType(_INT32, vector.lane_count)
        shift = broadcast_scalar(builder, _INT32(_MANTISSA_BITS), vector.lane_count)
        exponent_bits = builder.shl(builder.fptosi(exponent_values, bits_type), shift)
        return builder.bitcast(builder.add(builder.bitcast(value, bits_type), exponent_bits), vector.llvm_type)

    return define_lowering(vector(vector, vector), build_ir)


@jit_inline
def exp(vector: Vector) -> Vector:
    """Return e^vector for vector <= 0, to a relative error of 4e-6, and at least 2^-40 to avoid slow subnormals.

    It computes 2^n e^x for an integer n and |x| <= log(2) / 2, with the Taylor series of e^x.
    """
    exponent = maximum(vector * np.log2(np.e), -40)
    n = round_to_nearest(exponent)
    x = (exponent - n) * np.log(2)
    series = ((((x * (1 / 120) + 1 / 24) * x + 1 / 6) * x + 1 / 2) * x + 1) * x + 1
    return _ldexp(series, n)


@intrinsic
def select_where_equal(_: Any, ids: Any, offset: Any, matched_id: Any, replacement: Any, vector: Any) -> Any:
    """Return `vector` with the scalar `replacement` in each lane where the int32 `ids[offset + lane] == matched_id`."""
    lane_count = vector.lane_count

    def build_ir(builder: Any, base: Any, index: Any, id_value: Any, scalar: Any, value: Any) -> Any:
        loaded_ids = builder.load(_get_vector_address(builder, base, index, lane_count), align=4)
        is_equal = builder.icmp_signed("==", loaded_ids, broadcast_scalar(builder, id_value, lane_count))
        return builder.select(is_equal, broadcast_scalar(builder, scalar, lane_count), value)

    return define_lowering(vector(ids, types.int64, types.int32, types.float32, vector), build_ir)


def _get_bits(builder: Any, value: Any) -> Any:
    return builder.bitcast(value, ir.VectorType(_INT32, value.type.count))


def _convert_to_mask(builder: Any, conditions: Any) -> Any:
    return builder.zext(builder.bitcast(conditions, ir.IntType(conditions.type.count)), _INT64)


def _test_sign_bits(builder: Any, value: Any) -> Any:
    bits = _get_bits(builder, value)
    return builder.icmp_signed("<", bits, ir.Constant(bits.type, None))


@intrinsic
def less_than_mask(_: Any, vector: Any, limit: Any) -> Any:
    """Return a uint64 whose bit i is set if lane i is less than the scalar `limit`."""

    def build_ir(builder: Any, value: Any, scalar: Any) -> Any:
        limits = broadcast_scalar(builder, scalar, vector.lane_count)
        return _convert_to_mask(builder, builder.fcmp_ordered("<", value, limits))

    return define_lowering(types.uint64(vector, types.float32), build_ir)


@intrinsic
def sign_mask(_: Any, vector: Any) -> Any:
    """Return a uint64 whose bit i is the sign bit of lane i."""

    def build_ir(builder: Any, value: Any) -> Any:
        return _convert_to_mask(builder, _test_sign_bits(builder, value))

    return define_lowering(types.uint64(vector), build_ir)


@intrinsic
def count_sign_bits(_: Any, vector: Any) -> Any:
    """Equal to `count_bits(sign_mask(vector))`, but with AVX2 it takes no shuffle to join the two registers."""
    half = vector.lane_count // 2

    def build_ir(builder: Any, value: Any) -> Any:
        halves = [shuffle_lanes(builder, value, value, list(range(start, start + half))) for start in (0, half)]
        return builder.add(*(builder.ctpop(_convert_to_mask(builder, _test_sign_bits(builder, h))) for h in halves))

    return define_lowering(types.int64(vector), build_ir)


@intrinsic
def unsigned_minimum(_: Any, left: Any, right: Any) -> Any:
    """Return the lane-wise minimum of the bits: the smaller of the values without a sign bit, if there is one."""

    def build_ir(builder: Any, left_value: Any, right_value: Any) -> Any:
        is_less = builder.icmp_unsigned("<", _get_bits(builder, left_value), _get_bits(builder, right_value))
        minimum = builder.select(is_less, _get_bits(builder, left_value), _get_bits(builder, right_value))
        return builder.bitcast(minimum, left.llvm_type)

    return define_lowering(left(left, right), build_ir)


@intrinsic
def interval_mask(_: Any, vector: Any, limits: Any) -> Any:
    """Return a uint64 whose bit i is set if lane i has no sign bit and is at most that of the non-negative `limits`."""

    def build_ir(builder: Any, value: Any, limit_values: Any) -> Any:
        is_inside = builder.icmp_unsigned("<=", _get_bits(builder, value), _get_bits(builder, limit_values))
        return _convert_to_mask(builder, is_inside)

    return define_lowering(types.uint64(vector, limits), build_ir)


@intrinsic
def count_bits(_: Any, bits: Any) -> Any:
    """Return the number of set bits in a uint64."""
    return define_lowering(types.int64(types.uint64), lambda builder, value: builder.ctpop(value))


@intrinsic
def transpose_square(_: Any, source: Any, source_stride: Any, destination: Any, destination_stride: Any) -> Any:
    """Transpose a LANES x LANES block, by interleaving the two halves of its rows log2(LANES) times."""
    half = LANES // 2
    interleavings = [[start + lane // 2 + lane % 2 * LANES for lane in range(LANES)] for start in (0, half)]

    def build_ir(builder: Any, input_base: Any, input_stride: Any, output_base: Any, output_stride: Any) -> None:
        rows = []
        for i in range(LANES):
            address = _get_vector_address(builder, input_base, builder.mul(input_stride, _INT64(i)))
            rows.append(builder.load(address, align=4))
        for _ in range(LANES.bit_length() - 1):
            rows = [
                shuffle_lanes(builder, rows[i], rows[i + half], order) for i in range(half) for order in interleavings
            ]
        for i, row in enumerate(rows):
            address = _get_vector_address(builder, output_base, builder.mul(output_stride, _INT64(i)))
            builder.store(row, address, align=4)

    return define_lowering(types.void(source, types.int64, destination, types.int64), build_ir)
