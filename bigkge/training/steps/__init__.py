"""The training steps: autograd for any model, and the fused CPU and GPU steps."""
