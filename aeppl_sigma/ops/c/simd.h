// Vectors as wide as the machine's, with exp and log. Plain GCC and clang vector extensions, so
// the same code builds for AVX-512, AVX2, SSE2 and NEON. No system header: each costs build time.
#pragma once

#include <stdint.h>

#define SIGMA_INLINE inline __attribute__((always_inline))

#if defined(__AVX512F__)
#define SIGMA_VECTOR_BYTES 64
#elif defined(__AVX2__)
#define SIGMA_VECTOR_BYTES 32
#else
#define SIGMA_VECTOR_BYTES 16
#endif

// GCC's names for x86 instructions, where portable code does not reach them.
#if defined(__AVX512F__) && !defined(__clang__)
#define SIGMA_AVX512 1
#else
#define SIGMA_AVX512 0
#endif

namespace sigma {

typedef double VecD __attribute__((vector_size(SIGMA_VECTOR_BYTES)));
typedef float VecF __attribute__((vector_size(SIGMA_VECTOR_BYTES)));
typedef decltype(VecD{} < VecD{}) MaskD;
typedef decltype(VecF{} < VecF{}) MaskF;
typedef uint64_t BitsD __attribute__((vector_size(SIGMA_VECTOR_BYTES)));
typedef uint32_t BitsF __attribute__((vector_size(SIGMA_VECTOR_BYTES)));

template <class T> struct Simd;
template <> struct Simd<double> {
  typedef VecD Vec;
  typedef MaskD Mask;
  typedef BitsD Bits;
  static constexpr int mantissa = 52, bias = 1023;
  static constexpr double tiny = __DBL_MIN__, huge = __DBL_MAX__;
  // ln 2 in two parts; the first has so few bits that its multiples are exact.
  static constexpr double ln2_high = 0x1.62e42feep-1, ln2_low = 0x1.a39ef35793c76p-33;
  // Adding this rounds to an integer, which then sits in the low bits.
  static constexpr double rounder = 0x1.8p52;
  static constexpr double exp_limit = 750;
  static constexpr int exp_degree = 13;
  // (2 atanh(s) / s - 2) / s^2, interpolated at Chebyshev points in s^2 <= 0.04.
  static constexpr double atanh_fit[] = {
      0.151136808935312, 0.15284232657100633, 0.18184588603804439, 0.22222183180681265,
      0.2857142883267973, 0.3999999999934565, 0.6666666666666693};
};
template <> struct Simd<float> {
  typedef VecF Vec;
  typedef MaskF Mask;
  typedef BitsF Bits;
  static constexpr int mantissa = 23, bias = 127;
  static constexpr float tiny = __FLT_MIN__, huge = __FLT_MAX__;
  static constexpr float ln2_high = 0x1.62e4p-1f, ln2_low = 0x1.7f7d1cp-20f;
  static constexpr float rounder = 0x1.8p23f;
  static constexpr float exp_limit = 106;
  static constexpr int exp_degree = 7;
  static constexpr float atanh_fit[] = {0.299556043f, 0.399790177f, 0.666667134f};
};

template <class T> using Vec = typename Simd<T>::Vec;
template <class T> using Mask = typename Simd<T>::Mask;
template <class T> constexpr int lanes = SIGMA_VECTOR_BYTES / sizeof(T);
template <class T> constexpr T infinity = T(__builtin_inf());
template <class T> constexpr T not_a_number = T(__builtin_nan(""));

// The scalar type of a vector type.
double scalar_of(VecD);
float scalar_of(VecF);
template <class V> using Scalar = decltype(scalar_of(V{}));

template <class T> constexpr int64_t round_up_to_lanes(int64_t n) {
  return (n + lanes<T> - 1) / lanes<T> * lanes<T>;
}

// ---- Memory. Nothing needs alignment.

template <class T> SIGMA_INLINE Vec<T> splat(T x) { return x - Vec<T>{}; }

template <class T> SIGMA_INLINE Vec<T> load(const T* p) {
  Vec<T> v;
  __builtin_memcpy(&v, p, sizeof v);
  return v;
}

template <class T> SIGMA_INLINE void store(T* p, Vec<T> v) { __builtin_memcpy(p, &v, sizeof v); }

// The first n <= lanes values at p, and `fill` in the other lanes.
template <class T> SIGMA_INLINE Vec<T> load_first(const T* p, int n, T fill) {
  Vec<T> v = splat(fill);
#if SIGMA_AVX512
  if constexpr (sizeof(T) == 8) return __builtin_ia32_loadupd512_mask(p, v, (1u << n) - 1);
  else return __builtin_ia32_loadups512_mask(p, v, (1u << n) - 1);
#else
  for (int i = 0; i < n; i++) v[i] = p[i];
  return v;
#endif
}

template <class T> SIGMA_INLINE void store_first(T* p, int n, Vec<T> v) {
#if SIGMA_AVX512
  if constexpr (sizeof(T) == 8) __builtin_ia32_storeupd512_mask(p, v, (1u << n) - 1);
  else __builtin_ia32_storeups512_mask(p, v, (1u << n) - 1);
#else
  for (int i = 0; i < n; i++) p[i] = v[i];
#endif
}

// ---- Lane by lane. Select with `mask ? a : b`.

// vmax and vmin give b where either is NaN.
template <class V> SIGMA_INLINE V vmax(V a, V b) {
#if SIGMA_AVX512
  if constexpr (sizeof(a[0]) == 8) return __builtin_ia32_maxpd512_mask(a, b, a, -1, 4);
  else return __builtin_ia32_maxps512_mask(a, b, a, -1, 4);
#else
  return a > b ? a : b;
#endif
}

template <class V> SIGMA_INLINE V vmin(V a, V b) {
#if SIGMA_AVX512
  if constexpr (sizeof(a[0]) == 8) return __builtin_ia32_minpd512_mask(a, b, a, -1, 4);
  else return __builtin_ia32_minps512_mask(a, b, a, -1, 4);
#else
  return a < b ? a : b;
#endif
}

template <class V, class T = Scalar<V>> SIGMA_INLINE V vabs(V x) {
  return V(Mask<T>(x) & ~Mask<T>(splat(T(-0.0))));
}

template <class V, class T = Scalar<V>> SIGMA_INLINE V vsqrt(V x) {
#if SIGMA_AVX512
  if constexpr (sizeof(T) == 8) return __builtin_ia32_sqrtpd512_mask(x, x, -1, 4);
  else return __builtin_ia32_sqrtps512_mask(x, x, -1, 4);
#else
  for (int i = 0; i < lanes<T>; i++) x[i] = T(__builtin_sqrt(x[i]));
  return x;
#endif
}

// ---- Across lanes.

// Lane i of the result is lane i ^ distance of v.
template <int distance, class V, class T = Scalar<V>> SIGMA_INLINE V swap_lanes(V v) {
#if defined(__clang__)
  V swapped;
  for (int i = 0; i < lanes<T>; i++) swapped[i] = v[i ^ distance];
  return swapped;
#else
  Mask<T> index = {};
#pragma GCC unroll 16
  for (int i = 0; i < lanes<T>; i++) index[i] = i ^ distance;
  return __builtin_shuffle(v, index);
#endif
}

template <class V, class Combine> SIGMA_INLINE Scalar<V> fold_lanes(V v, Combine combine) {
  constexpr int n = lanes<Scalar<V>>;
  if constexpr (n > 8) v = combine(v, swap_lanes<8>(v));
  if constexpr (n > 4) v = combine(v, swap_lanes<4>(v));
  if constexpr (n > 2) v = combine(v, swap_lanes<2>(v));
  return combine(v, swap_lanes<1>(v))[0];
}

template <class V> SIGMA_INLINE Scalar<V> sum_lanes(V v) {
  return fold_lanes(v, [](V a, V b) { return a + b; });
}
template <class V> SIGMA_INLINE Scalar<V> max_lanes(V v) {
  return fold_lanes(v, [](V a, V b) { return vmax(a, b); });
}
template <class V> SIGMA_INLINE Scalar<V> min_lanes(V v) {
  return fold_lanes(v, [](V a, V b) { return vmin(a, b); });
}

// Whether a comparison held in any lane.
template <class M> SIGMA_INLINE bool any_lane(M mask) {
#if SIGMA_AVX512
  typedef int Words __attribute__((vector_size(64)));
  return __builtin_ia32_ptestmd512(Words(mask), Words(mask), -1);
#else
  BitsD words = BitsD(mask);
  uint64_t any = 0;
  for (int i = 0; i < lanes<double>; i++) any |= words[i];
  return any;
#endif
}

// ---- exp and log: within 2 ulp, and right on infinities, NaN and denormals.

// The sum over k in [first, last] of x^(k - first) / k!.
template <int first, int last, class V, class T = Scalar<V>> SIGMA_INLINE V exp_series(V x) {
  constexpr T coefficient = [] {
    double factorial = 1;
    for (int k = 2; k <= first; k++) factorial *= k;
    return T(1 / factorial);
  }();
  if constexpr (first == last) return splat(coefficient);
  else return exp_series<first + 1, last>(x) * x + coefficient;
}

// Highest power first.
template <class V, class T, int n> SIGMA_INLINE V polynomial(V x, const T (&coefficients)[n]) {
  V sum = splat(coefficients[0]);
#pragma GCC unroll 24
  for (int k = 1; k < n; k++) sum = sum * x + coefficients[k];
  return sum;
}

#if SIGMA_AVX512
// 2^(j/16). A table of sixteen fits in registers, and halves the degree of the polynomial.
#define SIGMA_ROOTS_LOW 1.0, 1.0442737824274138, 1.0905077326652577, 1.1387886347566916, \
  1.189207115002721, 1.241857812073484, 1.2968395546510096, 1.3542555469368927
#define SIGMA_ROOTS_HIGH 1.4142135623730951, 1.4768261459394993, 1.5422108254079407, \
  1.6104903319492543, 1.681792830507429, 1.7562521603732995, 1.8340080864093424, 1.9152065613971474
#endif

// vexp<true> is quicker, and is for the terms of a sum whose largest is 1: it needs x <= 0, gives
// about the smallest normal number in place of anything less, and has an error of |x| / 3 ulp more.
template <bool term = false, class V, class T = Scalar<V>> SIGMA_INLINE V vexp(V x) {
  typedef Simd<T> S;
  if constexpr (term) x = vmax(splat(T(0.69 * (2 - S::bias))), x);
  else x = vmin(splat(S::exp_limit), vmax(splat(-S::exp_limit), x));
#if SIGMA_AVX512
  V rounded = x * T(1.4426950408889634) + S::rounder / 16;
  V n = rounded - S::rounder / 16;
  if constexpr (sizeof(T) == 8) {
    V r = term ? x - n * 0.6931471805599453 : x - n * S::ln2_high - n * S::ln2_low;
    V root = __builtin_shuffle(V{SIGMA_ROOTS_LOW}, V{SIGMA_ROOTS_HIGH}, Mask<T>(rounded));
    // Taylor's series, with its r^7 term folded into the others by a Chebyshev polynomial.
    constexpr double h2 = 0.0217 * 0.0217;
    V p = (r * (1.0 / 720) + (1.0 / 120 + h2 / 2880)) * r + 1.0 / 24;
    p = ((p * r + (1.0 / 6 - h2 * h2 / 5760)) * r + 0.5) * r + 1.0;
    return __builtin_ia32_scalefpd512_mask(p * (r * root) + root, n, n, -1, 4);
  } else {
    V r = term ? x - n * 0.69314718f : x - n * 0x1.63p-1f - n * -0x1.bd0106p-13f;
    V root = __builtin_shuffle(V{SIGMA_ROOTS_LOW, SIGMA_ROOTS_HIGH}, Mask<T>(rounded));
    return __builtin_ia32_scalefps512_mask(exp_series<1, 3>(r) * (r * root) + root, n, n, -1, 4);
  }
#else
  typedef typename S::Bits Bits;
  V rounded = x * T(1.4426950408889634) + S::rounder;
  V n = rounded - S::rounder;
  V r = x - n * S::ln2_high - n * S::ln2_low;
  // 2^n in two factors, because it may be out of range where the result is not.
  Bits twice_biased = Bits(rounded) - Bits(splat(S::rounder)) + 2 * S::bias;
  Bits half = twice_biased >> 1;
  return exp_series<0, S::exp_degree>(r) * V(half << S::mantissa) *
         V((twice_biased - half) << S::mantissa);
#endif
}

// log(2^e (1 + f)), for f between -0.3 and 0.5.
template <class V, class T = Scalar<V>> SIGMA_INLINE V log_of_parts(V e, V f) {
  typedef Simd<T> S;
  V s = f / (T(2) + f), z = s * s;
  return e * S::ln2_high + (f + (s * (z * polynomial(z, S::atanh_fit) - f) + e * S::ln2_low));
}

// log(x + rest) if `split`, where rest is below the last bit of x.
template <bool split = false, class V, class T = Scalar<V>>
SIGMA_INLINE V vlog(V x, V rest = V{}) {
#if SIGMA_AVX512
  // For each class of x (NaN, NaN, 0, 1, -inf, inf, negative, positive), what replaces the result.
  constexpr int edges = 0x03530422;
  if constexpr (sizeof(T) == 8) {
    typedef long long Table __attribute__((vector_size(64)));
    V m = __builtin_ia32_getmantpd512_mask(x, 3, x, -1, 4);  // in [0.75, 1.5)
    V e = __builtin_ia32_getexppd512_mask(x, x, -1, 4);
    e = m < 1.0 ? e + 1.0 : e;
    V f = split ? (m - 1.0) + __builtin_ia32_scalefpd512_mask(rest, -e, e, -1, 4) : m - 1.0;
    return __builtin_ia32_fixupimmpd512_mask(log_of_parts(e, f), x, edges - Table{}, 0, -1, 4);
  } else {
    V m = __builtin_ia32_getmantps512_mask(x, 3, x, -1, 4);
    V e = __builtin_ia32_getexpps512_mask(x, x, -1, 4);
    e = m < 1.0f ? e + 1.0f : e;
    V f = split ? (m - 1.0f) + __builtin_ia32_scalefps512_mask(rest, -e, e, -1, 4) : m - 1.0f;
    return __builtin_ia32_fixupimmps512_mask(log_of_parts(e, f), x, edges - MaskF{}, 0, -1, 4);
  }
#else
  typedef Simd<T> S;
  typedef typename S::Bits Bits;
  Mask<T> denormal = x < S::tiny;
  Bits bits = Bits(denormal ? x * T(0x1p60) : x);
  Bits one = Bits(splat(T(1)));
  Bits biased = (bits + (one - Bits(splat(T(0.7071067811865476))))) >> S::mantissa;
  V f = V(bits + one - (biased << S::mantissa)) - T(1);
  V e = V(biased + Bits(splat(S::rounder))) - (S::rounder + S::bias);
  V result = log_of_parts(denormal ? e - T(60) : e, f);
  if constexpr (split) result += rest / x;
  result = x <= S::huge ? result : x;
  return x < T(0) ? splat(not_a_number<T>) : x == T(0) ? splat(-infinity<T>) : result;
#endif
}

template <class V, class T = Scalar<V>> SIGMA_INLINE V vlog1p(V x) {
  V u = T(1) + x;
  return vlog<true>(u, x - (u - T(1)));
}

}  // namespace sigma
