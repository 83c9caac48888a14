// Gives a grouped format one more scale for each column, as NVFP4 has. A panel ends with kPanel of them, in fp32.
template <class Weights>
struct ScaledColumns : Weights {
  static void multiply(Index rows, char* x, const Panel& panel, Section section, float* out,
                       WeightPrefetcher& prefetcher) {
    const float* scales = scales_of(panel);
    prefetch_floats(scales, kPanel);
    Weights::multiply(rows, x, panel, section, out, prefetcher);
    for (Index i = 0; i < rows * kPanel; i += kLanes) store(out + i, load(out + i) * load(scales + i % kPanel));
  }

  static void read_column(const Panel& panel, Index column, float* out) {
    Weights::read_column(panel, column, out);
    for (Index k = 0; k < panel.depth; ++k) out[k] *= scales_of(panel)[column];
  }

 private:
  static const float* scales_of(const Panel& panel) {
    return reinterpret_cast<const float*>(panel.data + panel.bytes) - kPanel;
  }
};

// Each of a column's source blocks ends with its scale.
template <class Packer>
class PackScaledColumns final : public Packer {
 public:
  using Packer::Packer;

  void run(int phase, Index panel, const Context& context) const override {
    Packer::run(phase, panel, context);
    const View& source = this->source_;
    float* scales = this->out_.template at<float>(panel + 1) - kPanel;
    for (Index column = 0, row = panel * kPanel; column < kPanel; ++column, ++row)
      scales[column] = row < source.shape[0] ? load<float>(source.at(row, 1) - sizeof(float)) : 0;
  }
};
