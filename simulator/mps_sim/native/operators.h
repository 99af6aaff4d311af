// Runs one operator for mps tensors: refuses it, or checks the call and hands it to the CPU kernel.
#pragma once

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include "aliases.h"
#include "counters.h"
#include "generator.h"
#include "patterns.h"

namespace mps_sim {

using c10::IValue;
using Stack = torch::jit::Stack;

// Mirrors Flag in _operators.py, which describes each value.
enum Flag : int {
  kMetadata = 1 << 0,
  kCpuScalars = 1 << 1,
  kIndexing = 1 << 2,
  kCopy = 1 << 3,
  kSync = 1 << 4,
  kViaCpu = 1 << 5,
  kNoLaunch = 1 << 6,
  kRefuse = 1 << 7,
  kImplicitRandom = 1 << 8,
  kUninitialised = 1 << 9,
  kInspect = 1 << 10,
  kUntraced = 1 << 11,
};

inline std::atomic<bool> fallback_enabled{false};
inline const c10::DispatchKeySet kCpuKernel(c10::DispatchKey::CPU);

// Applies fn to every defined tensor in value and returns the rebuilt value.
template <class Fn>
IValue map_tensors(const IValue& value, Fn&& fn) {
  if (value.isTensor()) return value.toTensor().defined() ? IValue(fn(value.toTensor())) : value;
  if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
  c10::impl::GenericList mapped(value.toList().elementType());
  for (const IValue& item : value.toListRef()) mapped.push_back(map_tensors(item, fn));
  return mapped;
}

inline bool is_generator(const c10::Argument& argument) {
  const auto* optional = argument.type()->castRaw<c10::OptionalType>();
  return (optional ? optional->getElementType() : argument.type())->kind() == c10::TypeKind::GeneratorType;
}

inline IValue host_generator(const IValue& value) {
  const at::Generator generator = value.isNone() ? default_generator() : value.toGenerator();
  TORCH_CHECK(generator.device().is_mps(), "Expected a 'mps' device type for generator but found '",
              generator.device().type(), "'");
  return generator.get<Generator>()->host;
}

// Shows the call to the rules in _rules.py. It goes through a torch operator, so no Python headers are needed.
inline void inspect(const std::string& name, c10::ArrayRef<IValue> arguments) {
  static const auto op = c10::Dispatcher::singleton().findSchemaOrThrow("mps_sim::inspect", "");
  c10::impl::GenericList list(c10::AnyType::get());
  for (const IValue& argument : arguments) list.push_back(argument);
  Stack stack{name, std::move(list)};
  op.redispatchBoxed(kCpuKernel, &stack);
}

// Runs the operator whose arguments are on top of the stack, and leaves its results there.
inline void run(const c10::OperatorHandle& op, Stack* stack, int flags, const std::string& name) {
  if (flags & kMetadata) return op.redispatchBoxed(kCpuKernel, stack);
  if ((flags & kUntraced) && c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::Tracer)) {
    // The trace would hold the CPU aliases as constants. The composite kernel passes the mps tensors on instead.
    return op.redispatchBoxed(kCpuKernel, stack);
  }
  if (flags & kRefuse) {
    TORCH_CHECK_NOT_IMPLEMENTED(
        fallback_enabled, "The operator '", name, "' is not currently implemented for the MPS device. ",
        "Set `PYTORCH_ENABLE_MPS_FALLBACK=1` to run it on the CPU instead.");
    flags |= kViaCpu;
  }

  const auto& arguments = op.schema().arguments();
  const size_t base = stack->size() - arguments.size();
  if (flags & kInspect) inspect(name, c10::ArrayRef<IValue>(*stack).slice(base));
  const bool upload = (flags & kCopy) && !(*stack)[base + 1].toTensor().is_mps();
  const bool download = (flags & kCopy) && !(*stack)[base].toTensor().is_mps();

  Aliases aliases;
  std::string shapes, patterns;
  int64_t largest = 0;  // The elements of the largest input or output.
  bool waits = download || (flags & (kSync | kViaCpu));
  for (size_t i = 0; i < arguments.size(); ++i) {
    IValue& value = (*stack)[base + i];
    const c10::Argument& argument = arguments[i];
    if (is_generator(argument)) {
      value = host_generator(value);
    } else if (value.isDevice() && value.toDevice().is_mps()) {
      value = c10::Device(c10::kCPU);
    } else {
      const bool written = argument.alias_info() && argument.alias_info()->isWrite();
      const bool indices = (flags & kIndexing) && value.isOptionalTensorList();
      value = map_tensors(value, [&](const at::Tensor& tensor) {
        const bool scalar = tensor.dim() == 0 && !written &&
                            ((flags & kCpuScalars) || tensor.unsafeGetTensorImpl()->is_wrapped_number());
        TORCH_CHECK(tensor.is_mps() || scalar || indices || (flags & (kCopy | kViaCpu)),
                    "Expected all tensors to be on the same device, but found at least two devices, mps:0 and ",
                    tensor.device(), "! (argument '", argument.name(), "' of ", name, ")");
        if (scalar && !tensor.is_mps() && tensor.storage_offset()) inspect("mps_sim::offset_scalar", {name});
        if (indices && !tensor.is_mps()) count("transfer", "to_device");
        if (indices && tensor.is_mps() && tensor.scalar_type() == at::kBool) waits = true;
        if (open_recordings) {
          shapes += c10::str(tensor.sizes());
          patterns += (patterns.empty() ? "" : ", ") + pattern(tensor, written);
        }
        largest = std::max(largest, tensor.numel());
        return aliases.to_host(tensor, written);
      });
    }
  }

  {
    at::AutoDispatchBelowADInplaceOrView below_autograd;
    c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    std::optional<BorrowedStream> random;
    if (flags & kImplicitRandom) random.emplace();
    op.redispatchBoxed(kCpuKernel, stack);
  }

  aliases.write_back();
  for (size_t i = base; i < stack->size(); ++i) {
    (*stack)[i] = map_tensors((*stack)[i], [&](const at::Tensor& tensor) {
      at::Tensor result = aliases.to_device(tensor);
      if (flags & kUninitialised) poison(tensor.storage().mutable_data(), tensor.storage().nbytes());
      largest = std::max(largest, tensor.numel());
      return result;
    });
  }

  if (open_recordings && !(flags & kNoLaunch)) count("pattern", name + '(' + patterns + ')');
  if (flags & kViaCpu) {
    count("via_cpu", name);
  } else if (upload || download) {
    count("transfer", upload ? "to_device" : "to_host");
  } else if (!(flags & kNoLaunch)) {
    count_launch(name, largest);
    count("shape", name + shapes);
  }
  if (waits) count("sync", name);
}

}  // namespace mps_sim
