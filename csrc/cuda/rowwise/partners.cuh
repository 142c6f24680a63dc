// Finds the columns that rotary embedding pairs with a thread's own.
#pragma once

#include "cuda/common/row_fragment.cuh"

namespace fusewise::cuda {

// Where a thread gets its partners from.
enum class Partners {
  Loaded,      // From memory, by loads of their own.
  Neighbours,  // From its own packs, since the pairs are interleaved.
  OtherShare,  // From its own other share, since its two lie in the row's two halves.
};

// A pack lies within one half, or is wholly past the pairs. For such a pack the columns given are
// 0, so that loads need no predicate.
template <Partners kPartners, class Fragment>
class PairFinder {
 public:
  using Column = typename Fragment::Column;

  FUSEWISE_INLINE PairFinder(const RotaryPairs& pairs, const Fragment& fragment)
      : fragment_(fragment),
        half_(Column(pairs.columns / 2)),
        interleaved_(kPartners == Partners::Neighbours || (kWidth == 1 && pairs.interleaved)) {}

  FUSEWISE_INLINE Column own(int u) const { return is_paired(u) ? column(u) : 0; }

  // The pack to load for the partners of pack u.
  FUSEWISE_INLINE Column partner(int u) const {
    if (kPartners != Partners::Loaded || !is_paired(u)) return own(u);
    if (interleaved_) return column(u) ^ 1;
    return column(u) < half_ ? column(u) + half_ : column(u) - half_;
  }

  // Which of the elements so loaded is the partner of element i.
  static FUSEWISE_INLINE int register_of_partner(int i) {
    if (kPartners == Partners::Loaded) return i;
    return i ^ (kPartners == Partners::Neighbours ? 1 : kShare);
  }

  FUSEWISE_INLINE float sign(int i) const {
    const int u = i / kWidth;
    bool first = register_of_partner(i) > i;
    if (kPartners == Partners::Loaded)
      first = interleaved_ ? column(u) % 2 == 0 : column(u) < half_;
    if (!is_paired(u)) return 0;
    return first ? -1 : 1;
  }

 private:
  static constexpr int kWidth = Fragment::kCount / Fragment::kPacks;

  FUSEWISE_INLINE Column column(int u) const { return fragment_.first() + fragment_.column(u); }
  FUSEWISE_INLINE bool is_paired(int u) const {
    return kPartners == Partners::OtherShare || column(u) < 2 * half_;
  }

  const Fragment& fragment_;
  Column half_;
  bool interleaved_;
};

}  // namespace fusewise::cuda
