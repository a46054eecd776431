// Moving tiles between arrays of any strides and the interpreter's registers, with reductions.
#pragma once

#include "instructions.h"

namespace sigma {

// A tile's place in an array.
struct Window {
  char* start;
  int64_t row_step, column_step;  // in bytes
  int64_t rows, columns;
};

// In the order of ELEMENTS in fusion/assembler.py.
enum Element : int64_t { float64, float32, int64, int32, int8, uint8 };

template <class From, class T> void gather_from(const Window& w, T* out, int64_t padded) {
  for (int64_t r = 0; r < w.rows; r++, out += padded) {
    const char* from = w.start + r * w.row_step;
    if (!w.column_step) {
      store(out, splat(T(*(const From*)from)));
      continue;
    }
    // Spare lanes hold a number that is cheap for every instruction.
    store(out + padded - lanes<T>, splat(T(1)));
#pragma GCC unroll 4
    for (int64_t i = 0; i < w.columns; i++) out[i] = T(*(const From*)(from + i * w.column_step));
  }
}

// The tile as an operand: in place if its layout allows and its last vector ends before `end`.
template <class T> Operand fetch(Window w, int64_t element, const char* end, T* out) {
  if (!w.row_step) w.rows = 1;
  int64_t padded = w.column_step ? round_up_to_lanes<T>(w.columns) : lanes<T>;
  int64_t row_bytes = padded * sizeof(T);
  if (element == (sizeof(T) == 8 ? float64 : float32) && w.column_step == sizeof(T)) {
    const char* last_row = w.start + (w.row_step > 0 ? (w.rows - 1) * w.row_step : 0);
    if (end - last_row >= row_bytes) return {w.start, w.row_step, SIGMA_VECTOR_BYTES};
    for (int64_t r = 0; r < w.rows; r++) {
      store(out + (r + 1) * padded - lanes<T>, splat(T(1)));
      __builtin_memcpy(out + r * padded, w.start + r * w.row_step, w.columns * sizeof(T));
    }
  } else {
    static constexpr decltype(&gather_from<T, T>) gathers[] = {
        gather_from<double, T>,  gather_from<float, T>,  gather_from<int64_t, T>,
        gather_from<int32_t, T>, gather_from<int8_t, T>, gather_from<uint8_t, T>};
    gathers[element](w, out, padded);
  }
  return {(const char*)out, w.rows > 1 ? row_bytes : 0, w.column_step ? SIGMA_VECTOR_BYTES : 0};
}

// In the order of IDENTITIES in fusion/program.py.
enum Reduction : int64_t { reduce_sum, reduce_logadd, reduce_max, reduce_logsumexp };

// Combines f(x) over n values into one vector; `neutral` stands in the spare lanes.
template <class T, class Map, class Combine>
SIGMA_INLINE Vec<T> fold_row(const char* x, int64_t step, int64_t n, T neutral, Vec<T> even,
                             Map f, Combine combine) {
  Vec<T> odd = even;
  for (; n >= 2 * lanes<T>; n -= 2 * lanes<T>, x += 2 * step) {
    even = combine(f(load((const T*)x)), even);
    odd = combine(f(load((const T*)(x + step))), odd);
  }
  for (; n > 0; n -= lanes<T>, x += step)
    even = combine(f(load_first((const T*)x, n < lanes<T> ? n : lanes<T>, neutral)), even);
  return combine(even, odd);
}

// Combines the tile into `to`, whose step is 0 along each reduced axis. `fresh` says that `to`
// holds nothing yet.
template <class T, class Combine>
void accumulate(Operand x, Window to, bool fresh, T identity, Combine combine) {
  for (int64_t r = 0; r < to.rows; r++, x.start += x.row_step, to.start += to.row_step) {
    const char* from = x.start;
    T* out = (T*)to.start;
    int64_t n = to.columns, step = to.column_step / int64_t(sizeof(T));
    if (step == 0) {
      auto same = [](Vec<T> v) { return v; };
      Vec<T> v = fold_row(from, x.vector_step, n, identity, splat(identity), same, combine);
      *out = combine(splat(fold_lanes(v, combine)), splat(fresh ? identity : *out))[0];
    } else if (step == 1) {
      for (; n >= lanes<T>; n -= lanes<T>, from += x.vector_step, out += lanes<T>)
        store(out, fresh ? load((const T*)from) : combine(load((const T*)from), load(out)));
      if (n) {
        Vec<T> v = load((const T*)from);
        store_first(out, n, fresh ? v : combine(v, load_first(out, n, identity)));
      }
    } else {
      for (int64_t i = 0; i < n; i++, out += step) {
        T value = ((const T*)from)[x.vector_step ? i : i % lanes<T>];
        *out = fresh ? value : combine(splat(value), splat(*out))[0];
      }
    }
    fresh = fresh && to.row_step;
  }
}

template <class T> __attribute__((noinline)) void add_to(Operand x, Window to, bool fresh) {
  accumulate(x, to, fresh, T(0), [](Vec<T> a, Vec<T> b) { return a + b; });
}

// The running logsumexp of one tile of results: peak + log(total).
template <class T> struct LogSumExp {
  typedef Vec<T> V;
  static constexpr int registers = 5;
  static constexpr T depth = 50;  // a tile of terms so far below the peak is lost in its rounding
  T *peak, *total, *row_peak, *row_total, *kept;
  const char* ahead;  // memory to prefetch while the exps keep the core busy

  LogSumExp(T* memory, int64_t size, const char* ahead)
      : peak(memory),
        total(peak + size),
        row_peak(total + size),
        row_total(row_peak + size),
        kept(row_total + size),
        ahead(ahead) {}

  static SIGMA_INLINE void prefetch(const char*& next) {
    __builtin_prefetch(next, 0, 2);
    next += SIGMA_VECTOR_BYTES;
  }

  // One exp, whichever side is the larger.
  SIGMA_INLINE void merge(int64_t i, V new_peak, V new_total, bool fresh) {
    if (!fresh) {
      V old_peak = load(peak + i), old_total = load(total + i);
      V rise = new_peak == old_peak ? V{} : new_peak - old_peak;
      V factor = vexp<true>(-vabs(rise));
      new_total = rise > T(0) ? old_total * factor + new_total : new_total * factor + old_total;
      new_peak = vmax(new_peak, old_peak);
    }
    store(peak + i, new_peak), store(total + i, new_total);
  }

  // If a sample of a long row shows that many of its vectors lie wholly below `floor`, moves the
  // others to `kept`. The last always stays, as it may be partial.
  void skip_below(T floor, const char*& row, int64_t& n) const {
    const T* from = (const T*)row;
    int hits = 0;
    for (int i = 0; i < 8; i++) hits += any_lane(load(from + n / 8 * i) >= floor);
    if (hits > 5) return;
    T* to = kept;
    for (; n > lanes<T>; n -= lanes<T>, from += lanes<T>) {
      V v = load(from);
      store(to, v), to += any_lane(!(v < floor)) * lanes<T>;  // with no branch to mispredict
    }
    store(to, load(from)), n += to - kept, row = (const char*)kept;
  }

  // Along the rows: each row's maximum, and then its sum.
  void add_rows(const Operand& x, const Window& to, bool fresh) {
    const T none = -infinity<T>;
    const char* next = ahead;
    auto same = [](V v) { return v; };
    auto larger = [](V a, V b) { return vmax(a, b); };
    auto plus = [](V a, V b) { return a + b; };
    for (int64_t r = 0; r < to.rows; r++) {
      const char* row = x.start + r * x.row_step;
      V peaks = fold_row(row, x.vector_step, to.columns, none, splat(none), same, larger);
      row_peak[r] = max_lanes(peaks);
    }
    for (int64_t r = 0; r < to.rows; r++) {
      const char* row = x.start + r * x.row_step;
      T top = row_peak[r];
      int64_t n = to.columns;
      if (n >= 64 * lanes<T> && x.vector_step) skip_below(top - depth, row, n);
      auto term = [&](V v) { return prefetch(next), vexp<true>(v - top); };
      auto nan_or_one = [](V v) { return v != v ? v : splat(T(1)); };
      row_total[r] = sum_lanes(
          top - top == 0 ? fold_row(row, x.vector_step, n, none, V{}, term, plus)
                         : fold_row(row, x.vector_step, n, none, V{}, nan_or_one, plus));
    }
    int64_t step = to.row_step ? lanes<T> : 1;
    for (int64_t r = 0; r < to.rows; r += step) {
      int n = to.rows - r < step ? to.rows - r : step;
      merge(to.row_step ? r : 0, load_first(row_peak + r, n, T(0)),
            load_first(row_total + r, n, T(1)), fresh && (to.row_step || r == 0));
    }
  }

  // Across the rows, or from tile to tile: every column is a result of its own.
  void add_columns(const Operand& x, const Window& to, bool fresh) {
    int64_t padded = round_up_to_lanes<T>(to.columns);
    const char* next = ahead;
    for (int64_t r = 0; r < to.rows; r++, fresh = fresh && to.row_step) {
      const char* from = x.start + r * x.row_step;
      int64_t first = to.row_step ? r * padded : 0;
      for (int64_t i = first; i < first + padded; i += lanes<T>, from += x.vector_step)
        prefetch(next), merge(i, load((const T*)from), splat(T(1)), fresh);
    }
  }

  void finish(Window to) {
    if (!to.row_step) to.rows = 1;
    if (!to.column_step) to = {to.start, 0, to.row_step, 1, to.rows};
    int64_t padded = round_up_to_lanes<T>(to.columns);
    for (int64_t i = 0; i < to.rows * padded; i += lanes<T>)
      store(peak + i, load(peak + i) + vlog(load(total + i)));
    add_to<T>({(const char*)peak, padded * int64_t(sizeof(T)), SIGMA_VECTOR_BYTES}, to, true);
  }
};

}  // namespace sigma
