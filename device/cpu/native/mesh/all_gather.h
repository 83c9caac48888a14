// The ring all-gather: each member of a mesh has computed a piece of the matrix `data`, and ends up with all of it.
//
// Member m owns the range from bounds[m] up to bounds[m + 1]. What the range counts depends on the op that came before:
//   - After a dense matmul it counts columns, and the piece is those columns of every row.
//   - After an expert matmul (`offsets` is given) it counts experts, and the piece is the rows routed to them.
//   - After an embedding (`ids` is given) it counts token ids, and the piece is the rows whose token is in the range.
//
// Phase 0 packs this member's piece, phase 1 passes the pieces round the ring, and phase 2 unpacks the others.
#pragma once

#include "mesh/link.h"

namespace ringmill {

class AllGather final : public Kernel {
 public:
  AllGather(const Call& call, Link& link)
      : Kernel(call),
        data_(call.tensor("data")),
        offsets_(call.optional("offsets")),
        ids_(call.optional("ids")),
        member_(call.integer("member")),
        members_(call.integer("members")),
        link_(link) {
    for (Index m = 0; m <= members_; ++m) bounds_.push_back(call.integer("bound" + std::to_string(m)));
    phases = 3;
    shared_bytes = data_.shape[0] * data_.shape[1] * sizeof(float);
    starts_.resize(members_ * data_.shape[0] + 1);
  }

  Index plan(int phase, int) override {
    if (phase == 1) return 1;
    if (phase == 0) {
      rows_ = live_rows(data_.shape[0]);
      for (Index m = 0, at = 0; m < members_; ++m) {
        for (Index row = 0; row < rows_; ++row, ++at) starts_[at + 1] = starts_[at] + owned(m, row).size();
      }
    }
    return ceil_div(rows_, kRowsPerItem);
  }

  void run(int phase, Index item, const Context& context) const override {
    if (phase == 1) {
      for (Index hop = 0; hop + 1 < members_; ++hop) link_.exchange(piece(hop, context), piece(hop + 1, context));
      return;
    }
    for (Index m = 0; m < members_; ++m) {
      if ((m == member_) != (phase == 0)) continue;
      for (Index row = item * kRowsPerItem; row < std::min((item + 1) * kRowsPerItem, rows_); ++row) {
        const std::span<char> part = owned(m, row);
        if (part.empty()) continue;
        char* packed = context.shared + starts_[m * rows_ + row];
        std::memcpy(phase == 0 ? packed : part.data(), phase == 0 ? part.data() : packed, part.size());
      }
    }
  }

 private:
  static constexpr Index kRowsPerItem = 8;

  // The bytes of a row that member m computed. An id outside the vocabulary belongs to the nearest member.
  std::span<char> owned(Index m, Index row) const {
    const Index first = bounds_[m], end = bounds_[m + 1];
    if (!offsets_ && !ids_) return {data_.at(row, first), data_.at(row, end)};
    const Index at = ids_ ? std::clamp<Index>(ids_.integer(row), 0, bounds_.back() - 1) : row;
    const bool mine = ids_ ? at >= first && at < end : at >= first_row_of(first) && at < first_row_of(end);
    return {data_.at(row), mine ? data_.shape[1] * sizeof(float) : 0};
  }

  // The first row of the expert at a member's bound. `offsets` is device data, and a caller may pass offsets that
  // decrease. Taking the running maximum keeps the members' rows from overlapping, which would overflow the scratch.
  Index first_row_of(Index expert) const {
    Index highest = 0;
    for (Index m = 0; m <= members_ && bounds_[m] <= expert; ++m) {
      highest = std::max<Index>(highest, offsets_.integer(bounds_[m]));
    }
    return highest;
  }

  // The packed piece of the member that is this many hops before this one in the ring.
  std::span<char> piece(Index hops_back, const Context& context) const {
    const Index m = (member_ + members_ - hops_back) % members_;
    return {context.shared + starts_[m * rows_], context.shared + starts_[(m + 1) * rows_]};
  }

  const View data_, offsets_, ids_;
  const Index member_, members_;
  Link& link_;
  std::vector<Index> bounds_, starts_;  // starts_ is [members, rows]: where each part is packed
  Index rows_ = 0;
};

// The kernel of a member that has no share of an op. It keeps all members' programs the same length.
class Idle final : public Kernel {
 public:
  using Kernel::Kernel;
  Index plan(int, int) override { return 0; }
  void run(int, Index, const Context&) const override {}
};

// Binds a call to a kernel set's kernel. A mesh's member passes its link, and then has the two kernels above as well.
inline std::unique_ptr<Kernel> bind_call(const Call& call, const KernelSet& set, Link* link) {
  if (link && call.kind == "all_gather") return std::make_unique<AllGather>(call, *link);
  if (link && call.kind == "idle") return std::make_unique<Idle>(call);
  return set.make(call);
}

}  // namespace ringmill
