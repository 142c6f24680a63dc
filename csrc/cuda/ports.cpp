#include "cuda/ports.h"

#include <algorithm>

#include "cuda/pieces.h"

namespace fusewise::cuda {
namespace {

// Whether a slot can be read or written in aligned packs, `width` elements for each `step` indices.
bool is_packable(const Plan& plan, int slot, int width, int step) {
  const int64_t size = size_of(plan.operand[slot].dtype);
  if (plan.dim[0].stride[slot] * step != size * width) return false;
  auto bits = int64_t(reinterpret_cast<uintptr_t>(plan.operand[slot].data));
  for (int d = 1; d < plan.rank; ++d) bits |= plan.dim[d].stride[slot];
  return (bits & (std::min<int64_t>(16, size * width) - 1)) == 0;
}

Port port_of(const Plan& plan, int slot, int width) {
  const Operand& operand = plan.operand[slot];
  Port port{{operand.data}, operand.dtype, Form::Absent};
  if (operand.data) {
    port.form = width > 1 && plan.dim[0].stride[slot] == 0 ? Form::Splat : Form::Dense;
  } else if (plan.precision == Precision::Double) {
    port.constant64 = operand.constant;
  } else {
    port.constant32 = float(operand.constant);
  }
  return port;
}

}  // namespace

void Ports::add(int first, int count, Role role, bool may_pair) {
  for (int i = 0; i < count; ++i) {
    slots_[count_] = first + i;
    roles_[count_] = role;
    pair_[count_++] = may_pair && i < 2 ? first : -1;
  }
}

// Of a pair, a kernel addresses the one that comes first in memory.
int Ports::leading_slot(int port, Pairing pairing) const {
  if (pairing == Pairing::None || pair_[port] < 0) return slots_[port];
  return pair_[port] + (pairing == Pairing::Swapped ? 1 : 0);
}

bool Ports::fits(const Plan& plan, Variant variant, Pairing pairing) const {
  if ((variant.storage == Storage::Any64) != (plan.precision == Precision::Double)) return false;
  if (variant.width == 1) return true;
  if (plan.dim[0].size % variant.width != 0) return false;
  if (variant.paired != (pairing != Pairing::None)) return false;
  for (int p = 0; p < count_; ++p) {
    const int s = slots_[p];
    if (!plan.has(s) || roles_[p] == Role::Loose) continue;
    const bool typed = roles_[p] == Role::Data || roles_[p] == Role::Result;
    if (typed && is_fixed(variant.storage) && plan.operand[s].dtype != dtype_of(variant.storage))
      return false;
    const bool read = roles_[p] == Role::Data || roles_[p] == Role::Vector;
    if (read && plan.dim[0].stride[s] == 0) continue;
    const int elements = variant.width * (variant.paired && pair_[p] >= 0 ? 2 : 1);
    if (!is_packable(plan, leading_slot(p, pairing), elements, variant.width)) return false;
  }
  return true;
}

void Ports::fit(const Plan& plan, Pairing pairing, bool may_be_fixed) {
  variant_ = 0;
  while ((is_fixed(kVariants[variant_].storage) && !may_be_fixed) ||
         !fits(plan, kVariants[variant_], pairing)) {
    ++variant_;
  }
  if (!kVariants[variant_].paired) return;
  swapped_ = pairing == Pairing::Swapped;
  for (int p = 0; p < count_; ++p) slots_[p] = leading_slot(p, pairing);
}

void Ports::fill(const Plan& plan, MapArguments& args) const {
  args.swapped = swapped_;
  args.precision = plan.precision;
  args.options32 = plan.options.as<float>();
  args.options64 = plan.options;
  for (int p = 0; p < count_; ++p) args.port[p] = port_of(plan, slots_[p], width());
  fill_indexer(args.indexer, plan, {slots_, size_t(count_)}, width());
}

void Ports::fill(const Plan& plan, RowWalk& walk) const {
  fill(plan, walk.map);
  walk.width = plan.dim[0].size;
  for (int p = 0; p < count_; ++p) walk.stride[p] = plan.dim[0].stride[slots_[p]];
}

}  // namespace fusewise::cuda
