// Passing a message along one chain, in either direction.
//
// A message is a row of scaled probabilities while all of them lie in [linear_floor,
// linear_ceiling], and a row of logs that are at most 0 otherwise, so its first value tells which.
// A step multiplies in linear space, where terms below 1e-280 may be lost. That is harmless to
// each sum that comes out above `trusted`; the other sums are redone in log space.
#pragma once

#include "chain_rows.h"

namespace sigma::chain {

constexpr double linear_floor = 1e-100, linear_ceiling = 1e20, trusted = 1e-250;

// State i and the next value b lead to state (i % tails) * size + b.
struct Shape {
  int64_t steps, states, size, tails;
};

// Something with an item for each step, or one for all.
template <class T> struct Series {
  T* data = nullptr;
  int64_t stride = 0;
  T* operator[](int64_t t) const { return data + t * stride; }
};

struct Sequence {
  const double* initial;
  Series<const double> unary, pair;
  Series<const bool> linked;
};

// A table of log values, and the same as probabilities over exp(shift), in padded rows.
class Transition {
 public:
  const double* logs = nullptr;
  double shift = 0;

  explicit Transition(Shape shape)
      : shape_(shape),
        stride_(padded(shape.size)),
        probabilities_(shape.states * stride_),
        transposed_(shape.tails == 1 ? shape.states * stride_ : 0) {}

  // A table that will be `reused` is worth transposing.
  void set(const double* table, bool reused) {
    if (table == logs) return;
    logs = table;
    shift = maximum(table, shape_.states * shape_.size);
    for (int64_t i = 0; i < shape_.states; i++)
      exponentiate(table + i * shape_.size, shape_.size, shift, &probabilities_[i * stride_]);
    transposable_ = reused && shape_.tails == 1;
    has_transpose_ = false;
  }

  const double* row(int64_t i) const { return &probabilities_[i * stride_]; }

  // The rows to weight by a message that goes this way. Backwards, for reused tables of order 1.
  const double* rows(bool forward) {
    if (forward) return row(0);
    for (int64_t j = 0; j < shape_.size && !has_transpose_; j++)
      for (int64_t i = 0; i < stride_; i++)
        transposed_[j * stride_ + i] = i < shape_.size ? row(i)[j] : 0;
    has_transpose_ = true;
    return transposed_.data();
  }

  void multiply(bool forward, const double* x, double* out) {
    const int64_t states = shape_.states, size = shape_.size, tails = shape_.tails;
    if (forward || transposable_) {
      const double* matrix = rows(forward);
      for (int64_t m = 0; m < tails; m++)
        combine({matrix + m * stride_, tails * stride_, size, x + m, tails}, size, out + m * size);
      return;
    }
    for (int64_t i = 0, m = 0; i < states; i++, m = m + 1 == tails ? 0 : m + 1)
      out[i] = sum(size, [&](int64_t b) { return load(row(i) + b) * load(x + m * size + b); });
  }

  // Replaces the results of `multiply` by their logs, redoing those that cannot be trusted.
  void mend(bool forward, const double* log_x, double* out) const {
    auto [steps, states, size, tails] = shape_;
    if (!forward) {
      for (int64_t i = 0; i < states; i++)
        out[i] = out[i] >= trusted
                     ? __builtin_log(out[i])
                     : log_dot(logs + i * size, log_x + i % tails * size, size) - shift;
      return;
    }
    for (int64_t m = 0; m < tails; m++)
      for (int64_t b = 0; b < size; b += L) {
        V sums = read(out + m * size, b, size, 1);
        write(out + m * size, b, size,
              any_lane(sums < trusted) ? log_sums(log_x, m, b) : vlog(sums));
      }
  }

  // The log terms that go from the state (a, m) to the states (m, b...).
  V terms(const double* log_x, int64_t a, int64_t m, int64_t b) const {
    int64_t i = a * shape_.tails + m;
    return read(logs + i * shape_.size, b, shape_.size, -inf) + log_x[i];
  }

 private:
  V log_sums(const double* log_x, int64_t m, int64_t b) const {
    V peak = splat(-__DBL_MAX__), total = {};
    for (int64_t a = 0; a < shape_.size; a++) peak = vmax(terms(log_x, a, m, b), peak);
    for (int64_t a = 0; a < shape_.size; a++) {
      V x = terms(log_x, a, m, b) - peak;
      if (any_lane(x > -50.0)) total += flushed_exp(x);
    }
    return vlog(total) + (peak - shift);
  }

  Shape shape_;
  int64_t stride_;
  Buffer<double> probabilities_, transposed_;
  bool transposable_ = false, has_transpose_ = false;
};

// One step: the message that reaches it, and that times exp(unary - peak).
class Node {
 public:
  Buffer<double> message, weighted;
  const double* unary = nullptr;
  double peak = 0;

  explicit Node(int64_t n) : message(n + L), weighted(n + L, 0), n_(n), logs_(n + L, 0) {}

  bool linear() const { return message[0] > 0; }

  void weigh(const double* row) {
    unary = row;
    has_logs_ = !linear();
    if (has_logs_) {
      auto term = [&](int64_t i) { return load(&message[i]) + read(row, i, n_); };
      peak = maximum(n_, term);
      fill(logs_.data(), n_, [&](int64_t i) { return term(i) - peak; });
      exponentiate(logs_.data(), n_, 0, weighted.data());
    } else {
      peak = maximum(row, n_);
      fill(weighted.data(), n_,
           [&](int64_t i) { return load(&message[i]) * flushed_exp(read(row, i, n_) - peak); });
    }
  }

  // The logs of `weighted`, which have lost nothing to underflow.
  const double* logs() {
    if (!has_logs_) {
      take_logs(message.data(), n_, logs_.data());
      fill(logs_.data(), n_,
           [&](int64_t i) { return load(&logs_[i]) + (read(unary, i, n_) - peak); });
    }
    has_logs_ = true;
    return logs_.data();
  }

  // For the loop that keeps a message in a register.
  void assign(V arrived, const double* row, double row_peak, V product) {
    store(message.data(), arrived), store(weighted.data(), product);
    unary = row, peak = row_peak, has_logs_ = false;
  }

 private:
  int64_t n_;
  Buffer<double> logs_;
  bool has_logs_ = false;
};

// The logs of a message in either form.
inline const double* logs_of(const double* message, int64_t n, double* scratch) {
  if (!(message[0] > 0)) return message;
  take_logs(message, n, scratch);
  return scratch;
}

class Sweep {
 public:
  const Shape shape;
  Sequence sequence;
  bool forward = true;
  int64_t t = 0;
  double scale = 0;       // the log of what has been divided out of here->weighted
  double log_shrink = 0;  // the log of what the last step divided its product by
  Node *here, *before;
  Transition* transition;  // that of the last step

  explicit Sweep(Shape shape)
      : shape(shape),
        here(&first_),
        before(&second_),
        transition(&table_),
        first_(shape.states),
        second_(shape.states),
        table_(shape),
        unlinked_(shape),
        zeros_(shape.states * shape.size) {}

  // False once the sequence has proved impossible or invalid. Then `scale` is its log Z.
  bool alive() const { return is_finite(scale); }
  int64_t direction() const { return forward ? 1 : -1; }
  // The edge that the next step crosses.
  int64_t edge() const { return forward ? t : t - 1; }

  void start_first() {
    forward = true, t = 0;
    for (int64_t i = 0; i < shape.states; i++) here->message[i] = sequence.initial[i];
    scale = settle_logs(here->message.data());
    weigh();
  }

  // Starts at step `from`, with a stored message or else with none.
  void start(bool forwards, int64_t from, const double* message) {
    forward = forwards, t = from, scale = 0;
    for (int64_t i = 0; i < shape.states; i++) here->message[i] = message ? message[i] : 1;
    weigh();
  }

  Transition* next_transition() {
    if (*sequence.linked[edge()]) {
      table_.set(sequence.pair[edge()], sequence.pair.stride == 0);
      return &table_;
    }
    for (int64_t i = 0; i < shape.states * shape.size && !unlinked_.logs; i++) zeros_[i] = 0;
    unlinked_.set(zeros_.data(), true);
    return &unlinked_;
  }

  bool crossed_link() const { return transition == &table_; }

  void step() {
    transition = next_transition();
    Node* left = here;
    here = before, before = left;
    t += direction();
    scale += transition->shift;
    if (!alive()) return;
    double* out = here->message.data();
    transition->multiply(forward, before->weighted.data(), out);
    double high = maximum(shape.states, [&](int64_t i) { return load(out + i); });
    double low = -maximum(shape.states, [&](int64_t i) { return -load(out + i); });
    log_shrink = 0;
    if (low < trusted || low < high * linear_floor) {
      transition->mend(forward, before->logs(), out);
      log_shrink = settle_logs(out);
    } else if (low < linear_floor || high > linear_ceiling) {
      fill(out, shape.states, [&](int64_t i) { return load(out + i) / high; });
      log_shrink = __builtin_log(high);
    }
    scale += log_shrink;
    weigh();
    spend(shape.states * shape.size + 64);
  }

  // Whether `run_in_registers` can take the next step.
  bool fits_in_registers() const {
    return shape.states <= L && shape.tails == 1 && sequence.pair.stride == 0 && here->linear() &&
           *sequence.linked[edge()];
  }

  // Steps towards `end` for as long as no step needs care; returns how many it took. At each,
  // visitor.accepts(t) may stop it, and then visitor.visit(...) sees the step.
  template <int rows, class Visitor> int64_t run_in_registers(int64_t end, Visitor& visitor) {
    transition = next_transition();
    const int n = int(shape.states);
    const double* matrix = transition->rows(forward);
    V table[rows];
#pragma GCC unroll 8
    for (int i = 0; i < rows; i++) table[i] = i < n ? load(matrix + i * L) : V{};
    const V padding = first_lanes(V{}, n, 1);
    const Series<const bool> linked = sequence.linked;
    const int64_t way = direction(), limit = least((end - t) * way, 1 << 14), lag = forward;
    V weighted = load(here->weighted.data()), message = {};
    double total = 0, last_peak = 0, peaks[stretch], locals[(stretch + 2) * L];
    int64_t taken = 0, next = t + way;
    // Stretches start short, because what follows a step that needs care is wasted.
    for (int64_t count = 0, k = 0; k == count && taken < limit; taken += k) {
      count = least(least(8 + taken, stretch), limit - taken);
      exponentiate_unaries<rows>(next, count, peaks, locals);
      for (k = 0; k < count; k++, next += way) {
        V sums[2];
#pragma GCC unroll 8
        for (int i = 0; i < rows; i++) {
          V term = table[i] * spread_lane(weighted, i);
          sums[i % 2] = i < 2 ? term : sums[i % 2] + term;
        }
        V product = sums[0] + sums[1], local = load(locals + k * n), test = product + padding;
        bool fine = !any_lane(vmin(vmax(test, splat(linear_floor)), splat(linear_ceiling)) != test);
        if (!fine || !*linked[next - lag] || !visitor.accepts(next)) break;
        visitor.visit(next, weighted, product, local, peaks[k]);
        message = product, weighted = product * local;
        total += last_peak = peaks[k];
      }
    }
    if (!taken) return 0;
    t += taken * way;
    scale += total + double(taken) * transition->shift;
    here->assign(message, sequence.unary[t], last_peak, weighted);
    spend(taken * 16);
    return taken;
  }

  void spend(int64_t work) {
    if ((spent_ += work) < 1 << 20) return;
    spent_ = 0;
    check_interrupt();
  }

 private:
  static constexpr int64_t stretch = 64;

  // For `count` steps: the peak of each unary row, and exp(row - peak). The rows are packed, so
  // that one exp serves several. A row without a finite peak gives zeros, and leaves no path.
  template <int rows>
  void exponentiate_unaries(int64_t first, int64_t count, double* peaks, double* out) const {
    const int n = int(shape.states);
    const double* row = sequence.unary[first];
    for (int64_t k = 0, stride = sequence.unary.stride * direction(); k < count;
         k++, row += stride) {
      V unary = load_first(row, n, -inf), peak = vmax(swap_lanes<1>(unary), unary);
      if constexpr (rows > 2) peak = vmax(swap_lanes<2>(peak), peak);
      if constexpr (rows > 4) peak = vmax(swap_lanes<4>(peak), peak);
      peaks[k] = peak[0] + (any_lane(unary != unary) ? not_a_number<double> : 0);
      store(out + k * n, unary - peak);
    }
    store(out + count * n, V{});
    for (int64_t i = 0; i < count * n; i += L) {
      V x = load(out + i);
      store(out + i, x > -700.0 ? vexp(vmax(x, splat(-700.0))) : V{});
    }
  }

  void weigh() {
    if (!alive()) return;
    here->weigh(sequence.unary[t]);
    scale += here->peak;
  }

  // Makes a message of a row of logs, and returns what it subtracted.
  double settle_logs(double* row) const {
    int64_t n = shape.states;
    double high = maximum(row, n), low = -maximum(n, [&](int64_t i) { return -load(row + i); });
    if (low - high > -200) exponentiate(row, n, high, row);
    else fill(row, n, [&](int64_t i) { return load(row + i) - high; });
    return high;
  }

  Node first_, second_;
  Transition table_, unlinked_;
  Buffer<double> zeros_;
  int64_t spent_ = 0;
};

// Calls run(rows), with the number of rows that `run_in_registers` needs as a compile-time
// constant.
template <int n> struct Rows {
  static constexpr int value = n < L ? n : L;
};
template <class Run> int64_t with_rows(int64_t states, const Run& run) {
  return states <= 2 ? run(Rows<2>{}) : states <= 4 ? run(Rows<4>{}) : run(Rows<8>{});
}

// Sweeps to step `end`, storing each message on the way, those at both ends included.
inline void store_messages(Sweep& sweep, int64_t end, double* messages) {
  struct {
    double* messages;
    int64_t n;
    bool accepts(int64_t) const { return true; }
    void visit(int64_t t, V, V message, V, double) {
      store_first(messages + t * n, int(n), message);
    }
  } storing{messages, sweep.shape.states};
  const int64_t n = storing.n;
  while (sweep.alive()) {
    for (int64_t i = 0; i < n; i += L)
      write(messages + sweep.t * n, i, n, load(&sweep.here->message[i]));
    if (sweep.t != end && sweep.fits_in_registers())
      with_rows(n, [&](auto rows) { return sweep.run_in_registers<rows.value>(end, storing); });
    if (sweep.t == end || !sweep.alive()) return;
    sweep.step();
  }
}

}  // namespace sigma::chain
