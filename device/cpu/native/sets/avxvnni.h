#define RINGMILL_BYTE_DOT
#define RINGMILL_FEATURES "avx2,fma,f16c,avxvnni"
#define RINGMILL_SIMD "simd/avx2.h"
