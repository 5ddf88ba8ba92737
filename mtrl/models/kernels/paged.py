"""The kernels of `paged_attention`, which explains their inputs."""

import triton
import triton.language as tl


@triton.jit(
    do_not_specialize=["window", "table_stride", "tiles_stride"],
    do_not_specialize_on_alignment=["tiles"],
)
def attend_tiles(
    q, k, v, table, tiles, out, sums, sinks, scale, window, q_stride, table_stride, tiles_stride,
    SPLIT: tl.constexpr, CAP: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr,
    DIM: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    tile, kv_head = tiles + tl.program_id(0), tl.program_id(1)
    split, splits = tl.program_id(2), tl.num_programs(2)
    count = tl.load(tile + 2 * tiles_stride).to(tl.int32)
    if count == 0:
        return
    path = table + tl.load(tile) * table_stride
    first_depth = tl.load(tile + tiles_stride).to(tl.int32)

    rows, dims = tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_D)
    query = tl.load(tile + 3 * tiles_stride) + rows // GROUP
    head, depth = kv_head * GROUP + rows % GROUP, first_depth + rows // GROUP
    is_row, is_dim = rows // GROUP < count, dims < DIM
    inside = is_row[:, None] & is_dim[None, :]
    queries = tl.load(q + (query * q_stride + head * DIM)[:, None] + dims[None, :], inside, 0.0)

    earliest, latest = tl.maximum(first_depth - window + 1, 0), first_depth + count
    share = tl.cdiv(tl.cdiv(latest - earliest, splits), BLOCK_N) * BLOCK_N
    begin = earliest + split * share
    end = tl.minimum(begin + share, latest)

    # A running softmax. Its maximum starts finite, so that a row which sees no key stays at zero.
    largest = tl.full([BLOCK_M], -1e30, tl.float32)
    total, mixed = tl.zeros([BLOCK_M], tl.float32), tl.zeros([BLOCK_M, BLOCK_D], tl.float32)
    if sinks is not None:  # a sink is a key with no value, which the first split takes
        largest = tl.where(split == 0, tl.load(sinks + head).to(tl.float32), largest)
        total = tl.where(split == 0, 1.0, total)
    for start in range(begin, end, BLOCK_N):
        key_depth = start + tl.arange(0, BLOCK_N)
        is_key = key_depth < end
        nodes = tl.load(path + key_depth, is_key, 0).to(tl.int64)
        places = ((nodes * KV_HEADS + kv_head) * DIM)[:, None] + dims[None, :]
        stored = is_key[:, None] & is_dim[None, :]
        keys, values = tl.load(k + places, stored, 0.0), tl.load(v + places, stored, 0.0)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * scale
        if CAP is not None:
            scores = CAP * (2 * tl.sigmoid(scores * (2 / CAP)) - 1)  # tanh, which Triton lacks
        distance = depth[:, None] - key_depth[None, :]
        sees = is_key[None, :] & (distance >= 0) & (distance < window)
        scores = tl.where(sees, scores, float("-inf"))
        new_largest = tl.maximum(largest, tl.max(scores, 1))
        weights, shrink = tl.exp(scores - new_largest[:, None]), tl.exp(largest - new_largest)
        total = total * shrink + tl.sum(weights, 1)
        mixed *= shrink[:, None]
        mixed += tl.dot(weights.to(values.dtype), values, input_precision="ieee")
        largest = new_largest

    total = tl.maximum(total, 1e-30)
    place = (query * (KV_HEADS * GROUP) + head) * splits + split
    result = (mixed / total[:, None]).to(out.dtype.element_ty)
    tl.store(out + place[:, None] * DIM + dims[None, :], result, inside)
    if SPLIT:
        tl.store(sums + place, largest + tl.log(total), is_row)


@triton.jit(do_not_specialize=["splits"])
def combine_splits(
    parts, sums, out, splits, DIM: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_S: tl.constexpr
):
    """Each split's result counts by its share of the softmax's sum. `sums` are logarithms."""
    row, split, dims = tl.program_id(0), tl.arange(0, BLOCK_S), tl.arange(0, BLOCK_D)
    logs = tl.load(sums + row * splits + split, split < splits, float("-inf"))
    shares = tl.exp(logs - tl.max(logs, 0))
    inside = (split < splits)[:, None] & (dims < DIM)[None, :]
    each = tl.load(parts + (row * splits + split)[:, None] * DIM + dims[None, :], inside, 0.0)
    result = tl.sum(each * shares[:, None], 0) / tl.sum(shares, 0)
    tl.store(out + row * DIM + dims, result.to(out.dtype.element_ty), dims < DIM)
