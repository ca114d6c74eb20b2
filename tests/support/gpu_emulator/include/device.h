// What NVRTC gives a kernel without being asked, as far as CuPy's kernels use it.
#include <assert.h>
#include <stddef.h>

#include <utility>

#include "threads.h"

#define __CUDACC_VER_MAJOR__ 13
#define __device__
#define __host__
#define __global__
#define __constant__
#define __launch_bounds__(...)
#define __forceinline__ inline
#define __shared__ static

template <class... Parameter, size_t... n>
void emulated_call(void (*kernel)(Parameter...), void** values, std::index_sequence<n...>) {
  kernel(*static_cast<Parameter*>(values[n])...);
}
template <class... Parameter>
void emulated_call(void (*kernel)(Parameter...), void** values) {
  emulated_call(kernel, values, std::index_sequence_for<Parameter...>());
}
#define EMULATED_ENTRY(n, ...) \
  extern "C" [[gnu::externally_visible]] void entry##n(void** v) { emulated_call(&__VA_ARGS__, v); }

constexpr int warpSize = 32;
inline void __trap() { emulated_trapped = true; }
inline void __syncthreads() { emulated_wait(true); }
inline void __syncwarp(unsigned = 0) { emulated_wait(false); }

template <class T>
T emulated_shuffle(T value, unsigned from) {
  static T values[1024];
  values[threadIdx.x] = value;
  __syncwarp();
  value = values[from];
  __syncwarp();
  return value;
}
template <class T>
T __shfl_xor_sync(unsigned, T value, int mask, int = 32) {
  return emulated_shuffle(value, threadIdx.x ^ mask);
}
template <class T>
T __shfl_down_sync(unsigned, T value, int step, int width = 32) {
  return emulated_shuffle(value, threadIdx.x + (threadIdx.x % width + step < width) * step);
}

#define ATOMICS(T) \
  inline T atomicExch(T* at, T value) { return std::exchange(*at, value); } \
  inline T atomicAdd(T* at, T value) { return atomicExch(at, *at + value); } \
  inline T atomicMax(T* at, T value) { return atomicExch(at, *at > value ? *at : value); } \
  inline T atomicMin(T* at, T value) { return atomicExch(at, *at < value ? *at : value); } \
  inline T atomicCAS(T* at, T old, T value) { return atomicExch(at, *at == old ? value : *at); }
ATOMICS(int) ATOMICS(unsigned) ATOMICS(unsigned long long)
inline float atomicAdd(float* at, float value) { return std::exchange(*at, *at + value); }
inline double atomicAdd(double* at, double value) { return std::exchange(*at, *at + value); }

inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline long long __float2ll_rn(float x) { return __builtin_llrintf(x); }
inline int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
inline float __int_as_float(int x) { return __builtin_bit_cast(float, x); }
inline long long __double_as_longlong(double x) { return __builtin_bit_cast(long long, x); }
inline double __longlong_as_double(long long x) { return __builtin_bit_cast(double, x); }

// The C library's functions, with CUDA's overloads. <cmath> would clash with CuPy's own.
#define IF_INTEGER(T) std::enable_if_t<std::is_integral_v<T>, double>
#define UNARY(name) \
  extern "C" double name(double); \
  extern "C" float name##f(float); \
  inline float name(float x) { return name##f(x); } \
  template <class T> IF_INTEGER(T) name(T x) { return name(double(x)); }
#define BINARY(name) \
  extern "C" double name(double, double); \
  extern "C" float name##f(float, float); \
  inline float name(float x, float y) { return name##f(x, y); } \
  inline double name(float x, double y) { return name(double(x), y); } \
  inline double name(double x, float y) { return name(x, double(y)); }
#define TEST(name) \
  inline bool name(float x) { return __builtin_##name(x); } \
  inline bool name(double x) { return __builtin_##name(x); } \
  template <class T, class = IF_INTEGER(T)> bool name(T x) { return name(double(x)); }
#define EXTREMES(T) \
  inline T min(T x, T y) { return y < x || x != x ? y : x; } \
  inline T max(T x, T y) { return y > x || x != x ? y : x; } \
  inline T abs(T x) { return x > 0 ? x : 0 - x; }
UNARY(acos) UNARY(acosh) UNARY(asin) UNARY(asinh) UNARY(atan) UNARY(atanh) UNARY(cbrt) UNARY(ceil)
UNARY(cos) UNARY(cosh) UNARY(exp) UNARY(exp10) UNARY(exp2) UNARY(expm1) UNARY(fabs) UNARY(floor)
UNARY(log) UNARY(log10) UNARY(log1p) UNARY(log2) UNARY(rint) UNARY(round) UNARY(sin) UNARY(sinh)
UNARY(sqrt) UNARY(tan) UNARY(tanh) UNARY(trunc)
BINARY(atan2) BINARY(copysign) BINARY(fmax) BINARY(fmin) BINARY(fmod) BINARY(hypot) BINARY(pow)
BINARY(nextafter)
TEST(isfinite) TEST(isinf) TEST(isnan) TEST(signbit)
EXTREMES(int) EXTREMES(unsigned) EXTREMES(long) EXTREMES(long long) EXTREMES(unsigned long long)
EXTREMES(float) EXTREMES(double)
inline float pow(float x, int y) { return powf(x, y); }
inline double pow(double x, int y) { return pow(x, double(y)); }
#undef ATOMICS
#undef UNARY
#undef BINARY
#undef TEST

#include <cupy/complex.cuh>
#include <cupy/carray.cuh>
#include <cupy/atomics.cuh>
#include <cupy/math_constants.h>
