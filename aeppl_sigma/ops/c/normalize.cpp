// Normalises each row of log weights, into weights or their logs.
#include "binding.h"
#include "simd.h"

using namespace sigma;

constexpr int64_t cells_per_task = 1 << 13;

// Calls visit(start, count, vector) along a row, whose last vector is padded with -inf.
template <class T, class Visit> inline void each_vector(const T* x, int64_t n, const Visit& visit) {
  int64_t i = 0;
  for (; i + lanes<T> <= n; i += lanes<T>) visit(i, lanes<T>, load(x + i));
  if (i < n) visit(i, int(n - i), load_first(x + i, int(n - i), -infinity<T>));
}

// False if the row has a NaN or +inf, or only -inf: each of them makes the sum NaN.
template <class T> bool normalize_row(const T* x, T* y, int64_t n, bool log) {
  Vec<T> peaks = splat(-infinity<T>), partial = splat(T(0));
  each_vector(x, n, [&](int64_t, int, Vec<T> v) { peaks = vmax(v, peaks); });
  Vec<T> peak = splat(max_lanes(peaks));
  double sum = 0;
  each_vector(x, n, [&](int64_t i, int count, Vec<T> v) {
    Vec<T> weight = vexp(v - peak);
    if (!log) count == lanes<T> ? store(y + i, weight) : store_first(y + i, count, weight);
    partial += weight;
    // Short runs keep a float32 sum accurate.
    if (i % 1024 == 1024 - lanes<T>) sum += sum_lanes(partial), partial = splat(T(0));
  });
  sum += sum_lanes(partial);
  Vec<T> scale = log ? vlog(splat(T(sum))) : splat(T(1 / sum));
  each_vector(log ? x : y, n, [&](int64_t i, int count, Vec<T> v) {
    Vec<T> result = log ? (v - peak) - scale : v * scale;
    count == lanes<T> ? store(y + i, result) : store_first(y + i, count, result);
  });
  return sum > 0;
}

template <class T> PyObject* normalize_as(Arguments args) {
  Array x = contiguous<T>(args[2]);
  int64_t n_batch = args.integer(0), shape[NPY_MAXDIMS], rows = 1, n = 1;
  bool log = args.flag(1), valid = true;
  for (int axis = 0; axis < x.ndim(); axis++) {
    shape[axis] = x.shape(axis);
    (axis < n_batch ? rows : n) *= shape[axis];
  }
  Array y = empty<T>(x.ndim(), shape);
  int64_t step = cells_per_task / (n + 1) + 1;
  without_gil([&] {
    parallel_for((rows + step - 1) / step, rows * (n + 15.0), [&](int64_t task, int) {
      for (int64_t row = task * step; row < rows && row < (task + 1) * step; row++)
        if (!normalize_row(x.data<T>() + row * n, y.data<T>() + row * n, n, log))
          __atomic_store_n(&valid, false, __ATOMIC_RELAXED);
    });
  });
  return valid ? y.release() : Py_NewRef(Py_None);
}

// normalize(n_batch, log, x) -> an array like x, or None if a row cannot be normalised.
static PyObject* normalize(Arguments args) {
  return is_float32(args[2]) ? normalize_as<float>(args) : normalize_as<double>(args);
}

SIGMA_MODULE(SIGMA_FUNCTION(normalize))
