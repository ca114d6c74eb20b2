#pragma once

struct __nv_bfloat16 {
  unsigned short bits;
  __nv_bfloat16() = default;
  __nv_bfloat16(float number) {
    unsigned wide = __float_as_int(number);
    bits = isnan(number) ? 0x7fff : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;  // ties to even
  }
  operator float() const { return __int_as_float(bits << 16); }
};

inline bool __hisnan(float x) { return isnan(x); }
inline bool __hisinf(float x) { return isinf(x); }
inline unsigned short __bfloat16_as_ushort(__nv_bfloat16 x) { return x.bits; }
inline __nv_bfloat16 __ushort_as_bfloat16(unsigned short bits) { return __int_as_float(bits << 16); }
