// Hopper's barriers, bulk copies and matrix descriptors. Addresses in shared memory are 32 bits.

#define INLINE __device__ __forceinline__

using u32 = unsigned;
using u64 = unsigned long long;
using bf16 = unsigned short;

constexpr u32 WARP = 0xffffffff;
constexpr int SHARED_BYTES = 227 * 1024;   // that a block may have
constexpr int ROW_BYTES = 128;             // of a swizzled row
constexpr int ATOM_BYTES = 8 * ROW_BYTES;  // the rows that are swizzled together

// Policies for L2.
constexpr u64 EVICT_NORMAL = 0x1000000000000000;
constexpr u64 EVICT_FIRST = 0x12f0000000000000;
constexpr u64 EVICT_LAST = 0x14f0000000000000;

struct alignas(64) TensorMap {
  u64 opaque[16];
};

INLINE int ceil_div(int a, int b) { return (a + b - 1) / b; }
INLINE u32 address(const void* shared) { return __cvta_generic_to_shared(shared); }
INLINE int lane_id() { return threadIdx.x % 32; }

// The shuffle tells the compiler that the result is the same in all of a warp.
INLINE int warp_id() { return __shfl_sync(WARP, threadIdx.x / 32, 0); }

INLINE u32 shared_bytes() {
  u32 bytes;
  asm("mov.u32 %0, %%dynamic_smem_size;" : "=r"(bytes));
  return bytes;
}

INLINE void let_later_kernels_start() {
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
}
INLINE void wait_for_earlier_kernels() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

// As `begin` in launch.py.
INLINE void begin() { let_later_kernels_start(), wait_for_earlier_kernels(); }

// Barriers between groups of warps. Number 0 is that of __syncthreads.
INLINE void meet(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

INLINE void pass(int barrier, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// Lets the matrix units and bulk copies see this thread's writes to shared memory.
INLINE void publish_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

template <int COUNT>
INLINE void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}

template <int COUNT>
INLINE void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

struct Barrier {
  u64 state;

  INLINE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address(this)), "r"(arrivals));
  }

  INLINE void wait(int parity) {
    u32 done;
    do {
      asm volatile(
          "{.reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2;"
          "selp.u32 %0, 1, 0, p;}"
          : "=r"(done)
          : "r"(address(this)), "r"(parity)
          : "memory");
    } while (!done);
  }

  // One arrival for all of a warp.
  INLINE void arrive() {
    __syncwarp();
    if (lane_id() == 0)
      asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address(this)) : "memory");
  }

  // One thread's arrival. The phase also waits for bulk copies of so many bytes.
  INLINE void expect(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address(this)),
                 "r"(bytes)
                 : "memory");
  }

  // One thread's arrival, once its calls of `copy_16` have ended.
  INLINE void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address(this))
                 : "memory");
  }
};

// The barriers of buffers that some warps fill and others empty, in turn.
template <int MOST>
struct Ring {
  Barrier filled[MOST], emptied[MOST];

  INLINE void init(int fillers, int emptiers) {
    for (int at = 0; at < MOST; ++at) filled[at].init(fillers), emptied[at].init(emptiers);
  }
};

// One warp's place in a ring, of which it uses `size` buffers.
template <int MOST>
struct Cursor {
  Ring<MOST>& ring;
  int size = MOST, at = 0, lap = 0;

  INLINE Barrier& filled() { return ring.filled[at]; }
  INLINE Barrier& emptied() { return ring.emptied[at]; }
  INLINE void wait_until_filled() { filled().wait(lap); }
  INLINE void wait_until_emptied() { emptied().wait(lap ^ 1); }

  INLINE void advance() {
    if (++at == size) at = 0, lap ^= 1;
  }
};

// Returns a block's next item of work, after a first that is its own index. The counter is back
// at 0 once every item has been taken.
INLINE int next_item(u32* counter, int items) {
  int item = 0;
  if (lane_id() == 0) item = gridDim.x + atomicInc(counter, items - 1);
  return __shfl_sync(WARP, item, 0);
}

// Copies 16 bytes, or writes zeros.
INLINE void copy_16(u32 to, const void* from, bool inside) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
               "r"(inside ? 16 : 0));
}

INLINE void copy_bytes(u32 to, const void* from, int bytes, Barrier& done) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
      :
      : "r"(to), "l"(from), "r"(bytes), "r"(address(&done))
      : "memory");
}

INLINE void copy_box(u32 to, const TensorMap& map, const int (&at)[5], Barrier& done, u64 policy) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4, %5, %6}], [%7], %8;" ::"r"(to),
      "l"(&map), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]), "r"(address(&done)),
      "l"(policy)
      : "memory");
}

INLINE void prefetch(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }

INLINE void prefetch(const void* from, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
}

// Describes a swizzled operand. Each eight rows lie `atom_stride` bytes after the last. A
// transposed operand that is wider than a row goes on in the next atom.
INLINE u64 operand(u32 start, u32 atom_stride) {
  return (start & 0x3ffff) >> 4 | ATOM_BYTES >> 4 << 16 | u64(atom_stride >> 4) << 32 | 1ull << 62;
}

// Keeps the compiler from moving a use of these registers across this point.
template <int COUNT>
INLINE void pin(float (&values)[COUNT]) {
#pragma unroll
  for (float& value : values) asm volatile("" : "+f"(value)::"memory");
}

INLINE void start_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

INLINE void finish_products() {
  asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" ::: "memory");
}

INLINE u32 pack(float low, float high) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  return pair;
}

INLINE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

INLINE float fast_inverse(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
