// What a compiled kernel asks of the runtime that schedules its threads.
#pragma once

namespace mps_sim {

struct Triple { unsigned x, y, z; };

// The thread that is running, and its place in the grid.
struct Position {
  Triple in_group, group, group_size, full_group_size, groups, threads;
  unsigned index;
};

// What the lanes of a SIMD group brought to one call.
struct Exchange {
  unsigned active, values[32];
};

// By value, because the kernel's memory accesses are checked and the runtime's memory is out of bounds.
Position position();
void barrier(int line);
Exchange exchange(unsigned value, int line);
unsigned shuffle(unsigned value, unsigned source, int line);

}  // namespace mps_sim
