#include "cuda/common/operand_binder.h"

#include <algorithm>

#include "cuda/common/split.h"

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

KernelOperand kernel_operand(const Plan& plan, int slot, int width) {
  const Operand& operand = plan.operand[slot];
  KernelOperand operand{{operand.data}, operand.dtype, Form::Absent};
  if (operand.data) {
    operand.form = width > 1 && plan.dim[0].stride[slot] == 0 ? Form::Splat : Form::Dense;
  } else if (plan.precision == Precision::Double) {
    operand.constant64 = operand.constant;
  } else {
    operand.constant32 = float(operand.constant);
  }
  return operand;
}

}  // namespace

void OperandBinder::add(int first, int count, Role role, bool may_pair) {
  for (int i = 0; i < count; ++i) {
    slots_[count_] = first + i;
    roles_[count_] = role;
    pair_[count_++] = may_pair && i < 2 ? first : -1;
  }
}

// Of a pair, a kernel addresses the one that comes first in memory.
int OperandBinder::leading_slot(int operand, Pairing pairing) const {
  if (pairing == Pairing::None || pair_[operand] < 0) return slots_[operand];
  return pair_[operand] + (pairing == Pairing::Swapped ? 1 : 0);
}

bool OperandBinder::fits(const Plan& plan, Variant variant, Pairing pairing) {
  unaligned_ = 0;
  if ((variant.storage == Storage::Any64) != (plan.precision == Precision::Double)) return false;
  if (variant.width == 1) return true;
  if (plan.dim[0].size % variant.width != 0) return false;

  if (variant.paired != (pairing != Pairing::None)) return false;
  for (int p = 0; p < count_; ++p) {
    const int s = slots_[p];
    if (!plan.has(s) || roles_[p] == Role::Elementwise) continue;
    if (walked_bytes(plan, s) > INT32_MAX) return false;
    const bool typed = roles_[p] == Role::Data || roles_[p] == Role::Result;
    if (typed && is_fixed(variant.storage) && plan.operand[s].dtype != dtype_of(variant.storage)) {
      return false;
    }
    const bool read = roles_[p] == Role::Data || roles_[p] == Role::Vector;
    if (read && plan.dim[0].stride[s] == 0) continue;
    const int elements = variant.width * (variant.paired && pair_[p] >= 0 ? 2 : 1);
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
    const bool allowed =
        variant.width <= limits.widest && (limits.may_be_fixed || !is_fixed(variant.storage));
    if (allowed && fits(plan, variant, pairing)) break;
  }
  if (!kVariants[variant_].paired) return;
  swapped_ = pairing == Pairing::Swapped;
  for (int p = 0; p < count_; ++p) slots_[p] = leading_slot(p, pairing);
}

void OperandBinder::fill(const Plan& plan, MapArguments& args) const {
  args.swapped = swapped_;
  args.precision = plan.precision;
  args.options32 = plan.options.as<float>();
  args.options64 = plan.options;
  for (int p = 0; p < count_; ++p) {
    args.operand[p] = kernel_operand(plan, slots_[p], width());
    if ((unaligned_ >> p & 1) != 0) args.operand[p].form = Form::Unaligned;
  }
  fill_offset_calculator(args.offset_calc, plan, {slots_, size_t(count_)}, width());
}

void OperandBinder::fill(const Plan& plan, RowWalk& walk) const {
  fill(plan, walk.map);
  walk.width = plan.dim[0].size;
  for (int p = 0; p < count_; ++p) walk.stride[p] = plan.dim[0].stride[slots_[p]];
}

}  // namespace fusewise::cuda
