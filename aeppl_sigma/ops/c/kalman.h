// A square-root Kalman filter and smoother. kalman/reference.py explains the same steps.
// Vectors are rows here: a state is mean + u root, for standard normal u.
#pragma once

#include "small_matrices.h"

namespace sigma {

// A datum with a smaller sd may owe it to a variance that underflowed.
constexpr double least_sd = 1e-150;

// Values for each step, or with a stride of 0 for all.
template <class T> struct Series {
  T* data;
  int64_t stride;

  T* operator[](int64_t t) const { return data + t * stride; }

  // Whether `other`, with the same stride, holds the same `size` values at each of `steps`.
  bool equals(const Series& other, int64_t steps, int64_t size) const {
    return data == other.data ||
           !__builtin_memcmp(data, other.data, (stride ? steps : 1) * size * sizeof(T));
  }
};

// The transition's entry t leads from step t to step t + 1. A gradient has the same layout.
struct StateSpace {
  Series<double> start_mean, start_covariance, transition, drift, noise, design, data, data_noise,
      start_loading, loading;
};

// What one step does to the covariances. Once they have settled, many steps share one record.
// Its matrices have no padding, as a series with many gaps needs a record for most steps.
struct Record {
  Matrix whiten, gain, root;  // of innovations; from white ones to the state; the state's
  Matrix from_innovation, from_next, rest;  // the step's sources, from these and from fresh noise
  double* log_scale;
};

// Which standard normal sources of each state are traced back from the data: none, the last step's
// u, or that and the move's noise.
enum Traced { no_source = 0, last_step = 1, all_sources = 2 };

class Kalman {
 public:
  Kalman(int64_t steps, int64_t d, int64_t k, Traced traced)
      : steps_(steps),
        d_(d),
        k_(k),
        n_traced_(traced * d),
        smooths_(traced == last_step),
        which_(steps),
        means_(steps * d),
        innovations_(steps * k),
        joint_(k + 2 * d, k + d + n_traced_),
        transition_(d, d),
        design_(d, k),
        noise_(d, d),
        data_noise_(k, k),
        spread_(d, d),
        seen_(d, k),
        upper_(k, k),
        inverse_(k, k),
        left_(d, d),
        data_left_(k, k),
        vectors_(4, 2 * d > k ? 2 * d : k) {
    record_size_ = 1 + k * k + (k + d) * (d + n_traced_) + smooths_ * d * d;
  }
  ~Kalman() { free(records_); }

  // Runs the filter. Gives the log likelihood, or -inf if that is not finite.
  double filter(const StateSpace& model, Series<const bool> mask) {
    // The covariances do not depend on the data, so the sequences of a panel often share them.
    bool known = n_records_ && mask.equals(mask_, steps_, k_) &&
                 model.start_covariance.equals(model_.start_covariance, 1, d_ * d_) &&
                 model.transition.equals(model_.transition, steps_ - 1, d_ * d_) &&
                 model.noise.equals(model_.noise, steps_ - 1, d_ * d_) &&
                 model.start_loading.equals(model_.start_loading, 1, d_ * d_) &&
                 model.loading.equals(model_.loading, steps_ - 1, d_ * d_) &&
                 model.design.equals(model_.design, steps_, k_ * d_) &&
                 model.data_noise.equals(model_.data_noise, steps_, k_ * k_);
    model_ = model, mask_ = mask;
    if (!known) valid_ = propagate_covariances();
    double total = valid_ ? propagate_means() : not_a_number<double>;
    return total - total == 0 ? total : -infinity<double>;
  }

  // The means and variances of p combinations of each state, given all data if this smooths.
  void moments(Series<double> probes, int64_t p, double* means, double* variances) {
    Scratch weights(d_, p), loadings(d_, p), mixed(d_, p), spread(d_, d_), before(d_, d_),
        out(1, p);
    Triangularizer sources(2 * d_, d_);
    double *u = clear_vector(0), *state = vectors_[2];
    spread.add_identity();  // a root of the covariance of u
    bool settled = !smooths_;
    for (int64_t t = steps_ - 1; t >= 0; t--) {
      Record now = record(t);
      bool repeats = t + 1 < steps_ && which_[t] == which_[t + 1];
      if (probes.stride || t + 1 == steps_) weights.read(probes[t], 1, d_);
      times(state, &means_[t * d_], u, now.root);
      times(out.data, nullptr, state, weights);
      for (int64_t j = 0; j < p; j++) means[t * p + j] = out.data[j];
      if (repeats && settled && !probes.stride) {
        for (int64_t j = 0; j < p; j++) variances[t * p + j] = variances[(t + 1) * p + j];
      } else {
        multiply(loadings, now.root, weights);
        multiply(mixed, spread, loadings);
        for (int64_t j = 0; j < p; j++) {
          double variance = 0, size = 0;
          for (int64_t i = 0; i < d_; i++)
            variance += mixed[i][j] * mixed[i][j], size += __builtin_fabs(mixed[i][j]);
          variances[t * p + j] = size > 0 && variance < __DBL_MIN__ ? __DBL_MIN__ : variance;
        }
      }
      pace(t);
      if (!smooths_) continue;
      step_back(u, t, now);
      if (repeats && settled) continue;
      before.copy(spread);
      multiply(Matrix{sources.matrix.data, d_, d_}, spread, now.from_next);
      for (int64_t i = 0; i < d_; i++) put(sources.matrix[d_ + i], now.rest[i], d_);
      sources.restart();
      for (int64_t j = 0; j < d_; j++) put(spread[j] + j, sources.eliminate(j) + j, d_ - j);
      settled = has_settled(spread, before);
    }
  }

  // The mean of the last state, and the upper triangle of a root of its covariance.
  void last_state(double* mean, double* root) {
    Record now = record(steps_ - 1);
    for (int64_t i = 0; i < d_; i++) {
      mean[i] = means_[(steps_ - 1) * d_ + i];
      for (int64_t j = i; j < d_; j++) root[i * d_ + j] = now.root[i][j];
    }
  }

  // A joint draw of the states, from as many standard normal numbers.
  void draw(const double* noise, double* states) {
    double *u = clear_vector(0), *state = vectors_[2];
    for (int64_t j = 0; j < d_; j++) u[j] = noise[(steps_ - 1) * d_ + j];
    for (int64_t t = steps_ - 1; t >= 0; t--) {
      Record now = record(t);
      times(state, &means_[t * d_], u, now.root);
      for (int64_t j = 0; j < d_; j++) states[t * d_ + j] = state[j];
      if (!t) break;
      step_back(u, t, now);
      times(u, u, noise + (t - 1) * d_, now.rest);
      pace(t);
    }
  }

  // Writes `weight` times the gradient of the log likelihood over the zeros in `out`.
  void differentiate(double weight, const StateSpace& out) {
    int64_t d = d_, k = k_;
    // `curvature` and `after` are roots of the curvature of the later data's log density, in the
    // predicted and the filtered state. `ties` and `tie` are those curvatures times the state's
    // covariance with its sources, or with its u.
    Scratch a(d, d), h(k, d), loading(d, d), after(d, d), before(d, d), curvature(d, d), keep(d, d);
    Scratch white(k, d), gain(k, d), gain_t(d, k), whiten_t(k, k), pulled(k, d), tie(d, d);
    Scratch ties(d, 2 * d), of_a(d, d), of_h(k, d), of_q(d, d), of_r(k, k), v(6, vectors_.columns);
    Matrix to_last{ties.data, d, d, ties.stride}, to_noise{ties.data + d, d, d, ties.stride};
    Triangularizer looks(d + k, d);
    double *adjoint = v[0], *score = v[1], *pull = v[2], *state = v[3], *u = v[4], *shift = v[5];
    bool settled = false;
    for (int64_t j = 0; j < d; j++) state[j] = means_[(steps_ - 1) * d + j];
    for (int64_t t = steps_ - 1; t >= 0; t--) {
      Record now = record(t);
      if (t && (model_.transition.stride || t + 1 == steps_))
        a.read(model_.transition[t - 1], d, 1);
      if (model_.design.stride || t + 1 == steps_) h.read(model_.design[t], d, 1);
      if (model_.noise.stride || t + 1 == steps_ || !t)
        loading.read(t ? model_.loading[t - 1] : model_.start_loading[0], d, 1);
      if (!(settled && t && which_[t - 1] == which_[t + 1])) {
        whiten_t.transpose(now.whiten);
        multiply(white, whiten_t, h);
        multiply(gain, now.whiten, now.gain);
        gain_t.transpose(gain);
        multiply(seen_, after, gain_t);
        multiply(of_r, now.whiten, whiten_t);
        multiply(of_r, seen_, seen_, transposed | added);
        multiply(pulled, gain, tie);
        of_h.copy(gain);
        multiply(of_h, pulled, now.root, added | negated);
        multiply(keep, gain, h, transposed | negated);
        keep.add_identity();
        multiply(left_, keep, tie, transposed);
        multiply(ties, left_, now.from_next);
        multiply(ties, white, now.from_innovation, transposed | added);
        before.copy(curvature);
        multiply(Matrix{looks.matrix.data, d, d}, after, keep);
        Matrix{looks.matrix[d], k, d}.copy(white);
        looks.restart();
        for (int64_t j = 0; j < d; j++) put(curvature[j] + j, looks.eliminate(j) + j, d - j);
        settled = has_settled(curvature, before);
        multiply(left_, curvature, loading);
        multiply(of_q, left_, left_, transposed);
        if (t) {
          multiply(of_a, to_last, record(t - 1).root);
          multiply(tie, a, to_last, transposed);
          multiply(after, curvature, a);
        }
      }
      times(shift, nullptr, &innovations_[t * k], whiten_t);
      times(score, shift, adjoint, gain_t, -1);
      times(pull, adjoint, score, h);
      for (int64_t i = 0; i < k; i++) out.data[t][i] -= weight * score[i];
      add_outer(out.design[t], weight, score, state, of_h);
      add_outer(out.data_noise[t], weight / 2, score, score, of_r);
      double* drift = t ? out.drift[t - 1] : out.start_mean[0];
      for (int64_t i = 0; i < d; i++) drift[i] += weight * pull[i];
      times(shift, nullptr, pull, loading);
      add_outer(t ? out.noise[t - 1] : out.start_covariance[0], weight / 2, shift, shift, of_q);
      step_back(u, t, now);
      add_outer(t ? out.loading[t - 1] : out.start_loading[0], weight, pull, u + d, to_noise);
      if (!t) break;
      times(adjoint, nullptr, pull, a);
      times(state, &means_[(t - 1) * d], u, record(t - 1).root);
      add_outer(out.transition[t - 1], weight, pull, state, of_a);
      pace(t);
    }
    // So far, the gradients are in the loadings of standard normal noise.
    for (int64_t t = 0; t < (model_.noise.stride ? steps_ : 2); t++) {
      double* result = t ? out.loading[t - 1] : out.start_loading[0];
      find_root(spread_, t ? model_.noise[t - 1] : model_.start_covariance[0], left_);
      multiply(keep, Matrix{result, d, d, d}, spread_);
      for (int64_t i = 0; i < d; i++) put(result + i * d, keep[i], d);
    }
  }

 private:
  int64_t steps_, d_, k_, n_traced_, record_size_, n_records_ = 0, capacity_ = 0;
  bool smooths_, valid_ = false;
  StateSpace model_{};
  Series<const bool> mask_{};
  double* records_ = nullptr;
  Buffer<int64_t> which_;
  Buffer<double> means_, innovations_;
  Triangularizer joint_;
  Scratch transition_, design_, noise_, data_noise_, spread_, seen_, upper_, inverse_, left_,
      data_left_, vectors_;

  void pace(int64_t t) const {
    if ((t & (d_ + k_ > 64 ? 0 : 1023)) == 0) check_interrupt();
  }

  double* clear_vector(int64_t i) const {
    Matrix{vectors_[i], 1, vectors_.columns}.clear();
    return vectors_[i];
  }

  SIGMA_INLINE Record record(int64_t t) const {
    double *first = records_ + which_[t] * record_size_, *next = first + 1;
    auto take = [&](int64_t rows, int64_t columns) {
      Matrix matrix{next, rows, columns, columns};
      next += matrix.size();
      return matrix;
    };
    return {take(k_, k_), take(k_, d_), take(d_, d_), take(k_, n_traced_),
            take(d_, n_traced_), take(d_, d_), first};
  }

  void add_record(int64_t t) {
    if (n_records_ == capacity_) {
      capacity_ = 2 * capacity_ + 16 < steps_ ? 2 * capacity_ + 16 : steps_;
      void* larger = realloc(records_, (capacity_ * record_size_ + vector_length) * sizeof(double));
      if (!larger) throw OutOfMemory{};
      records_ = (double*)larger;
    }
    which_[t] = n_records_++;
    __builtin_memset(record(t).log_scale, 0, (record_size_ + vector_length) * sizeof(double));
  }

  // The transposed matrices that lead to step t and to its data.
  SIGMA_INLINE void read_matrices(int64_t t) {
    if (t == 1 || (t && model_.transition.stride))
      transition_.read(model_.transition[t - 1], 1, d_);
    if (t == 0 || model_.design.stride) design_.read(model_.design[t], 1, d_);
  }

  bool propagate_covariances() {
    const StateSpace& m = model_;
    bool constant =
        !(m.transition.stride || m.noise.stride || m.design.stride || m.data_noise.stride);
    bool settled = false;
    n_records_ = 0;
    for (int64_t t = 0; t < steps_; t++) {
      for (int64_t j = 0; settled && mask_.stride && j < k_; j++)
        settled = mask_[t][j] == mask_[t - 1][j];
      if (settled) {
        which_[t] = which_[t - 1];
        continue;
      }
      add_record(t);
      read_matrices(t);
      const double* noise = t ? m.noise[t - 1] : m.start_covariance[0];
      if (t < 2 || m.noise.stride) {
        if (!find_root(spread_, noise, left_)) return false;
        left_.read(t ? m.loading[t - 1] : m.start_loading[0], 1, d_);
        multiply(noise_, spread_, left_);
        for (int64_t i = 0; i < d_; i++)
          for (int64_t j = 0; j < d_; j++)
            if (noise_[i][j] - noise_[i][j] != 0) return false;
      }
      if ((!t || m.data_noise.stride) && !find_root(data_noise_, m.data_noise[t], data_left_))
        return false;
      fill_joint(t);
      triangularize(record(t), mask_[t]);
      settled = constant && t && has_settled(record(t).root, record(t - 1).root);
      if (settled) {  // the data's own scale shows changes that vague states would hide
        double now = *record(t).log_scale, before = *record(t - 1).log_scale;
        settled = __builtin_fabs(now - before) <= 4e-15 * (k_ + __builtin_fabs(now));
      }
      pace(t);
    }
    return true;
  }

  // A row for each source of noise, and columns for the data, the state and the traced sources.
  void fill_joint(int64_t t) {
    const Matrix& joint = joint_.matrix;
    joint.clear();
    for (int64_t i = 0; i < k_; i++) put(joint[i], data_noise_[i], k_);
    if (t) multiply(spread_, record(t - 1).root, transition_);
    for (int64_t block = 0; block < (t ? 2 : 1); block++) {
      const Matrix& root = block ? spread_ : noise_;
      multiply(seen_, root, design_);
      for (int64_t i = 0; i < d_; i++) {
        double* row = joint[k_ + block * d_ + i];
        put(row, seen_[i], k_);
        put(row + k_, root[i], d_);
        if (int64_t source = block ? i : d_ + i; source < n_traced_) row[k_ + d_ + source] = 1;
      }
    }
  }

  void triangularize(const Record& now, const bool* mask) {
    int64_t d = d_, k = k_;
    joint_.restart();
    for (int64_t j = 0; j < k; j++) {
      if (!mask[j]) continue;
      const double* row = joint_.eliminate(j);
      double sd = row[j] > least_sd ? row[j] : 0;
      *now.log_scale += __builtin_log(sd) + 0.91893853320467274178;
      put(upper_[j], row, k);
      put(now.gain[j], row + k, d);
      put(now.from_innovation[j], row + k + d, n_traced_);
    }
    inverse_.clear();
    for (int64_t j = k - 1; j >= 0; j--) {
      if (!mask[j]) continue;
      inverse_[j][j] = 1 / upper_[j][j];
      Matrix later{inverse_[j + 1], k - j - 1, k};
      times(inverse_[j], inverse_[j], upper_[j] + j + 1, later, -1 / upper_[j][j]);
      put(now.whiten[j], inverse_[j], k);
    }
    for (int64_t j = 0; j < d; j++) {
      const double* row = joint_.eliminate(k + j);
      put(now.root[j] + j, row + k + j, d - j);
      put(now.from_next[j], row + k + d, n_traced_);
    }
    for (int64_t j = 0; smooths_ && j < d; j++)
      put(now.rest[j] + j, joint_.eliminate(k + d + j) + k + d + j, d - j);
  }

  double propagate_means() {
    double *predicted = clear_vector(0), *error = clear_vector(1), *white = vectors_[2];
    double total = 0, lost = 0;
    for (int64_t t = 0; t < steps_; t++) {
      Record now = record(t);
      read_matrices(t);
      const double* drift = t ? model_.drift[t - 1] : model_.start_mean[0];
      put(predicted, drift, d_);
      if (t) times(predicted, predicted, &means_[(t - 1) * d_], transition_);
      put(error, model_.data[t], k_);
      times(error, error, predicted, design_, -1);
      times(white, nullptr, error, now.whiten);
      times(&means_[t * d_], predicted, white, now.gain);
      put(&innovations_[t * k_], white, k_);
      double term = *now.log_scale;
      for (int64_t j = 0; j < k_; j++) term += white[j] * white[j] / 2;
      // A compensated sum, so that a long series still has a smooth likelihood.
      double corrected = term - lost, sum = total + corrected;
      lost = (sum - total) - corrected, total = sum;
      pace(t);
    }
    return -total;
  }

  SIGMA_INLINE void step_back(double* u, int64_t t, const Record& now) const {
    times(vectors_[1], nullptr, u, now.from_next);
    times(u, vectors_[1], &innovations_[t * k_], now.from_innovation);
  }

  static SIGMA_INLINE void put(double* to, const double* from, int64_t n) {
    int64_t i = 0;
    for (; i + vector_length <= n; i += vector_length) store(to + i, load(from + i));
    if (i < n) store_first(to + i, int(n - i), load_first(from + i, int(n - i), 0.0));
  }

  // out += weight (x' y - offset), where `out` has no padding.
  static void add_outer(double* out, double weight, const double* x, const double* y,
                        const Matrix& offset) {
    for (int64_t i = 0, n = offset.columns; i < offset.rows; i++, out += n) {
      int64_t j = 0;
      for (; j + vector_length <= n; j += vector_length)
        store(out + j, load(out + j) + weight * (x[i] * load(y + j) - load(offset[i] + j)));
      for (; j < n; j++) out[j] += weight * (x[i] * y[j] - offset[i][j]);
    }
  }
};

}  // namespace sigma
