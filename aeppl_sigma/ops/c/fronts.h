// Sparse least squares by Givens rotations over a tree of dense fronts (see gaussian_plan.py).
// V is double for one system, or a vector that holds one system in each lane.
//
// The normal equations are never formed: rotations keep rows whose weights differ by many orders
// of magnitude apart, where a Cholesky factor of A'A would lose the lighter ones.
#pragma once

#include "buffer.h"
#include "simd.h"

namespace sigma {

struct Fronts {
  int64_t count, n;
  const int64_t *pivots, *heights, *parents, *starts, *columns, *lifts, *factor_starts,
      *covariance_starts;

  int64_t width(int64_t f) const { return starts[f + 1] - starts[f]; }
};

struct Rows {
  int64_t count;
  const int64_t *starts, *factors, *fronts, *places;
  const double* fixed;
};

SIGMA_INLINE double root_of(double x) { return __builtin_sqrt(x); }
SIGMA_INLINE VecD root_of(VecD x) { return vsqrt(x); }
SIGMA_INLINE double log_abs(double x) { return __builtin_log(__builtin_fabs(x)); }
SIGMA_INLINE VecD log_abs(VecD x) { return vlog(vabs(x)); }
SIGMA_INLINE bool nonzero(double x) { return x != 0; }
SIGMA_INLINE bool nonzero(VecD x) { return any_lane(x != 0); }

template <class V> SIGMA_INLINE void rotate(V* upper, V* lower, int64_t n, V c, V s) {
  int64_t i = 0;
  if constexpr (sizeof(V) == sizeof(double))
    for (; i + lanes<double> <= n; i += lanes<double>) {
      VecD a = load(upper + i), b = load(lower + i);
      store(upper + i, c * a + s * b);
      store(lower + i, c * b - s * a);
    }
  for (; i < n; i++) {
    V a = upper[i], b = lower[i];
    upper[i] = c * a + s * b;
    lower[i] = c * b - s * a;
  }
}

template <class V> SIGMA_INLINE void add_multiple(V* to, const V* from, int64_t n, V factor) {
  int64_t i = 0;
  if constexpr (sizeof(V) == sizeof(double))
    for (; i + lanes<double> <= n; i += lanes<double>)
      store(to + i, load(to + i) + factor * load(from + i));
  for (; i < n; i++) to[i] += factor * from[i];
}

template <class V> class Solver {
 public:
  Solver(const Fronts& fronts, int64_t n_varying, bool with_covariances)
      : varying(n_varying),
        triangles(fronts.factor_starts[fronts.count]),
        x(fronts.n + 1),
        fronts_(fronts),
        filled_(fronts.count),
        row_(widest(fronts)),
        covariances_(with_covariances ? fronts.covariance_starts[fronts.count] : 0) {}

  Buffer<V> varying, triangles, x;

  // Triangularises the rows. Gives -log |det R| - |residual|^2 / 2, or -inf if that is not finite.
  V factor(const Rows& rows) {
    const Fronts& t = fronts_;
    for (int64_t f = 0; f < t.count; f++) filled_[f] = 0;
    for (int64_t i = 0; i < rows.count; i++) {
      expand(rows, i);
      insert(rows.fronts[i]);
    }
    V total{};
    for (int64_t f = 0;; f++) {
      int64_t w = t.width(f), parent = t.parents[f];
      V* r = triangle(f);
      for (int64_t i = filled_[f] * w; i < t.heights[f] * w; i++) r[i] = V{};
      if (f == t.count - 1) {
        total -= 0.5 * r[0] * r[0];
        return total - total == 0 ? total : V{} - infinity<double>;
      }
      for (int64_t j = 0; j < t.pivots[f]; j++) total -= log_abs(r[j * w + j]);
      const int64_t* lifts = t.lifts + t.starts[f];
      for (int64_t j = t.pivots[f]; j < t.heights[f]; j++) {
        clear_row(parent);
        for (int64_t c = j; c < w; c++) row_[lifts[c]] = r[j * w + c];
        insert(parent);
      }
    }
  }

  // Replaces standard normal noise in x by a draw, and so zeros by the mean.
  void substitute() {
    const Fronts& t = fronts_;
    x[t.n] = V{} + 1;
    for (int64_t f = t.count - 2; f >= 0; f--) {
      int64_t w = t.width(f);
      const int64_t* columns = t.columns + t.starts[f];
      for (int64_t j = t.pivots[f] - 1; j >= 0; j--) {
        const V* r = triangle(f) + j * w;
        V rest = x[columns[j]];
        for (int64_t c = j + 1; c < w; c++) rest -= r[c] * x[columns[c]];
        x[columns[j]] = rest / r[j];
      }
    }
  }

  // The mean, and the covariances within each front.
  void invert() {
    const Fronts& t = fronts_;
    for (int64_t i = 0; i < t.n; i++) x[i] = V{};
    substitute();
    *covariance(t.count - 1) = V{};
    for (int64_t f = t.count - 2; f >= 0; f--) {
      int64_t w = t.width(f), p = t.pivots[f], above = t.width(t.parents[f]);
      const int64_t* lifts = t.lifts + t.starts[f];
      V *s = covariance(f), *known = covariance(t.parents[f]);
      for (int64_t i = p; i < w; i++)
        for (int64_t c = p; c < w; c++) s[i * w + c] = known[lifts[i] * above + lifts[c]];
      for (int64_t j = p - 1; j >= 0; j--) {
        spend((w - j) * (w - j));
        const V* r = triangle(f) + j * w;
        V *own = s + j * w, inverse = 1 / r[j], diagonal = inverse * inverse;
        for (int64_t c = j + 1; c < w; c++) own[c] = V{};
        for (int64_t i = j + 1; i < w - 1; i++)
          add_multiple(own + j + 1, s + i * w + j + 1, w - j - 1, -r[i] * inverse);
        for (int64_t c = j + 1; c < w; c++) {
          diagonal -= r[c] * inverse * own[c];
          s[c * w + j] = own[c];
        }
        own[j] = diagonal;
      }
    }
  }

  // Calls visit(entry, covariance of row i with the entry's unknown, that unknown's mean, the
  // row's mean) for each entry of row i, and gives the row's mean.
  template <class Visit> V probe(const Rows& rows, int64_t i, const Visit& visit) {
    int64_t f = rows.fronts[i], w = fronts_.width(f);
    int64_t first = rows.starts[i], last = rows.starts[i + 1];
    const int64_t* columns = fronts_.columns + fronts_.starts[f];
    const V* s = covariance(f);
    V mean{};
    for (int64_t e = first; e < last; e++) mean += value(rows, e) * x[columns[rows.places[e]]];
    if (2 * (last - first) > w) {
      clear_row(f);
      for (int64_t e = first; e < last; e++)
        add_multiple(row_.data(), s + rows.places[e] * w, w, value(rows, e));
    } else {
      for (int64_t e = first; e < last; e++) {
        V sum{};
        for (int64_t g = first; g < last; g++)
          sum += value(rows, g) * s[rows.places[e] * w + rows.places[g]];
        row_[rows.places[e]] = sum;
      }
    }
    for (int64_t e = first; e < last; e++)
      visit(e, row_[rows.places[e]], x[columns[rows.places[e]]], mean);
    spend((last - first) * w);
    return mean;
  }

  SIGMA_INLINE V value(const Rows& rows, int64_t e) const {
    return rows.fixed[e] * varying[rows.factors[e]];
  }

 private:
  const Fronts& fronts_;
  Buffer<int64_t> filled_;
  Buffer<V> row_, covariances_;
  int64_t spent_ = 0;

  static int64_t widest(const Fronts& fronts) {
    int64_t most = 0;
    for (int64_t f = 0; f < fronts.count; f++)
      most = fronts.width(f) > most ? fronts.width(f) : most;
    return most;
  }

  V* triangle(int64_t f) const { return triangles.data() + fronts_.factor_starts[f]; }
  V* covariance(int64_t f) const { return covariances_.data() + fronts_.covariance_starts[f]; }

  SIGMA_INLINE void spend(int64_t work) {
    if ((spent_ += work) > 1 << 22) spent_ = 0, check_interrupt();
  }

  SIGMA_INLINE void clear_row(int64_t f) {
    for (int64_t c = 0, w = fronts_.width(f); c < w; c++) row_[c] = V{};
  }

  SIGMA_INLINE void expand(const Rows& rows, int64_t i) {
    clear_row(rows.fronts[i]);
    for (int64_t e = rows.starts[i]; e < rows.starts[i + 1]; e++)
      row_[rows.places[e]] += value(rows, e);
  }

  // Rotates the scratch row into front f.
  void insert(int64_t f) {
    int64_t w = fronts_.width(f), filled = filled_[f];
    V *r = triangle(f), *row = row_.data();
    for (int64_t j = 0; j < filled; j++, r += w) {
      if (!nonzero(row[j])) continue;
      V a = r[j], b = row[j], square = a * a + b * b, length = root_of(square),
        inverse = 1 / length;
      // Near underflow the rotation would not be orthogonal, and the entry counts for nothing.
      auto vanishes = square < 1e-290;
      r[j] = vanishes ? a : length;
      row[j] = V{};
      V c = vanishes ? V{} + 1 : a * inverse, s = vanishes ? V{} : b * inverse;
      rotate(r + j + 1, row + j + 1, w - j - 1, c, s);
    }
    if (filled < w) {
      for (int64_t c = 0; c < w; c++) r[c] = row[c];
      filled_[f]++;
    }
    spend(w * (w + 16));
  }
};

}  // namespace sigma
