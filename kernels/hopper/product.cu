// Multiplies tokens by one matrix, or each expert's queue by that expert's matrix.
//
// The weights are the left operand, since the matrix units take 64 rows there but any multiple of
// 8 columns on the right. So a tile is a strip of outputs by just as many tokens as it has.
//
// There is one block for each core, and it works through tiles. Its first four warps only fetch,
// and run ahead into the next tile while the others multiply and store.
//
// product.py defines FP8, ACTIVATION, EXPERTS, CONSUMERS, SLABS, WIDEST and WIDTH_STEP.

#include "primitives.cuh"
#include "wgmma.cuh"

enum { NONE, SILU, GELU };

constexpr bool GATED = ACTIVATION != NONE, ROUTED = EXPERTS > 0;
constexpr bool SCALED = FP8 || (ROUTED && !GATED);
constexpr int RUN = 2 * SLABS / (1 + GATED);  // neighbouring outputs that a thread holds
constexpr int STRIP = CONSUMERS * 32 * RUN;
constexpr int WEIGHT_BYTES = CONSUMERS * SLABS * 64 * ROW_BYTES;
constexpr int MOST_STAGES = 16, SLOTS = ROUTED && !GATED ? 3 : 2;
constexpr u64 AHEAD_BYTES = 12 << 20;  // of the last experts, fetched into L2 during the routing
constexpr int AHEAD_STEPS = 128 * 1024 / WEIGHT_BYTES;  // of down's first tile, fetched into L2
constexpr int BAND = 8;  // tiles of tokens that go through the weights together, sharing them in L2
constexpr bool CROWDED = SLABS * WIDEST / 2 + 40 > 512 / (CONSUMERS + 1);  // in registers

struct Problem {
  const char *x, *w;
  const float *x_scales, *w_scales;
  bf16* out;
  // The queues, as in route_triton.py.
  const int *lengths, *entries;
  const float* weights;
  u32* counter;
  int parts;
  int tokens, outputs, row_bytes;
  int width;   // tokens in a tile, at most
  int splits;  // parts of the sum, each with tiles and a row of `out` of its own
};
static_assert(sizeof(Problem) == PROBLEM_BYTES);

struct Tile {
  int count;  // of tokens, or 0 after a block's last tile
  int first;  // token, or place in the queue
  int strip, split, expert;
  bool alone;  // no other tile reads these weights

  INLINE explicit operator bool() const { return count; }
};

// What the fetching and the storing of a tile need to know of each token.
struct alignas(16) Slot {
  int rows[WIDEST];  // of `out`, or -1
  float scales[SCALED ? WIDEST : 2];
  int sources[ROUTED ? WIDEST : 1];  // rows of x
  Tile tile;
};

struct Shared {
  Slot slots[SLOTS];
  Ring<SLOTS> tiles;
  Ring<MOST_STAGES> stages;
  int ends[EXPERTS + 1];  // of each queue's tiles, counted from the last expert down
};

// The steps of a tile's sum, as they pass through shared memory: weights, then tokens.
struct Stages : Cursor<MOST_STAGES> {
  u32 start, bytes;
  int steps;

  INLINE u32 weights() { return start + at * bytes; }
  INLINE u32 tokens() { return weights() + WEIGHT_BYTES; }
  INLINE int column(const Tile& tile, int step) { return (tile.split * steps + step) * ROW_BYTES; }
};

// Without experts, any warp can work out its block's tiles.
INLINE Tile dense_tile(const Problem& p, int turn) {
  int item = blockIdx.x + turn * gridDim.x;
  int columns = ceil_div(p.outputs, STRIP) * p.splits, rows = ceil_div(p.tokens, p.width);
  if (item >= columns * rows) return {};
  int band = item / (BAND * columns), at = item % (BAND * columns);
  int height = min(BAND, rows - band * BAND), column = at / height;
  int first = (band * BAND + at % height) * p.width;
  return {
      min(p.width, p.tokens - first), first, column / p.splits, column % p.splits, 0, rows == 1};
}

// An expert's matrix is stored in panels, one for each step of the sum.
INLINE int first_row(const Problem& p, const Tile& tile, int step) {
  int panel = ROUTED ? tile.expert * ceil_div(p.row_bytes, ROW_BYTES) + step : 0;
  return panel * p.outputs * (1 + GATED) + tile.strip * STRIP;
}

INLINE int queue_length(const Problem& p, int expert) { return min(p.lengths[expert], p.tokens); }

// Returns how many tiles of tokens the queues have.
INLINE int count_tiles(const Problem& p, Shared& shared) {
#pragma unroll
  for (int base = 0; base < EXPERTS; base += 32)
    if (int at = base + lane_id(); at < EXPERTS)
      shared.ends[at] = queue_length(p, EXPERTS - 1 - at);
  int total = 0;
  for (int base = 0; base < EXPERTS; base += 32) {
    int at = base + lane_id(), end = at < EXPERTS ? ceil_div(shared.ends[at], p.width) : 0;
    for (int reach = 1; reach < 32; reach *= 2)
      if (int before = __shfl_up_sync(WARP, end, reach); lane_id() >= reach) end += before;
    if (at < EXPERTS) shared.ends[at] = total + end;
    total += __shfl_sync(WARP, end, 31);
  }
  __syncwarp();
  return total;
}

// A queue is cut into tiles of about equal width.
INLINE Tile routed_tile(const Problem& p, const Shared& shared, int item) {
  int strips = ceil_div(p.outputs, STRIP), number = item / strips, passed = 0;
  for (int at = lane_id(); at < EXPERTS; at += 32) passed += shared.ends[at] <= number;
  passed = __reduce_add_sync(WARP, passed);
  int expert = EXPERTS - 1 - passed, length = queue_length(p, expert);
  int before = passed ? shared.ends[passed - 1] : 0, tiles = shared.ends[passed] - before;
  int width = ceil_div(length, tiles * WIDTH_STEP) * WIDTH_STEP, first = (number - before) * width;
  return {min(width, length - first), first, item % strips, 0, expert, tiles == 1};
}

INLINE void describe(const Problem& p, const Tile& tile, Slot& slot) {
  constexpr int EACH = (WIDEST + 31) / 32;
  int rows[EACH];
#pragma unroll
  for (int n = 0; n < EACH; ++n) {
    int at = 32 * n + lane_id(), place = tile.first + at;
    rows[n] = at >= tile.count ? -1 : ROUTED ? p.entries[tile.expert * p.tokens + place] : place;
  }
#pragma unroll
  for (int n = 0; n < EACH; ++n) {
    int at = 32 * n + lane_id(), row = rows[n];
    if (at < WIDEST) slot.rows[at] = ROUTED || row < 0 ? row : row * p.splits + tile.split;
    if (row < 0) continue;
    int source = ROUTED && GATED ? row / p.parts : row;
    if constexpr (ROUTED) slot.sources[at] = source;
    if constexpr (SCALED)
      slot.scales[at] = (FP8 ? __ldg(p.x_scales + source) : 1.f) *
                        (ROUTED && !GATED ? __ldg(p.weights + row) : 1.f);
  }
  if (lane_id() == 0) slot.tile = tile;
}

// Keeps the memory busy until the experts' product may begin, and returns its number of items.
// Gate and up let no kernel start before the queues are made, so down may read them at once.
INLINE int begin_routed(const Problem& p, Shared& shared) {
  int steps = ceil_div(p.row_bytes, ROW_BYTES), strips = ceil_div(p.outputs, STRIP);
  if constexpr (GATED) {
    u64 bytes = u64(EXPERTS) * steps * 2 * p.outputs * ROW_BYTES;
    int piece = min(bytes, AHEAD_BYTES) / gridDim.x / 32 / ROW_BYTES * ROW_BYTES;
    if (piece) prefetch(p.w + bytes - u64(piece) * (1 + blockIdx.x * 32 + lane_id()), piece);
    wait_for_earlier_kernels();
    let_later_kernels_start();
    return count_tiles(p, shared) * strips;
  } else {
    let_later_kernels_start();
    int items = count_tiles(p, shared) * strips;
    if (blockIdx.x < items) {
      Tile tile = routed_tile(p, shared, blockIdx.x);
      int bytes = min(STRIP, p.outputs - tile.strip * STRIP) * ROW_BYTES;
      if (lane_id() < min(steps, AHEAD_STEPS))
        prefetch(p.w + u64(first_row(p, tile, lane_id())) * ROW_BYTES, bytes);
    }
    wait_for_earlier_kernels();
    return items;
  }
}

INLINE void choose_tiles(const Problem& p, Shared& shared) {
  int items = 0;
  if constexpr (ROUTED)
    items = begin_routed(p, shared);
  else
    begin();
  Cursor<SLOTS> slots{shared.tiles};
  for (int turn = 0;; ++turn, slots.advance()) {
    slots.wait_until_emptied();
    Tile tile = {};
    if constexpr (!ROUTED)
      tile = dense_tile(p, turn);
    else if (int item = turn ? next_item(p.counter, items) : blockIdx.x; item < items)
      tile = routed_tile(p, shared, item);
    describe(p, tile, shared.slots[slots.at]);
    slots.filled().arrive();
    if (!tile) return;
  }
}

// Calls `work` for each of the block's tiles, once `choose_tiles` has described it.
template <typename Work>
INLINE void for_described_tiles(Shared& shared, Work work) {
  for (Cursor<SLOTS> slots{shared.tiles};; slots.advance()) {
    slots.wait_until_filled();
    const Slot& slot = shared.slots[slots.at];
    if (!slot.tile) return;
    work(Tile(slot.tile), slot);
    slots.emptied().arrive();
  }
}

template <typename Work>
INLINE void for_dense_tiles(const Problem& p, Work work) {
  for (int turn = 0; Tile tile = dense_tile(p, turn); ++turn) work(tile);
}

// The map deals the rows out so that each thread ends up with a run of outputs, and with a gate
// beside its `up`. Dense weights start to arrive while earlier kernels still run.
INLINE void fetch_weights(const Problem& p, const TensorMap& map, Shared& shared, Stages stages) {
  prefetch(map);
  auto fetch = [&](const Tile& tile) {
    for (int step = 0; step < stages.steps; ++step, stages.advance()) {
      stages.wait_until_emptied();
      if (lane_id() == 0) {
        stages.filled().expect(WEIGHT_BYTES);
        int column = ROUTED ? 0 : stages.column(tile, step);
        int at[] = {column, 0, 0, 0, first_row(p, tile, step) / (8 * RUN)};
        copy_box(stages.weights(), map, at, stages.filled(),
                 tile.alone ? EVICT_FIRST : EVICT_NORMAL);
      }
      __syncwarp();
    }
  };
  if constexpr (ROUTED)
    for_described_tiles(shared, [&](const Tile& tile, const Slot&) { fetch(tile); });
  else
    for_dense_tiles(p, fetch);
}

INLINE void fetch_tokens(const Problem& p, const TensorMap& map, Stages stages) {
  prefetch(map);
  begin();
  for_dense_tiles(p, [&](const Tile& tile) {
    for (int step = 0; step < stages.steps; ++step, stages.advance()) {
      stages.wait_until_emptied();
      if (lane_id() == 0) {
        stages.filled().expect(p.width * ROW_BYTES);
        int at[] = {stages.column(tile, step), tile.first, 0, 0, 0};
        copy_box(stages.tokens(), map, at, stages.filled(), EVICT_NORMAL);
      }
      __syncwarp();
    }
  });
}

// Two warps, in which each eight threads copy a row. A copy would wait for any read of shared
// memory before it, so the rows' offsets are held in registers.
INLINE void gather_tokens(const Problem& p, Shared& shared, Stages stages) {
  int piece = threadIdx.x % 8, row = threadIdx.x / 8 % 8;
  for_described_tiles(shared, [&](const Tile& tile, const Slot& slot) {
    u32 offsets[WIDEST / 8];
#pragma unroll
    for (int n = 0; n < WIDEST / 8; ++n)
      offsets[n] = slot.sources[min(row + 8 * n, tile.count - 1)] * p.row_bytes;
    for (int step = 0; step < stages.steps; ++step, stages.advance()) {
      int column = step * ROW_BYTES + 16 * piece;
      bool inside = column < p.row_bytes;
      const char* from = p.x + (inside ? column : 0);
      u32 to = stages.tokens() + row * ROW_BYTES + 16 * (piece ^ row);
      stages.wait_until_emptied();
#pragma unroll
      for (int n = 0; n < WIDEST / 8; ++n) {
        if (n % 2 == 0 && 8 * n >= tile.count) break;
        copy_16(to + n * ATOM_BYTES, from + offsets[n], inside);
      }
      stages.filled().arrive_after_copies();
    }
  });
  asm volatile("cp.async.wait_all;" ::: "memory");
}

using Sums = float[SLABS][WIDEST / 2];

template <int WIDTH>
INLINE void multiply_at(Sums& sums, Stages& stages, int consumer) {
#pragma unroll 1
  for (int step = 0; step < stages.steps; ++step, stages.advance()) {
    u64 left = operand(stages.weights() + consumer * WEIGHT_BYTES / CONSUMERS, SLABS * ATOM_BYTES);
    u64 right = operand(stages.tokens(), ATOM_BYTES);
    stages.wait_until_filled();
    start_products();
#pragma unroll
    for (int column = 0; column < ROW_BYTES; column += 32)
#pragma unroll
      for (int slab = 0; slab < SLABS; ++slab)
        wgmma<WIDTH>(sums[slab], left + (slab * ATOM_BYTES + column) / 16, right + column / 16,
                     step + column > 0);
    finish_products();
    stages.emptied().arrive();
  }
}

// Each width is an instruction of its own, so this finds the least one that holds the tile.
template <int LEAST = 1, int MOST = WIDEST / WIDTH_STEP>
INLINE void multiply(Sums& sums, Stages& stages, int count, int consumer) {
  constexpr int MIDDLE = (LEAST + MOST) / 2;
  if constexpr (LEAST == MOST)
    multiply_at<MOST * WIDTH_STEP>(sums, stages, consumer);
  else if (count <= MIDDLE * WIDTH_STEP)
    multiply<LEAST, MIDDLE>(sums, stages, count, consumer);
  else
    multiply<MIDDLE + 1, MOST>(sums, stages, count, consumer);
}

INLINE float activate(float x) {
  // GELU is in its tanh form, and (1 + tanh(y)) / 2 is sigmoid(2 y).
  float y = ACTIVATION == SILU ? x : 1.5957691216f * x * (1 + 0.044715f * x * x);
  return x * fast_inverse(1 + fast_exp2(-1.4426950409f * y));
}

// Branches would keep the compiler from working on several tokens at once.
INLINE void store_run(bf16* out, int row, u32 outputs, const float (&run)[2 * SLABS]) {
  bf16* to = out + u64(u32(row)) * outputs;
  u32 low = pack(run[0], run[1]), high = pack(run[2 * SLABS - 2], run[2 * SLABS - 1]);
#define STORE(what, value)                                                             \
  asm volatile("{.reg .pred p; setp.ge.s32 p, %0, 0; @p st.global.L2::cache_hint" what \
               ", %4;}" ::"r"(row),                                                    \
               "l"(to), value, "r"(high), "l"(ROUTED && !GATED ? EVICT_LAST : EVICT_NORMAL))
  if constexpr (RUN == 1) STORE(".b16 [%1], %2", "h"(bf16(low)));
  if constexpr (RUN == 2) STORE(".b32 [%1], %2", "r"(low));
  if constexpr (RUN == 4) STORE(".v2.b32 [%1], {%2, %3}", "r"(low));
}

INLINE void consume(const Problem& p, Shared& shared, Stages stages, int warp) {
  Sums sums = {};
  for_described_tiles(shared, [&](const Tile& tile, const Slot& slot) {
    int output = tile.strip * STRIP + (warp * 8 + lane_id() / 4) * RUN;
    int count = __shfl_sync(WARP, tile.count, 0);
    float row_scales[2 * SLABS];
    if (FP8 && output < p.outputs)
#pragma unroll
      for (int n = 0; n < 2 * SLABS; ++n)
        row_scales[n] =
            p.w_scales[(tile.expert * (1 + GATED) + n / RUN) * p.outputs + output + n % RUN];

#pragma unroll
    for (auto& slab : sums) pin(slab);
    multiply(sums, stages, count, warp / 4);
#pragma unroll
    for (auto& slab : sums) pin(slab);

    bf16* out = p.out + output;
    if (output >= p.outputs) return;
    // Of each eight tokens a thread has two, and in each slab it has two rows.
#pragma unroll
    for (int eight = 0; eight < WIDEST / 8; ++eight) {
      if (eight % 4 == 0 && 8 * eight >= count) break;
#pragma unroll
      for (int which = 0; which < 2; ++which) {
        int at = 8 * eight + lane_id() % 4 * 2 + which;
        float run[2 * SLABS];
#pragma unroll
        for (int n = 0; n < 2 * SLABS; ++n) {
          run[n] = sums[n % SLABS][4 * eight + n / SLABS * 2 + which];
          if constexpr (FP8) run[n] *= row_scales[n];
          if constexpr (SCALED) run[n] *= slot.scales[at];
        }
        if constexpr (GATED)
#pragma unroll
          for (int n = 0; n < RUN; ++n) run[n] = activate(run[n]) * run[RUN + n];
        store_run(out, slot.rows[at], p.outputs, run);
      }
    }
  });
}

extern "C" __global__ void __launch_bounds__(128 * (CONSUMERS + 1), 1)
    KERNEL(const __grid_constant__ TensorMap weights, const __grid_constant__ TensorMap tokens,
           const __grid_constant__ Problem p) {
  extern __shared__ __align__(1024) char memory[];
  u32 stage_bytes = WEIGHT_BYTES + p.width * ROW_BYTES;
  int room = (shared_bytes() - sizeof(Shared)) / 16 * 16, warp = warp_id();
  Shared& shared = *(Shared*)(memory + room);
  Stages stages{{shared.stages, min(MOST_STAGES, int(room / stage_bytes))},
                address(memory),
                stage_bytes,
                ceil_div(p.row_bytes, ROW_BYTES) / p.splits};
  if (threadIdx.x == 0) {
    shared.tiles.init(1, 4 * CONSUMERS + 3 * ROUTED);
    shared.stages.init(ROUTED ? 1 + 64 : 2, 4 * CONSUMERS);
    publish_shared();
  }
  __syncthreads();

  if (warp >= 4) {
    if constexpr (CROWDED) take_registers<CONSUMERS == 2 ? 224 : 152>();
    consume(p, shared, stages, warp - 4);
  } else {
    if constexpr (CROWDED) give_up_registers<56>();
    if (warp == 0)
      choose_tiles(p, shared);
    else if (warp == 1)
      fetch_weights(p, weights, shared, stages);
    else if constexpr (ROUTED)
      gather_tokens(p, shared, stages);
    else if (warp == 2)
      fetch_tokens(p, tokens, stages);
  }
}
