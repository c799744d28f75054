// The machine instructions that the kernels need and C++ has no words for. Those of clusters
// need sm_90, and the others sm_80.
//
// FRNN_HALF is the PTX name of the 16-bit type of the products: f16 or bf16.
#pragma once

#include <cstdint>

#define FRNN_QUOTED(name) #name
#define FRNN_TEXT(macro) FRNN_QUOTED(macro)
#define FRNN_HALF_TYPE FRNN_TEXT(FRNN_HALF)

namespace ptx {

// Two 16-bit floats, the first in the low bits.
using Pair = uint32_t;

// ---- Numbers

// Rounds to nearest without saturating, so an overflow becomes infinite and is noticed.
__device__ inline Pair pack(float first, float second) {
  Pair pair;
  asm("cvt.rn." FRNN_HALF_TYPE "x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
  return pair;
}

__device__ inline float2 unpack(Pair pair) {
  float2 both;
  asm("{.reg .b16 low, high; mov.b32 {low, high}, %2;"
      " cvt.f32." FRNN_HALF_TYPE " %0, low; cvt.f32." FRNN_HALF_TYPE " %1, high;}"
      : "=f"(both.x), "=f"(both.y)
      : "r"(pair));
  return both;
}

// The same in float16 whatever FRNN_HALF is, for values that need bits rather than range.
__device__ inline Pair pack_f16(float first, float second) {
  Pair pair;
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
  return pair;
}

__device__ inline float2 unpack_f16(Pair pair) {
  float2 both;
  asm("{.reg .b16 low, high; mov.b32 {low, high}, %2; cvt.f32.f16 %0, low; cvt.f32.f16 %1, high;}"
      : "=f"(both.x), "=f"(both.y)
      : "r"(pair));
  return both;
}

// One instruction, about as exact as float16.
__device__ inline float rough_tanh(float x) {
  float y;
  asm("tanh.approx.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// 1 / (1 + 2^x). A gate near one multiplies the memory thousands of times, so the reciprocal must
// not err to one side, and gets a step of Newton's method. The limit keeps the sum finite.
__device__ inline float logistic(float x) {
  float sum, rough;
  asm("min.NaN.f32 %0, %1, 100.0; ex2.approx.ftz.f32 %0, %0;" : "=f"(sum) : "f"(x));
  sum += 1;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(rough) : "f"(sum));
  return fmaf(rough, fmaf(-sum, rough, 1), rough);
}

// ---- Global memory

// Starts to bring bytes into the L2 cache. Their address and number are multiples of 16.
__device__ inline void prefetch(const void* from, int bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
#endif
}

// Whoever then reads the count also sees what this block wrote before its last barrier.
__device__ inline void raise_count(unsigned* count, unsigned by) {
  asm volatile("red.release.gpu.global.add.u32 [%0], %1;" ::"l"(count), "r"(by) : "memory");
}

__device__ inline unsigned read_count(const unsigned* count) {
  unsigned value;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(count) : "memory");
  return value;
}

// ---- Shared memory

template <class Layout>
__device__ inline Layout& shared_memory() {
  extern __shared__ uint4 memory[];
  return *reinterpret_cast<Layout*>(memory);
}

__device__ inline uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// As __syncthreads(), but warps may meet at it from different places in the code.
__device__ inline void sync_block() { asm volatile("barrier.sync 0;" ::: "memory"); }

// Starts a copy from global to shared memory.
template <class Value>
__device__ inline void copy_async(Value* to, const Value* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(shared_address(to)), "l"(from),
               "n"(sizeof(Value))
               : "memory");
}

// Copies of this size can pass by the L1 cache.
__device__ inline void copy_async(uint4* to, const uint4* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(to)), "l"(from)
               : "memory");
}

// Closes the batch of copies that this thread has started since the last call.
__device__ inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but this thread's latest `kPending` batches.
template <int kPending>
__device__ inline void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// ---- Tensor cores. Of an 8 x 8 matrix, a lane holds row lane / 4 at columns 2 * (lane % 4) +
// 0, 1.

__device__ inline Pair transpose(Pair matrix) {
  Pair result;
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(result) : "r"(matrix));
  return result;
}

// Reads four 8 x 8 matrices, each transposed. Every lane points at one of their 32 rows.
__device__ inline void load_transposed(Pair (&matrices)[4], const Pair* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(matrices[0]), "=r"(matrices[1]), "=r"(matrices[2]), "=r"(matrices[3])
               : "r"(shared_address(row))
               : "memory");
}

// upper += a.x b0' + a.z b1' and lower += a.y b0' + a.w b1', where ' transposes.
__device__ inline void multiply_add(float2& upper, float2& lower, uint4 a, Pair b0, Pair b1) {
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." FRNN_HALF_TYPE "." FRNN_HALF_TYPE
               ".f32"
               " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
               : "+f"(upper.x), "+f"(upper.y), "+f"(lower.x), "+f"(lower.y)
               : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
}

// ---- Clusters. A barrier's phase ends when all have told it what to expect, and that has come.

using Barrier = uint64_t;

__device__ inline void sync_cluster() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

// Other blocks may use the barrier after the next sync_cluster().
__device__ inline void init_barrier(Barrier* barrier, int tellers) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1; fence.mbarrier_init.release.cluster;" ::"r"(
                   shared_address(barrier)),
               "r"(tellers)
               : "memory");
}

__device__ inline void expect_bytes(Barrier* barrier, int bytes) {
  asm volatile(
      "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(barrier)),
      "r"(bytes)
      : "memory");
}

__device__ inline void await_phase(Barrier* barrier, int parity) {
  asm volatile(
      "{.reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
      " @!done bra again;}" ::"r"(shared_address(barrier)),
      "r"(parity)
      : "memory");
}

// Where `pointer` into this block's shared memory lies in another block of the cluster.
__device__ inline uint32_t address_in(int block, const void* pointer) {
  uint32_t address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;"
      : "=r"(address)
      : "r"(shared_address(pointer)), "r"(block));
  return address;
}

// Writes to `block`'s copy of `to` and counts the bytes on its copy of `barrier`, without waiting.
__device__ inline void send(int block, Pair* to, Pair value, Barrier* barrier) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];" ::"r"(
          address_in(block, to)),
      "r"(value), "r"(address_in(block, barrier))
      : "memory");
}

}  // namespace ptx
