// What the statements of a kernel use. REAL is its widest floating-point type. With POINTS, each
// type is a vector with one lane for each of W points, and otherwise it is a scalar.

// glibc declares its vector forms of exp, sin and the like only under this macro. The compiler's
// own rules for infinities and NaN stay as they are.
#define __FAST_MATH__ 1
#include <math.h>
#undef __FAST_MATH__
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))

#if POINTS
constexpr int W = __BIGGEST_ALIGNMENT__ / sizeof(REAL);
#define DEFINE(name, T) \
  typedef T name __attribute__((vector_size(W * sizeof(T)))); \
  INLINE name all_##name(T x) { return x - name{}; }
#else
constexpr int W = 1;
#define DEFINE(name, T) \
  typedef T name; \
  INLINE name all_##name(T x) { return x; }
#endif
DEFINE(f32, float)
DEFINE(f64, double)
DEFINE(i32, int32_t)
DEFINE(i64, int64_t)

#if POINTS
DEFINE(real, REAL)
typedef decltype(real{} < real{}) mask;
INLINE mask all_mask(bool x) { return x ? ~mask{} : mask{}; }
INLINE mask negated(mask x) { return ~x; }
template <class To, class From> INLINE To cast(From x) { return __builtin_convertvector(x, To); }
template <class V> INLINE mask truth(V x) { return cast<mask>(x); }
template <class V> INLINE V choose(mask m, V a, V b) { return cast<decltype(a < b)>(m) ? a : b; }

// The lanes beyond the last point repeat it, so that they compute nothing unusual.
template <class V, class T> static V load(const T* at, int64_t stride, int count) {
  V x;
  for (int i = 0; i < W; i++) x[i] = at[(i < count ? i : count - 1) * stride];
  return x;
}
template <class V> static V load(const bool* at, int64_t stride, int count) {
  return -load<V>(reinterpret_cast<const uint8_t*>(at), stride, count);
}
template <class V, class T> static void store(T* at, int64_t stride, int count, V x) {
  for (int i = 0; i < count; i++) at[i * stride] = x[i];
}
template <class V, class T> static void add_to(T* at, int count, V x) {
  for (int i = 0; i < count; i++) *at += x[i];
}
#else
typedef bool mask;
INLINE mask all_mask(bool x) { return x; }
INLINE mask negated(mask x) { return !x; }
template <class To, class From> INLINE To cast(From x) { return To(x); }
INLINE mask truth(bool x) { return x; }
template <class V> INLINE V choose(mask m, V a, V b) { return m ? a : b; }
template <class V, class T> INLINE void add_to(T* at, int, V x) { *at += x; }
#endif

// Without POINTS a function is called directly. With them, a loop over the lanes is compiled once.
#if POINTS
#define OVER_LANES(name, V, T, call, ...) \
  static __attribute__((noinline, const, unused)) V name##_(V a, ##__VA_ARGS__) { \
    V ends[] = {a, call##_SECOND}; \
    T x[2][W], y[W]; \
    memcpy(x, ends, sizeof x); \
    _Pragma("omp simd") for (int i = 0; i < W; i++) y[i] = call(name, T, x[0][i], x[1][i]); \
    memcpy(&a, y, sizeof y); \
    return a; \
  }
#else
#define OVER_LANES(name, V, T, call, ...) \
  INLINE V name##_(V a, ##__VA_ARGS__) { return call(name, T, a, call##_SECOND); }
#endif
#define ONE(name, T, a, b) name(a)
#define ONE_SECOND a
#define TWO(name, T, a, b) name(a, b)
#define TWO_SECOND b
#define UNARY(name) OVER_LANES(name, f32, float, ONE) OVER_LANES(name, f64, double, ONE)
#define BINARY(name) OVER_LANES(name, f32, float, TWO, f32 b) OVER_LANES(name, f64, double, TWO, f64 b)
UNARY(acos) UNARY(acosh) UNARY(asin) UNARY(asinh) UNARY(atan) UNARY(atanh) UNARY(ceil) UNARY(cos)
UNARY(cosh) UNARY(erf) UNARY(erfc) UNARY(exp) UNARY(exp2) UNARY(expm1) UNARY(floor) UNARY(log)
UNARY(log10) UNARY(log1p) UNARY(log2) UNARY(sin) UNARY(sinh) UNARY(sqrt) UNARY(tan) UNARY(tanh)
UNARY(trunc) BINARY(atan2) BINARY(hypot) BINARY(pow)

// As in PyTorch, a NaN passes through the extremes, and its sign is 0.
template <class V> INLINE V maximum_(V a, V b) { return choose(truth(a > b) | truth(a != a), a, b); }
template <class V> INLINE V minimum_(V a, V b) { return choose(truth(a < b) | truth(a != a), a, b); }
template <class V> INLINE V abs_(V x) { return choose(truth(x <= 0), V{} - x, x); }
template <class V> INLINE V sign_(V x) {
  return choose(truth(x > 0), V{} + 1, choose(truth(x < 0), V{} - 1, V{}));
}
