// Prefetching, paced by the multiplies, so that memory and arithmetic are busy at the same time.
//
// An Intel core that reads one page at a time waits on the hardware prefetcher at the start of each. Reading eight
// pages at once raised one Ice Lake core from 13 to 17 GB/s, so there a pull asks for a line from each of eight pages.
// Elsewhere it asks for the next eight lines: on Zen 5, one user decodes up to a fifth faster that way.
constexpr int kPullLines = 8;
constexpr Index kPullBytes = kPullLines * kCacheLine;

template <class Source>
class Paced : public Source {
 public:
  using Source::Source;

  // The next multiply is to fetch this much more,
  void owe(Index bytes) { debt_ = bytes * kOne; }
  // evenly over this many ticks.
  void spread(Index ticks) { rate_ = ceil_div(std::exchange(debt_, 0), std::max<Index>(ticks, 1)); }

  RINGMILL_INLINE void tick() {
    for (due_ += rate_; due_ > 0; due_ -= kPullBytes * kOne) this->pull();
  }

 private:
  static constexpr Index kOne = 256;  // amounts are fixed-point
  Index debt_ = 0, rate_ = 0, due_ = 0;
};

// One run of memory, fetched in order or along a diagonal: the nearer a page is, the more of it has been asked for.
class Run {
 public:
  // Fetches on from where a reader at `position` would have left off, and never past `end`.
  Run(const char* position, const char* end) : position_(address(position)), end_(address(end)) {}

  // For a reader that is new to this run, which begins at `start`: fetches what earlier pulls would have.
  void catch_up(const char* start) const {
    is_intel ? catch_up<Diagonal>(address(start)) : catch_up<InOrder>(address(start));
  }

  RINGMILL_INLINE void pull() { is_intel ? pull<Diagonal>() : pull<InOrder>(); }

 private:
  // A pull's lines lie kStep apart, and the first about kLead past the reader.
  struct InOrder {
    static constexpr std::uintptr_t kStep = kCacheLine, kLead = 6 << 10;  // less starves 8 rows; more slows 1
    static std::uintptr_t first_line(std::uintptr_t position) { return position + kLead; }
  };

  struct Diagonal {
    static constexpr std::uintptr_t kPage = 4096, kStep = kPage - kPullBytes, kLead = 2 * kPage - kPullBytes;
    static std::uintptr_t first_line(std::uintptr_t position) {
      return position / kPage * kPage + position % kPage / kPullBytes * kCacheLine + kLead;
    }
  };

  template <class Order>
  void catch_up(std::uintptr_t start) const {
    for (std::uintptr_t past = start - Order::kLead - kPullLines * Order::kStep; past < position_; past += kPullBytes) {
      for (int i = 0; i < kPullLines; ++i) {
        if (const auto at = Order::first_line(past) + i * Order::kStep; at >= start && at < end_) fetch(at);
      }
    }
  }

  template <class Order>
  RINGMILL_INLINE void pull() {
    const std::uintptr_t first = Order::first_line(position_);
    position_ += kPullBytes;
    if (first + kPullLines * Order::kStep < end_) {
      RINGMILL_UNROLL for (int i = 0; i < kPullLines; ++i) fetch(first + i * Order::kStep);
    } else {
      for (std::uintptr_t at = first; at < end_; at += Order::kStep) fetch(at);
    }
  }

  static std::uintptr_t address(const char* pointer) { return reinterpret_cast<std::uintptr_t>(pointer); }
  static RINGMILL_INLINE void fetch(std::uintptr_t at) {
    __builtin_prefetch(reinterpret_cast<const char*>(at));
    asm volatile("");  // GCC takes a function that only prefetches for one that does nothing, and drops its calls
  }

  std::uintptr_t position_, end_;
};

// Eight separate pieces of memory, fetched side by side.
class Pieces {
 public:
  explicit Pieces(const char* const* starts) : starts_(starts) {}

  RINGMILL_INLINE void pull() {
    RINGMILL_UNROLL for (int i = 0; i < kPullLines; ++i) __builtin_prefetch(starts_[i] + offset_);
    offset_ += kCacheLine;
  }

 private:
  const char* const* starts_;
  Index offset_ = 0;
};
