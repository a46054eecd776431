// Exposes the common headers to the tests.
#include "binding.h"
#include "simd.h"

using namespace sigma;

template <class T> PyObject* apply_as(Arguments args) {
  Array x = contiguous<T>(args[1]);
  Array y = empty<T>({x.size()});
  int64_t which = args.integer(0), n = x.size();
  without_gil([&] {
    parallel_for((n + lanes<T> - 1) / lanes<T>, 1e9, [&](int64_t task, int) {
      int64_t i = task * lanes<T>;
      int count = n - i < lanes<T> ? int(n - i) : lanes<T>;
      Vec<T> v = load_first(x.data<T>() + i, count, T(0));
      store_first(y.data<T>() + i, count, which == 0 ? vexp(v) : which == 1 ? vlog(v) : vlog1p(v));
    });
  });
  return y.release();
}

static PyObject* apply(Arguments args) {
  return is_float32(args[1]) ? apply_as<float>(args) : apply_as<double>(args);
}

static PyObject* spin(Arguments) {
  without_gil([] {
    parallel_for(4, 1e9, [](int64_t, int) {
      for (;;) check_interrupt();
    });
  });
  Py_RETURN_NONE;
}

static PyObject* exhaust(Arguments) {
  without_gil([] {
    parallel_for(4, 1e9, [](int64_t, int) { Buffer<double>(int64_t(1) << 60); });
  });
  Py_RETURN_NONE;
}

static PyObject* workers(Arguments) { return PyLong_FromLong(max_workers()); }

SIGMA_MODULE(SIGMA_FUNCTION(apply), SIGMA_FUNCTION(spin), SIGMA_FUNCTION(exhaust),
             SIGMA_FUNCTION(workers))
