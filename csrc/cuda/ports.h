// Chooses the variant of a kernel that a plan's operands allow, and hands them to it as ports.
//
//   Ports ports;
//   ports.add(slot::kInput, 2, Role::Data);
//   ports.add(slot::kOutput, 1, Role::Result);
//   ports.fit(plan);
//   ports.fill(plan, args);
#pragma once

#include "cuda/arguments.h"
#include "cuda/variant.h"

namespace fusewise::cuda {

enum class Role : uint8_t {
  Data,       // Read in packs or broadcast, in the variant's dtype.
  Vector,     // The same in any dtype.
  Result,     // Written in packs, in the variant's dtype.
  AnyResult,  // The same in any dtype.
  Loose,      // Accessed one element at a time.
};

struct Wishes {
  bool may_be_fixed = true;
  int widest = kWidestPack;
};

class Ports {
 public:
  // With `may_pair`, the first two may be interleaved.
  void add(int first, int count, Role role, bool may_pair = false);

  // Without it, ports are for single elements.
  void fit(const Plan& plan, Pairing pairing = Pairing::None, Wishes wishes = {});

  void fill(const Plan& plan, MapArguments& args) const;
  void fill(const Plan& plan, RowWalk& walk) const;

  [[nodiscard]] int variant() const { return variant_; }
  [[nodiscard]] int width() const { return kVariants[variant_].width; }
  [[nodiscard]] int count() const { return count_; }
  [[nodiscard]] int slot_of(int port) const { return slots_[port]; }

 private:
  [[nodiscard]] int leading_slot(int port, Pairing pairing) const;
  bool fits(const Plan& plan, Variant variant, Pairing pairing);

  int slots_[slot::kCount] = {};
  int pair_[slot::kCount] = {};  // The first slot of a port's pair, or -1.
  Role roles_[slot::kCount] = {};
  unsigned unaligned_ = 0;  // A bit for each port.
  int count_ = 0;
  int variant_ = kVariantCount - 1;
  bool swapped_ = false;
};

}  // namespace fusewise::cuda
