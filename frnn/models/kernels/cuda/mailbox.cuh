// How the warps of a team pass their results to one another, for each kind of team.
//
// In every round, for each slot, every warp posts a square on each of its channels to every block,
// calls seal(), and later collects its block's tray. With `kToAll` all blocks get the same square.
// A round is named by a `Turn`, and a block by its address (`Place::block_at`).
//
// Two trays in alternation are enough. A warp can post round n + 2 only after collecting all of
// round n + 1, which no warp posts before it has finished reading round n.
#pragma once

#include "layout.cuh"

using Channel = Square[kBlocks * kWarps];  // in the order of the senders

template <int kChannels>
struct alignas(16) Tray {
  Channel channels[kChannels];

  __device__ Pair& from(const Place& place, int channel) {
    return channels[channel][place.block * kWarps + place.warp][place.lane];
  }
};

// Global memory through which blocks signal. It has room for every tile, and each slot uses a part.
struct Scratch {
  using Counts = unsigned[kLanes];  // a cache line, which is zero at the launch
  Counts* counts;
  void* trays;
};

template <Team, int kChannels, int kTiles, int kSlots, bool kToAll>
struct MailboxOf;

template <int kChannels, int kTiles, int kSlots, bool kToAll>
using Mailbox = MailboxOf<kTeam, kChannels, kTiles, kSlots, kToAll>;

template <int kChannels, int kTiles, int kSlots, bool kToAll>
struct MailboxOf<Team::kOneBlock, kChannels, kTiles, kSlots, kToAll> {
  static constexpr int kScratchBytes = 0;
  using Storage = Tray<kChannels>[2];

  Storage& trays;
  Place place;

  __device__ void open(Scratch, int) {}

  __device__ void post(Turn turn, int channel, int, Pair value) {
    trays[turn.step & 1].from(place, channel) = value;
  }

  __device__ void seal(Turn) {}

  __device__ const Channel* collect(Turn turn) {
    ptx::sync_block();
    return trays[turn.step & 1].channels;
  }

  __device__ void close() {}
};

// Warps write straight into the other blocks' shared memory, where a barrier counts the bytes.
template <int kChannels, int kTiles, int kSlots, bool kToAll>
struct MailboxOf<Team::kCluster, kChannels, kTiles, kSlots, kToAll> {
  static constexpr int kScratchBytes = 0;
  struct Storage {
    Tray<kChannels> trays[kSlots][2];
    ptx::Barrier barriers[kSlots][2];
  };

  Storage& shared;
  Place place;

  // The compiler counts the barriers by their initialisations, and the sanitizer tracks that many.
  __device__ void open(Scratch, int) {
    if (place.thread == 0)
      for_each<kSlots, 2>(
          [&](int slot, int tray) { ptx::init_barrier(&shared.barriers[slot][tray], kWarps); });
    ptx::sync_cluster();
  }

  __device__ void post(Turn turn, int channel, int address, Pair value) {
    Pair& to = shared.trays[turn.slot][turn.step & 1].from(place, channel);
    if (!kToAll && address == 0)
      to = value;  // which only this thread will read
    else
      ptx::send(place.block_at(address), &to, value, barrier_of(turn));
  }

  // Each warp announces the squares of the warps that have its place in each block.
  __device__ void seal(Turn turn) {
    constexpr int kBytes = (kToAll ? kBlocks : kBlocks - 1) * kChannels * sizeof(Square);
    if (place.lane == 0) ptx::expect_bytes(barrier_of(turn), kBytes);
  }

  __device__ const Channel* collect(Turn turn) {
    ptx::await_phase(barrier_of(turn), (turn.step >> 1) & 1);
    return shared.trays[turn.slot][turn.step & 1].channels;
  }

  __device__ ptx::Barrier* barrier_of(Turn turn) {
    return &shared.barriers[turn.slot][turn.step & 1];
  }

  // No block may leave while another could still address it.
  __device__ void close() { ptx::sync_cluster(); }
};

// The trays lie in global memory, which is to say the L2 cache, and each block counts itself when
// it has posted. Blocks spin on that count, so the launch must make them all resident at once.
template <int kChannels, int kTiles, int kSlots, bool kToAll>
struct MailboxOf<Team::kInGrid, kChannels, kTiles, kSlots, kToAll> {
  using Trays = Tray<kChannels>[2][kToAll ? 1 : kBlocks];
  static constexpr int kScratchBytes = sizeof(Scratch::Counts) + sizeof(Trays) / kTiles;
  // A tray for all is multiplied, and so copied to shared memory. Others are read where they lie.
  static constexpr int kCopied = kToAll ? sizeof(Tray<kChannels>) / sizeof(uint4) : 0;
  using Storage = uint4[most(kCopied, 1)];

  Storage& copy;
  Place place;
  Scratch::Counts* counts;
  Trays* trays;

  __device__ void open(Scratch scratch, int first_tile) {
    counts = scratch.counts + first_tile / kTiles;
    trays = static_cast<Trays*>(scratch.trays) + first_tile / kTiles;
  }

  __device__ void post(Turn turn, int channel, int address, Pair value) {
    if (kToAll && address > 0) return;
    trays[turn.slot][turn.step & 1][address].from(place, channel) = value;
  }

  // The first warp is then busy for a while, and so leaves the waiting and copying to the others.
  __device__ void seal(Turn turn) {
    ptx::sync_block();
    if (place.thread == 0) ptx::raise_count(counts[turn.slot], 1);
  }

  __device__ const Channel* collect(Turn turn) {
    const Tray<kChannels>& tray = trays[turn.slot][turn.step & 1][kToAll ? 0 : place.block];
    if (kToAll ? place.thread >= kLanes : place.thread == kLanes) {
      while (ptx::read_count(counts[turn.slot]) < (turn.step + 1u) * kBlocks) continue;
      if constexpr (kToAll) fetch(reinterpret_cast<const uint4*>(&tray));
    }
    ptx::sync_block();
    return kToAll ? reinterpret_cast<const Channel*>(copy) : tray.channels;
  }

  // The barrier of the last seal() was passed only when all had finished with the copy before.
  __device__ void fetch(const uint4* tray) {
    constexpr int kCopying = kThreads - kLanes;
    const int own = place.thread - kLanes;
    uint4* to = &copy[own];
    const uint4* from = &tray[own];
    for_each<divide_up(kCopied, kCopying)>([&](int part) {
      const int start = part * kCopying;
      const bool inside = start + kCopying <= kCopied || start + own < kCopied;
      if (inside) ptx::copy_async(to + start, from + start);
    });
    ptx::commit_copies();
    ptx::await_copies<0>();
  }

  __device__ void close() {}
};
