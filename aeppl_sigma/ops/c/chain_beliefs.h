// Beliefs and derivatives, from a sweep that meets the stored messages of the opposite direction.
#pragma once

#include "chain_sweep.h"

namespace sigma::chain {

// Where one table's results are added, if anywhere. They are derivatives in its log values, which
// are beliefs; or, if `linear`, in its probabilities.
struct Target : Series<double> {
  bool linear = false;
  bool exclusive = false;  // each item gets one result, which may be stored and not added
};

struct Targets {
  Target initial, unary, pair;
};

class Smoother {
 public:
  // No derivative exceeds `cap`.
  Smoother(Shape shape, double cap)
      : sweep(shape),
        n_(shape.states),
        stride_(padded(n_) + L),
        cap_(cap),
        log_cap_(__builtin_log(cap)),
        scratch_(stride_),
        ahead_(stride_, 0),
        sources_(batch * stride_),
        ends_(batch * stride_, 0) {}

  Sweep sweep;

  // The steps before `middle`, whose stored messages came forwards, and the edge into it.
  void early_half(const Targets& targets, double weight, const double* messages, int64_t middle) {
    targets_ = targets, weight_ = weight, messages_ = messages;
    bool whole = middle == sweep.shape.steps;
    sweep.start(false, whole ? middle - 1 : middle, whole ? nullptr : messages + middle * n_);
    if (whole) visit(false);
    run(0);
    if (targets.initial.data) {
      const double *logs = sweep.here->logs(), *initial = sweep.sequence.initial;
      add_from_logs(targets.initial.data, n_, logs, targets.initial.linear ? nullptr : initial,
                    -log_dot(logs, initial, n_));
    }
  }

  // The steps from `middle` on, whose stored messages came backwards.
  void late_half(const Targets& targets, double weight, const double* messages, int64_t middle) {
    targets_ = targets, weight_ = weight, messages_ = messages;
    sweep.start(true, middle - 1, messages + (middle - 1) * n_);
    sweep.step();
    visit(false);
    run(sweep.shape.steps - 1);
  }

 private:
  static constexpr int64_t batch = 32;  // outer products that are added up at a time

  template <int rows> struct InRegisters {
    const double* messages;
    int n;
    Target unary;
    double weight, cap;
    V products[rows] = {};

    bool accepts(int64_t t) const { return messages[t * n] > 0; }
    void visit(int64_t t, V behind, V message, V local, double peak) {
      V other = load_first(messages + t * n, n, 0.0), outside = message * other;
      double inverse = 1 / sum_lanes(outside * local);
      V ahead = local * other * (inverse * weight);
#pragma GCC unroll 8
      for (int i = 0; i < rows; i++) products[i] += ahead * spread_lane(behind, i);
      if (!unary.data) return;
      V result = message * ahead;
      if (unary.linear) result = vmin(outside * inverse * vexp(splat(-peak)), splat(cap)) * weight;
      store_first(unary[t], n, unary.exclusive ? result : result + load_first(unary[t], n, 0.0));
    }
  };

  template <int rows> int64_t run_in_registers(int64_t end) {
    InRegisters<rows> visitor{messages_, int(n_), targets_.unary, weight_, cap_};
    int64_t taken = sweep.run_in_registers<rows>(end, visitor);
    if (!taken || !targets_.pair.data) return taken;
    double products[rows][L];
    for (int i = 0; i < rows; i++) store(products[i], visitor.products[i]);
    for (int64_t i = 0; i < n_; i++) {
      for (int64_t j = 0; j < n_; j++)
        scratch_[j] = sweep.forward ? products[i][j] : products[j][i];
      deposit(*sweep.transition, i, targets_.pair.data);
    }
    return taken;
  }

  void run(int64_t end) {
    bool steady = sweep.sequence.pair.stride == 0 && targets_.pair.stride == 0;
    while (sweep.t != end && sweep.alive()) {
      if (steady && sweep.fits_in_registers())
        with_rows(n_, [&](auto rows) { return run_in_registers<rows.value>(end); });
      if (sweep.t == end) break;
      sweep.step();
      visit(targets_.pair.data && sweep.crossed_link());
      if (!steady || waiting_ == batch) flush();
    }
    flush();
  }

  // Adds the results of the current step, and perhaps of the edge that led to it.
  void visit(bool edge) {
    Node& node = *sweep.here;
    const double *other = messages_ + sweep.t * n_, *unary = node.unary;
    const Target& target = targets_.unary;
    bool in_range = !edge || sweep.log_shrink > __builtin_log(trusted / linear_floor);
    if (node.linear() && other[0] > 0 && in_range && !target.linear) {
      auto product = [&](int64_t i) { return load(&node.weighted[i]) * read(other, i, n_); };
      double inverse = 1 / sum(n_, product), factor = weight_ * inverse;
      for (int64_t i = 0; i < n_ && target.data; i += L) {
        if (target.exclusive) write(target[sweep.t], i, n_, product(i) * factor);
        else add_to(target[sweep.t], i, n_, product(i) * factor);
      }
      if (!edge) return;
      double undo = sweep.log_shrink ? __builtin_exp(-sweep.log_shrink) : 1;
      fill(queue(), n_,
           [&](int64_t i) { return product(i) / load(&node.message[i]) * factor * undo; });
      return;
    }
    other = logs_of(other, n_, ahead_.data());
    double offset = -log_dot(node.logs(), other, n_) - node.peak;
    if (target.data) {
      const double* own = logs_of(node.message.data(), n_, scratch_.data());
      fill(scratch_.data(), n_, [&](int64_t i) { return load(own + i) + read(other, i, n_); });
      add_from_logs(target[sweep.t], n_, scratch_.data(), target.linear ? nullptr : unary, offset);
    }
    if (!edge) return;
    offset -= sweep.log_shrink;
    fill(ahead_.data(), n_,
         [&](int64_t i) { return read(other, i, n_) + (read(unary, i, n_) + offset); });
    if (maximum(ahead_.data(), n_) > -__builtin_log(trusted)) return add_edge_from_logs();
    fill(queue(), n_, [&](int64_t i) { return flushed_exp(load(&ahead_[i])) * weight_; });
  }

  double* edge_target() const { return targets_.pair[sweep.forward ? sweep.t - 1 : sweep.t]; }

  // Queues an outer product with the step before, and returns where its other row goes.
  double* queue() {
    double *source = &sources_[waiting_ * stride_], *end = &ends_[waiting_ * stride_];
    fill(sweep.forward ? source : end, n_,
         [&](int64_t i) { return load(&sweep.before->weighted[i]); });
    waiting_++, queued_for_ = edge_target(), queued_table_ = sweep.transition;
    return sweep.forward ? end : source;
  }

  void flush() {
    auto [steps, states, size, tails] = sweep.shape;
    for (int64_t i = 0, m = 0; i < states && waiting_; i++, m = m + 1 == tails ? 0 : m + 1) {
      combine({&ends_[m * size], stride_, waiting_, &sources_[i], stride_}, size, scratch_.data());
      deposit(*queued_table_, i, queued_for_);
    }
    waiting_ = 0;
  }

  // Adds row i of a sum of outer products, which is in scratch_.
  void deposit(const Transition& table, int64_t i, double* target) {
    int64_t size = sweep.shape.size;
    double undo = targets_.pair.linear ? __builtin_exp(-table.shift) : 0;
    for (int64_t b = 0; b < size; b += L) {
      V sums = load(&scratch_[b]);
      if (targets_.pair.linear) sums = vmax(vmin(sums * undo, splat(cap_)), splat(-cap_));
      else sums *= load(table.row(i) + b);
      add_to(target + i * size, b, size, sums);
    }
  }

  // For an edge whose two messages peak so far apart that their outer product is out of range.
  void add_edge_from_logs() {
    auto [steps, states, size, tails] = sweep.shape;
    const double* behind = sweep.before->logs();
    const double* sources = sweep.forward ? behind : ahead_.data();
    const double* ends = sweep.forward ? ahead_.data() : behind;
    const Transition& table = *sweep.transition;
    for (int64_t i = 0; i < states; i++)
      add_from_logs(edge_target() + i * size, size, ends + i % tails * size,
                    targets_.pair.linear ? nullptr : table.logs + i * size,
                    sources[i] - table.shift);
  }

  // out += weight exp(a + b + offset), saturating. b may be absent.
  void add_from_logs(double* out, int64_t n, const double* a, const double* b,
                     double offset) const {
    for (int64_t i = 0; i < n; i += L) {
      V x = read(a, i, n, -inf) + (b ? read(b, i, n) + offset : splat(offset));
      if (!any_lane(x > -700.0)) continue;
      V total = read(out, i, n) + flushed_exp(vmin(x, splat(log_cap_))) * weight_;
      write(out, i, n, vmax(vmin(total, splat(cap_)), splat(-cap_)));
    }
  }

  const int64_t n_, stride_;
  const double cap_, log_cap_;
  Buffer<double> scratch_, ahead_, sources_, ends_;
  Targets targets_;
  double weight_ = 0;
  const double* messages_ = nullptr;
  int64_t waiting_ = 0;
  double* queued_for_ = nullptr;
  const Transition* queued_table_ = nullptr;
};

}  // namespace sigma::chain
