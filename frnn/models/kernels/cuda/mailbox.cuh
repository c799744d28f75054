// How the warps of a team pass their results to one another, for each kind of team.
//
// In every round, for each slot, every warp posts a square on each of its channels to every block,
// calls seal(), and later collects its block's tray. With `kToAll` all blocks get the same square.
// A `Turn` here counts rounds.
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

// Global memory for teams in a grid. It is indexed by a slot's first tile, so that teams have
// parts of their own.
struct Scratch {
  struct alignas(128) Count {
    unsigned sealed;  // summed over the blocks and rounds; zero at the launch
  };
  Count* counts;
  void* trays;
};

template <Team, int kChannels, int kAbreast, int kSlots, bool kToAll>
struct MailboxOf;

template <int kChannels, int kAbreast, int kSlots, bool kToAll>
using Mailbox = MailboxOf<kTeam, kChannels, kAbreast, kSlots, kToAll>;

template <int kChannels, int kAbreast, int kSlots, bool kToAll>
struct MailboxOf<Team::kOneBlock, kChannels, kAbreast, kSlots, kToAll> {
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
template <int kChannels, int kAbreast, int kSlots, bool kToAll>
struct MailboxOf<Team::kCluster, kChannels, kAbreast, kSlots, kToAll> {
  static constexpr int kScratchBytes = 0;
  struct Storage {
    Tray<kChannels> trays[kSlots][2];
    ptx::Barrier barriers[kSlots][2];
  };

  Storage& shared;
  Place place;

  __device__ void open(Scratch, int) {
    if (threadIdx.x < 2 * kSlots) {
      ptx::Barrier* barrier = &shared.barriers[threadIdx.x / 2][threadIdx.x % 2];
      ptx::init_barrier(barrier);
      ptx::expect_bytes(barrier, sizeof(Tray<kChannels>));
    }
    ptx::sync_cluster();
  }

  __device__ void post(Turn turn, int channel, int block, Pair value) {
    Pair& to = shared.trays[turn.slot][turn.step & 1].from(place, channel);
    ptx::send(block, &to, value, &shared.barriers[turn.slot][turn.step & 1]);
  }

  __device__ void seal(Turn) {}

  __device__ const Channel* collect(Turn turn) {
    ptx::Barrier* barrier = &shared.barriers[turn.slot][turn.step & 1];
    ptx::await_phase(barrier, (turn.step >> 1) & 1);
    if (threadIdx.x == 0) ptx::expect_bytes(barrier, sizeof(Tray<kChannels>));
    return shared.trays[turn.slot][turn.step & 1].channels;
  }

  // No block may leave while another could still address it.
  __device__ void close() { ptx::sync_cluster(); }
};

// The trays lie in global memory, which is to say the L2 cache, and each block counts itself when
// it has posted. Blocks spin on that count, so the launch must make them all resident at once.
template <int kChannels, int kAbreast, int kSlots, bool kToAll>
struct MailboxOf<Team::kInGrid, kChannels, kAbreast, kSlots, kToAll> {
  using Trays = Tray<kChannels>[2][kToAll ? 1 : kBlocks];
  static constexpr int kScratchBytes = sizeof(Scratch::Count) + sizeof(Trays) / kAbreast;  // a tile
  // A tray for all is multiplied, and so copied to shared memory. Others are read where they lie.
  static constexpr int kCopied = kToAll ? sizeof(Tray<kChannels>) / sizeof(uint4) : 0;
  using Storage = uint4[most(kCopied, 1)];

  Storage& copy;
  Place place;
  Scratch::Count* counts;
  Trays* trays;

  __device__ void open(Scratch scratch, int first_tile) {
    counts = scratch.counts + first_tile;
    trays = static_cast<Trays*>(scratch.trays) + first_tile / kAbreast;
  }

  __device__ void post(Turn turn, int channel, int block, Pair value) {
    if (kToAll && block > 0) return;
    trays[turn.slot][turn.step & 1][block].from(place, channel) = value;
  }

  __device__ void seal(Turn turn) {
    ptx::sync_block();
    if (threadIdx.x == 0) ptx::raise_count(&counts[turn.slot].sealed);
  }

  __device__ const Channel* collect(Turn turn) {
    if (threadIdx.x == kLanes) {  // not in the warp that is still raising a count
      while (ptx::read_count(&counts[turn.slot].sealed) < (turn.step + 1u) * kBlocks) continue;
    }
    ptx::sync_block();
    const Tray<kChannels>& tray = trays[turn.slot][turn.step & 1][kToAll ? 0 : place.block];
    if constexpr (!kToAll) return tray.channels;

    for_each<divide_up(kCopied, kThreads)>([&](int part) {
      const int index = part * kThreads + place.thread;
      if (index < kCopied) ptx::copy_async(&copy[index], reinterpret_cast<const uint4*>(&tray) + index);
    });
    ptx::commit_copies();
    ptx::await_copies<0>();
    ptx::sync_block();
    return reinterpret_cast<const Channel*>(copy);
  }

  __device__ void close() {}
};
