// Small dense matrices whose rows are read and written as whole vectors. What lies in the lanes
// past a row's end means nothing, and never reaches the other lanes.
#pragma once

#include "buffer.h"
#include "simd.h"

namespace sigma {

constexpr int64_t vector_length = lanes<double>;

struct Matrix {
  double* data;
  int64_t rows, columns;
  int64_t stride = round_up_to_lanes<double>(columns);  // a smaller one is only for reading vectors

  int64_t size() const { return rows * stride; }
  double* operator[](int64_t i) const { return data + i * stride; }

  void clear() const {
    for (int64_t i = 0, n = size(); i < n; i += vector_length) store(data + i, VecD{});
  }
  void copy(const Matrix& other) const {
    for (int64_t i = 0, n = size(); i < n; i += vector_length)
      store(data + i, load(other.data + i));
  }
  // From unpadded values, entry (i, j) being at i * down + j * across.
  void read(const double* values, int64_t down, int64_t across) const {
    for (int64_t i = 0; i < rows; i++)
      for (int64_t j = 0; j < columns; j++) (*this)[i][j] = values[i * down + j * across];
  }
  void transpose(const Matrix& other) const { read(other.data, 1, other.stride); }
  void add_identity() const {
    for (int64_t i = 0; i < rows; i++) (*this)[i][i] += 1;
  }
};

// A matrix that owns its memory, and starts as zeros.
class Scratch : Buffer<double>, public Matrix {
 public:
  Scratch(int64_t rows, int64_t columns)
      : Buffer(rows * round_up_to_lanes<double>(columns), 0.0),
        Matrix{Buffer::data(), rows, columns} {}
  using Matrix::data;
  using Matrix::operator[];
};

// out = start + sign * x b, for a vector x with this step. `start` may be null. Whole vectors are
// read from `start` and written to `out`.
SIGMA_INLINE void times(double* out, const double* start, const double* x, const Matrix& b,
                        double sign = 1, int64_t step = 1) {
  for (int64_t j = 0, stride = b.stride; j < b.columns; j += vector_length) {
    VecD even{}, odd{};
    const double* column = b.data + j;
    int64_t i = 0;
    for (; i + 1 < b.rows; i += 2) {
      even += x[i * step] * load(column + i * stride);
      odd += x[(i + 1) * step] * load(column + (i + 1) * stride);
    }
    if (i < b.rows) even += x[i * step] * load(column + i * stride);
    store(out + j, (start ? load(start + j) : VecD{}) + sign * (even + odd));
  }
}

enum Product { plain = 0, transposed = 1, added = 2, negated = 4 };

// out = a b. The flags transpose a, negate the product, and add it to out.
__attribute__((noinline)) inline void multiply(const Matrix& out, const Matrix& a, const Matrix& b,
                                               int flags = plain) {
  int64_t step = flags & transposed ? a.stride : 1, next = flags & transposed ? 1 : a.stride;
  for (int64_t i = 0; i < out.rows; i++)
    times(out[i], flags & added ? out[i] : nullptr, a.data + i * next, b, flags & negated ? -1 : 1,
          step);
}

// Whether an upper triangular root has stopped changing, but for rounding on each column's scale.
inline bool has_settled(const Matrix& a, const Matrix& b) {
  for (int64_t j = 0; j < a.columns; j++) {
    double sd = 0;
    for (int64_t i = 0; i <= j; i++) sd = __builtin_fmax(sd, __builtin_fabs(a[i][j]));
    for (int64_t i = 0; i <= j; i++)
      if (!(__builtin_fabs(a[i][j] - b[i][j]) <= 4e-15 * sd)) return false;
  }
  return true;
}

// root' root = covariance, by Cholesky steps that stop at its rank. False if the covariance is not
// positive semi-definite. `left` is scratch of the same size.
inline bool find_root(const Matrix& root, const double* covariance, const Matrix& left) {
  int64_t n = root.rows;
  auto variance = [&](int64_t i) { return covariance[i * n + i]; };
  for (int64_t i = 0; i < n; i++)
    for (int64_t j = 0; j < n; j++)
      left[i][j] = (covariance[i * n + j] + covariance[j * n + i]) / 2;
  root.clear();
  for (int64_t row = 0; row < n; row++) {
    int64_t pivot = -1;
    double best = 1e-15 * n;
    for (int64_t i = 0; i < n; i++)
      if (left[i][i] > best * variance(i) && variance(i) > 0)
        best = left[i][i] / variance(i), pivot = i;
    if (pivot < 0) break;
    double inverse = 1 / __builtin_sqrt(left[pivot][pivot]);
    for (int64_t j = 0; j < n; j++) root[row][j] = left[pivot][j] * inverse;
    for (int64_t i = 0; i < n; i++)
      if (root[row][i] != 0) times(left[i], left[i], root[row] + i, Matrix{root[row], 1, n}, -1);
    for (int64_t i = 0; i < n; i++) left[i][pivot] = left[pivot][i] = 0;
  }
  for (int64_t i = 0; i < n; i++)
    for (int64_t j = 0; j <= i; j++)
      if (!(left[i][j] * left[i][j] <= 1e-12 * variance(i) * variance(j))) return false;
  for (int64_t i = 0; i < n; i++)
    if (!(variance(i) >= 0 && variance(i) < infinity<double>)) return false;
  return true;
}

// Orthogonal triangularisation, one column at a time. Each reflection is onto the row with the
// largest entry and leaves out the rows with a zero, so light rows survive beside heavy ones.
class Triangularizer {
 public:
  Triangularizer(int64_t rows, int64_t columns)
      : matrix(rows, columns), free_(rows), touched_(rows), direction_(rows) {}

  Scratch matrix;

  void restart() {
    for (int64_t i = 0; i < matrix.rows; i++) free_[i] = matrix[i];
    n_free_ = matrix.rows;
  }

  // Clears column j but for one row, with an entry that is not negative, and takes that row out.
  // Only its entries from j on mean anything.
  const double* eliminate(int64_t j) {
    int64_t best = 0, count = 0, first = j / vector_length * vector_length, last = matrix.stride;
    double largest = 0;
    for (int64_t i = 0; i < n_free_; i++) {
      double size = __builtin_fabs(free_[i][j]);
      best = size > largest ? i : best;
      largest = size > largest ? size : largest;
    }
    double* top = free_[best];
    free_[best] = free_[--n_free_];
    if (largest < __DBL_MIN__) return top;  // as good as zero, and its inverse may overflow
    double inverse = 1 / top[j], square = 1, sign = top[j] > 0 ? 1 : -1;
    for (int64_t i = 0; i < n_free_; i++) {
      double entry = free_[i][j] * inverse;
      touched_[count] = free_[i], direction_[count] = entry;
      square += entry * entry;
      count += entry != 0;
    }
    double length = __builtin_sqrt(square), shrink = 1 / length, share = 1 / (1 + length);
    for (int64_t c = first; c < last; c += vector_length) {
      VecD old = load(top + c), even = old, odd{};
      int64_t i = 0;
      for (; i + 1 < count; i += 2) {
        even += direction_[i] * load(touched_[i] + c);
        odd += direction_[i + 1] * load(touched_[i + 1] + c);
      }
      if (i < count) even += direction_[i] * load(touched_[i] + c);
      VecD projection = (even + odd) * shrink, step = (old + projection) * share;
      store(top + c, sign * projection);
      for (i = 0; i < count; i++)
        store(touched_[i] + c, load(touched_[i] + c) - direction_[i] * step);
    }
    return top;
  }

 private:
  Buffer<double*> free_, touched_;
  Buffer<double> direction_;
  int64_t n_free_ = 0;
};

}  // namespace sigma
