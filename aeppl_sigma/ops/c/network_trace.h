// Joint states of a network: exact draws, and the best.
#pragma once

#include "network_pass.h"

namespace sigma::network {

// Goes down the tree after a pass over one row, choosing each step's summed variables given its
// kept ones: at random, or without uniforms the best.
class Tracer {
 public:
  static constexpr int64_t most_draws = 256;

  Tracer(const Program& program, const Pass<1>& pass) : p_(program), pass_(pass) {}

  // Fills the rows `draws[0..count)` of `states`. It and `uniforms` are (all draws, variables).
  void trace(const int64_t* draws, int64_t count, const double* uniforms, int64_t* states) {
    const int64_t n = p_.n_variables();
    for (int64_t d = 0; d < count; d++)
      for (int64_t v = 0; v < n; v++)
        if (p_.homes[v] < 0) states[draws[d] * n + v] = pass_.known_state(v, 0);
    for (int64_t step = p_.n_steps; step--;) {
      const Choice& choice = p_.choices[step];
      if (choice.summed.empty()) continue;
      if (step % 256 == 255) check_interrupt();
      int64_t bases[most_draws][2];
      for (int64_t d = 0; d < count; d++) locate(choice, states + draws[d] * n, bases[d]);
      const bool dear = choice.offsets[0].size() > 64;
      for (int64_t d = 0; d < count; d++) {
        const int64_t in_a = bases[d][0], in_b = bases[d][1];
        if (in_a < 0) continue;
        weigh(step, in_a, in_b);
        // Weights that were dear to compute serve every draw that has these kept states.
        for (int64_t e = d; e < (dear ? count : d + 1); e++) {
          if (bases[e][0] != in_a || bases[e][1] != in_b) continue;
          bases[e][0] = -1;
          int64_t cell = uniforms ? search(uniforms[draws[e] * n + choice.summed[0]]) : best();
          decode(choice, cell, states + draws[e] * n);
        }
      }
    }
  }

 private:
  const Program& p_;
  const Pass<1>& pass_;
  std::vector<double> weights_;  // logs for the best state, and running sums for a draw

  static void locate(const Choice& choice, const int64_t* states, int64_t* bases) {
    bases[0] = bases[1] = 0;
    for (size_t i = 0; i < choice.kept.size(); i++)
      for (int operand : {0, 1})
        bases[operand] += states[choice.kept[i]] * choice.kept_axes[i].stride[operand];
  }

  void weigh(int64_t step, int64_t in_a, int64_t in_b) {
    const Indices* offsets = p_.choices[step].offsets;
    const double* a = pass_.value(p_.operands[2 * step]) + in_a;
    const double* b = pass_.value(p_.operands[2 * step + 1]) + in_b;
    const size_t n = offsets[0].size();
    if (n > 4096) check_interrupt();
    weights_.resize(n);
    double sum = 0;
    if (pass_.semiring == linear) {
      for (size_t i = 0; i < n; i++) weights_[i] = sum += a[offsets[0][i]] * b[offsets[1][i]];
      return;
    }
    for (size_t i = 0; i < n; i++) weights_[i] = a[offsets[0][i]] + b[offsets[1][i]];
    if (pass_.semiring == tropical) return;
    double peak = weights_[best()];
    for (double& weight : weights_) weight = sum += exp(weight - peak);
  }

  int64_t best() const {
    size_t found = 0;
    for (size_t i = 1; i < weights_.size(); i++)
      if (weights_[i] > weights_[found]) found = i;
    return found;
  }

  // Never a cell of weight zero, even where the uniform rounds to the total.
  int64_t search(double uniform) const {
    const double total = weights_.back(), goal = uniform * total;
    int64_t low = 0;
    for (int64_t length = weights_.size(); length > 1; length -= length / 2) {
      double sum = weights_[low + length / 2 - 1];
      low += ((sum <= goal) & (sum < total)) * (length / 2);
    }
    return low;
  }

  void decode(const Choice& choice, int64_t cell, int64_t* states) const {
    for (size_t i = choice.summed.size(); --i; cell /= p_.sizes[choice.summed[i]])
      states[choice.summed[i]] = cell % p_.sizes[choice.summed[i]];
    states[choice.summed[0]] = cell;
  }
};

}  // namespace sigma::network
