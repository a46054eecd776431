// Loops that do one kind of work and nothing else, on every thread.
#include "binding.h"
#include "simd.h"

using namespace sigma;

constexpr int64_t tasks = 64;

template <class Step> double repeat(const double* values, int64_t n, Step step) {
  VecD sums[8] = {};
  for (int64_t i = 0; i < n; i += 8 * lanes<double>)
#pragma GCC unroll 8
    for (int k = 0; k < 8; k++) sums[k] = step(sums[k], load(values + i + k * lanes<double>));
  for (int k = 1; k < 8; k++) sums[0] += sums[k];
  return sum_lanes(sums[0]);
}

// sweep(kind, values, passes) takes the exp, the log or a multiply-add of each value, each pass.
// The number of values is a multiple of 4096.
static PyObject* sweep(Arguments args) {
  int64_t kind = args.integer(0), passes = args.integer(2);
  Array values = contiguous<double>(args[1]), totals = zeros<double>({tasks});
  int64_t n = values.size() / tasks;
  without_gil([&] {
    parallel_for(tasks, 1e9, [&](int64_t task, int) {
      const double* mine = values.data<double>() + task * n;
      double total = 0;
      for (int64_t pass = 0; pass < passes; pass++) {
        __asm__ volatile("" ::: "memory");  // or the passes would be merged into one
        total += kind == 0   ? repeat(mine, n, [](VecD s, VecD x) { return s + vexp<true>(-x); })
                 : kind == 1 ? repeat(mine, n, [](VecD s, VecD x) { return s + vlog(x); })
                             : repeat(mine, n, [](VecD s, VecD x) { return s + x * x; });
      }
      totals.data<double>()[task] = total;
    });
  });
  return totals.release();
}

SIGMA_MODULE(SIGMA_FUNCTION(sweep))
