// A mesh member's connection to its two neighbours in the ring.
#pragma once

#include <cstring>

#include "wake_signal.h"

namespace ringmill {

class Link {
 public:
  virtual ~Link() = default;

  // Sends to the next member and receives from the previous one. Both ends know each size, so neither sends or waits
  // for an empty message.
  virtual void exchange(std::span<const char> send, std::span<char> receive) = 0;

 protected:
  // The spin is short because, with more members than cores, the sender may be waiting for the receiver's core.
  static constexpr std::int64_t kLinkSpinNs = 2'000;
};

// A link between members in one process. The receiver copies straight out of the sender's buffer.
class MemoryLink final : public Link {
 public:
  void follow(MemoryLink& previous) { previous_ = &previous; }

  void exchange(std::span<const char> send, std::span<char> receive) override {
    if (!send.empty()) {
      offer_ = send.data();
      offered_.notify();
    }
    if (!receive.empty()) {
      previous_->offered_.wait(received_++, kLinkSpinNs);
      std::memcpy(receive.data(), previous_->offer_, receive.size());
      previous_->taken_.notify();
    }
    if (!send.empty()) taken_.wait(sent_++, kLinkSpinNs);
  }

 private:
  MemoryLink* previous_ = this;
  std::uint32_t sent_ = 0, received_ = 0;
  const char* offer_ = nullptr;
  WakeSignal offered_, taken_;
};

// A link between MPI ranks. Python passes in MPI's functions and handles, so building needs no MPI. A handle is an int
// in MPICH and a pointer in Open MPI; a 64-bit argument serves for both on x86-64 and ARM64 Linux.
class MpiLink final : public Link {
 public:
  using Handle = std::uintptr_t;

  MpiLink(Handle isend, Handle irecv, Handle test, Handle communicator, Handle byte, int next, int previous)
      : isend_(reinterpret_cast<Start>(isend)),
        irecv_(reinterpret_cast<Start>(irecv)),
        test_(reinterpret_cast<Test>(test)),
        communicator_(communicator),
        byte_(byte),
        next_(next),
        previous_(previous) {}

  // The communicator's errors are fatal, so no call returns one.
  void exchange(std::span<const char> send, std::span<char> receive) override {
    while (!send.empty() || !receive.empty()) {
      const std::size_t out = std::min(send.size(), kMostBytes), in = std::min(receive.size(), kMostBytes);
      Handle sending = 0, receiving = 0;
      if (in) irecv_(receive.data(), in, byte_, previous_, 0, communicator_, &receiving);
      if (out) isend_(send.data(), out, byte_, next_, 0, communicator_, &sending);
      if (in) finish(receiving);
      if (out) finish(sending);
      send = send.subspan(out), receive = receive.subspan(in);
    }
  }

 private:
  using Start = int (*)(const void* buffer, int count, Handle type, int rank, int tag, Handle communicator, Handle*);
  using Test = int (*)(Handle* request, int* done, void* status);
  static constexpr std::size_t kMostBytes = 1 << 30;  // MPI counts bytes in an int

  // Polls and yields, because MPI_Wait spins and would starve another rank on the same core.
  void finish(Handle& request) const {
    std::int64_t status[8];
    int done = 0;
    for (const std::int64_t start = now(); test_(&request, &done, status), !done;) {
      if (now() - start > kLinkSpinNs) std::this_thread::yield();
    }
  }

  const Start isend_, irecv_;
  const Test test_;
  const Handle communicator_, byte_;
  const int next_, previous_;
};

}  // namespace ringmill
