// The router's order of scores, as unsigned keys: larger is better, and a NaN score ranks last.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "math/common/inline.h"

namespace fusewise::math {

template <class S>
struct Ranking {
  using Key = std::conditional_t<sizeof(S) == 4, uint32_t, uint64_t>;

  static constexpr Key kOut = 0;  // Below every score: taken, or in a dropped group.
  static constexpr Key kNaN = 1;
  static constexpr Key kSign = Key{1} << (8 * sizeof(Key) - 1);

  static FUSEWISE_INLINE Key key_of(S score) {
    Key bits;
    memcpy(&bits, &score, sizeof(S));
    if (score != score) return kNaN;
    return (bits & kSign) != 0 ? ~bits : bits | kSign;
  }

  // A softmax spreads a NaN over its row. It does so here too if the NaN is the top logit.
  static FUSEWISE_INLINE Key key_of_logit(S logit) {
    return logit != logit ? ~Key{0} : key_of(logit);
  }

  static FUSEWISE_INLINE S score_of(Key key) {
    const Key bits = (key & kSign) != 0 ? key & ~kSign : ~key;
    S score;
    memcpy(&score, &bits, sizeof(S));
    return score;
  }

  struct TwoBest {
    Key first = kOut;
    Key second = kOut;

    FUSEWISE_INLINE void add(Key key) {
      const Key loser = key < first ? key : first;
      first = key < first ? first : key;
      second = loser < second ? second : loser;
    }
    // A group of one expert scores as that expert.
    [[nodiscard]] FUSEWISE_INLINE Key group_key() const {
      return second == kOut ? first : key_of(score_of(first) + score_of(second));
    }
  };

  // The worst group that stays. A tie goes to the lower index.
  struct Cutoff {
    Key key;
    int group;

    [[nodiscard]] FUSEWISE_INLINE bool keeps(Key other_key, int other) const {
      return other_key > key || (other_key == key && other <= group);
    }
  };

  // Finds it bit by bit, which beats stays() for many groups. The caller counts the groups `first`,
  // `first + step` and so on, and `sum` adds up the counts of all that share the work.
  template <class Sum>
  static FUSEWISE_INLINE Cutoff cutoff(const Key* group_keys, int groups, int kept, int first,
                                       int step, Sum sum) {
    const auto keeps_enough = [&](Cutoff tried) {
      int count = 0;
      for (int g = first; g < groups; g += step) count += int(tried.keeps(group_keys[g], g));
      return sum(count) >= kept;
    };
    Cutoff found{0, groups - 1};
    for (Key bit = kSign; bit != 0; bit >>= 1) {
      if (keeps_enough({found.key | bit, found.group})) found.key |= bit;
    }
    for (int fewer = groups; fewer > 1;) {
      fewer = (fewer + 1) / 2;
      if (keeps_enough({found.key, found.group - fewer})) found.group -= fewer;
    }
    return found;
  }

  // Whether fewer than `kept` groups beat this one. A tie goes to the lower index.
  static FUSEWISE_INLINE bool stays(const Key* group_keys, int groups, int group, int kept) {
    int better = 0;
    for (int other = 0; other < groups; ++other) {
      better += int(other < group ? group_keys[other] >= group_keys[group]
                                  : group_keys[other] > group_keys[group]);
    }
    return better < kept;
  }
};

}  // namespace fusewise::math
