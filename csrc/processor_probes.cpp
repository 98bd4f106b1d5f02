#include "processor_probes.h"

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdint>

namespace tierbench {
namespace {

using Time = std::chrono::steady_clock;

double seconds_since(Time::time_point start) {
  return std::chrono::duration<double>(Time::now() - start).count();
}

// Times spans of a few microseconds, from which it subtracts the cost of reading the time.
class Stopwatch {
 public:
  Stopwatch() {
    constexpr int kAttempts = 4, kReadings = 16;
    for (int attempt = 0; attempt < kAttempts; ++attempt) {
      const auto start = Time::now();
      for (int i = 1; i < kReadings; ++i) {
        static_cast<void>(Time::now());
      }
      overhead_seconds_ = std::min(overhead_seconds_, seconds_since(start) / kReadings);
    }
  }

  template <class Work>
  double time(const Work& work) const {
    const auto start = Time::now();
    work();
    // The floor keeps a rate finite where the timer is too coarse to see the span at all.
    return std::max(seconds_since(start) - overhead_seconds_, 1e-9);
  }

 private:
  double overhead_seconds_ = 1;
};

// The clock.

constexpr int kChainCycles = 1 << 14;
constexpr int kClockSamples = 12;
// A core keeps the lower clock of wide vectors for up to 2 ms after the last of them.
constexpr double kSettlingSeconds = 2e-3;
// At least ten times as long as the chain, so that the core draws nearly the power of an unbroken load.
constexpr double kLeastBurstSeconds = 6e-5;

// Takes kChainCycles cycles. Each addition needs the sum before it, and an addition of two registers takes
// one cycle on every x86-64 and Arm core. Adding a constant would not do: Golden Cove folds several of those
// a cycle as it renames registers.
void run_chain() {
  constexpr int kAdditionsPerPass = 128;
  std::uint64_t a = 1, b = 2;
  for (int pass = 0; pass < kChainCycles / kAdditionsPerPass; ++pass) {
#if defined(__x86_64__)
    asm volatile(".rept %c2\n add %1, %0\n add %0, %1\n .endr"
                 : "+r"(a), "+r"(b)
                 : "i"(kAdditionsPerPass / 2)
                 : "cc");
#elif defined(__aarch64__)
    asm volatile(".rept %c2\n add %0, %0, %1\n add %1, %1, %0\n .endr"
                 : "+r"(a), "+r"(b)
                 : "i"(kAdditionsPerPass / 2));
#else
#pragma GCC unroll 64
    for (int i = 0; i < kAdditionsPerPass / 2; ++i) {
      asm volatile("" : "+r"(a += b));
      asm volatile("" : "+r"(b += a));
    }
#endif
  }
}

// An interruption spoils a few samples, and the very shortest would be the timer's rounding error.
double quartile(std::array<double, kClockSamples> samples, int which) {
  std::sort(samples.begin(), samples.end());
  return samples[which * kClockSamples / 4];
}

// Alternates bursts of a compute probe, if there is one, with the chain. The chain is over long before the
// core could raise its clock, so it counts the cycles of the bursts.
ClockReading clock_under(std::int64_t (*load)(Index repeats)) {
  const Stopwatch stopwatch;
  Index repeats = 16;
  std::int64_t macs = 0;
  const auto burst = [&] { macs = load ? load(repeats) : 0; };
  for (const auto start = Time::now(); seconds_since(start) < kSettlingSeconds;) {
    while (load && stopwatch.time(burst) < kLeastBurstSeconds) {
      repeats += repeats / 2;
    }
    run_chain();
  }
  // Each burst is counted by the chain beside it, since the clock may change between two samples.
  std::array<double, kClockSamples> burst_cycles, chain_seconds;
  for (int i = 0; i < kClockSamples; ++i) {
    const double burst_seconds = stopwatch.time(burst);
    chain_seconds[i] = stopwatch.time(run_chain);
    burst_cycles[i] = burst_seconds / chain_seconds[i] * kChainCycles;
  }
  return {kChainCycles / quartile(chain_seconds, 1), macs / quartile(burst_cycles, 2)};
}

// Of a precision's two probes, the faster one is the roof.
ClockReading clock_of_this_core(const Machine& machine, std::optional<Precision> load) {
  const ClockReading first = clock_under(load ? machine.kernels.product[*load].peak : nullptr);
  if (!load || !machine.kernels.second_probe[*load].name) return first;
  const ClockReading second = clock_under(machine.kernels.second_probe[*load].peak);
  return second.hertz * second.macs_per_cycle > first.hertz * first.macs_per_cycle ? second : first;
}

// The latency of memory.

constexpr Index kStretches = 8;
constexpr Index kStretchLoads = 1024;

// Many cores fetch cache lines in aligned pairs, and Apple's lines are as large as a pair. With a pointer in
// each line, a load would often find that its neighbour had fetched it.
struct Node {
  const Node* volatile next;
  Byte rest_of_line[kCacheLine - sizeof(void*)];
  volatile Byte second_line[kCacheLine];
};

// Goes round all the nodes again and again, in an order that looks random. The order is computed and not
// stored, so it takes no room in the caches, and following it needs no load.
class RandomCycle {
 public:
  RandomCycle(Node* nodes, Index count) : nodes_(nodes), count_(count) {
    while (Index{1} << bits_ < count)
      ++bits_;
  }

  Node* next() {
    const std::uint64_t mask = (std::uint64_t{1} << bits_) - 1;
    for (;;) {
      // Multiplying by an odd number, and folding the high half into the low, each permute the numbers of
      // `bits_` bits. Those that name no node are skipped.
      std::uint64_t index = step_++;
      for (const std::uint64_t odd : {0x9e3779b1u, 0x85ebca6bu, 0xc2b2ae35u}) {
        index = index * odd & mask;
        index ^= index >> (bits_ + 1) / 2;
      }
      if (static_cast<Index>(index) < count_) return nodes_ + index;
    }
  }

  // Loads the next `count` nodes. No load waits for another, so this is ten times as fast as the pointers.
  void touch(Index count) {
    for (Index i = 0; i < count; ++i) {
      const Node* node = next();
      [[maybe_unused]] const Node* first = node->next;
      [[maybe_unused]] const Byte second = node->second_line[0];
    }
  }

 private:
  Node* nodes_;
  Index count_;
  int bits_ = 1;
  std::uint64_t step_ = 0;
};

}  // namespace

ClockReading measure_clock(const Machine& machine, std::optional<Precision> load) {
  ClockReading first{};
  machine.pool->run(machine.pool->threads(), [&](Index thread) {
    const ClockReading reading = clock_of_this_core(machine, load);
    if (thread == 0) first = reading;
  });
  return first;
}

double time_reads(const Machine& machine, const std::vector<const Byte*>& buffers, Index bytes, int style,
                  Index repeats) {
  const auto read = machine.kernels.read[style];
  return Stopwatch().time([&] {
    machine.pool->run(buffers.size(), [&](Index thread) { read(buffers[thread], bytes, repeats); });
  });
}

// Following the pointers once round 400 MB would take half a second. So they are followed only along a few
// stretches of a lap, and the nodes in between are touched in the same order, which leaves the caches as
// the whole chase would.
double time_dependent_load(Byte* working_set, Index bytes) {
  const Index count = bytes / sizeof(Node);
  RandomCycle cycle(reinterpret_cast<Node*>(working_set), count);
  Node* last = cycle.next();
  for (Index i = 0; i < count; ++i) {
    Node* node = cycle.next();
    last->next = node;
    last = node;
  }
  cycle.touch(count);  // a cache that resists thrashing takes a second lap to settle

  // A working set that is too small to hold all the stretches has a whole lap between them.
  const Index gap = count > kStretches * kStretchLoads ? count / kStretches - kStretchLoads : count;
  const Stopwatch stopwatch;
  double seconds = 0;
  for (Index stretch = 0; stretch < kStretches; ++stretch) {
    cycle.touch(gap);
    const Node* start = cycle.next();
    seconds += stopwatch.time([start] {
      const Node* node = start;
      for (Index i = 0; i < kStretchLoads; ++i) {
        node = node->next;
      }
    });
    cycle.touch(kStretchLoads - 1);  // catches up with the pointers
  }
  return seconds / (kStretches * kStretchLoads);
}

}  // namespace tierbench
