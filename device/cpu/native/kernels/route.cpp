// Picks each token's top experts, weighs them, and groups the (token, expert) rows by expert. A tie goes to the lower
// expert. The shares are a softmax over the chosen or over all, or, if there are `groups`, sigmoids: see ops/moe.py.
//
// Phase 0 chooses, for some tokens in each item, and phase 1 groups. A small job is all done in phase 1.
class Route final : public Kernel {
 public:
  explicit Route(const Call& call)
      : Kernel(call),
        logits_(call.tensor("logits")),
        choice_bias_(call.optional("choice_bias")),
        expert_scales_(call.optional("expert_scales")),
        tokens_(call.tensor("tokens")),
        shares_(call.tensor("shares")),
        offsets_(call.tensor("offsets")),
        top_(call.integer("top")),
        experts_(logits_.shape[1]),
        groups_(call.real("groups", 0)),
        top_groups_(call.real("top_groups", 0)),
        pitch_(round_up(experts_, kLanes)),
        item_tokens_(ceil_div(kItemLogits, pitch_)),
        epsilon_(call.real("epsilon", 0)),
        scale_(call.real("scale", 1)),
        over_all_(call.integer("over_all")),
        normalise_(call.real("normalise", 0)) {
    phases = 2;
    shared_bytes = tokens_.shape[0] * sizeof(ExpertChoice);
    own_bytes = 4 * pitch_ * sizeof(float);
  }

  Index plan(int phase, int workers) override {
    if (phase == 1) return 1;
    rows_ = live_rows(logits_.shape[0]);
    shared_out_ = workers > 1 && rows_ > 4 * item_tokens_;
    return shared_out_ ? ceil_div(rows_, item_tokens_) : 0;
  }

  void run(int phase, Index item, const Context& context) const override {
    auto* choices = reinterpret_cast<ExpertChoice*>(context.shared);
    const Index first = item * item_tokens_;
    const Index end = phase == 0 ? std::min(first + item_tokens_, rows_) : shared_out_ ? 0 : rows_;
    for (Index token = first; token < end; ++token) {
      if (groups_) {
        choose_by_sigmoid(logits_.row(token), context.own, choices + token * top_);
      } else {
        choose_by_softmax(logits_.row(token), context.own, choices + token * top_);
      }
    }
    if (phase == 1) group(choices, reinterpret_cast<std::int32_t*>(context.own));
  }

 private:
  struct ExpertChoice {
    std::int32_t expert;
    float share;
  };

  static constexpr Index kItemLogits = 2048;
  // A rank is an integer that is ordered as its float is. These two lie below every number's.
  static constexpr std::int32_t kTaken = std::numeric_limits<std::int32_t>::min(), kNotANumber = kTaken + 1;

  // Fills `ranks` up to a whole vector.
  static void rank(const float* values, Index count, std::int32_t* ranks) {
    for (Index i = 0; i < count; i += kLanes) {
      const Floats some = load_some(values + i, count - i);
      const Ints bits = (Ints)some, ordered = bits < 0 ? -(bits & 0x7fffffff) : bits;
      const Ints known = some != some ? Ints{} + kNotANumber : ordered;
      store(ranks + i, lane_numbers() < static_cast<std::int32_t>(count - i) ? known : Ints{} + kTaken);
    }
  }

  // The first of the highest, which is then marked as taken.
  static std::int32_t take_best(std::int32_t* ranks, Index count) {
    Ints highest = load<Ints>(ranks), where = lane_numbers();
    for (std::int32_t i = kLanes; i < count; i += kLanes) {
      const Ints some = load<Ints>(ranks + i);
      where = some > highest ? lane_numbers() + i : where;
      highest = some > highest ? some : highest;
    }
    const std::int32_t best = first_of_highest(highest, where);
    ranks[best] = kTaken;
    return best;
  }

  template <int kApart = kLanes / 2>
  static RINGMILL_INLINE std::int32_t first_of_highest(Ints highest, Ints where) {
    const Ints other = swap_lanes<kApart>(highest), there = swap_lanes<kApart>(where);
    const Ints better = (other > highest) | ((other == highest) & (there < where));
    highest = better ? other : highest, where = better ? there : where;
    if constexpr (kApart > 1)
      return first_of_highest<kApart / 2>(highest, where);
    else
      return where[0];
  }

  void choose_by_softmax(const float* logits, char* scratch, ExpertChoice* choices) const {
    auto* ranks = reinterpret_cast<std::int32_t*>(scratch);
    rank(logits, experts_, ranks);
    float sum = 0;
    for (Index i = 0; i < top_; ++i) {
      choices[i].expert = take_best(ranks, experts_);
      sum += choices[i].share = std::exp(logits[choices[i].expert] - logits[choices[0].expert]);
    }
    for (Index expert = 0; over_all_ && expert < experts_; ++expert) {
      if (ranks[expert] != kTaken) sum += std::exp(logits[expert] - logits[choices[0].expert]);
    }
    for (Index i = 0; i < top_; ++i) choices[i].share /= sum;
  }

  void choose_by_sigmoid(const float* logits, char* scratch, ExpertChoice* choices) const {
    auto* ranks = reinterpret_cast<std::int32_t*>(scratch);
    float *scores = reinterpret_cast<float*>(scratch) + pitch_, *merits = scores + pitch_;
    for (Index i = 0; i < experts_; i += kLanes) {
      const Floats score = 1.0f / (exponential(-load_some(logits + i, experts_ - i)) + 1.0f);
      store(scores + i, score);
      store(merits + i, choice_bias_ ? score + load_some(choice_bias_.row(0) + i, experts_ - i) : score);
    }
    rank(merits, experts_, ranks);
    if (top_groups_ < groups_) drop_worst_groups(merits, ranks, ranks + 3 * pitch_);
    float sum = 0;
    for (Index i = 0; i < top_; ++i) {
      choices[i].expert = take_best(ranks, experts_);
      sum += choices[i].share = scores[choices[i].expert];
    }
    const float divisor = normalise_ ? sum + epsilon_ : 1;
    for (Index i = 0; i < top_; ++i) choices[i].share = choices[i].share / divisor * scale_;
  }

  // The groups' merits overwrite the first experts'.
  void drop_worst_groups(float* merits, std::int32_t* ranks, std::int32_t* group_ranks) const {
    const Index size = experts_ / groups_;
    for (Index group = 0; group < groups_; ++group) {
      float best = -kInfinity, second = -kInfinity;
      for (Index i = group * size; i < (group + 1) * size; ++i)
        second = std::max(second, std::min(best, merits[i])), best = std::max(best, merits[i]);
      merits[group] = best + second;
    }
    rank(merits, groups_, group_ranks);
    for (Index i = 0; i < top_groups_; ++i) take_best(group_ranks, groups_);
    for (Index group = 0; group < groups_; ++group) {
      if (group_ranks[group] != kTaken) std::fill_n(ranks + group * size, size, kTaken);
    }
  }

  // A counting sort, so an expert's rows stay in the order of their tokens.
  void group(const ExpertChoice* choices, std::int32_t* next) const {
    std::fill_n(next, experts_, 0);
    for (Index i = 0; i < rows_ * top_; ++i) ++next[choices[i].expert];
    offsets_.integer(0) = 0;
    for (Index expert = 0; expert < experts_; ++expert) {
      offsets_.integer(expert + 1) = offsets_.integer(expert) + next[expert];
      next[expert] = offsets_.integer(expert);
    }
    for (Index token = 0; token < rows_; ++token) {
      for (const ExpertChoice& choice : std::span(choices + token * top_, top_)) {
        const Index row = next[choice.expert]++;
        tokens_.integer(row) = token;
        *shares_.row(row) = expert_scales_ ? choice.share * expert_scales_.row(0)[choice.expert] : choice.share;
      }
    }
  }

  const View logits_, choice_bias_, expert_scales_, tokens_, shares_, offsets_;
  const Index top_, experts_, groups_, top_groups_, pitch_, item_tokens_;
  const float epsilon_, scale_;
  const bool over_all_, normalise_;

  // The plan of this step.
  Index rows_ = 0;
  bool shared_out_ = false;
};

constexpr Entry kEntries[] = {{"route", make<Route>}};
