// Chooses the variant of a kernel that a plan's operands allow, and fills its arguments.
//
//   OperandBinder binder;
//   binder.reads(slot::kInput, 2, operands::kGate);
//   binder.writes(slot::kOutput, 1, kOut);
//   binder.fit(plan);
//   KernelArguments<3> args{};
//   binder.fill(plan, args);
#pragma once

#include <stdexcept>

#include "cuda/common/split.h"
#include "cuda/common/variant.h"
#include "math/common/roles.h"

namespace fusewise::cuda {

struct VariantLimits {
  bool may_be_fixed = true;
  int widest = kWidestPack;
  int narrowest = 2;  // Of a pack; single elements are always allowed.
};

class OperandBinder {
 public:
  // Makes `count` slots the kernel's next operands. With `may_pair`, the first two may be
  // interleaved. Data moves in packs of the variant's dtype, and what broadcasts to it in packs of
  // any dtype. A kernel must move all else one element at a time.
  void reads(int first, int count, const OperandInfo& info, bool may_pair = false);
  void writes(int first, int count, const OperandInfo& info, bool may_pair = false);

  // Picks the first variant that the plan's operands allow. Until then it is the one that moves
  // single elements.
  void fit(const Plan& plan, Pairing pairing = Pairing::None, VariantLimits limits = {});

  template <int kOperands, int kAxes>
  void fill(const Plan& plan, KernelArguments<kOperands, kAxes>& args) const {
    if (count_ != kOperands) throw std::logic_error("fusewise: a kernel has other operands");
    args.swapped = swapped_;
    args.precision = plan.precision;
    args.options32 = plan.options.as<float>();
    args.options64 = plan.options;
    for (int p = 0; p < kOperands; ++p) args.operand[p] = kernel_operand(plan, p);
    fill_offset_calculator(args.offset_calc, plan, slots_, width());
  }

  template <int kOperands>
  void fill(const Plan& plan, RowWalk<kOperands>& walk) const {
    fill(plan, walk.map);
    walk.width = plan.dim[0].size;
    for (int p = 0; p < kOperands; ++p) walk.stride[p] = plan.dim[0].stride[slots_[p]];
  }

  [[nodiscard]] int variant() const { return variant_; }
  [[nodiscard]] int width() const { return kVariants[variant_].width; }
  [[nodiscard]] int count() const { return count_; }
  [[nodiscard]] int slot_of(int operand) const { return slots_[operand]; }

 private:
  struct Access {
    bool read;
    bool in_packs;
    bool any_dtype;
    int pair = -1;  // The first slot of the operand's pair, if it may be in one.
  };

  void add(int first, int count, Access access, bool may_pair);
  [[nodiscard]] int leading_slot(int operand, Pairing pairing) const;
  bool fits(const Plan& plan, Variant variant, Pairing pairing);
  [[nodiscard]] KernelOperand kernel_operand(const Plan& plan, int p) const;

  int slots_[slot::kCount] = {};
  Access access_[slot::kCount] = {};
  unsigned unaligned_ = 0;  // A bit for each operand.
  int count_ = 0;
  int variant_ = kVariantCount - 1;
  bool swapped_ = false;
};

}  // namespace fusewise::cuda
