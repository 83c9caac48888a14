// Prefetching, paced by the multiplies, so that memory and arithmetic are busy at the same time.
//
// A core that reads one page at a time waits on the hardware prefetcher at the start of each. Reading eight pages at
// once raised one Ice Lake core from 13 to 17 GB/s. So a pull asks for one line from each of eight pages.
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

// One run of memory, fetched along a diagonal: the nearer a page is, the more of it has been asked for.
class Run {
 public:
  // Fetches on from where a reader at `position` would have left off, and never past `end`.
  Run(const char* position, const char* end) : position_(address(position)), end_(address(end)) {}

  // For a reader that is new to this run, which begins at `start`: fetches what earlier pulls would have.
  void catch_up(const char* start) const {
    for (std::uintptr_t past = address(start) - kReach; past < position_; past += kPullBytes) {
      for (int i = 0; i < kPullLines; ++i) {
        if (const auto at = first_line(past) + i * kSlant; at >= address(start) && at < end_) fetch(at);
      }
    }
  }

  RINGMILL_INLINE void pull() {
    const std::uintptr_t first = first_line(position_);
    position_ += kPullBytes;
    if (first + kPullLines * kSlant < end_) {
      RINGMILL_UNROLL for (int i = 0; i < kPullLines; ++i) fetch(first + i * kSlant);
    } else {
      for (std::uintptr_t at = first; at < end_; at += kSlant) fetch(at);
    }
  }

 private:
  static constexpr std::uintptr_t kPage = 4096, kSlant = kPage - kPullBytes;
  static constexpr std::uintptr_t kLead = 2 * kPage - kPullBytes, kReach = kLead + kPullLines * kSlant;

  static std::uintptr_t address(const char* pointer) { return reinterpret_cast<std::uintptr_t>(pointer); }
  static RINGMILL_INLINE void fetch(std::uintptr_t at) {
    __builtin_prefetch(reinterpret_cast<const char*>(at));
    asm volatile("");  // GCC takes a function that only prefetches for one that does nothing, and drops its calls
  }
  static std::uintptr_t first_line(std::uintptr_t position) {
    return position / kPage * kPage + position % kPage / kPullBytes * kCacheLine + kLead;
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
