// Sums of the entries that share a segment.
#pragma once

#include "binding.h"
#include "simd.h"

namespace sigma {

template <class T> SIGMA_INLINE VecD load_as_doubles(const T* values) {
  typedef T Values __attribute__((vector_size(lanes<double> * sizeof(T))));
  Values v;
  __builtin_memcpy(&v, values, sizeof v);
  return __builtin_convertvector(v, VecD);
}

// Adds `rows` rows of n entries at once, so that additions to one sum need not wait in line.
template <int rows, class T>
void add_entries(const T* x, const int64_t* segment, int64_t n, double* sums, int64_t count) {
  for (int64_t i = 0; i < n; i++) {
    double* to = sums + (segment[i] < 0 ? segment[i] + count : segment[i]);
#pragma GCC unroll 4
    for (int row = 0; row < rows; row++) to[row * count] += x[row * n + i];
  }
}

// x is (outer, entries, inner) and the result (outer, count, inner). Entries are added in order,
// so the result is in doubles: a long sum of floats would stop growing.
template <class T> PyObject* segment_sum_as(Arguments args) {
  Array x = contiguous<T>(args[0]), segments = contiguous<int64_t>(args[1]);
  require(x.ndim() == 3 && (x.shape(1) == segments.size() || x.shape(1) == 1),
          "segment_sum needs one segment for each entry");
  int64_t outer = x.shape(0), n = segments.size(), inner = x.shape(2), count = args.integer(2);
  const int64_t* segment = segments.data<int64_t>();
  for (int64_t i = 0; i < n; i++) {
    if (segment[i] >= -count && segment[i] < count) continue;
    PyErr_SetString(PyExc_IndexError, "a segment is out of range");
    throw PythonError{};
  }
  Array total = zeros<double>({outer, count, inner});
  int64_t step = x.stride(1), tasks = outer < 256 ? (outer + 3) / 4 : 64;
  if (inner > 1) tasks = outer < 64 ? outer : 64;
  auto add = [&](int64_t task, int) {
    for (int64_t o = outer * task / tasks, end = outer * (task + 1) / tasks; o < end; o++) {
      const T* from = x.data<T>() + o * x.shape(1) * inner;
      double* sums = total.data<double>() + o * count * inner;
      if (inner == 1 && step) {
        if (o + 4 > end) add_entries<1>(from, segment, n, sums, count);
        else add_entries<4>(from, segment, n, sums, count), o += 3;
        continue;
      }
      for (int64_t i = 0; i < n; i++, from += step) {
        double* to = sums + (segment[i] < 0 ? segment[i] + count : segment[i]) * inner;
        int64_t k = 0;
        for (; k + lanes<double> <= inner; k += lanes<double>)
          store(to + k, load(to + k) + load_as_doubles(from + k));
        for (; k < inner; k++) to[k] += from[k];
      }
    }
  };
  without_gil([&] { parallel_for(tasks, outer * n * (1 + 0.3 * inner), add); });
  return total.release();
}

}  // namespace sigma
