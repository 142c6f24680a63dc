#include "cuda/common/operand_binder.h"

#include <algorithm>

namespace fusewise::cuda {
namespace {

// Whether a slot has `width` neighbouring elements for each `step` indices.
bool is_dense(const Plan& plan, int slot, int width, int step) {
  return plan.dim[0].stride[slot] * step == int64_t{size_of(plan.operand[slot].dtype)} * width;
}

bool is_aligned(const Plan& plan, int slot, int width) {
  const int64_t size = size_of(plan.operand[slot].dtype);
  auto bits = int64_t(reinterpret_cast<uintptr_t>(plan.operand[slot].data));
  for (int d = 1; d < plan.rank; ++d) bits |= plan.dim[d].stride[slot];
  return (bits & (std::min<int64_t>(16, size * width) - 1)) == 0;
}

// How far a thread walks beyond where the offset calculator puts it. With packs, both add up in 32
// bits.
int64_t walked_bytes(const Plan& plan, int slot) {
  if (plan.sum_dim < 0) return 0;
  const Dim& dim = plan.dim[plan.sum_dim];
  return (ceil_div(dim.size, plan.slices) + kWidestPack) * dim.stride[slot];
}

}  // namespace

void OperandBinder::reads(int first, int count, const OperandInfo& info, bool may_pair) {
  const bool follows = info.role == Role::PerColumn || info.role == Role::BroadcastTo;
  add(first, count, {.read = true, .in_packs = is_data(info.role) || follows, .any_dtype = follows},
      may_pair);
}

void OperandBinder::writes(int first, int count, const OperandInfo& info, bool may_pair) {
  const bool follows = info.role == Role::BroadcastTo;
  add(first, count,
      {.read = false,
       .in_packs = is_data(info.role) || follows,
       .any_dtype = follows || info.dtypes == Dtypes::Any},
      may_pair);
}

void OperandBinder::add(int first, int count, Access access, bool may_pair) {
  for (int i = 0; i < count; ++i) {
    access.pair = may_pair && i < 2 ? first : -1;
    slots_[count_] = first + i;
    access_[count_++] = access;
  }
}

// Of a pair, a kernel addresses the one that comes first in memory.
int OperandBinder::leading_slot(int operand, Pairing pairing) const {
  const int pair = access_[operand].pair;
  if (pairing == Pairing::None || pair < 0) return slots_[operand];
  return pair + (pairing == Pairing::Swapped ? 1 : 0);
}

bool OperandBinder::fits(const Plan& plan, Variant variant, Pairing pairing) {
  unaligned_ = 0;
  if ((variant.storage == Storage::Any64) != (plan.precision == Precision::Double)) return false;
  if (variant.width == 1) return true;
  if (plan.dim[0].size % variant.width != 0) return false;

  if (variant.paired != (pairing != Pairing::None)) return false;
  for (int p = 0; p < count_; ++p) {
    const int s = slots_[p];
    const auto [read, in_packs, any_dtype, pair] = access_[p];
    if (!plan.has(s) || !in_packs) continue;
    if (walked_bytes(plan, s) > INT32_MAX) return false;
    if (!any_dtype && is_fixed(variant.storage) &&
        plan.operand[s].dtype != dtype_of(variant.storage)) {
      return false;
    }
    if (read && plan.dim[0].stride[s] == 0) continue;
    const int elements = variant.width * (variant.paired && pair >= 0 ? 2 : 1);
    const int leader = leading_slot(p, pairing);
    if (!is_dense(plan, leader, elements, variant.width)) return false;
    if (is_aligned(plan, leader, elements)) continue;
    if (!read || elements != kWidestPack) return false;
    unaligned_ |= 1U << p;
  }
  return true;
}

void OperandBinder::fit(const Plan& plan, Pairing pairing, VariantLimits limits) {
  for (variant_ = 0;; ++variant_) {
    const Variant variant = kVariants[variant_];
    const bool width_allowed =
        variant.width == 1 || (limits.narrowest <= variant.width && variant.width <= limits.widest);
    const bool allowed = width_allowed && (limits.may_be_fixed || !is_fixed(variant.storage));
    if (allowed && fits(plan, variant, pairing)) break;
  }
  if (!kVariants[variant_].paired) return;
  swapped_ = pairing == Pairing::Swapped;
  for (int p = 0; p < count_; ++p) slots_[p] = leading_slot(p, pairing);
}

KernelOperand OperandBinder::kernel_operand(const Plan& plan, int p) const {
  const Operand& given = plan.operand[slots_[p]];
  KernelOperand operand{{given.data}, given.dtype, Form::Absent};
  if ((unaligned_ >> p & 1) != 0) {
    operand.form = Form::Unaligned;
  } else if (given.data) {
    operand.form = width() > 1 && plan.dim[0].stride[slots_[p]] == 0 ? Form::Splat : Form::Dense;
  } else if (plan.precision == Precision::Double) {
    operand.constant64 = given.constant;
  } else {
    operand.constant32 = float(given.constant);
  }
  return operand;
}

}  // namespace fusewise::cuda
