"""Compile each kernel for an H100, with the arguments of its real launch. It needs no GPU.

It prints each kernel's name and shared memory. Triton's interpreter must be off.
"""

from types import SimpleNamespace

import numpy as np
import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver

from mtrl.models.kernels.mixers import TritonMixers
from mtrl.models.kernels.pointwise import TritonPointwise
from mtrl.models.tree import paged_attention
from mtrl.models.tree.attention import Scoring
from mtrl.models.tree.chains import Chains
from mtrl.models.tree.mixers import AlongChains, Scan
from mtrl.models.tree.nodes import PrefixTree
from mtrl.models.tree.sparse_attention import SparseAttention


def only_compile(kernel, *arguments, run=JITFunction.run, **keywords):
    compiled = run(kernel, *arguments, **keywords | {"warmup": True})
    assert not (kernel.__module__.endswith(".scan") and "wgmma" in compiled.asm["ptx"])
    print(kernel.__name__, compiled.metadata.shared)


JITFunction.run = only_compile
driver.set_active(
    SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
    )
)
paged_attention._programs = lambda device: 528

q, k, v = (torch.randn(600, heads, 128).bfloat16().requires_grad_() for heads in (28, 4, 4))
plain, special = Scoring(0.1), Scoring(0.1, 50, 30.0, torch.zeros(28))
SparseAttention([PrefixTree().insert([1] * 600)], q.device).attend(
    q, k, v, special
).sum().backward()
for queries, scoring in ((8, special), (600, plain)):
    tiles = torch.tensor(paged_attention.tiles_of(np.array([[0, 0, queries]]), queries, 7))
    table = torch.zeros(1, 600, dtype=torch.int32)
    paged_attention.PagedAttention(table, tiles).attend(q[:queries], k, v, scoring)

pointwise, x = TritonPointwise(), q.flatten(1)
norm = SimpleNamespace(weight=x[0].detach(), variance_epsilon=1e-6)
pointwise.normalised(norm, x.float(), x.dtype)[0].sum().backward()
pointwise.rotated(q, k, v[:, :1].detach(), v[:, :1].detach())
pointwise.gated_backward(pointwise.gated(x, x), x, x)

mixers, along = TritonMixers(), AlongChains(Chains([PrefixTree().insert([1] * 600)], [], q.device))
along.convolve(None, mixers, x, x[:4].detach()).sum().backward()
inputs = Scan(k, k, q, *torch.zeros(2, 600, 28), 0.1, corrects=True)
along.scan(None, mixers, inputs).sum().backward()
mixers.step(inputs, torch.zeros(1, *inputs.state_shape), torch.zeros(2, 600, dtype=torch.int64))
