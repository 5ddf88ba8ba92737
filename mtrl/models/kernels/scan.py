"""The kernels of a `Scan` along chains. `kernels.mixers` launches them.

For a chunk with the state S before it, let y be the running sum of g, and on and under the
diagonal D[i, j] = exp(y[i] - y[j]). Vectors scale a matrix's rows, and D its entries:

    A = beta (K K') D, under the diagonal      T = the inverse of I + A      P = (Q K') D
    R = beta (V - exp(y) K S)                  U = T R
    output = scale (exp(y) Q S + P U)          next S = exp(y[-1]) S + K' (exp(y[-1] - y) U)

Only S and its gradient go from chunk to chunk. All else is computed for every chunk at once.
"""

import triton
import triton.language as tl


@triton.jit
def _rows(tensor, first, count, head, start, HEADS: tl.constexpr, DIM: tl.constexpr,
          CHUNK: tl.constexpr, BLOCK: tl.constexpr):  # fmt: skip
    """The places of a chunk in [nodes, heads, dim], from the column `start`, and which are real."""
    rows, columns = tl.arange(0, CHUNK), start + tl.arange(0, BLOCK)
    places = (rows * (HEADS * DIM))[:, None] + columns[None, :]
    inside = (rows < count)[:, None] & (columns < DIM)[None, :]
    return tensor + (first * HEADS + head) * DIM + places, inside


@triton.jit
def _load(tensor, first, count, head, start, HEADS: tl.constexpr, DIM: tl.constexpr,
          CHUNK: tl.constexpr, BLOCK: tl.constexpr):  # fmt: skip
    places, inside = _rows(tensor, first, count, head, start, HEADS, DIM, CHUNK, BLOCK)
    return tl.load(places, inside, 0.0)


@triton.jit
def _store(tensor, tile, first, count, head, start, HEADS: tl.constexpr, DIM: tl.constexpr):
    places, inside = _rows(
        tensor, first, count, head, start, HEADS, DIM, tile.shape[0], tile.shape[1]
    )
    tl.store(places, tile, inside)


@triton.jit
def state_places(key, value, K: tl.constexpr, V: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr):
    """Those of a block of one head's state, and which are real."""
    keys, values = key + tl.arange(0, BK), value + tl.arange(0, BV)
    return keys[:, None] * V + values[None, :], (keys < K)[:, None] & (values < V)[None, :]


@triton.jit
def _dot(a, b):
    """In a's precision."""
    return tl.dot(a, b.to(a.dtype), input_precision="ieee")


@triton.jit
def _decays(y, CHUNK: tl.constexpr):
    rows = tl.arange(0, CHUNK)
    return tl.exp(tl.where(rows[:, None] >= rows[None, :], y[:, None] - y[None, :], float("-inf")))


@triton.jit
def prepare_chunks(
    q, k, g, beta, chunks, logs, scores, inverses,
    GROUPS: tl.constexpr, HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr,
    CHUNK: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr,
):  # fmt: skip
    """It writes y, P and, for a scan that corrects, T."""
    chunk, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    first, count = tl.load(chunks + 2 * chunk), tl.load(chunks + 2 * chunk + 1)
    if count == 0:
        return
    rows, group = tl.arange(0, CHUNK), head // (HEADS // GROUPS)
    gates, own = (first + rows) * HEADS + head, (chunk * HEADS + head) * CHUNK + rows
    y = tl.cumsum(tl.load(g + gates, rows < count, 0.0), 0)
    tl.store(logs + own, y)
    queries = _load(q, first, count, group, 0, GROUPS, K, CHUNK, BK)
    keys = _load(k, first, count, group, 0, GROUPS, K, CHUNK, BK)
    decays, square = _decays(y, CHUNK), own[:, None] * CHUNK + rows[None, :]
    tl.store(scores + square, _dot(queries, tl.trans(keys)) * decays)
    if inverses is not None:
        a = _dot(keys, tl.trans(keys)) * decays * tl.load(beta + gates, rows < count, 0.0)[:, None]
        a = tl.where(rows[:, None] > rows[None, :], a, 0.0)
        # Blocks on the diagonal are inverted in pairs, so their size doubles each time.
        apart = rows[:, None] ^ rows[None, :]
        inverse = tl.where(apart == 0, 1.0, tl.where(apart == 1, -a, 0.0))
        exactness: tl.constexpr = "ieee" if keys.dtype == tl.float32 else "tf32"
        size = 2
        while size < count:
            corner = tl.where((apart >= size) & (apart < 2 * size), a, 0.0)
            corner = tl.dot(inverse, corner, input_precision=exactness)
            inverse -= tl.dot(corner, inverse, input_precision=exactness)
            size *= 2
        tl.store(inverses + square, inverse)


@triton.jit(do_not_specialize_on_alignment=["chains"])
def scan_chains(
    q, k, v, beta, chunks, logs, scores, inverses, chains, states, entering, u, out, scale,
    GROUPS: tl.constexpr, HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr,
    CHUNK: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr,
):  # fmt: skip
    """A program takes some columns of one head along a chain. Backward needs `entering`, and u."""
    chain, head, start = chains + 4 * tl.program_id(0), tl.program_id(1), tl.program_id(2) * BV
    if tl.load(chain + 1) == 0:
        return
    rows, group = tl.arange(0, CHUNK), head // (HEADS // GROUPS)
    cells, is_cell = state_places(0, start, K, V, BK, BV)
    state = tl.load(states + (tl.load(chain + 2) * HEADS + head) * (K * V) + cells, is_cell, 0.0)
    begin = tl.load(chain)
    for number in range(tl.load(chain + 1).to(tl.int32)):
        chunk = begin + number
        first, count = tl.load(chunks + 2 * chunk), tl.load(chunks + 2 * chunk + 1)
        own = (chunk * HEADS + head) * CHUNK
        y, last = tl.load(logs + own + rows), tl.load(logs + own + CHUNK - 1)
        square = (own + rows)[:, None] * CHUNK + rows[None, :]
        queries = _load(q, first, count, group, 0, GROUPS, K, CHUNK, BK)
        keys = _load(k, first, count, group, 0, GROUPS, K, CHUNK, BK)
        written = _load(v, first, count, head, start, HEADS, V, CHUNK, BV).to(tl.float32)
        if inverses is not None:
            written -= _dot(keys, state) * tl.exp(y)[:, None]
        written *= tl.load(beta + (first + rows) * HEADS + head, rows < count, 0.0)[:, None]
        if inverses is not None:
            written = _dot(tl.load(inverses + square), written)
        if entering is not None:
            tl.store(entering + (chunk * HEADS + head) * (K * V) + cells, state, is_cell)
            _store(u, written, first, count, head, start, HEADS, V)
        read = _dot(queries, state) * tl.exp(y)[:, None] + _dot(tl.load(scores + square), written)
        _store(out, read * scale, first, count, head, start, HEADS, V)
        state = state * tl.exp(last) + _dot(tl.trans(keys), written * tl.exp(last - y)[:, None])
    tl.store(states + (tl.load(chain + 3) * HEADS + head) * (K * V) + cells, state, is_cell)


@triton.jit(do_not_specialize_on_alignment=["chains"])
def scan_chains_backward(
    q, k, beta, chunks, logs, scores, inverses, chains, of_states, of_leaving, of_r, of_out, scale,
    GROUPS: tl.constexpr, HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr,
    CHUNK: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr,
):  # fmt: skip
    """It writes the gradients of R and of each chunk's next S, and adds to the chain's start."""
    chain, head, start = chains + 4 * tl.program_id(0), tl.program_id(1), tl.program_id(2) * BV
    if tl.load(chain + 1) == 0:
        return
    rows, group = tl.arange(0, CHUNK), head // (HEADS // GROUPS)
    cells, is_cell = state_places(0, start, K, V, BK, BV)
    of_s = tl.load(of_states + (tl.load(chain + 3) * HEADS + head) * (K * V) + cells, is_cell, 0.0)
    end = tl.load(chain) + tl.load(chain + 1)
    for number in range(tl.load(chain + 1).to(tl.int32)):
        chunk = end - 1 - number
        first, count = tl.load(chunks + 2 * chunk), tl.load(chunks + 2 * chunk + 1)
        own = (chunk * HEADS + head) * CHUNK
        y, last = tl.load(logs + own + rows), tl.load(logs + own + CHUNK - 1)
        square = (own + rows)[:, None] * CHUNK + rows[None, :]
        queries = _load(q, first, count, group, 0, GROUPS, K, CHUNK, BK)
        keys = _load(k, first, count, group, 0, GROUPS, K, CHUNK, BK)
        of_read = _load(of_out, first, count, head, start, HEADS, V, CHUNK, BV)
        tl.store(of_leaving + (chunk * HEADS + head) * (K * V) + cells, of_s, is_cell)
        of_written = _dot(tl.trans(tl.load(scores + square)), of_read) * scale
        of_written += _dot(keys, of_s) * tl.exp(last - y)[:, None]
        of_s = of_s * tl.exp(last) + _dot(tl.trans(queries), of_read * (scale * tl.exp(y))[:, None])
        if inverses is not None:
            of_written = _dot(tl.trans(tl.load(inverses + square)), of_written)
            betas = tl.load(beta + (first + rows) * HEADS + head, rows < count, 0.0)
            of_s -= _dot(tl.trans(keys), of_written * (betas * tl.exp(y))[:, None])
        _store(of_r, of_written, first, count, head, start, HEADS, V)
    before = of_states + (tl.load(chain + 2) * HEADS + head) * (K * V) + cells
    tl.atomic_add(before, of_s, is_cell, sem="relaxed")


@triton.jit
def chunk_gradients(
    q, k, v, beta, chunks, logs, entering, u, of_leaving, of_r, of_out,
    of_q, of_k, of_v, of_g, of_beta, scale, CORRECTS: tl.constexpr,
    GROUPS: tl.constexpr, HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr,
    CHUNK: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr,
):  # fmt: skip
    """Those of q and k are for each head, and have yet to be summed over a group."""
    chunk, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    first, count = tl.load(chunks + 2 * chunk), tl.load(chunks + 2 * chunk + 1)
    if count == 0:
        return
    rows, group = tl.arange(0, CHUNK), head // (HEADS // GROUPS)
    gates, own = (first + rows) * HEADS + head, chunk * HEADS + head
    y, last = tl.load(logs + own * CHUNK + rows), tl.load(logs + own * CHUNK + CHUNK - 1)
    betas = tl.load(beta + gates, rows < count, 0.0)

    of_p, of_a = tl.zeros([CHUNK, CHUNK], tl.float32), tl.zeros([CHUNK, CHUNK], tl.float32)
    of_betas = tl.zeros([CHUNK], tl.float32)
    for start in range(0, V, BV):
        of_read = _load(of_out, first, count, head, start, HEADS, V, CHUNK, BV)
        of_written = _load(of_r, first, count, head, start, HEADS, V, CHUNK, BV)
        written = _load(u, first, count, head, start, HEADS, V, CHUNK, BV)
        values = _load(v, first, count, head, start, HEADS, V, CHUNK, BV).to(tl.float32)
        _store(of_v, of_written * betas[:, None], first, count, head, start, HEADS, V)
        of_betas += tl.sum(of_written * values, 1)
        of_p += _dot(of_read, tl.trans(written))
        if CORRECTS:
            of_a -= _dot(of_written, tl.trans(written))
    decays, is_under = _decays(y, CHUNK), rows[:, None] > rows[None, :]
    of_p, of_a = of_p * decays * scale, tl.where(is_under, of_a * decays, 0.0)
    narrow_p, narrow_a = of_p.to(k.dtype.element_ty), (of_a * betas[:, None]).to(k.dtype.element_ty)

    # Q and K go in blocks of columns, or these sums would not fit in the registers.
    of_y, of_rest = tl.zeros([CHUNK], tl.float32), tl.zeros([CHUNK], tl.float32)
    of_pairs, carried = tl.zeros([CHUNK, CHUNK], tl.float32), tl.zeros([BK], tl.float32)
    for column in range(0, K, BK):
        by_reading, by_writing = (
            tl.zeros([CHUNK, BK], tl.float32),
            tl.zeros([CHUNK, BK], tl.float32),
        )
        by_recalling = tl.zeros([CHUNK, BK], tl.float32)
        for start in range(0, V, BV):
            cells, is_cell = state_places(column, start, K, V, BK, BV)
            state = tl.load(entering + own * (K * V) + cells, is_cell, 0.0)
            of_next = tl.load(of_leaving + own * (K * V) + cells, is_cell, 0.0)
            carried += tl.sum(state.to(tl.float32) * of_next, 1)
            of_read = _load(of_out, first, count, head, start, HEADS, V, CHUNK, BV)
            by_reading += _dot(of_read, tl.trans(state))
            written = _load(u, first, count, head, start, HEADS, V, CHUNK, BV)
            by_writing += _dot(written, tl.trans(of_next))
            if CORRECTS:
                of_written = _load(of_r, first, count, head, start, HEADS, V, CHUNK, BV)
                by_recalling += _dot(of_written, tl.trans(state))
        queries = _load(q, first, count, group, column, GROUPS, K, CHUNK, BK)
        keys = _load(k, first, count, group, column, GROUPS, K, CHUNK, BK)
        by_reading *= (scale * tl.exp(y))[:, None]
        _store(of_q, by_reading + _dot(narrow_p, keys), first, count, head, column, HEADS, K)
        of_keys = by_writing * tl.exp(last - y)[:, None]
        of_y += tl.sum(by_reading * queries, 1)
        of_rest += tl.sum(of_keys * keys, 1)
        of_pairs += of_p * _dot(queries, tl.trans(keys))
        if CORRECTS:
            by_recalling *= -tl.exp(y)[:, None]
            recalled = tl.sum(by_recalling * keys, 1)
            overlapping = of_a * _dot(keys, tl.trans(keys))
            of_betas += recalled + tl.sum(overlapping, 1)
            of_y += recalled * betas
            of_pairs += overlapping * betas[:, None]
            of_keys += by_recalling * betas[:, None]
            of_keys += _dot(narrow_a, keys) + _dot(tl.trans(narrow_a), keys)
        of_keys += _dot(tl.trans(narrow_p), queries)
        _store(of_k, of_keys, first, count, head, column, HEADS, K)

    # A g is in the y of its own row and of later ones, and in what decays until the chunk's end.
    of_pairs = tl.where(is_under, of_pairs, 0.0)
    of_y += tl.sum(of_pairs, 1) - tl.sum(of_pairs, 0)
    of_gs = tl.sum(tl.where(is_under, of_rest[None, :], of_y[None, :]), 1)
    tl.store(of_g + gates, of_gs + tl.exp(last) * tl.sum(carried, 0), rows < count)
    tl.store(of_beta + gates, of_betas, rows < count)
