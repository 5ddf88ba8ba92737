"""The kernels of `sparse_attention`, which explains their inputs.

They are FlashAttention 2 (arXiv 2307.08691), over a list of blocks and under a tree's mask.
"""

import triton
import triton.language as tl

_SIZES = ["queries", "past", "window"]


@triton.jit
def _places(nodes, count, head, HEADS: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr):
    """Where one head's states lie in [count, HEADS, DIM], and which of them exist."""
    dims = tl.arange(0, WIDTH)
    places = (nodes.to(tl.int64) * HEADS + head)[:, None] * DIM + dims[None, :]
    return places, (nodes < count)[:, None] & (dims < DIM)[None, :]


@triton.jit
def _load(states, nodes, count, head, HEADS: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr):
    places, inside = _places(nodes, count, head, HEADS, DIM, WIDTH)
    return tl.load(states + places, inside, 0.0)


@triton.jit
def _scores(left, right, node, key, last_below, depths, scale, window, CAP: tl.constexpr):
    """They are -inf where the query's node does not see the key. With them comes a cap's slope."""
    scores, slope = tl.dot(left, tl.trans(right), input_precision="ieee") * scale, 1.0
    if CAP is not None:
        squashed = 2 * tl.sigmoid(scores * (2 / CAP)) - 1  # tanh, which Triton lacks
        scores, slope = CAP * squashed, 1 - squashed * squashed
    sees = (key <= node) & (node <= tl.load(last_below + key))
    if window is not None:
        sees &= tl.load(depths + node) - tl.load(depths + key) < window
    return tl.where(sees, scores, float("-inf")), slope


@triton.jit(do_not_specialize=_SIZES)
def attend(
    q, k, v, sinks, out, sums, starts, blocks, last_below, depths, scale, queries, past, window,
    CAP: tl.constexpr, HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr,
    V_DIM: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    block, head = tl.program_id(0), tl.program_id(1)
    rows = block * BLOCK + tl.arange(0, BLOCK)
    own = _load(q, rows, queries, head, HEADS, DIM, WIDTH)

    # A running softmax. Its maximum starts finite, so that a row which sees no key stays at zero.
    largest = tl.full([BLOCK], -1e30, tl.float32)
    total, mixed = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK, WIDTH], tl.float32)
    if sinks is not None:  # a sink is a key with no value
        largest = tl.maximum(largest, tl.load(sinks + head).to(tl.float32))
        total += 1
    for at in range(tl.load(starts + block), tl.load(starts + block + 1)):
        key = tl.load(blocks + at) * BLOCK + tl.arange(0, BLOCK)
        keys = _load(k, key, past + queries, head // GROUP, HEADS // GROUP, DIM, WIDTH)
        values = _load(v, key, past + queries, head // GROUP, HEADS // GROUP, V_DIM, WIDTH)
        scores, _ = _scores(
            own, keys, past + rows[:, None], key[None, :], last_below, depths, scale, window, CAP
        )
        new_largest = tl.maximum(largest, tl.max(scores, 1))
        weights, shrink = tl.exp(scores - new_largest[:, None]), tl.exp(largest - new_largest)
        total, largest = total * shrink + tl.sum(weights, 1), new_largest
        mixed *= shrink[:, None]
        mixed += tl.dot(weights.to(values.dtype), values, input_precision="ieee")

    total = tl.maximum(total, 1e-30)
    places, inside = _places(rows, queries, head, HEADS, V_DIM, WIDTH)
    tl.store(out + places, (mixed / total[:, None]).to(out.dtype.element_ty), inside)
    tl.store(sums + head * queries + rows, largest + tl.log(total), rows < queries)


@triton.jit(do_not_specialize=_SIZES)
def query_gradients(
    q, k, v, out, of_out, sums, of_q, means, starts, blocks, last_below, depths, scale, queries,
    past, window, CAP: tl.constexpr, HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr,
    V_DIM: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """It also writes `means`: for each query, the mean gradient of its weights, under them."""
    block, head = tl.program_id(0), tl.program_id(1)
    rows = block * BLOCK + tl.arange(0, BLOCK)
    own = _load(q, rows, queries, head, HEADS, DIM, WIDTH)
    of_own = _load(of_out, rows, queries, head, HEADS, V_DIM, WIDTH)
    output = _load(out, rows, queries, head, HEADS, V_DIM, WIDTH)
    mean = tl.sum(of_own.to(tl.float32) * output.to(tl.float32), 1)
    tl.store(means + head * queries + rows, mean, rows < queries)
    log_sum = tl.load(sums + head * queries + rows, rows < queries, 0.0)

    gradient = tl.zeros([BLOCK, WIDTH], tl.float32)
    for at in range(tl.load(starts + block), tl.load(starts + block + 1)):
        key = tl.load(blocks + at) * BLOCK + tl.arange(0, BLOCK)
        keys = _load(k, key, past + queries, head // GROUP, HEADS // GROUP, DIM, WIDTH)
        values = _load(v, key, past + queries, head // GROUP, HEADS // GROUP, V_DIM, WIDTH)
        scores, slope = _scores(
            own, keys, past + rows[:, None], key[None, :], last_below, depths, scale, window, CAP
        )
        of_weights = tl.dot(of_own, tl.trans(values), input_precision="ieee")
        of_scores = tl.exp(scores - log_sum[:, None]) * (of_weights - mean[:, None]) * slope
        gradient += tl.dot(of_scores.to(keys.dtype), keys, input_precision="ieee")

    places, inside = _places(rows, queries, head, HEADS, DIM, WIDTH)
    tl.store(of_q + places, (gradient * scale).to(of_q.dtype.element_ty), inside)


@triton.jit(do_not_specialize=_SIZES)
def key_gradients(
    q, k, v, of_out, sums, means, of_k, of_v, owners, starts, blocks, last_below, depths, scale,
    queries, past, window, CAP: tl.constexpr, HEADS: tl.constexpr, GROUP: tl.constexpr,
    DIM: tl.constexpr, V_DIM: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """It adds to `of_k` and `of_v`, which are in float32."""
    share, kv_head = tl.program_id(0), tl.program_id(1)
    key = tl.load(owners + share) * BLOCK + tl.arange(0, BLOCK)
    keys = _load(k, key, past + queries, kv_head, HEADS // GROUP, DIM, WIDTH)
    values = _load(v, key, past + queries, kv_head, HEADS // GROUP, V_DIM, WIDTH)

    of_keys, of_values = tl.zeros([BLOCK, WIDTH], tl.float32), tl.zeros([BLOCK, WIDTH], tl.float32)
    for at in range(tl.load(starts + share) * GROUP, tl.load(starts + share + 1) * GROUP):
        rows = tl.load(blocks + at // GROUP) * BLOCK + tl.arange(0, BLOCK)
        head = kv_head * GROUP + at % GROUP
        own = _load(q, rows, queries, head, HEADS, DIM, WIDTH)
        of_own = _load(of_out, rows, queries, head, HEADS, V_DIM, WIDTH)
        log_sum = tl.load(sums + head * queries + rows, rows < queries, 0.0)
        mean = tl.load(means + head * queries + rows, rows < queries, 0.0)
        scores, slope = _scores(
            keys, own, past + rows[None, :], key[:, None], last_below, depths, scale, window, CAP
        )
        weights = tl.exp(scores - log_sum[None, :])
        of_values += tl.dot(weights.to(of_own.dtype), of_own, input_precision="ieee")
        of_weights = tl.dot(values, tl.trans(of_own), input_precision="ieee")
        of_scores = weights * (of_weights - mean[None, :]) * slope
        of_keys += tl.dot(of_scores.to(own.dtype), own, input_precision="ieee")

    places, inside = _places(key, past + queries, kv_head, HEADS // GROUP, DIM, WIDTH)
    tl.atomic_add(of_k + places, of_keys * scale, inside, sem="relaxed")
    places, inside = _places(key, past + queries, kv_head, HEADS // GROUP, V_DIM, WIDTH)
    tl.atomic_add(of_v + places, of_values, inside, sem="relaxed")
