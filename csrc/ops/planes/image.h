// What the norms of images share. An image is [samples, channels, ...], and a plane of it has the
// other dimensions as one.
#pragma once

#include "call/checks.h"
#include "ops/planes/plane_call.h"

namespace fusewise::ops {

constexpr const char* kImageOptions = "str? act=None, float beta=1.0";
constexpr const char* kImageResultOptions =
    ", bool? channels_last=None, ScalarType? out_dtype=None";

constexpr OperandInfo kChannelWeight{
    .name = "weight", .role = Role::PerColumn, .kind = Kind::Optional, .absent = 1};
constexpr OperandInfo kChannelBias{"bias", Role::PerColumn, Kind::Optional};

// A checked call of such a norm, or of its backward op.
class ImageCall {
 public:
  explicit ImageCall(const Call& call) : call(call), x(input("x")) {
    check_dtypes(call);
    check_rank(call, call.op.position_of("x"), 2);
    const int statistics = call.op.position_of("statistics");
    check_roles(call, x.sym_sizes(), statistics < 0 ? ~0U : ~(1U << statistics),
                {1, "channel of x"});
    shape = {x.sym_size(0), x.sym_size(1), c10::multiply_integers(x.sym_sizes().slice(2))};
    options = act_options(call);
    options.eps = non_negative(call, call.op.position_of("eps"));
  }

  [[nodiscard]] Tensor input(std::string_view name) const {
    return call.tensor_or_undefined(call.op.position_of(name));
  }

  // A copy, unless its positions are evenly spaced.
  [[nodiscard]] Tensor plane_of(const Tensor& image) const { return image.reshape_symint(shape); }

  // Of a weight or a bias.
  [[nodiscard]] static Tensor column_of(const Tensor& vector) {
    return vector.defined() ? vector.unsqueeze(-1) : vector;
  }

  [[nodiscard]] bool has_work(const DeviceContext& context) const {
    return context.computes() && x.numel() > 0;
  }

  // Channels first or last: as `channels_last` says, and else as x is.
  [[nodiscard]] Tensor empty_image(const DeviceContext& context) const {
    const Order own = order_of(x);
    const auto* innermost =
        std::ranges::find_if(own, [&](int64_t d) { return !is_one(x.sym_size(d)); });
    const int position = call.op.position_of("channels_last");
    Order order = row_major(x.dim());
    if (call.option(position, innermost != own.end() && *innermost == 1)) {
      std::rotate(order.begin(), order.end() - 2, order.end() - 1);
    }
    const bool follows_x = position < 0 || call.args[position].isNone();
    return context.empty(x.sym_sizes(),
                         strides_like(follows_x ? &x : nullptr, x.sym_sizes(), order), dtype());
  }

  [[nodiscard]] ScalarType dtype() const {
    return float_dtype(call, call.op.position_of("out_dtype"), x.scalar_type());
  }

  [[nodiscard]] ScalarType wide() const {
    return dtype() == at::kDouble ? at::kDouble : compute_dtype(call.inputs());
  }

  const Call& call;
  Tensor x;
  Shape shape;  // Of its plane.
  PlaneOptions<double> options;
};

}  // namespace fusewise::ops
