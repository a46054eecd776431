// Replays the steps that tape.py recorded. They hold the addresses of their arrays.
#pragma once

#include "binding.h"
#include "interpreter.h"

namespace sigma {

struct Step {
  int64_t function;  // its position in `step_functions`
  const void* words;
  int64_t ns;
};

struct Stages {
  const Stage* first;
  int64_t count;
  char* arrays[1];  // and more
};

template <class T> void run_step(const void* words) {
  const Stages* own = (const Stages*)words;
  run_stages<T>(own->first, own->count, own->arrays);
}

// Copies or adds runs of adjacent values.
template <class From, class To, bool adds> void move_runs(const void* words) {
  typedef From Source __attribute__((vector_size(8 * sizeof(From)), aligned(1)));
  typedef To Target __attribute__((vector_size(8 * sizeof(To)), aligned(1)));
  struct Run {
    const From* from;
    To* to;
    int64_t n;
  };
  for (const Run* run = (const Run*)words; run->n; run++) {
    auto [from, to, n] = *run;
    for (; n >= 8; n -= 8, from += 8, to += 8) {
      Target values = __builtin_convertvector(*(const Source*)from, Target);
      *(Target*)to = adds ? *(Target*)to + values : values;
    }
    for (; n; n--, from++, to++) *to = adds ? *to + To(*from) : To(*from);
  }
}

// A product of matrices in C order, eight rows at a time. BLAS would start threads of its own.
template <class T> void multiply(const void* words) {
  struct Product {
    const T *left, *right;
    T* out;
    int64_t rows, inner, columns;
  };
  auto [left, right, out, rows, inner, columns] = *(const Product*)words;
  for (int64_t i = 0; i < rows; i += 8)
    for (int64_t j = 0; j < columns; j += lanes<T>) {
      int n = columns - j < lanes<T> ? columns - j : lanes<T>;
      Vec<T> sums[8] = {};
      for (int64_t k = 0; k < inner; k++) {
        const T* from = right + k * columns + j;
        Vec<T> v = n == lanes<T> ? load(from) : load_first(from, n, T(0));
#pragma GCC unroll 8
        for (int r = 0; r < 8; r++) sums[r] += left[(i + r < rows ? i + r : i) * inner + k] * v;
      }
#pragma GCC unroll 8
      for (int r = 0; r < 8; r++)
        if (i + r < rows) store_first(out + (i + r) * columns + j, n, sums[r]);
    }
}

static void (*const step_functions[])(const void*) = {
    run_step<double>, run_step<float>, multiply<double>, multiply<float>,
    move_runs<double, double, false>, move_runs<double, float, false>,
    move_runs<float, double, false>, move_runs<float, float, false>,
    move_runs<double, double, true>, move_runs<double, float, true>,
    move_runs<float, double, true>, move_runs<float, float, true>};

// replay(steps, ns, count) runs each row of `steps` so many times, as a task of its own.
static PyObject* replay(Arguments args) {
  Array steps = contiguous<int64_t>(args[0]);
  int64_t count = args.integer(2), length = steps.shape(1);
  double total_ns = count * args.real(1);
  auto task = [&](int64_t tape, int) {
    const Step* first = steps.data<Step>() + tape * length;
    for (int64_t i = 0; i < count; i++, check_interrupt())
      for (const Step* step = first; step < first + length; step++)
        step_functions[step->function](step->words);
  };
  without_gil([&] { parallel_for(steps.shape(0), total_ns, task); });
  Py_RETURN_NONE;
}

}  // namespace sigma
