// A CPU-backed "mps" device for torch builds that have no MPS backend.
// Python decides which operators exist, and drives this library through the C functions below.

#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/ops/linear_native.h>
#include <torch/library.h>

#include "hooks.h"
#include "operators.h"

using namespace mps_sim;

namespace {

struct Kernel final : c10::OperatorKernel {
  Kernel(std::string name, int flags) : name(std::move(name)), flags(flags) {}
  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet, Stack* stack) { run(op, stack, flags, name); }
  std::string name;
  int flags;
};

void missing_kernel(const c10::OperatorHandle& op, Stack* stack) {
  run(op, stack, kRefuse, c10::toString(op.operator_name()));
}

// The CPU kernel of set_() would attach a CPU storage.
at::Tensor& set_empty(at::Tensor& self) {
  auto* impl = self.unsafeGetTensorImpl();
  impl->set_storage_keep_dtype(c10::Storage(c10::Storage::use_byte_size_t(), 0, allocator, true));
  impl->set_sizes_contiguous({0});
  impl->set_storage_offset(0);
  return self;
}

// linear decomposes before it reaches the device, so its rules are applied here.
at::Tensor inspected_linear(const at::Tensor& input, const at::Tensor& weight, const std::optional<at::Tensor>& bias) {
  inspect("aten::linear", {input, weight, bias});
  if (open_recordings) count("pattern", "aten::linear(" + pattern(input, false) + ", " + pattern(weight, false) + ')');
  return at::native::linear(input, weight, bias);
}

torch::Library new_library(const std::string& name, c10::DispatchKey key = c10::DispatchKey::MPS) {
  return torch::Library(torch::Library::IMPL, name, key, __FILE__, __LINE__);
}

// The current release's kernels by namespace. They are never freed, because the dispatcher may be gone at exit.
auto& libraries = *new std::map<std::string, torch::Library>;

torch::Library& library(const std::string& name) {
  if (!libraries.count(name)) libraries.emplace(name, new_library(name));
  return libraries.at(name);
}

}  // namespace

extern "C" {

void mps_sim_install() {
  c10::SetAllocator(c10::kMPS, allocator);
  c10::impl::DeviceGuardImplRegistrar(c10::kMPS, new Guard);
  replace_hooks<Hooks>(at::detail::getMPSHooks());
  // torch allows one accelerator per process, and a CUDA wheel claims it even without a GPU.
  replace_hooks<at::CUDAHooksInterface>(at::detail::getCUDAHooks());
  (new torch::Library(new_library("_")))->fallback(torch::CppFunction::makeFromBoxedFunction<&missing_kernel>());
  for (auto key : {c10::DispatchKey::AutogradMPS, c10::DispatchKey::MPS}) {
    (new torch::Library(new_library("aten", key)))->impl("linear", inspected_linear);
  }
}

void mps_sim_clear_kernels(int fallback) {
  fallback_enabled = fallback;
  libraries.clear();
  library("aten").impl("set_", set_empty);
}

void mps_sim_add_kernel(const char* qualified_name, int flags) {
  const std::string name = qualified_name;
  library(name.substr(0, name.find(':')))
      .impl(qualified_name, torch::CppFunction::makeFromBoxedFunctor(std::make_unique<Kernel>(name, flags)));
}

void mps_sim_set_memory(int64_t bytes, bool forget_live_buffers) {
  recommended_bytes = bytes;
  high_watermark = kDefaultHighWatermark;
  if (forget_live_buffers) restart_accounting();
}

void mps_sim_set_macos(unsigned major, unsigned minor) { macos_version = {major, minor}; }

// `change` is 1 when a recording opens and -1 when it closes. The last to close clears the records.
void mps_sim_open_recordings(int change) {
  if ((open_recordings += change) > 0) return;
  std::lock_guard<std::mutex> lock(records_mutex);
  counters.clear();
  queue_log.clear();
}

void mps_sim_count(const char* kind, const char* name) { count(kind, name); }

void mps_sim_count_launch(const char* name, int64_t size) { count_launch(name, size); }

// The text that these two return is valid until the same thread calls them again.
const char* mps_sim_counters() {
  thread_local std::string text;
  return (text = counters_as_text()).c_str();
}

const char* mps_sim_queue_log() {
  thread_local std::string text;
  std::lock_guard<std::mutex> lock(records_mutex);
  return (text = queue_log).c_str();
}

}  // extern "C"
