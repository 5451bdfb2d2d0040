// Guessing the next tokens: where a text's end has occurred before, what followed it then.
#pragma once

#include <algorithm>
#include <span>

#include "base/shapes.h"

namespace regard::model {

class Drafter {
 public:
  /// Up to `most` tokens of `earlier`, which may be `text` itself. The longer the match, the more.
  std::span<const int64_t> draft(std::span<const int64_t> text, std::span<const int64_t> earlier,
                                 int64_t most) const {
    if (most <= 0) return {};
    const int64_t enough = std::min<int64_t>(untrusted_ + most, std::ssize(text));
    int64_t longest = untrusted_;
    int64_t after = 0;
    for (int64_t end = std::ssize(earlier) - 1; end > longest && longest < enough; --end) {
      int64_t match = 0;
      while (match < std::min(end, enough) &&
             earlier[end - 1 - match] == text[text.size() - 1 - match]) {
        ++match;
      }
      if (match <= longest) continue;
      longest = match;
      after = end;
    }
    return earlier.subspan(after, std::min(longest - untrusted_, std::ssize(earlier) - after));
  }

  /// After each draft that was wrong from its start, the next needs a longer match.
  void learn(int64_t accepted) {
    untrusted_ = accepted > 0 ? chance_match : std::min<int64_t>(untrusted_ + 1, 16);
  }

 private:
  static constexpr int64_t chance_match = 2;  // Any text repeats pairs of tokens.

  int64_t untrusted_ = chance_match;  // So many of a match's tokens earn no draft.
};

}  // namespace regard::model
