#pragma once

struct __half_raw { unsigned short x; };

struct __half {
  _Float16 value;
  __half() = default;
  __half(__half_raw raw) : value(__builtin_bit_cast(_Float16, raw)) {}
  template <class T, class = std::enable_if_t<std::is_arithmetic_v<T>>>
  __half(T number) : value(number) {}
  operator float() const { return value; }
  operator __half_raw() const { return __builtin_bit_cast(__half_raw, value); }
};
using half = __half;

inline unsigned short __half_as_ushort(half x) { return __half_raw(x).x; }
inline half __ushort_as_half(unsigned short bits) { return __half_raw{bits}; }
