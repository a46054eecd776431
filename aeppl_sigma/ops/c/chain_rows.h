// Short rows of doubles, as the chain kernel uses them.
#pragma once

#include "buffer.h"
#include "simd.h"

namespace sigma::chain {

typedef Vec<double> V;
constexpr int L = lanes<double>;
constexpr double inf = infinity<double>;

inline int64_t padded(int64_t n) { return round_up_to_lanes<double>(n); }
inline int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
inline bool is_finite(double x) { return __builtin_isfinite(x); }

// The vector at p[i], of a row of n values that has no padding.
SIGMA_INLINE V read(const double* p, int64_t i, int64_t n, double fill = 0) {
  return n - i >= L ? load(p + i) : load_first(p + i, int(n - i), fill);
}

SIGMA_INLINE void write(double* p, int64_t i, int64_t n, V v) {
  if (n - i >= L) store(p + i, v);
  else store_first(p + i, int(n - i), v);
}

SIGMA_INLINE void add_to(double* p, int64_t i, int64_t n, V v) {
  write(p, i, n, read(p, i, n) + v);
}

// v, with `fill` in the lanes from `count` on.
SIGMA_INLINE V first_lanes(V v, int64_t count, double fill) {
  V lane = {};
#pragma GCC unroll 8
  for (int i = 0; i < L; i++) lane[i] = i;
  return lane < double(count) ? v : splat(fill);
}

// Lane i of v, in every lane.
SIGMA_INLINE V spread_lane(V v, int i) {
#if defined(__clang__)
  return splat(v[i]);
#else
  return __builtin_shuffle(v, Mask<double>{} + i);
#endif
}

// In the following, value(i) is the vector at position i of a row of n.

// Writes the row, and pads it with zeros.
template <class F> SIGMA_INLINE void fill(double* out, int64_t n, F value) {
  for (int64_t i = 0; i < n; i += L) store(out + i, first_lanes(value(i), n - i, 0));
}

// NaN if any value is.
template <class F> SIGMA_INLINE double maximum(int64_t n, F value) {
  V peak = splat(-inf);
  Mask<double> invalid = {};
  for (int64_t i = 0; i < n; i += L) {
    V v = first_lanes(value(i), n - i, -inf);
    peak = vmax(v, peak);
    invalid |= v != v;
  }
  return any_lane(invalid) ? not_a_number<double> : max_lanes(peak);
}

template <class F> SIGMA_INLINE double sum(int64_t n, F value) {
  V total = {};
  for (int64_t i = 0; i < n; i += L) total += first_lanes(value(i), n - i, 0);
  return sum_lanes(total);
}

inline double maximum(const double* row, int64_t n) {
  return maximum(n, [&](int64_t i) { return read(row, i, n); });
}

// Results that would be denormal are 0: some processors are very slow on those.
SIGMA_INLINE V flushed_exp(V x) { return x < -700.0 ? V{} : vexp(vmax(splat(-700.0), x)); }

// out = exp(row - shift), padded.
inline void exponentiate(const double* row, int64_t n, double shift, double* out) {
  fill(out, n, [&](int64_t i) { return flushed_exp(read(row, i, n) - shift); });
}

inline void take_logs(const double* row, int64_t n, double* out) {
  for (int64_t i = 0; i < n; i += L) write(out, i, n, vlog(read(row, i, n, 1)));
}

// log sum exp(a + b). Without b, log sum exp(a).
inline double log_dot(const double* a, const double* b, int64_t n) {
  auto term = [&](int64_t i) { return b ? read(a, i, n) + read(b, i, n) : read(a, i, n); };
  double peak = maximum(n, term);
  if (!is_finite(peak)) return peak;
  return peak + __builtin_log(sum(n, [&](int64_t i) { return flushed_exp(term(i) - peak); }));
}

// Padded rows of a matrix, `stride` apart, each with a weight.
struct Weighted {
  const double* rows;
  int64_t stride, count;
  const double* weights;
  int64_t weight_stride;
};

template <int vectors>
SIGMA_INLINE void combine_columns(const Weighted& w, int64_t at, double* out) {
  V sums[vectors] = {};
  for (int64_t r = 0; r < w.count; r++) {
    V weight = splat(w.weights[r * w.weight_stride]);
#pragma GCC unroll 8
    for (int k = 0; k < vectors; k++) sums[k] += weight * load(w.rows + r * w.stride + at + k * L);
  }
#pragma GCC unroll 8
  for (int k = 0; k < vectors; k++) store(out + at + k * L, sums[k]);
}

// The weighted sum of rows of n values, padded.
inline void combine(const Weighted& w, int64_t n, double* out) {
  int64_t at = 0, end = padded(n);
  for (; at + 8 * L <= end; at += 8 * L) combine_columns<8>(w, at, out);
  if (at + 6 * L <= end) combine_columns<6>(w, at, out), at += 6 * L;
  if (at + 4 * L <= end) combine_columns<4>(w, at, out), at += 4 * L;
  if (at + 2 * L <= end) combine_columns<2>(w, at, out), at += 2 * L;
  if (at < end) combine_columns<1>(w, at, out);
}

}  // namespace sigma::chain
