// The messages that a tile of like factors sends, with one factor in each vector lane.
#pragma once

#include "simd.h"

namespace sigma {
namespace loopy {

constexpr int max_arity = 32;

// Like factors, and where their data lie.
struct Group {
  int arity, sizes[max_arity];
  int64_t count, cells, width;  // width: the states of all slots together
  bool shared;                  // one table for all
  const int32_t* variables;     // (count, arity)
  int64_t table, memory;        // offsets in the caller's arrays
  int64_t tiled_table, tiled_memory, tiled_slots;
};

// A linear-space sum above `floor` lost nothing that matters to underflow, and no term underflows
// if the logs of its parts add up to more than `log_floor`.
template <class T> struct Limits;
template <> struct Limits<double> {
  static constexpr double floor = 1e-280, log_floor = -640, epsilon = __DBL_EPSILON__;
};
template <> struct Limits<float> {
  static constexpr float floor = 1e-26f, log_floor = -59, epsilon = __FLT_EPSILON__;
};

// ---- Tables. A prepared one is followed by its largest log value and its smallest finite one,
// relative to the largest.

template <class T> struct SharedTable {
  const T* values;
  SIGMA_INLINE Vec<T> operator[](int64_t cell) const { return splat(values[cell]); }
};

template <class T> struct TiledTable {
  const T* values;
  SIGMA_INLINE Vec<T> operator[](int64_t cell) const { return load(values + cell * lanes<T>); }
};

template <class T, class Index> SIGMA_INLINE Vec<T> gather(const T* values, const Index* index) {
  Vec<T> v = {};
#pragma GCC unroll 16
  for (int i = 0; i < lanes<T>; i++) v[i] = values[index[i]];
  return v;
}

// The caller's own log values, less `top`.
template <class T> struct PlainTable {
  const T* values;
  int64_t starts[lanes<T>];
  bool shared;
  Vec<T> top;
  SIGMA_INLINE Vec<T> operator[](int64_t cell) const {
    return (shared ? splat(values[cell]) : gather(values + cell, starts)) - top;
  }
};

// ---- Semirings.

template <class T> struct Linear {
  typedef Vec<T> Value;
  static SIGMA_INLINE Value of(Vec<T> x) { return x; }
  static SIGMA_INLINE Value zero() { return Value{}; }
  static SIGMA_INLINE Value one() { return splat(T(1)); }
  static SIGMA_INLINE Value times(Value a, Value b) { return a * b; }
  static SIGMA_INLINE Value plus(Value a, Value b) { return a + b; }
};

template <class T> struct MaxPlus {
  typedef Vec<T> Value;
  static SIGMA_INLINE Value of(Vec<T> x) { return x; }
  static SIGMA_INLINE Value zero() { return splat(-infinity<T>); }
  static SIGMA_INLINE Value one() { return Value{}; }
  static SIGMA_INLINE Value times(Value a, Value b) { return a + b; }
  static SIGMA_INLINE Value plus(Value a, Value b) { return vmax(a, b); }
};

// factor * exp(log): sums of any range, for one exp each.
template <class T> struct Scaled {
  struct Value {
    Vec<T> log, factor;
  };
  static SIGMA_INLINE Value of(Vec<T> x) { return {x, splat(T(1))}; }
  static SIGMA_INLINE Value zero() { return of(splat(-infinity<T>)); }
  static SIGMA_INLINE Value one() { return of(Vec<T>{}); }
  static SIGMA_INLINE Value times(Value a, Value b) { return {a.log + b.log, a.factor * b.factor}; }
  static SIGMA_INLINE Value plus(Value a, Value b) {
    // The gap is NaN between two zeros. A term this far down changes no bit of the sum.
    Vec<T> ratio = vexp(vmax(-vabs(a.log - b.log), splat(Limits<T>::log_floor)));
    return {vmax(a.log, b.log),
            a.log > b.log ? a.factor + b.factor * ratio : a.factor * ratio + b.factor};
  }
  static SIGMA_INLINE Vec<T> log_of(Value a) { return a.log + vlog(a.factor); }
};

// Adds to `out` the messages to all slots from `size` on, in one walk over the table: `before` is
// the product of what came in on the earlier slots, and the result is the sum over the later ones.
template <class Ring, class Table, class V, class Value = typename Ring::Value>
Value walk(const Table& table, int64_t row, const int* size, int later, const V* in, Value* out,
           Value before) {
  const int n = *size;
  Value sum = Ring::zero();
  if (later > 1) {
    for (int s = 0; s < n; s++) {
      Value through = Ring::times(before, Ring::of(in[s]));
      Value after = walk<Ring>(table, row * n + s, size + 1, later - 1, in + n, out + n, through);
      out[s] = Ring::plus(out[s], Ring::times(before, after));
      sum = Ring::plus(sum, Ring::times(after, Ring::of(in[s])));
    }
    return sum;
  }
  const int m = size[1];
  for (int s = 0; s < n; s++) {
    Value through = Ring::times(before, Ring::of(in[s])), after = Ring::zero();
    const int64_t first = (row * n + s) * m;
    for (int t = 0; t < m; t++) {
      Value cell = Ring::of(table[first + t]);
      out[n + t] = Ring::plus(out[n + t], Ring::times(through, cell));
      after = Ring::plus(after, Ring::times(cell, Ring::of(in[n + t])));
    }
    out[s] = Ring::plus(out[s], Ring::times(before, after));
    sum = Ring::plus(sum, Ring::times(after, Ring::of(in[s])));
  }
  return sum;
}

template <class Ring, class Table, class V, class Value = typename Ring::Value>
SIGMA_INLINE Value contract(const Group& group, const Table& table, const V* in, Value* out) {
  for (int64_t k = 0; k < group.width; k++) out[k] = Ring::zero();
  return walk<Ring>(table, 0, group.sizes, group.arity - 1, in, out, Ring::one());
}

// ---- Log messages.

template <class V, class T = Scalar<V>> SIGMA_INLINE V finite_or_zero(V x) {
  return x > -infinity<T> ? x : V{};
}

// Shifts `logs` so that the largest is 0, and returns the shift.
template <class V, class T = Scalar<V>> SIGMA_INLINE V shift_to_top(V* logs, int n) {
  V top = logs[0];
  for (int s = 1; s < n; s++) top = vmax(logs[s], top);
  top = finite_or_zero(top);
  for (int s = 0; s < n; s++) logs[s] -= top;
  return top;
}

// The log of the smallest product of nonzero incoming weights.
template <class V> inline V smallest_product(const Group& group, const V* logs) {
  V sum = {};
  for (int j = 0; j < group.arity; logs += group.sizes[j++]) {
    V least = {};
    for (int s = 0; s < group.sizes[j]; s++) least = vmin(finite_or_zero(logs[s]), least);
    sum += least;
  }
  return sum;
}

// Damps `fresh` into `memory`, and returns the spread of the undamped change, which bounds the
// change of every normalised log weight. What is only rounding does not count.
template <class V, class T = Scalar<V>>
SIGMA_INLINE V write_link(V* memory, const V* fresh, int n, T damping) {
  V low = {}, high = {};
#pragma GCC unroll 2
  for (int s = 0; s < n; s++) {
    V old = memory[s], change = fresh[s] - old;
    change = vabs(change) > old * (-16 * Limits<T>::epsilon) ? change : V{};
    low = vmin(change, low), high = vmax(change, high);
    memory[s] = old > -infinity<T> ? old * damping + fresh[s] * (1 - damping) : old;
  }
  return high - low;
}

// Loops can drive a log weight down without end. It must not overflow into a hard zero.
template <class V, class T = Scalar<V>> SIGMA_INLINE V saturate(V x) {
  return x > -infinity<T> ? vmax(x, splat(-Simd<T>::huge / T(0x1p24))) : x;
}

// ---- Factors over two binary variables. Their messages are log odds, for half the exps and logs.

template <class V, class T = Scalar<V>>
SIGMA_INLINE V incoming_odds(const T* totals, const int32_t* index, const V* memory) {
  return gather(totals + 1, index) - gather(totals, index) - (memory[1] - memory[0]);
}

// Replaces the two incoming log odds by the outgoing odds, given `lesser` = exp(-|log odds|).
// False where there are zeros or extremes, which need the general path.
template <class Table, class V, class T = Scalar<V>>
SIGMA_INLINE bool outgoing_odds(const Table& table, V* odds, const V* lesser) {
  const V one = splat(T(1));
  V a0 = odds[0] > 0 ? lesser[0] : one, a1 = odds[0] > 0 ? one : lesser[0];
  V b0 = odds[1] > 0 ? lesser[1] : one, b1 = odds[1] > 0 ? one : lesser[1];
  V to_a0 = table[0] * b0 + table[1] * b1, to_a1 = table[2] * b0 + table[3] * b1;
  V to_b0 = table[0] * a0 + table[2] * a1, to_b1 = table[1] * a0 + table[3] * a1;
  odds[0] = to_a1 / to_a0, odds[1] = to_b1 / to_b0;
  return !any_lane(~(vmin(to_a0, to_a1) * vmin(to_b0, to_b1) > Limits<T>::floor));
}

template <class V, class T = Scalar<V>> SIGMA_INLINE V write_odds(V* memory, V odds, T damping) {
  const V fresh[2] = {vmin(-odds, V{}), vmin(odds, V{})};
  return write_link(memory, fresh, 2, damping);
}

}  // namespace loopy
}  // namespace sigma
