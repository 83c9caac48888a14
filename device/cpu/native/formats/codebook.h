// Codes that are indices into a codebook, whose entries each hold several weights. device/formats/codebook.py defines
// them and builds the codebook, which comes with the call. A chunk is expanded to bytes in a buffer, and the byte tiles
// of the other grouped formats multiply it.
//
// Each half of a lane works on its own 16 bits, for one half of every group. In a block, that is the indices as a
// stream of bits, and then any signs. A *quad* is four weights as nibbles: each picks one of 16 levels, and its top bit
// is the sign.

// A codebook is its levels as bytes, and then 16 bits for each index: a quad, or two quads of two bits to a weight.
constexpr int kLevelCount = 16;

// The entries for a vector of indices, by permuting the table's vectors two at a time. Higher bits are ignored.
template <int kCount, class Vector>
RINGMILL_INLINE Vector permuted(const char* entries, Vector at) {
  if constexpr (kCount == kVectorBytes) {
    return pick_shorts(entries, at);
  } else {
    const Vector low = permuted<kCount / 2>(entries, at), high = permuted<kCount / 2>(entries + kCount, at);
    return (at & kCount / 2) != 0 ? high : low;
  }
}

// Replaces a row of indices by their entries. Gathers are slow on many processors; `volatile` keeps this scalar.
RINGMILL_INLINE void look_up(const char* entries, volatile std::uint16_t* row) {
  RINGMILL_UNROLL for (int i = 0; i < 2 * kPanel; ++i) row[i] = load<std::uint16_t>(entries + Index{row[i]} * 2);
}

// Which of a quad's nibbles holds weight i. Neighbours lie a byte apart, as they will in a lane.
constexpr int nibble_of(int i) { return i % 2 * 2 + i / 2; }

// An index of kBits names kWidth weights. kWide says whether the levels are too large for sums of 16 bits.
template <int kBits, int kWidth, bool kSigned, int kGroup, bool kWide>
struct CodebookCodes {
  using Decoder = GroupCodes<8, kGroup, kWide>;
  static constexpr int kBlock = 256, kGroups = kBlock / kGroup;
  static constexpr int kIndices = kBlock / 2 / kWidth, kQuads = kBlock / 2 / 4;  // of a column's half
  static constexpr int kIndexRows = kIndices * kBits / 16, kRows = kIndexRows + kSigned * kQuads / 4;
  static constexpr int kBytes = kRows * 4 * kPanel / kGroups;  // of a group
  static constexpr int kCentre = kWide ? kWideOffset : 16;

  class Reader {
   public:
    Reader(const char* codes, Index groups, const char* codebook, Index ahead, WeightPrefetcher& prefetcher) {
      prefetcher.request(ahead / 2);
      prefetcher.spread_over(groups / kGroups * kIndices);
      for (Index group = 0; group < groups; group += kGroups) {
        expand(codes + group * kBytes, codebook, data + group * Decoder::kBytes, prefetcher);
      }
      prefetcher.request(ahead - ahead / 2);
    }

    alignas(kCacheLine) char data[kGroupedChunk * kPanel];
  };

  // A source block has a bit for each sign, if any, and then 16 bits for each index.
  static void pack(const char* from, Index stride, Index columns, int, char* to) {
    std::uint16_t rows[kRows + 1][kPanel][2] = {};
    for (Index column = 0; column < columns; ++column, from += stride) {
      for (int half = 0; half < 2; ++half) {
        const auto input = [half](int at) {
          return at / (kGroup / 2) * kGroup + half * kGroup / 2 + at % (kGroup / 2);
        };
        for (int i = 0; i < kIndices; ++i) {
          const unsigned index = load<std::uint16_t>(from + kSigned * kBlock / 8 + input(i * kWidth) / kWidth * 2);
          rows[i * kBits / 16][column][half] |= index << i * kBits % 16;
          rows[i * kBits / 16 + 1][column][half] |= index << i * kBits % 16 >> 16;
        }
        // Four quads share a row of signs, and each has one bit of every nibble.
        for (int quad = 0; kSigned && quad < kQuads; ++quad) {
          const unsigned signs = from[input(4 * quad) / 8] >> quad % 2 * 4;
          RINGMILL_UNROLL for (int i = 0; i < 4; ++i) rows[kIndexRows + quad / 4][column][half] |=
              (signs >> i & 1) << (4 * nibble_of(i) + quad % 4);
        }
      }
    }
    std::memcpy(to, rows, kGroups * kBytes);
  }

 private:
  // The top bit of an IQ1 index picks the next four levels for the same entry.
  static constexpr bool kShifted = kBits == 12;
  static constexpr int kTableBits = kBits - kShifted;
  static constexpr std::uint16_t kIndexMask = (1 << kTableBits) - 1;
  // AVX-512 picks from 64 entries in one instruction, which beats loads for up to 1,024.
  static constexpr bool kPermutes = kVectorBytes == 64 && kBits <= 10;
  static constexpr int kRun = kPermutes ? 16 : 1;  // indices that are unrolled; after 16 their shifts repeat

  static RINGMILL_INLINE Shorts row(const char* block, unsigned number, int v) {
    return load<Shorts>(block + (number * kPanelVectors + v) * kVectorBytes);
  }

  static RINGMILL_INLINE Shorts index(const char* block, unsigned i, int v) {
    const unsigned number = i * kBits / 16, shift = i * kBits % 16;
    const Shorts low = row(block, number, v) >> shift;
    return shift + kBits > 16 ? low | row(block, number + 1, v) << (16 - shift) : low;
  }

  __attribute__((noinline)) static void expand(const char* block, const char* codebook, char* __restrict to,
                                               WeightPrefetcher& shared_prefetcher) {
    const Bytes levels = repeat_table(reinterpret_cast<const std::uint8_t*>(codebook)) + std::uint8_t{kCentre};
    const char* entries = codebook + kLevelCount;
    alignas(kCacheLine) std::uint16_t found[kIndices][2 * kPanel];
    WeightPrefetcher prefetcher = shared_prefetcher;
    if constexpr (!kPermutes) {
      for (unsigned i = 0; i < kIndices; ++i) {
        RINGMILL_UNROLL for (int v = 0; v < kPanelVectors; ++v)
            store(&found[i][2 * v * kLanes], index(block, i, v) & kIndexMask);
      }
      for (auto& indices : found) prefetcher.tick(), look_up(entries, indices);
    }
    for (unsigned first = 0; first < kIndices; first += kRun) {
      RINGMILL_UNROLL for (unsigned i = 0; i < kRun; ++i) {
        if constexpr (kPermutes) prefetcher.tick();
        RINGMILL_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
          Shorts entry;
          if constexpr (kPermutes)
            entry = permuted<1 << kBits>(entries, index(block + first / 16 * kBits * 4 * kPanel, i, v));
          else
            entry = load<Shorts>(&found[first][2 * v * kLanes]);
          Shorts shifted{};
          if constexpr (kShifted) shifted = (index(block, first, v) >> kTableBits & 1) * 0x4444;
          RINGMILL_UNROLL for (unsigned part = 0; part < kWidth / 4; ++part) {
            const Shorts nibbles = kWidth == 4 ? entry : (entry >> 2 * part & 0x3333) | shifted;
            write_quad(block, (first + i) * (kWidth / 4) + part, v, nibbles, levels, to);
          }
        }
      }
    }
    shared_prefetcher = prefetcher;
  }

  // A quad is two steps.
  static RINGMILL_INLINE void write_quad(const char* block, unsigned quad, int v, Shorts nibbles, Bytes levels,
                                         char* to) {
    if constexpr (kSigned) nibbles |= row(block, kIndexRows + quad / 4, v) << (3 - quad % 4) & 0x8888;
    RINGMILL_UNROLL for (int step = 0; step < 2; ++step) store(
        to + ((2 * quad + step) * kPanelVectors + v) * kVectorBytes, lookup(levels, (Bytes)(nibbles >> 4 * step) & 15));
  }
};
