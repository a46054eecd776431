// A network's schedule (see ops/network/structure.py), and the loops that it lowers to.
#pragma once

#include "network_loops.h"

namespace sigma::network {

// Where a factor's leaf finds its cells in a table.
struct Source {
  int64_t group, position;
  Indices outer, inner;      // a cell's offset is the sum of one of each
  Indices columns, strides;  // of the variables that the evidence fixes
};

// What choosing a step's summed variables needs.
struct Choice {
  Indices kept, summed;
  Axes kept_axes;
  Indices offsets[2];  // of the summed cells
};

struct Program {
  // Given by the planner.
  Indices sizes, ranks, homes, columns;  // by variable; -1 for no home or no column
  std::vector<Indices> scopes;           // by tensor
  Indices operands, slots;               // by step: two tensors, and one offset
  Indices indicated;                     // the variable of each indicator leaf
  int64_t stack = 0, n_columns = 0;
  // The rows that a pass solves at once. They are the innermost axis of every tensor.
  int64_t lanes = 1;

  Indices group_counts, group_cells;
  std::vector<Source> sources;
  Indices volumes, places, state_offsets;
  std::vector<Indices> tenants;  // by tensor: the variables whose home it is
  std::vector<bool> optional;    // by variable
  int64_t n_leaves = 0, n_steps = 0;
  double cycles = 0;  // of one forward pass

  // Each is lowered when first needed, under the GIL, and never changes after.
  std::vector<Loops> forward, backward, marginal;  // by step, by operand and by variable
  std::vector<Choice> choices;                     // by step
  bool has_marginals = false;

  int64_t n_variables() const { return sizes.size(); }
  int64_t root() const { return n_leaves + n_steps - 1; }

  int64_t stride_in(const Indices& scope, int64_t variable) const {
    int64_t stride = 1;
    for (size_t i = scope.size(); i--; stride *= sizes[scope[i]])
      if (scope[i] == variable) return stride;
    return 0;
  }

  void add_group(const int64_t* variables, int64_t count, int64_t arity) {
    int64_t group = group_counts.size(), cells = 1;
    for (int64_t j = 0; j < arity && count; j++) cells *= sizes[variables[j]];
    group_counts.push_back(count);
    group_cells.push_back(cells);
    for (int64_t position = 0; position < count; position++, variables += arity)
      sources.push_back(source_of(group, position, Indices(variables, variables + arity)));
  }

  // Call it once all groups are added.
  void lower_forward() {
    n_steps = slots.size();
    n_leaves = scopes.size() - n_steps;
    places.assign(1, 0);
    for (const Indices& scope : scopes) {
      int64_t volume = 1;
      for (int64_t v : scope) volume *= sizes[v];
      // Leaves lie end to end, for one sweep of exp, and results start on whole vectors.
      if (int64_t(volumes.size()) >= n_leaves)
        places.back() = round_up_to_lanes<double>(places.back());
      volumes.push_back(volume);
      places.push_back(places.back() + volume);
    }
    state_offsets.assign(1, 0);
    tenants.resize(scopes.size());
    optional.resize(sizes.size());
    for (int64_t v : indicated) optional[v] = true;
    for (int64_t v = 0; v < n_variables(); v++) {
      state_offsets.push_back(state_offsets.back() + sizes[v]);
      if (homes[v] >= 0) tenants[homes[v]].push_back(v);
    }
    forward.resize(n_steps), backward.resize(2 * n_steps), marginal.resize(sizes.size());
    for (int64_t step = 0; step < n_steps; step++) {
      const int64_t* pair = &operands[2 * step];
      lower(forward[step], scopes[n_leaves + step], scopes[pair[0]], scopes[pair[1]]);
      cycles += forward[step].cycles + 60;
    }
  }

  // `wanted` says of a leaf whether its derivative is.
  template <class Wanted> void lower_backward(const Wanted& wanted) {
    for (int64_t i = 0; i < 2 * n_steps; i++)
      if (!backward[i].tile && (operands[i] >= n_leaves || wanted(operands[i])))
        lower(backward[i], scopes[operands[i]], scopes[n_leaves + i / 2], scopes[operands[i ^ 1]]);
  }

  void lower_marginals() {
    if (has_marginals) return;
    lower_backward([&](int64_t leaf) { return !tenants[leaf].empty(); });
    for (int64_t v = 0; v < n_variables(); v++)
      if (homes[v] >= 0) lower(marginal[v], {v}, scopes[homes[v]], scopes[homes[v]]);
    has_marginals = true;
  }

  void lower_choices() {
    for (int64_t step = choices.size(); step < n_steps; step++) {
      const Indices &a = scopes[operands[2 * step]], &b = scopes[operands[2 * step + 1]];
      Choice choice{scopes[n_leaves + step], {}, {}, {}};
      for (const Indices* scope : {&a, &b})
        for (int64_t v : *scope)
          if (!stride_in(choice.kept, v) && !stride_in(choice.summed, v))
            choice.summed.push_back(v);
      choice.kept_axes = axes_of(choice.kept, {}, a, b, 1);
      Axes summed = axes_of(choice.summed, {}, a, b, 1);
      for (int operand : {0, 1}) choice.offsets[operand] = offsets_of(summed, operand);
      choices.push_back(choice);
    }
  }

 private:
  Axes axes_of(const Indices& variables, const Indices& out, const Indices& a, const Indices& b,
               int64_t scale) const {
    Axes axes;
    for (int64_t v : variables)
      axes.push_back({sizes[v], {stride_in(a, v) * scale, stride_in(b, v) * scale},
                      stride_in(out, v) != 0});
    return axes;
  }

  void lower(Loops& loops, const Indices& out, const Indices& a, const Indices& b) const {
    Indices all = out;
    for (const Indices* scope : {&a, &b})
      for (int64_t v : *scope) {
        size_t place = 0;
        while (place < all.size() && ranks[all[place]] < ranks[v]) place++;
        if (place == all.size() || all[place] != v) all.insert(all.begin() + place, v);
      }
    Axes axes = axes_of(all, out, a, b, lanes);
    if (lanes > 1) axes.push_back({lanes, {1, 1}, true});
    loops.lower(axes);
  }

  Source source_of(int64_t group, int64_t position, const Indices& scope) const {
    Source source{group, position, {}, {}, {}, {}};
    for (int64_t v : scope)
      if (sizes[v] > 1 && homes[v] < 0) {
        source.columns.push_back(columns[v]);
        source.strides.push_back(stride_in(scope, v));
      }
    Axes outer = axes_of(scopes[sources.size()], {}, scope, {}, 1), inner;
    for (; !outer.empty() && volume_of(inner) < 64; outer.pop_back())
      inner.insert(inner.begin(), outer.back());
    source.outer = offsets_of(outer, 0);
    source.inner = offsets_of(inner, 0);
    return source;
  }
};

}  // namespace sigma::network
