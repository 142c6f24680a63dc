// What an operand is to its op. Each is declared once, and the schema, the argument checks, the
// engines, and Python's vmap and DTensor rules all read that declaration.
//
//   constexpr OperandInfo kWeight{
//       .name = "weight", .role = Role::PerColumn, .kind = Kind::Optional, .absent = 1};
#pragma once

#include <cstdint>

namespace fusewise {

// How an operand lies against the op's data, whose last dimension holds the columns.
enum class Role : uint8_t {
  Data,         // Has the data's shape.
  Broadcast,    // Data too, but broadcasts with the others of this role.
  BroadcastTo,  // Broadcasts to the data's shape. Never widens the result.
  PerColumn,    // 1-D, along the last dimension or the op's `dim`. Never widens the result.
  PerRow,       // Has the data's shape but for the last dimension.
  PerTensor,    // One element.
  Index,        // Positions along the last dimension, some for each row.
};

constexpr bool is_data(Role role) { return role == Role::Data || role == Role::Broadcast; }

// The operand's type in a schema.
enum class Kind : uint8_t {
  Tensor,
  Optional,  // A tensor, or None.
  Number,
  Integer,   // An option that comes before some tensors.
  Gradient,  // An incoming gradient of a backward op: a tensor, or None for zeros.
};

enum class Dtypes : uint8_t { Float, FloatOrInt32, Float32, Int64, Any };

// What a row formula gets of an input at each column. It may list one input in several ways.
enum class Reads : uint8_t {
  Own,
  Partner,   // Its element in the column that rotary embedding pairs with this one.
  PairSign,  // No input: which of its pair this column is (math/rowwise/rotary.h).
  Drawn,     // A dropout's factor (tensor/keep.h).
  Nothing,   // Only its shape and dtype count, which its gradient needs.
};

struct OperandInfo {
  // An input's keyword. A result has its keyword in the `out` overload, and a backward op's result
  // that of the input whose gradient it is.
  const char* name;
  Role role;
  Kind kind = Kind::Tensor;
  Dtypes dtypes = Dtypes::Float;
  double absent = 0;     // The value that a row formula reads in place of None.
  bool keepdim = false;  // Whether a PerRow operand has a last dimension of its own.
  bool rotary = false;   // Whether it has only the leading columns, those that are in pairs.
  Reads reads = Reads::Own;
};

constexpr OperandInfo kOut{"out", Role::Data};

constexpr OperandInfo optional(OperandInfo operand) {
  operand.kind = Kind::Optional;
  return operand;
}

constexpr OperandInfo reading(Reads reads, OperandInfo operand) {
  operand.reads = reads;
  return operand;
}

// The incoming gradient of an op's result number `index`.
constexpr OperandInfo gradient_of(int index, OperandInfo result = kOut) {
  constexpr const char* kNames[] = {"grad0", "grad1"};
  result.name = kNames[index];
  result.kind = Kind::Gradient;
  return result;
}

}  // namespace fusewise
