// All the kernels, written once for every instruction set. Each file under sets/ includes this in its own namespace.
#include "simd/math.h"
#include "simd/lanes.h"
#include "kernels/stream.h"
#include "kernels/floats.h"
#include "kernels/coded.h"
#include "kernels/panel.h"
#include "kernels/integers.h"
#include "kernels/integer_panel.h"
#include "kernels/formats.h"
#include "kernels/rows.h"
#include "kernels/matmul.h"
#include "kernels/pack.h"
#include "kernels/quantise.h"
#include "kernels/attention.h"
#include "kernels/reshuffle.h"
#include "kernels/formula.h"
#include "kernels/route.h"
#include "kernels/sample.h"
#include "kernels/pause.h"
#include "kernels/probe.h"

std::unique_ptr<Kernel> make(const Call& call) {
  using Made = std::unique_ptr<Kernel>;
  if (call.kind == "matmul") return make_for_weights<Matmul>(call);
  if (call.kind == "pack") return make_pack(call);
  if (call.kind == "attention") return Made(new Attention(call));
  if (call.kind == "reshuffle") return Made(new Reshuffle(call));
  if (call.kind == "formula") return Made(new Formula(call));
  if (call.kind == "route") return Made(new Route(call));
  if (call.kind == "embedding") return make_for_weights<Embedding>(call);
  if (call.kind == "rms_norm") return Made(new RmsNorm(call));
  if (call.kind == "rope_angles") return Made(new RopeAngles(call));
  if (call.kind == "rope") return Made(new Rope(call));
  if (call.kind == "sample") return Made(new Sample(call));
  if (call.kind == "pause") return Made(new Pause(call));
  if (call.kind == "probe") return Made(new Probe(call));
  throw std::invalid_argument("the cpu device has no kernel for the op " + call.kind);
}
