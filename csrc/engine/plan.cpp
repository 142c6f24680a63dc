#include "engine/plan.h"

namespace fusewise {
namespace {

Pairing pairing_at(const Plan& plan, int first) {
  const Operand& a = plan.operand[first];
  const Operand& b = plan.operand[first + 1];
  const int64_t size = size_of(a.dtype);
  if (!a.data || !b.data || a.dtype != b.dtype || plan.dim[0].stride[first] != 2 * size) {
    return Pairing::None;
  }
  for (int d = 0; d < plan.rank; ++d) {
    if (plan.dim[d].stride[first] != plan.dim[d].stride[first + 1]) return Pairing::None;
  }
  if (b.data == a.data + size) return Pairing::InOrder;
  return a.data == b.data + size ? Pairing::Swapped : Pairing::None;
}

}  // namespace

Pairing pairing_of(const Plan& plan, std::initializer_list<int> others) {
  const Pairing pairing = pairing_at(plan, slot::kInput);
  if (pairing == Pairing::None) return pairing;
  for (const int first : others) {
    if (!plan.has(first) && !plan.has(first + 1)) continue;
    if (pairing_at(plan, first) != pairing) return Pairing::None;
  }
  return pairing;
}

Pairing pairing_of(const Plan& plan) {
  if (plan.direction == Direction::Forward) return pairing_of(plan, {slot::kBias});
  return pairing_of(plan, {slot::kBias, slot::kOutput, slot::kSum});
}

}  // namespace fusewise
