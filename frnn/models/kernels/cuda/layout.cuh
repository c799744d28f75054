// How one recurrent layer is spread over the GPU, and the parts that both directions share.
//
// A step is a small product that must wait for the step before, so its cost is latency. The whole
// time loop therefore runs in one launch, and nothing that a step waits for leaves the chip:
//
//   * A *tile* is 8 sequences and a *group* is 8 units. Python pads batch and width to suit.
//   * A warp owns one group, with all four gates, and keeps its weights in registers. Of each
//     tile, a thread owns one unit in two neighbouring sequences (`Place`).
//   * A cluster of blocks holds all the groups. After each step its warps write their results
//     straight into one another's shared memory (`Mailbox`).
//   * While clusters outnumber tiles, each has one tile. Otherwise a cluster takes its tiles in
//     turns (`Schedule`), and works on one while the results of another are under way.
//   * Inputs are fetched from global memory several turns ahead (`Queue`).
//
// The products with the layer's input, and the weight gradients, do not depend on the step before.
// They are left to XLA as large matrix products. A large batch is scored otherwise: see solo.cuh.
//
// FRNN_WIDTH is the number of units: a multiple of 8, up to 256.
#pragma once

#include "ptx.cuh"

using ptx::Pair;

__host__ __device__ constexpr int divide_up(int a, int b) { return (a + b - 1) / b; }

constexpr int kWidth = FRNN_WIDTH;
constexpr int kGates = 4;  // sums, rather, for a GRU: see cell.cuh
constexpr int kTile = 8;
constexpr int kGroup = 8;
constexpr int kGroups = kWidth / kGroup;

constexpr int kLanes = 32;
constexpr int kWarps = 4;  // in a block: one for each tensor core of a multiprocessor
constexpr int kThreads = kWarps * kLanes;
// In a cluster. ptx::send is not allowed in a cluster of one.
constexpr int kBlocks = kGroups > kWarps ? divide_up(kGroups, kWarps) : 2;
constexpr int kBlocksPerProcessor = 2;  // leaves a thread 255 registers
constexpr int kMostTiles = 5;           // of one cluster
constexpr int kTurnsAhead = 4;          // enough to cover the latency of memory

static_assert(kWidth % kGroup == 0 && kBlocks <= 8, "a cluster has at most 8 blocks");

// An 8 x 8 matrix of units by sequences, row after row: one pair from each lane of a warp.
using Square = Pair[kLanes];

struct Shape {
  int steps;
  int tiles;
};

// What a thread owns. Where the groups do not fill the cluster, the spare warps repeat the last
// group's work bit for bit, which is faster than branching around it. What they post meets zero
// weights, and what they store is what that group stores.
struct Place {
  int lane = threadIdx.x % kLanes;
  int warp = threadIdx.x / kLanes;
  int block = blockIdx.x % kBlocks;
  int group = group_in(block);
  int unit = unit_in(block);
  int sequence = 2 * (lane % 4);  // within a tile; the first of two

  // Of the thread that has this one's place in another block.
  __device__ int group_in(int other) const { return min(other * kWarps + warp, kGroups - 1); }
  __device__ int unit_in(int other) const { return group_in(other) * kGroup + lane / 4; }

  // The index in a (tiles * 8, width) array of the thread's first value; the second is a row on.
  __device__ size_t element(int tile) const {
    return size_t(tile) * (kTile * kWidth) + (sequence * kWidth + unit);
  }

  // The index in such an array of 16-bit values of the thread's pair, after ptx::transpose.
  __device__ size_t transposed_pair(int tile) const {
    return size_t(tile) * (kTile * kWidth / 2) +
           ((lane / 4 * kWidth + group * kGroup) / 2 + lane % 4);
  }

  __device__ float2 read(const float* state, int tile) const {
    return {state[element(tile)], state[element(tile) + kWidth]};
  }

  __device__ void write(float* state, int tile, float2 value) const {
    state[element(tile)] = value.x;
    state[element(tile) + kWidth] = value.y;
  }
};

// One step of one of a cluster's tiles.
struct Turn {
  int step = 0;
  int slot = 0;
};

// A cluster's even share of the tiles, and the order in which it serves them.
struct Schedule {
  int first;
  int slots;

  __device__ explicit Schedule(Shape shape) {
    const int cluster = blockIdx.x / kBlocks, clusters = gridDim.x / kBlocks;
    const int each = shape.tiles / clusters, left = shape.tiles % clusters;
    first = cluster * each + min(cluster, left);
    slots = each + (cluster < left);
  }

  __device__ Turn after(Turn turn) const {
    return turn.slot + 1 < slots ? Turn{turn.step, turn.slot + 1} : Turn{turn.step + 1, 0};
  }
};

// Where a block receives, for one tile, a square from every warp of the cluster each round.
//
// Two trays in alternation are enough. A warp can post round n + 2 only after receiving all of
// round n + 1, which no warp posts before it has finished reading round n.
struct alignas(16) Mailbox {
  Square trays[2][kBlocks * kWarps];
  ptx::Barrier barriers[2];

  __device__ void open() {
    for (ptx::Barrier& barrier : barriers) {
      ptx::init_barrier(&barrier);
      ptx::expect_bytes(&barrier, sizeof(trays[0]));
    }
  }

  __device__ void post(int round, const Place& from, int block, Pair value) {
    Square& square = trays[round & 1][from.block * kWarps + from.warp];
    ptx::send(block, &square[from.lane], value, &barriers[round & 1]);
  }

  // Waits for the round's squares, which lie in the order of their senders.
  __device__ const Square* collect(int round) {
    ptx::await_phase(&barriers[round & 1], (round >> 1) & 1);
    if (threadIdx.x == 0) ptx::expect_bytes(&barriers[round & 1], sizeof(trays[0]));
    return trays[round & 1];
  }
};

__device__ inline void open_mailboxes(Mailbox (&mailboxes)[kMostTiles]) {
  if (threadIdx.x == 0) {
    for (Mailbox& mailbox : mailboxes) mailbox.open();
  }
  ptx::sync_cluster();
}

// Each thread's inputs for the coming turns, on their way from global memory. A thread reads only
// what it asked for itself, so no barrier is needed.
template <int kFields>
struct Queue {
  using Stage = uint2[kFields][kThreads];
  using Storage = Stage[kTurnsAhead];

  Storage& stages;
  unsigned head = 0;

  __device__ void await() const { ptx::await_copies<kTurnsAhead - 1>(); }

  // A field of the oldest entry: to be read after await(), and then to be filled again.
  __device__ uint2& operator[](int field) { return stages[head % kTurnsAhead][field][threadIdx.x]; }

  __device__ void rotate() {
    ptx::commit_copies();
    ++head;
  }
};

// What a thread works with, in either direction.
template <class Arrays, class Shared, int kFields>
struct Worker {
  const Arrays& arrays;
  const Shape shape;
  Shared& shared = ptx::shared_memory<Shared>();
  const Place place{};
  const Schedule schedule{shape};
  Queue<kFields> inputs{shared.inputs};
  Turn ahead{};  // the next whose inputs are to be fetched
};

// A warp's part of the recurrent weights, in registers: `kRows` rows for each of its 8 units.
template <int kRows, int kColumns>
struct Weights {
  static constexpr int kDown = divide_up(kRows, 2);
  static constexpr int kAcross = divide_up(kColumns, 16);
  // A product waits for the one before in its sum, so a few rows are summed in several parts.
  static constexpr int kParts = divide_up(4, kDown);

  Pair fragments[kDown][kAcross][4];

  // `read(row, column)` gives the weights of this thread's unit in that column and the next.
  template <class Read>
  __device__ Weights(const Place& place, Read read) {
#pragma unroll
    for (int down = 0; down < kDown; ++down) {
#pragma unroll
      for (int across = 0; across < kAcross; ++across) {
#pragma unroll
        for (int corner = 0; corner < 4; ++corner) {
          const int row = 2 * down + corner % 2, start = 16 * across + 8 * (corner / 2);
          const bool inside = row < kRows && start < kColumns;
          const float2 both = inside ? read(row, start + 2 * (place.lane % 4)) : float2{};
          fragments[down][across][corner] = ptx::pack(both.x, both.y);
        }
      }
    }
  }

  // Adds the product with `values`, (columns, 8 sequences) in shared memory, to the thread's sums.
  __device__ void multiply(const Place& place, const Square* values, float2 (&sums)[kRows]) const {
    Pair squares[divide_up(kAcross, 2)][4];
#pragma unroll
    for (int four = 0; four < divide_up(kAcross, 2); ++four) {
      ptx::load_transposed(squares[four], &values[4 * four + place.lane / 8][4 * (place.lane % 8)]);
    }
    float2 parts[kParts][2 * kDown] = {};
#pragma unroll
    for (int row = 0; row < kRows; ++row) parts[0][row] = sums[row];
#pragma unroll
    for (int across = 0; across < kAcross; ++across) {
      const Pair* two = &squares[across / 2][2 * (across % 2)];
#pragma unroll
      for (int down = 0; down < kDown; ++down) {
        float2* part = &parts[across % kParts][2 * down];
        ptx::multiply_add(part[0], part[1], fragments[down][across], two[0], two[1]);
      }
    }
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      sums[row] = parts[0][row];
#pragma unroll
      for (int part = 1; part < kParts; ++part) {
        sums[row].x += parts[part][row].x;
        sums[row].y += parts[part][row].y;
      }
    }
  }
};
