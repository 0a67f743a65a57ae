// Attention over paged KV, for passes that have enough tiles to fill the GPU.
//
// A tile is up to 128 query rows of one lane and one KV head: some tokens, each with all the heads
// of the group. There is one block for each core, and it works through tiles. Its first warp only
// fetches, and runs ahead into the next tile. The next three widen FP8 pages. The other eight
// attend, 16 rows each. No thread has the registers for a head of 512, so then a tile has 64 rows:
// both groups of four warps work out all their weights, and each sums half of every value.
//
// attention.py defines FP8, DIM, GROUP and KEYS.

#include "primitives.cuh"
#include "wgmma.cuh"

constexpr int PANELS = 2 * DIM / ROW_BYTES;  // swizzled rows in a head
constexpr int PIECE = 32;                    // keys that are sure to lie on one page
constexpr bool HALVED = DIM > 256;
constexpr int ROWS = HALVED ? 64 : 128, SUMMED = HALVED ? DIM / 2 : DIM;
constexpr int QUERY_PANEL_BYTES = ROWS * ROW_BYTES, QUERY_BYTES = PANELS * QUERY_PANEL_BYTES;
constexpr int KV_BYTES = 2 * KEYS * DIM;  // of one step's keys, or of its values
constexpr int SLOTS = DIM > 128 ? 1 : 2, ROOM = 224 * 1024 - SLOTS * QUERY_BYTES;
constexpr int NARROWS = FP8 ? 128 * 1024 / KV_BYTES : 1;
constexpr int BUFFERS = (ROOM - FP8 * NARROWS * KV_BYTES / 2) / KV_BYTES;
constexpr int MOST_CUTS = 8, LEAST_STEPS = 4;  // of a tile's keys, and in each part
constexpr int PARTIAL = SUMMED / 8 + 1;        // float4s that a thread saves of a part
constexpr int WITHIN = 1, TURN = 3;            // barriers, of which each group of warps has one
constexpr float NEVER = -1e30f;                // finite, so that it can be subtracted from itself

struct Problem {
  const char* kv;
  bf16* out;
  float4* partials;  // [block, warp, PARTIAL, thread]
  u32 *counter, *arrivals;
  const int *tile_count, *page_table;
  const int4* tiles;  // the first token, how many there are, their lane, and the keys that it has
  const int *indices, *starts, *ends, *trunks, *forks;  // as in layout.py
  int block_size, page_size, kv_heads, table_stride, slot_bytes, window;
  int read_once;  // set if few tiles read each key
  float scale;    // of scores, to powers of 2
};
static_assert(sizeof(Problem) == PROBLEM_BYTES);

struct Tile {
  int count;  // of tokens, or 0 after a block's last tile
  int first, kv_head;
  int lowest, length;  // the keys that any of its tokens sees, or this part of them
  int part, parts;
  int saved_at;  // the block of `partials` and `arrivals` that belongs to its first part
};

struct Shared {
  char queries[SLOTS][QUERY_BYTES];  // [panel, row]
  char buffers[BUFFERS][KV_BYTES];   // keys and values in turn: [key / 8, panel, key % 8]
  char narrow[NARROWS][FP8 ? KV_BYTES / 2 : 16];  // the same as they are stored: [key, dim]
  Tile tiles[SLOTS];
  Ring<SLOTS> slots;
  Ring<BUFFERS> ready;
  Ring<NARROWS> fetched;
};
static_assert(sizeof(Shared) <= SHARED_BYTES && !(FP8 && HALVED));

INLINE void fetch(const Problem& p, const TensorMap& q, const TensorMap& kv, Shared& shared) {
  Cursor<SLOTS> slots{shared.slots};
  auto buffers = [&] {
    if constexpr (FP8)
      return Cursor<NARROWS>{shared.fetched};
    else
      return Cursor<BUFFERS>{shared.ready};
  }();
  // The tiles of a last round that would leave cores idle are cut into parts, if they are long.
  int count = *p.tile_count, lane = lane_id(), cores = gridDim.x;
  int left_over = count * p.kv_heads % cores, whole = count * p.kv_heads - left_over;
  int cuts = min(MOST_CUTS, cores / max(left_over, 1)), items = whole + left_over * cuts;
  prefetch(q), prefetch(kv);
  for (int item = blockIdx.x; item < items; item = next_item(p.counter, items)) {
    int part = item < whole ? 0 : (item - whole) / left_over, number = item - part * left_over;
    int4 own = p.tiles[count - 1 - number / p.kv_heads];  // a prompt's longest contexts go first
    int lowest = p.window ? max(p.starts[own.x] - p.window + 1, 0) / PIECE * PIECE : 0;
    int steps = ceil_div(own.w - lowest, KEYS);
    int each = ceil_div(steps, item < whole ? 1 : max(1, min(cuts, steps / LEAST_STEPS)));
    lowest += part * each * KEYS;
    Tile tile = {own.y,
                 own.x,
                 number % p.kv_heads,
                 lowest,
                 min(own.w, lowest + each * KEYS),
                 part,
                 ceil_div(steps, each),
                 (number - whole) * cuts};
    const int* pages = p.page_table + own.z * p.table_stride;
    auto slot_of = [&](int key) {
      return lane < KEYS / PIECE && key < tile.length ? pages[key / p.page_size] : -1;
    };
    int slot = slot_of(lowest + lane * PIECE);
    if (item == blockIdx.x) begin();
    if (part >= tile.parts) continue;

    slots.wait_until_emptied();
    if (lane == 0) {
      shared.tiles[slots.at] = tile;
      slots.filled().expect(ROWS / GROUP * GROUP * DIM * 2);
      for (int panel = 0; panel < PANELS; ++panel) {
        int at[] = {panel * ROW_BYTES, tile.kv_head * GROUP, tile.first, 0, 0};
        u32 to = address(shared.queries[slots.at]) + panel * QUERY_PANEL_BYTES;
        copy_box(to, q, at, slots.filled(), EVICT_NORMAL);
      }
    }
    slots.advance();

    // Each of the first few threads fetches a piece.
    constexpr int PIECE_BYTES = PIECE * DIM * (FP8 ? 1 : 2);
    for (int start = lowest; start < tile.length; start += KEYS) {
      int key = start + lane * PIECE, next_slot = slot_of(key + KEYS);
      for (int half = 0; half < 2; ++half, buffers.advance()) {
        int row = (half * p.kv_heads + tile.kv_head) * p.page_size + key % p.page_size;
        buffers.wait_until_emptied();
        if (lane == 0)
          buffers.filled().expect(ceil_div(min(KEYS, tile.length - start), PIECE) * PIECE_BYTES);
        __syncwarp();
        if (slot < 0) continue;
        if constexpr (FP8) {
          u32 to = address(shared.narrow[buffers.at]) + lane * PIECE_BYTES;
          copy_bytes(to, p.kv + u64(slot) * p.slot_bytes + row * DIM, PIECE_BYTES,
                     buffers.filled());
        } else {
          u32 to = address(shared.buffers[buffers.at]) + lane * PIECE_BYTES;
          copy_box(to, kv, {0, 0, 0, row / 8, slot}, buffers.filled(),
                   p.read_once ? EVICT_FIRST : EVICT_NORMAL);
        }
      }
      slot = next_slot;
    }
  }
  begin();  // even a pass of nothing but padding must keep the kernels in order
  slots.wait_until_emptied();
  if (lane == 0) shared.tiles[slots.at].count = 0;
  slots.filled().arrive();
}

// Calls `work` for each of the block's tiles, once its queries have arrived.
template <typename Work>
INLINE void for_tiles(Shared& shared, Work work) {
  for (Cursor<SLOTS> slots{shared.slots};; slots.advance()) {
    slots.wait_until_filled();
    Tile tile = shared.tiles[slots.at];
    if (!tile.count) return;
    work(tile, shared.queries[slots.at], slots.emptied());
  }
}

// One instruction turns FP8 into float16, but not into bfloat16. So with FP8 pages, every operand
// of the matrix units is float16.
INLINE uint4 widen_eight(uint2 narrow) {
  uint4 wide;
  asm("{.reg .b16 a, b, c, d; mov.b32 {a, b}, %4; mov.b32 {c, d}, %5;"
      "cvt.rn.f16x2.e4m3x2 %0, a; cvt.rn.f16x2.e4m3x2 %1, b;"
      "cvt.rn.f16x2.e4m3x2 %2, c; cvt.rn.f16x2.e4m3x2 %3, d;}"
      : "=r"(wide.x), "=r"(wide.y), "=r"(wide.z), "=r"(wide.w)
      : "r"(narrow.x), "r"(narrow.y));
  return wide;
}

INLINE u32 pack_operands(float low, float high) {
  if constexpr (!FP8) return pack(low, high);
  u32 pair;
  asm("cvt.rn.satfinite.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  return pair;
}

INLINE void convert_queries(char* rows, int group) {
  auto convert = [](u32 pair) {
    return pack_operands(__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000));
  };
#pragma unroll
  for (int n = 0; n < 4 * PANELS; ++n) {
    uint4& held = ((uint4*)(rows + n / 4 * QUERY_PANEL_BYTES))[n % 4 * 128 + threadIdx.x % 128];
    held = {convert(held.x), convert(held.y), convert(held.z), convert(held.w)};
  }
  publish_shared();
  meet(WITHIN + group, 128);
}

// Returns where in a buffer its eight values number `at` lie, counted key by key.
INLINE u32 place_of(u32 at) {
  u32 key = at / (DIM / 8), piece = at % (DIM / 8);
  return (key / 8 * PANELS + piece / 8) * ATOM_BYTES + key % 8 * ROW_BYTES + (piece ^ key) % 8 * 16;
}

// A warp takes every third run of eight keys, and reads each while it converts the one before.
INLINE void widen(Shared& shared, int warp) {
  constexpr int EACH = DIM / 32, RUNS = KEYS / 8;
  u32 places[EACH];
#pragma unroll
  for (int n = 0; n < EACH; ++n) {
    places[n] = place_of(warp * DIM + 32 * n + lane_id());
    asm("" : "+r"(places[n]));
  }
  Cursor<NARROWS> narrow{shared.fetched};
  Cursor<BUFFERS> wide{shared.ready};
  for_tiles(shared, [&](const Tile& tile, char*, Barrier& done) {
    done.arrive();
    for (int left = 2 * ceil_div(tile.length - tile.lowest, KEYS); left; --left) {
      auto from = (const uint2*)shared.narrow[narrow.at] + warp * DIM + lane_id();
      uint2 bits[2][EACH];
      narrow.wait_until_filled();
#pragma unroll
      for (int turn = 0; 3 * turn < RUNS + 3; ++turn) {
        if (turn == 1) wide.wait_until_emptied();
#pragma unroll
        for (int n = 0; n < EACH; ++n) {
          char* to = shared.buffers[wide.at] + 3 * (turn - 1) * PANELS * ATOM_BYTES + places[n];
          if (3 * turn + 2 < RUNS || (3 * turn < RUNS && 3 * turn + warp < RUNS))
            bits[turn % 2][n] = from[3 * turn * DIM + 32 * n];
          if (turn > 0 && (3 * turn - 1 < RUNS || 3 * (turn - 1) + warp < RUNS))
            *(uint4*)to = widen_eight(bits[1 - turn % 2][n]);
        }
      }
      publish_shared();
      wide.filled().arrive();
      narrow.emptied().arrive();
      narrow.advance();
      wide.advance();
    }
  });
}

// A query row's keys, and its running softmax. A thread has two rows, each with three others.
struct Row {
  int horizon, skip_from, skip_to;
  float peak = NEVER, total = 0;
};

INLINE Row open_row(const Problem& p, int token) {
  int block = token / p.block_size;
  Row row = {p.ends ? p.ends[token] : (p.indices[block] + 1) * p.block_size, 0, 0};
  if (p.window) row.skip_to = p.starts[token] - p.window + 1;
  if (p.forks)
    row.skip_from = p.trunks[block] * p.block_size, row.skip_to = p.forks[block] * p.block_size;
  return row;
}

// Turns a row's scores into weights, and returns the decay of what it has seen so far. Of each
// eight columns the thread has two, which lie at 2 * HALF in their four registers.
template <int HALF>
INLINE float weigh(Row& row, float (&scores)[KEYS / 2], int start, float scale) {
  auto score = [&](int n) -> float& { return scores[n / 2 * 4 + 2 * HALF + n % 2]; };
  if (start + KEYS > row.horizon || (start < row.skip_to && start + KEYS > row.skip_from)) {
    int base = start + lane_id() % 4 * 2;
    int horizon = row.horizon - base, from = row.skip_from - base, to = row.skip_to - base;
#pragma unroll
    for (int n = 0; n < KEYS / 4; ++n)
      if (int key = n / 2 * 8 + n % 2; key >= horizon || (key >= from && key < to))
        score(n) = __int_as_float(0xff800000);
  }
  float peak = fmaxf(row.peak, score(0)), other = score(1);
#pragma unroll
  for (int n = 2; n < KEYS / 4; n += 2)
    peak = fmaxf(peak, score(n)), other = fmaxf(other, score(n + 1));
  peak = fmaxf(peak, other);
  peak = fmaxf(peak, __shfl_xor_sync(WARP, peak, 1));
  peak = fmaxf(peak, __shfl_xor_sync(WARP, peak, 2));
  float decay = fast_exp2((row.peak - peak) * scale), shift = peak * scale;
  row.peak = peak, row.total *= decay;
#pragma unroll
  for (int n = 0; n < KEYS / 4; ++n)
    row.total += score(n) = fast_exp2(fmaf(score(n), scale, -shift));
  return decay;
}

// Values past a lane's end were never written, and a weight of 0 would not cancel a NaN.
INLINE void clear_values(char* values, int kept, int group) {
  for (int at = kept * DIM / 8 + threadIdx.x % 128; at < KV_BYTES / 16; at += 128)
    *(uint4*)(values + place_of(at)) = {};
  publish_shared();
  meet(WITHIN + group, 128);
}

// Saves a warp's part. The warp that does so last gets the sum of all parts, and returns true.
INLINE bool merge(const Problem& p, const Tile& tile, int warp, Row& upper, Row& lower,
                  float (&seen)[SUMMED / 2]) {
  auto saved = [&](int part) {
    return p.partials + ((tile.saved_at + part) * 8 + warp) * PARTIAL * 32 + lane_id();
  };
  float4* own = saved(tile.part);
  own[0] = {upper.peak, upper.total, lower.peak, lower.total};
#pragma unroll
  for (int n = 0; n < SUMMED / 8; ++n)
    own[32 * (n + 1)] = {seen[4 * n], seen[4 * n + 1], seen[4 * n + 2], seen[4 * n + 3]};
  __threadfence();
  __syncwarp();
  u32 before = lane_id() ? 0 : atomicInc(p.arrivals + tile.saved_at * 8 + warp, tile.parts - 1);
  if (__shfl_sync(WARP, before, 0) < tile.parts - 1) return false;
  __threadfence();

  // The order of the sum does not depend on which part came last.
  upper.peak = lower.peak = NEVER;
  for (int part = 0; part < tile.parts; ++part) {
    float4 softmax = __ldcg(saved(part));
    auto join = [&](Row& row, float peak, float total) {
      float highest = fmaxf(row.peak, peak);
      float2 gains = {part ? fast_exp2((row.peak - highest) * p.scale) : 0,
                      fast_exp2((peak - highest) * p.scale)};
      row.peak = highest, row.total = row.total * gains.x + total * gains.y;
      return gains;
    };
    float2 gains[] = {join(upper, softmax.x, softmax.y), join(lower, softmax.z, softmax.w)};
#pragma unroll
    for (int n = 0; n < SUMMED / 8; ++n) {
      float4 four = __ldcg(saved(part) + 32 * (n + 1));
      float values[] = {four.x, four.y, four.z, four.w};
#pragma unroll
      for (int at = 0; at < 4; ++at)
        seen[4 * n + at] = seen[4 * n + at] * gains[at / 2].x + values[at] * gains[at / 2].y;
    }
  }
  return true;
}

// Neighbouring threads trade halves, so that every store fills whole sectors.
template <int HALF>
INLINE void store(Row& row, const float (&seen)[SUMMED / 2], bf16* out, bool live) {
  row.total += __shfl_xor_sync(WARP, row.total, 1);
  row.total += __shfl_xor_sync(WARP, row.total, 2);
  float gain = fast_inverse(row.total);
  bool odd = lane_id() % 2;
  out += odd * 8 + lane_id() % 4 / 2 * 4;
#pragma unroll
  for (int n = 0; n < SUMMED / 16; ++n) {
    const float* own = seen + 8 * n + 2 * HALF;
    u32 low = pack(own[0] * gain, own[1] * gain), high = pack(own[4] * gain, own[5] * gain);
    u32 traded = __shfl_xor_sync(WARP, odd ? low : high, 1);
    if (live) *(uint2*)(out + 16 * n) = odd ? uint2{traded, high} : uint2{low, traded};
  }
}

INLINE void attend(const Problem& p, Shared& shared, int warp) {
  Cursor<BUFFERS> buffers{shared.ready};
  int group = warp / 4, first_row = 16 * warp % ROWS + lane_id() / 4;
  int rows_before = HALVED ? 0 : 64 * group, first_dim = HALVED ? SUMMED * group : 0;
  auto take = [&] {
    buffers.wait_until_filled();
    return shared.buffers[buffers.at];
  };
  auto give_back = [&] { buffers.emptied().arrive(), buffers.advance(); };

  // The two groups take turns at the softmax, so that one of them always has the matrix units.
  if (group == 1) pass(TURN, 256);
  for_tiles(shared, [&](const Tile& tile, char* queries, Barrier& done) {
    if (rows_before >= tile.count * GROUP) {
      done.arrive();
      for (int left = 2 * ceil_div(tile.length - tile.lowest, KEYS); left; --left)
        take(), give_back();
      return;
    }
    auto token_of = [&](int row) { return tile.first + min(row / GROUP, tile.count - 1); };
    Row upper = open_row(p, token_of(first_row)), lower = open_row(p, token_of(first_row + 8));
    queries += rows_before * ROW_BYTES;
    if constexpr (FP8) convert_queries(queries, group);
    u64 left = operand(address(queries), ATOM_BYTES);
    bool in_turns = HALVED || tile.count * GROUP > 64;
    float seen[SUMMED / 2] = {}, scores[KEYS / 2] = {};

    for (int start = tile.lowest; start < tile.length; start += KEYS) {
      u64 keys = operand(address(take()), PANELS * ATOM_BYTES);
      start_products();
#pragma unroll
      for (int byte = 0; byte < 2 * DIM; byte += 32) {
        int panel = byte / ROW_BYTES, column = byte % ROW_BYTES;
        wgmma<KEYS>(scores, left + (panel * QUERY_PANEL_BYTES + column) / 16,
                    keys + (panel * ATOM_BYTES + column) / 16, byte > 0);
      }
      finish_products();
      pin(scores);
      give_back();
      if (start + KEYS >= tile.length) done.arrive();

      if (in_turns) meet(TURN + group, 256);
      pin(scores);
      float decays[] = {weigh<0>(upper, scores, start, p.scale),
                        weigh<1>(lower, scores, start, p.scale)};
      pin(scores);
      if (in_turns) pass(TURN + 1 - group, 256);
#pragma unroll
      for (int n = 0; n < SUMMED / 2; ++n) seen[n] *= decays[n / 2 % 2];
      u32 weights[KEYS / 4];
#pragma unroll
      for (int n = 0; n < KEYS / 4; ++n) {
        weights[n] = pack_operands(scores[2 * n], scores[2 * n + 1]);
        asm volatile("" : "+r"(weights[n]));
      }

      char* held = take();
      if (start + KEYS > tile.length) clear_values(held, tile.length - start, group);
      u64 values = operand(address(held) + first_dim / 64 * ATOM_BYTES, PANELS * ATOM_BYTES);
      pin(seen);
      start_products();
#pragma unroll
      for (int n = 0; n < KEYS / 16; ++n)
        wgmma_from_registers(seen, weights + 4 * n, values + n * 2 * PANELS * ATOM_BYTES / 16);
      finish_products();
      pin(seen);
      give_back();
    }

    if (tile.parts > 1 && !merge(p, tile, warp, upper, lower, seen)) return;
    auto out_of = [&](int row) {
      u64 head = (u64(token_of(row)) * p.kv_heads + tile.kv_head) * GROUP + row % GROUP;
      return p.out + head * DIM + first_dim;
    };
    store<0>(upper, seen, out_of(first_row), first_row < tile.count * GROUP);
    store<1>(lower, seen, out_of(first_row + 8), first_row + 8 < tile.count * GROUP);
  });
}

extern "C" __global__ void __launch_bounds__(384, 1)
    KERNEL(const __grid_constant__ TensorMap q, const __grid_constant__ TensorMap kv,
           const __grid_constant__ Problem p) {
  extern __shared__ __align__(1024) char memory[];
  Shared& shared = *(Shared*)memory;
  if (threadIdx.x == 0) {
    shared.slots.init(1, 8 + 3 * FP8);
    shared.ready.init(FP8 ? 3 : 1, 8);
    shared.fetched.init(1, 3);
    publish_shared();
  }
  __syncthreads();

  if (int warp = warp_id(); warp >= 4) {
    take_registers<224>();
    attend(p, shared, warp - 4);
  } else {
    give_up_registers<56>();
    if (warp == 0)
      fetch(p, q, kv, shared);
    else if constexpr (FP8)
      widen(shared, warp - 1);
  }
}
