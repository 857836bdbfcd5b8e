"""Triton kernels. Only a job on a GPU imports them.

`config` is always a KernelConfig. Pointers and scalars travel in NamedTuples, with two restrictions from Triton:
- `do_not_specialize` and `do_not_specialize_on_alignment` do not apply to a tuple's members. A count or a slice that
  changes between launches is therefore a parameter of its own, or each alignment would compile another kernel.
- No field may be called `values` or `type`, which are attributes of Triton's own tuple class.

Every launch passes `enable_fp_fusion=True`. Without it, Triton 3.9 warns and later releases disable fused multiply-add.
"""
