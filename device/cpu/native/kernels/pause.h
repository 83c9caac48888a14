// Waits before it starts and while it runs: a known delay, to check the time split against.
class Pause final : public Kernel {
 public:
  explicit Pause(const Call& call) : Kernel(call), before_(call.whole("before_ns")), inside_(call.whole("inside_ns")) {}

  Index plan(int, int) override {
    std::this_thread::sleep_for(before_);
    return 1;
  }

  void run(int, Index, const Context&) const override { std::this_thread::sleep_for(inside_); }

 private:
  const std::chrono::nanoseconds before_, inside_;
};
