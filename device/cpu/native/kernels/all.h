// All the kernels, written once for every instruction set. Each file under sets/ includes this in its own namespace.

template <class Made>
std::unique_ptr<Kernel> make_kernel(const Call& call) {
  return std::unique_ptr<Kernel>(new Made(call));
}

#include "simd/math.h"
#include "simd/lanes.h"
#include "kernels/stream.h"
#include "kernels/floats.h"
#include "kernels/coded.h"
#include "kernels/panel.h"
#include "kernels/integer_panel.h"
#include "kernels/weights.h"
#include "kernels/rows.h"
#include "kernels/matmul_ends.h"
#include "kernels/matmul.h"
#include "kernels/low_rank.h"
#include "kernels/pack.h"
#include "formats/list.h"
#include "formats/kv.h"
#include "kernels/attention.h"
#include "kernels/reshuffle.h"
#include "kernels/formula.h"
#include "kernels/route.h"
#include "kernels/fetch.h"
#include "kernels/sample.h"
#include "kernels/draft.h"
#include "kernels/pause.h"
#include "kernels/probe.h"

std::unique_ptr<Kernel> make(const Call& call) {
  if (call.kind == "matmul") return make_kernel<Matmul>(call);
  if (call.kind == "pack") return format_of(call.tensor("out")).pack(call);
  if (call.kind == "low_rank") return make_kernel<LowRank>(call);
  if (call.kind == "attention") return make_kernel<Attention>(call);
  if (call.kind == "reshuffle") return make_kernel<Reshuffle>(call);
  if (call.kind == "formula") return make_kernel<Formula>(call);
  if (call.kind == "route") return make_kernel<Route>(call);
  if (call.kind == "fetch_experts") return make_kernel<FetchExperts>(call);
  if (call.kind == "embedding") return make_kernel<Embedding>(call);
  if (call.kind == "rms_norm") return make_kernel<RmsNorm>(call);
  if (call.kind == "rope_angles") return make_kernel<RopeAngles>(call);
  if (call.kind == "rope") return make_kernel<Rope>(call);
  if (call.kind == "sample") return make_kernel<Sample>(call);
  if (call.kind == "continue_draft") return make_kernel<ContinueDraft>(call);
  if (call.kind == "pause") return make_kernel<Pause>(call);
  if (call.kind == "probe") return make_kernel<Probe>(call);
  throw std::invalid_argument("the cpu device has no kernel for the op " + call.kind);
}

extern constinit const KernelSet kernel_set{make, kTypeNames};
