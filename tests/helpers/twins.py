"""Comparing a kernel with its plain twin, on a GPU if there is one."""

import torch

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
NARROW = torch.bfloat16 if DEVICE.type == "cuda" else torch.float16  # the interpreter lacks bf16


def random(*shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(DEVICE) for shape in shapes]


def with_gradients(function, inputs, dtype):
    """Its outputs, and the gradients of their sum under random weights."""
    inputs = [tensor.detach().to(dtype).requires_grad_() for tensor in inputs]
    outputs = function(*inputs)
    weights = [
        w.to(o.dtype) for w, o in zip(random(*(o.shape for o in outputs)), outputs, strict=True)
    ]
    return [*outputs, *torch.autograd.grad(outputs, inputs, weights)]


def assert_all_near(actual, expected, dtype):
    for ours, exact in zip(actual, expected, strict=True):
        assert (ours - exact).norm() <= (1e-5 if dtype == torch.float32 else 2e-2) * exact.norm()
