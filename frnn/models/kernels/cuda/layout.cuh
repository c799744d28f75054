// How a recurrent layer is spread over the GPU, and the parts that both directions share.
//
// A step is a small product that must wait for the step before, so its cost is latency. The whole
// time loop therefore runs in one launch, and the recurrent weights stay on the chip:
//
//   * A *tile* is 8 sequences and a *group* is 8 units. Python pads batch and width to suit.
//   * A warp owns one group, with all four gates, and keeps its weights (weights.cuh). Of each
//     tile, a thread owns one unit in two neighbouring sequences (`Place`).
//   * A *team* of blocks holds all the groups. After each step its warps pass their results to one
//     another (mailbox.cuh).
//   * While teams outnumber tiles, each has one tile. Otherwise a team serves two tiles abreast, or
//     takes several in turns and works on one while the results of another are under way
//     (`Schedule`). Each member of an ensemble has teams of its own.
//   * Inputs are fetched from global memory several turns ahead (`Queue`).
//   * Two layers can run at once, one a few steps behind the other (wavefront.cuh).
//
// The products with the layer's input, and the weight gradients, do not depend on the step before.
// They are left to XLA as large matrix products. A large batch is scored otherwise: see solo.cuh.
//
// FRNN_WIDTH is the number of units, a multiple of 8. FRNN_EXACT builds for scoring alone, as
// exactly as float32. FRNN_CLUSTERS says whether the card has clusters of blocks, and
// FRNN_SHARED_BYTES how much shared memory it gives a block.
#pragma once

#include "ptx.cuh"

using ptx::Pair;

__host__ __device__ constexpr int divide_up(int a, int b) { return (a + b - 1) / b; }
__host__ __device__ constexpr int least(int a, int b) { return a < b ? a : b; }
__host__ __device__ constexpr int most(int a, int b) { return a > b ? a : b; }

__device__ inline float2 operator+(float2 a, float2 b) { return {a.x + b.x, a.y + b.y}; }
__device__ inline float2 operator-(float2 a, float2 b) { return {a.x - b.x, a.y - b.y}; }
__device__ inline float2 operator*(float2 a, float2 b) { return {a.x * b.x, a.y * b.y}; }

// Loops that are unrolled, so that the arrays which they index stay in registers.
template <int kCount, class Body>
__device__ __forceinline__ void for_each(Body body) {
#pragma unroll
  for (int index = 0; index < kCount; ++index) body(index);
}

template <int kOuter, int kInner, class Body>
__device__ __forceinline__ void for_each(Body body) {
  for_each<kOuter>([&](int outer) { for_each<kInner>([&](int inner) { body(outer, inner); }); });
}

constexpr int kWidth = FRNN_WIDTH;
constexpr bool kExact = FRNN_EXACT;
constexpr int kGates = 4;  // sums, rather, for a GRU: see cell.cuh
constexpr int kTile = 8;
constexpr int kGroup = 8;
constexpr int kGroups = kWidth / kGroup;

constexpr int kLanes = 32;
constexpr int kTerms = kExact ? 2 : 1;  // of each weight: see forward.cuh
constexpr bool kIsWide = kWidth * kTerms > 512;
// A step is fastest with one warp for each of a multiprocessor's four tensor cores. But a cluster
// has at most 8 blocks, and staying within one is worth up to 8 warps.
constexpr int kMostWarps = FRNN_CLUSTERS && kGroups > 32 && !kIsWide ? 8 : 4;
constexpr int kBlocks = divide_up(kGroups, kMostWarps);  // in a team
constexpr int kWarps = divide_up(kGroups, kBlocks);      // or groups, in a block
// A wide layer has two warps for each group, and so twice the registers. Each holds half of the
// group's weights and multiplies two tiles by them, but owns the units in only one of those tiles.
constexpr int kHalves = kIsWide ? 2 : 1;
constexpr int kThreads = kHalves * kWarps * kLanes;
constexpr int kTilesAhead = 4;  // enough to cover the latency of memory

static_assert(kWidth % kGroup == 0);

// Where the blocks of a team meet. A cluster has at most 8 blocks.
enum class Team { kOneBlock, kCluster, kInGrid };
constexpr Team kTeam = kBlocks == 1                    ? Team::kOneBlock
                       : FRNN_CLUSTERS && kBlocks <= 8 ? Team::kCluster
                                                       : Team::kInGrid;

// Whether a layer is one of the two in a wavefront.
enum class Role { kAlone, kLower, kUpper };

// An 8 x 8 matrix of units by sequences, row after row: one pair from each lane of a warp.
using Square = Pair[kLanes];

// Every array has a first axis of `members`, which the comments on the arrays leave out.
struct Shape {
  int members;
  int steps;
  int tiles;
  int teams;       // of each member
  int first_team;  // of this launch
};

// What a thread owns. Where the groups do not fill the team, the spare warps repeat the last
// group's work bit for bit, which is faster than branching around it. What they post meets zero
// weights, and what they store is what that group stores.
struct Place {
  int thread = threadIdx.x;
  int lane = thread % kLanes;
  int warp = thread / kLanes % kWarps;
  int block = blockIdx.x % kBlocks;
  int group = group_in(block);
  int unit = unit_in(block);
  int sequence = 2 * (lane % 4);  // within a tile; the first of two
  int half = kIsWide ? thread / (kWarps * kLanes) : 0;

  // The block that an address stands for. In a cluster, address 0 is the sender's own block.
  __device__ int block_at(int address) const {
    return kTeam == Team::kCluster ? (block + address) % kBlocks : address;
  }

  // Of the thread that has this one's place in another block.
  __device__ int group_in(int other) const { return min(other * kWarps + warp, kGroups - 1); }
  __device__ int unit_in(int other) const { return group_in(other) * kGroup + lane / 4; }

  // The index in a (tiles * 8, width) array of the thread's first value; the second is a row on.
  __device__ size_t element(int tile) const {
    return size_t(tile) * (kTile * kWidth) + (sequence * kWidth + unit);
  }

  // The index in such an array of 16-bit values of the thread's pair, after ptx::transpose.
  __device__ size_t transposed_pair(int tile) const { return pair_of(tile, group); }

  __device__ size_t pair_of(int tile, int any_group) const {
    return size_t(tile) * (kTile * kWidth / 2) +
           ((lane / 4 * kWidth + any_group * kGroup) / 2 + lane % 4);
  }

  __device__ float2 read(const float* state, int tile) const {
    return {state[element(tile)], state[element(tile) + kWidth]};
  }

  __device__ void write(float* state, int tile, float2 value) const {
    state[element(tile)] = value.x;
    state[element(tile) + kWidth] = value.y;
  }
};

// One step of the tiles in one of a team's slots.
struct Turn {
  int step = 0;
  int slot = 0;
};

// A team's even share of its member's tiles, and the order of its turns.
template <int kAbreast, int kMostSlots>
struct Schedule {
  static constexpr int kTiles = kAbreast * kHalves;  // in a slot

  Shape shape;
  int member;
  int first;  // of the thread's tiles, among the member's
  int slots;

  __device__ explicit Schedule(Shape shape) : shape(shape) {
    const int team = shape.first_team + blockIdx.x / kBlocks, own = team % shape.teams;
    const int all = shape.tiles / kTiles, each = all / shape.teams, left = all % shape.teams;
    member = team / shape.teams;
    first = (own * each + min(own, left)) * kTiles + Place{}.half;
    slots = kMostSlots == 1 ? 1 : each + (own < left);
  }

  __device__ Turn after(Turn turn) const {
    const bool more = kMostSlots > 1 && turn.slot + 1 < slots;
    return more ? Turn{turn.step, turn.slot + 1} : Turn{turn.step + 1, 0};
  }

  // The index in a state of the thread's first tile of a slot, with members and batch as one axis.
  __device__ int tile_of(int slot) const { return member * shape.tiles + first + slot * kTiles; }

  // The same in an array over time, with members, steps and batch taken as one axis.
  __device__ int tile_at(int step, int slot) const {
    return (member * shape.steps + step) * shape.tiles + first + slot * kTiles;
  }
};

// The inputs of the coming turns, on their way from global memory. A thread reads only what it
// asked for itself, so no barrier is needed.
template <class Inputs, int kAbreast>
struct Queue {
  static constexpr int kTurns = kTilesAhead / (kAbreast * kHalves);
  using Storage = Inputs[kTurns][kAbreast];

  Storage& stages;
  unsigned head = 0;

  __device__ void await() const { ptx::await_copies<kTurns - 1>(); }

  // A tile of the oldest turn: to be read after await(), and then to be filled again.
  __device__ Inputs& operator[](int side) { return stages[head % kTurns][side]; }

  __device__ void rotate() {
    ptx::commit_copies();
    ++head;
  }
};
