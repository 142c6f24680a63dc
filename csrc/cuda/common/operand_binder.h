// Chooses the variant of a kernel that a plan's operands allow, and fills its arguments.
//
//   OperandBinder binder;
//   binder.add(slot::kInput, 2, Role::Data);
//   binder.add(slot::kOutput, 1, Role::Result);
//   binder.fit(plan);
//   binder.fill(plan, args);
#pragma once

#include "cuda/common/arguments.h"
#include "cuda/common/variant.h"

namespace fusewise::cuda {

enum class Role : uint8_t {
  Data,         // Read in packs or broadcast, in the variant's dtype.
  Vector,       // The same in any dtype.
  Result,       // Written in packs, in the variant's dtype.
  AnyResult,    // The same in any dtype.
  Elementwise,  // Accessed one element at a time.
};

struct VariantLimits {
  bool may_be_fixed = true;
  int widest = kWidestPack;
};

class OperandBinder {
 public:
  // With `may_pair`, the first two may be interleaved.
  void add(int first, int count, Role role, bool may_pair = false);

  // Picks the first variant that the plan's operands allow. Until then it is the one that moves
  // single elements.
  void fit(const Plan& plan, Pairing pairing = Pairing::None, VariantLimits limits = {});

  void fill(const Plan& plan, MapArguments& args) const;
  void fill(const Plan& plan, RowWalk& walk) const;

  [[nodiscard]] int variant() const { return variant_; }
  [[nodiscard]] int width() const { return kVariants[variant_].width; }
  [[nodiscard]] int count() const { return count_; }
  [[nodiscard]] int slot_of(int operand) const { return slots_[operand]; }

 private:
  [[nodiscard]] int leading_slot(int operand, Pairing pairing) const;
  bool fits(const Plan& plan, Variant variant, Pairing pairing);

  int slots_[slot::kCount] = {};
  int pair_[slot::kCount] = {};  // The first slot of an operand's pair, or -1.
  Role roles_[slot::kCount] = {};
  unsigned unaligned_ = 0;  // A bit for each operand.
  int count_ = 0;
  int variant_ = kVariantCount - 1;
  bool swapped_ = false;
};

}  // namespace fusewise::cuda
