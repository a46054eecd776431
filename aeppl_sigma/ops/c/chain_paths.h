// Filtering, in both semirings, and tracing paths back through what it leaves.
#pragma once

#include "chain_sweep.h"

namespace sigma::chain {

// Each step's normalised log scores, and the log of their total.
struct Scores {
  double *scores, *totals;
  int64_t steps, n;

  void record(int64_t t, const double* logs, double normaliser, double total) const {
    for (int64_t i = 0; i < n; i += L) write(scores + t * n, i, n, load(logs + i) - normaliser);
    totals[t] = total;
  }
  // From step t on, the sequence is impossible or invalid, as `total` says.
  void abandon(int64_t t, double total) const {
    for (int64_t i = t * n; i < steps * n; i++) scores[i] = total;
    for (; t < steps; t++) totals[t] = total;
  }
};

inline void filter_sums(Sweep& sweep, const Scores& out) {
  for (sweep.start_first(); sweep.alive(); sweep.step()) {
    Node& node = *sweep.here;
    double normaliser =
        __builtin_log(sum(out.n, [&](int64_t i) { return load(&node.weighted[i]); }));
    out.record(sweep.t, node.logs(), normaliser, sweep.scale + normaliser);
    if (sweep.t == out.steps - 1) return;
  }
  out.abandon(sweep.t, sweep.scale);
}

inline void filter_maxima(Sweep& sweep, const Scores& out) {
  auto [steps, states, size, tails] = sweep.shape;
  const Sequence& s = sweep.sequence;
  double *best = sweep.here->message.data(), total = 0;
  fill(best, states, [&](int64_t i) { return read(s.initial, i, out.n); });
  for (int64_t t = 0;; t++) {
    fill(best, states, [&](int64_t i) { return load(best + i) + read(s.unary[t], i, out.n); });
    double peak = maximum(best, states);
    if (!is_finite(total += peak)) return out.abandon(t, total);
    out.record(t, best, peak, total);
    if (t == steps - 1) return;
    const double *scores = out.scores + t * states, *table = *s.linked[t] ? s.pair[t] : nullptr;
    for (int64_t m = 0; m < tails; m++)
      for (int64_t b = 0; b < size; b += L) {
        V peaks = splat(-inf);
        for (int64_t i = m; i < states; i += tails)
          peaks = vmax((table ? read(table + i * size, b, size) : V{}) + scores[i], peaks);
        store(best + m * size + b, peaks);
      }
    sweep.spend(states * size + 64);
  }
}

// Traces several paths through one sequence together, so that those which meet share their work.
class Tracer {
 public:
  explicit Tracer(Shape shape)
      : shape_(shape),
        stride_(padded(shape.size)),
        last_(shape.states + L),
        choices_(shape.states * stride_),
        stamps_(shape.states, -1) {}

  // Path p is at paths + order[p] * steps, and its uniforms are likewise; without any, it is the
  // best. Paths hold states. If `ended`, their last ones are already there.
  void trace(const Sequence& s, const double* scores, const int64_t* order, int64_t count,
             const double* uniforms, bool ended, int64_t* paths) {
    auto [steps, states, size, tails] = shape_;
    random_ = uniforms;
    if (!ended) {
      for (int64_t i = 0; i < states; i++) last_[i] = scores[(steps - 1) * states + i];
      prepare(last_.data(), states);
      for (int64_t p = 0, at; p < count; p++) {
        at = order[p] * steps + steps - 1;
        paths[at] = choose(last_.data(), states, uniforms ? uniforms[at] : 0);
      }
    }
    for (int64_t t = steps - 2; t >= 0; t--, clock_++) {
      const double* table = *s.linked[t] ? s.pair[t] : nullptr;
      for (int64_t p = 0; p < count; p++) {
        int64_t at = order[p] * steps + t, later = paths[at + 1];
        int64_t tail = tails == 1 ? 0 : later / size, value = later - tail * size;
        double* row = &choices_[later * stride_];
        if (stamps_[later] != clock_) {
          for (int64_t a = 0, i = tail; a < size; a++, i += tails)
            row[a] = scores[t * states + i] + (table ? table[i * size + value] : 0);
          prepare(row, size);
          stamps_[later] = clock_;
        }
        paths[at] = choose(row, size, uniforms ? uniforms[at] : 0) * tails + tail;
      }
      if (t % 256 == 255) check_interrupt();
    }
  }

 private:
  // Turns logits into cumulative weights, or puts the position of the first maximum in front.
  void prepare(double* row, int64_t n) const {
    if (!random_) {
      int64_t best = 0;
      for (int64_t i = 1; i < n; i++) best = row[i] > row[best] ? i : best;
      row[0] = double(best);
      return;
    }
    exponentiate(row, n, maximum(row, n), row);
    for (int64_t i = 1; i < n; i++) row[i] += row[i - 1];
  }

  int64_t choose(const double* row, int64_t n, double uniform) const {
    if (!random_) return int64_t(row[0]);
    // A threshold in (0, total] selects no state of probability zero.
    double threshold = (1 - uniform) * row[n - 1];
    int64_t low = 0;
    for (; n > 1; n -= n / 2) low += row[low + n / 2 - 1] < threshold ? n / 2 : 0;
    return low;
  }

  Shape shape_;
  int64_t stride_, clock_ = 0;
  Buffer<double> last_, choices_;
  Buffer<int64_t> stamps_;
  bool random_ = false;
};

}  // namespace sigma::chain
