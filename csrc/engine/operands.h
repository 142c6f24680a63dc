// The operands of the engines that have a fixed set of them. A row formula declares its own.
#pragma once

#include "math/common/roles.h"

namespace fusewise::operands {

constexpr OperandInfo kX{"x", Role::Data};
constexpr OperandInfo kBias{"bias", Role::PerColumn};

// A gate's two inputs. Where `up` is None, x holds both.
constexpr OperandInfo kGate{"x", Role::Broadcast};
constexpr OperandInfo kUp{"up", Role::Broadcast, Kind::Optional};

// The quantising pipelines.
constexpr OperandInfo kQuantInput{"x", Role::Broadcast, Kind::Tensor, Dtypes::FloatOrInt32};
constexpr OperandInfo kDequantScale{"dequant_scale", Role::PerColumn, Kind::Optional,
                                    Dtypes::Float32};
constexpr OperandInfo kRowScale{.name = "row_scale",
                                .role = Role::PerRow,
                                .kind = Kind::Optional,
                                .dtypes = Dtypes::Float32,
                                .keepdim = true};
constexpr OperandInfo kShift{"shift", Role::PerColumn, Kind::Optional};
constexpr OperandInfo kSmooth{"smooth", Role::PerColumn, Kind::Optional};
constexpr OperandInfo kGivenScale{"scale", Role::PerTensor, Kind::Optional, Dtypes::Float32};
constexpr OperandInfo kFoundScale{.name = "scale", .role = Role::PerRow, .keepdim = true};
constexpr OperandInfo kQuantised{.name = "out", .role = Role::Data, .dtypes = Dtypes::Any};

// The weighted sum, whose terms are the rows of x.
constexpr OperandInfo kTermWeights{"weights", Role::PerRow, Kind::Optional};

// The router.
constexpr OperandInfo kLogits{"logits", Role::Data};
constexpr OperandInfo kExpertWeights{.name = "weights", .role = Role::PerRow, .keepdim = true};
constexpr OperandInfo kExpertIndices{"indices", Role::Index, Kind::Tensor, Dtypes::Int64};

// The loss, which takes logits too.
constexpr OperandInfo kTarget{"target", Role::PerRow, Kind::Tensor, Dtypes::Int64};
constexpr OperandInfo kClassWeight{"class_weight", Role::PerColumn, Kind::Optional};
constexpr OperandInfo kArgmax{"argmax", Role::PerRow, Kind::Tensor, Dtypes::Int64};
constexpr OperandInfo kRowLoss{"loss", Role::PerRow};
constexpr OperandInfo kStatistics{.name = "statistics", .role = Role::PerRow, .keepdim = true};

}  // namespace fusewise::operands
