// The passes up and down a network's tree, for L rows at a time.
//
// They run in linear space, on leaves scaled to a peak of 1 and results scaled by powers of two.
// If any number leaves the range of a double, the pass is done again in log space.
#pragma once

#include <sys/mman.h>

#include <algorithm>

#include "network_product.h"
#include "network_program.h"

namespace sigma::network {

// One group's array, (rows, count, cells), with a stride of 0 where it is shared.
struct TableView {
  double* data;
  int64_t row_stride, count_stride;
};

struct Inputs {
  std::vector<TableView> tables;
  const int64_t* evidence;
  int64_t evidence_stride, rows;

  const int64_t* states(int64_t row) const { return evidence + row * evidence_stride; }

  // The first of a factor's cells in `table`, given this row's evidence.
  double* origin(const TableView& table, const Source& source, int64_t row) const {
    int64_t offset = row * table.row_stride + source.position * table.count_stride;
    for (size_t i = 0; i < source.columns.size(); i++)
      offset += states(row)[source.columns[i]] * source.strides[i];
    return table.data + offset;
  }
};

// How much of the forward pass is kept, and so what may follow it.
enum Keeping { nothing, values, derivatives };

template <int L> class Pass {
 public:
  Semiring semiring = linear;
  double log_totals[L];

  Pass(const Program& program, const Inputs& inputs, Keeping keeping)
      : p_(program),
        inputs_(inputs),
        keeping_(keeping),
        leaf_cells_(p_.places[p_.n_leaves]),
        stack_(round_up_to_lanes<double>(keeping ? p_.places.back() : leaf_cells_)),
        leaf_derivatives_(stack_ + (keeping == values ? 0 : p_.stack)),
        marginals_(leaf_derivatives_ + (keeping == derivatives ? leaf_cells_ : 0)),
        shifts_(marginals_ + (keeping == derivatives ? p_.state_offsets.back() : 0)),
        scales_(shifts_ + p_.n_leaves),
        arena_((scales_ + p_.n_steps) * L) {
#ifdef MADV_HUGEPAGE
    // Faulting in small pages would take longer than the arithmetic.
    uintptr_t first = (uintptr_t(arena_.data()) + 4095) & ~uintptr_t(4095);
    if (scales_ * L > 1 << 21) madvise((void*)first, scales_ * L * 8 - 4096, MADV_HUGEPAGE);
#endif
  }

  double* value(int64_t tensor) const {
    bool stays = keeping_ || tensor < p_.n_leaves;
    return cell(stays ? p_.places[tensor] : stack_ + p_.slots[tensor - p_.n_leaves]);
  }

  // Sums out the rows from `first_row` on. Lanes past the last row repeat it.
  void sum(int64_t first_row) {
    first_row_ = first_row;
    if (!forward(linear)) forward(logarithmic);
  }

  void maximise(int64_t first_row) {
    first_row_ = first_row;
    forward(tropical);
  }

  // After `sum`, writes these rows of the marginals, (rows, states).
  void write_marginals(double* out) {
    differentiate([&](int64_t leaf) { return !p_.tenants[leaf].empty(); }, true);
    const int64_t total = p_.state_offsets.back();
    const double* found = cell(marginals_);
    for (int lane = 0; lane < live_lanes(); lane++) {
      double* row = out + (first_row_ + lane) * total;
      for (int64_t v = 0; v < p_.n_variables(); v++) {
        int64_t first = p_.state_offsets[v], end = p_.state_offsets[v + 1];
        if (p_.homes[v] < 0) {
          for (int64_t i = first; i < end; i++) row[i] = 0;
          row[first + known_state(v, lane)] = log_totals[lane] != -infinity<double>;
          continue;
        }
        // Dividing by the sum takes out rounding, so that a certain state has exactly 1.
        double sum = 0;
        for (int64_t i = first; i < end; i++)
          sum += row[i] = semiring == linear ? found[i * L + lane] : exp(found[i * L + lane]);
        for (int64_t i = first; i < end && sum > 0; i++) row[i] /= sum;
      }
    }
  }

  // After `sum`, adds weights times derivatives to the groups of `outs` that have data.
  void add_gradient(const std::vector<TableView>& outs, const std::vector<bool>& in_probabilities,
                    const double* weights, int64_t weight_stride) {
    const int64_t n_factors = p_.sources.size();
    auto wanted = [&](int64_t leaf) {
      return leaf < n_factors && outs[p_.sources[leaf].group].data;
    };
    differentiate(wanted, false);
    for (int64_t leaf = 0; leaf < n_factors; leaf++) {
      if (!wanted(leaf)) continue;
      const Source& source = p_.sources[leaf];
      const double *partials = derivative(leaf), *cells = value(leaf);
      const bool plain = in_probabilities[source.group];
      for (int lane = 0; lane < live_lanes(); lane++) {
        double* out = inputs_.origin(outs[source.group], source, first_row_ + lane);
        double shift = plain ? cell(shifts_ + leaf)[lane] : 0;
        double weight = weights[(first_row_ + lane) * weight_stride];
        if (semiring == linear && plain) weight *= exp(-shift);
        int64_t i = lane;
        for (int64_t outer : source.outer)
          for (int64_t inner : source.inner) {
            double term = semiring == linear ? (plain ? partials[i] : partials[i] * cells[i])
                                             : exp(partials[i] + (plain ? -shift : cells[i]));
            // As `largest_gradient` in probabilities.py: times a mask's 0 it must still be 0.
            out[outer + inner] += std::clamp(weight * term, -1e300, 1e300);
            i += L;
          }
      }
    }
  }

  // The state of a variable that has no home: it is fixed, or has only one.
  int64_t known_state(int64_t v, int lane) const {
    return p_.sizes[v] > 1 ? inputs_.states(row(lane))[p_.columns[v]] : 0;
  }
  int live_lanes() const { return at_most(inputs_.rows - first_row_, L); }

 private:
  const Program& p_;
  const Inputs& inputs_;
  const Keeping keeping_;
  // Where the parts of the arena start, in cells of L lanes. The tensors come first.
  const int64_t leaf_cells_, stack_, leaf_derivatives_, marginals_, shifts_, scales_;
  Buffer<double> arena_;
  int64_t first_row_ = 0;

  double* cell(int64_t offset) const { return &arena_[offset * L]; }
  int64_t row(int lane) const { return at_most(first_row_ + lane, inputs_.rows - 1); }
  double* derivative(int64_t tensor) const {
    if (tensor < p_.n_leaves) return cell(leaf_derivatives_ + p_.places[tensor]);
    return cell(stack_ + p_.slots[tensor - p_.n_leaves]);
  }

  // Copies a factor's log values less their peak, which is NaN if any of them is.
  void load_factor(int64_t leaf) {
    const Source& source = p_.sources[leaf];
    const double* origins[L];
    double peaks[L], *to = value(leaf);
    for (int lane = 0; lane < L; lane++) {
      origins[lane] = inputs_.origin(inputs_.tables[source.group], source, row(lane));
      peaks[lane] = -infinity<double>;
    }
    bool invalid[L] = {};
    for (int64_t outer : source.outer)
      for (int64_t inner : source.inner)
        for (int lane = 0; lane < L; lane++) {
          double x = *to++ = origins[lane][outer + inner];
          peaks[lane] = x > peaks[lane] ? x : peaks[lane];
          invalid[lane] |= !(x < infinity<double>);
        }
    for (int lane = 0; lane < L; lane++) {
      if (peaks[lane] == -infinity<double>) peaks[lane] = 0;
      if (invalid[lane]) peaks[lane] = not_a_number<double>;
      log_totals[lane] += cell(shifts_ + leaf)[lane] = peaks[lane];
    }
    for (double* from = value(leaf); from < to; from += L)
      for (int lane = 0; lane < L; lane++) from[lane] -= peaks[lane];
  }

  void load_leaves() {
    const int64_t n_factors = p_.sources.size();
    for (int lane = 0; lane < L; lane++) log_totals[lane] = 0;
    for (int64_t leaf = 0; leaf < n_factors; leaf++) load_factor(leaf);
    for (double *x = cell(p_.places[n_factors]), *end = cell(leaf_cells_); x < end; x++) *x = 0;
    for (size_t i = 0; i < p_.indicated.size(); i++) {
      double* cells = value(n_factors + i);
      int64_t v = p_.indicated[i];
      for (int lane = 0; lane < L; lane++) {
        int64_t state = inputs_.states(row(lane))[p_.columns[v]];
        for (int64_t s = 0; s < p_.sizes[v] && state >= 0; s++)
          cells[s * L + lane] = s == state ? 0 : -infinity<double>;
      }
    }
  }

  // False if a weight is too small for linear space.
  bool exponentiate_leaves() {
    MaskD lost = {};
    for (double *x = cell(0), *end = cell(leaf_cells_); x < end; x += width) {
      VecD logs = load(x);
      MaskD zero = logs == -infinity<double>;
      lost |= (logs < -700.0) & ~zero;
      store(x, zero ? VecD{} : vexp(zero ? VecD{} : logs));
    }
    return !any_lane(lost);
  }

  // The scale only has to keep numbers moderate, so one moderate cell ends the search for a peak.
  void rescale(int64_t step, double* cells) {
    const int64_t end = p_.volumes[p_.n_leaves + step] * L;
    for (int lane = 0; lane < L; lane++) {
      double& scale = cell(scales_ + step)[lane] = 1;
      int64_t i = lane;
      while (i < end && cells[i] < 0x1p-64) i += L;
      if (i < end && cells[i] <= 0x1p64) continue;
      double peak = 0;
      for (i = lane; i < end; i += L) peak = cells[i] > peak ? cells[i] : peak;
      if (!(peak > 0x1p-1000 && peak < 0x1p1000)) continue;
      int exponent = ilogb(peak);
      scale = ldexp(1.0, -exponent);
      log_totals[lane] += exponent * M_LN2;
      for (i = lane; i < end; i += L) cells[i] *= scale;
    }
  }

  bool forward(Semiring chosen) {
    semiring = chosen;
    load_leaves();
    if (semiring == linear && !exponentiate_leaves()) return false;
    take_range_flags();
    for (int64_t step = 0; step < p_.n_steps; step++) {
      const int64_t* pair = &p_.operands[2 * step];
      double* out = value(p_.n_leaves + step);
      int flags = run_product(semiring, p_.forward[step], value(pair[0]), value(pair[1]), out);
      if (step % 1024 == 1023) check_interrupt();
      if (semiring == linear && flags) return false;
      if (semiring == linear) rescale(step, out);
    }
    if (semiring == linear && take_range_flags()) return false;
    const double* root = value(p_.root());
    for (int lane = 0; lane < L; lane++)
      log_totals[lane] += semiring == linear ? log(root[lane]) : root[lane];
    return true;
  }

  template <class Wanted> void differentiate(const Wanted& wanted, bool marginals) {
    while (!backward(wanted, marginals)) forward(logarithmic);
  }

  // A derivative that underflows belongs to a belief that is zero for all purposes, so here only
  // overflow counts.
  template <class Wanted> bool backward(const Wanted& wanted, bool marginals) {
    for (int lane = 0; lane < L; lane++) {
      double total = value(p_.root())[lane], &seed = derivative(p_.root())[lane];
      if (semiring == linear) seed = total == 0 ? 0 : 1 / total;
      else seed = total == -infinity<double> ? total : -total;
    }
    int flags = 0;
    for (int64_t step = p_.n_steps; step--;) {
      double* slopes = derivative(p_.n_leaves + step);
      if (semiring == linear) apply_scale(step, slopes);
      if (step % 1024 == 1023) check_interrupt();
      for (int64_t i : {2 * step, 2 * step + 1}) {
        int64_t tensor = p_.operands[i];
        if (tensor < p_.n_leaves && !wanted(tensor)) continue;
        double* out = derivative(tensor);
        flags |= run_product(semiring, p_.backward[i], slopes, value(p_.operands[i ^ 1]), out);
        if (!marginals) continue;
        for (int64_t v : p_.tenants[tensor]) {
          double* marginal = cell(marginals_ + p_.state_offsets[v]);
          flags |= run_product(semiring, p_.marginal[v], out, value(tensor), marginal);
        }
      }
    }
    return semiring != linear || !((flags | take_range_flags()) & FE_OVERFLOW);
  }

  void apply_scale(int64_t step, double* slopes) const {
    const int64_t end = p_.volumes[p_.n_leaves + step] * L;
    for (int lane = 0; lane < L; lane++) {
      double scale = cell(scales_ + step)[lane];
      if (scale == 1) continue;
      for (int64_t i = lane; i < end; i += L) slopes[i] *= scale;
    }
  }
};

}  // namespace sigma::network
