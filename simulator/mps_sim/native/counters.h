// Event counters behind mps_sim.count(). They cost nothing while no count() is open.
#pragma once

#include <atomic>
#include <map>
#include <mutex>
#include <string>

namespace mps_sim {

inline std::atomic<int> open_counts{0};
inline std::mutex counters_mutex;
inline std::map<std::string, int64_t> counters;

inline void count(const char* kind, const std::string& name) {
  if (open_counts == 0) return;
  std::lock_guard<std::mutex> lock(counters_mutex);
  ++counters[std::string(kind) + '\t' + name];
}

// One line of kind, name and count per counter, separated by tabs.
inline std::string counters_as_text() {
  std::lock_guard<std::mutex> lock(counters_mutex);
  std::string text;
  for (const auto& [key, n] : counters) text += key + '\t' + std::to_string(n) + '\n';
  return text;
}

}  // namespace mps_sim
