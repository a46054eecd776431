// Exact inference on a network of tables. ops/network/native.py is its only caller.
#include "binding.h"
#include "network_trace.h"

using namespace sigma;
using namespace sigma::network;

constexpr int row_lanes = 32;

static Indices indices_of(PyObject* object) {
  Array array = contiguous<int64_t>(object);
  return Indices(array.data<int64_t>(), array.data<int64_t>() + array.size());
}

static int64_t length_of(PyObject* list) {
  require(PyList_Check(list), "expected a list");
  return PyList_GET_SIZE(list);
}

static Program& program_in(PyObject* capsule) {
  void* pointer = PyCapsule_GetPointer(capsule, "network");
  if (!pointer) throw PythonError{};
  return *static_cast<Program*>(pointer);
}

// lower(sizes, ranks, homes, columns, indicated, scope lengths, scope variables, operands, slots,
//       stack, n_columns, groups, whether rows go in lanes) -> a program
static PyObject* lower(Arguments args) {
  Program p;
  Indices lengths, variables;
  int position = 0;
  for (Indices* field : {&p.sizes, &p.ranks, &p.homes, &p.columns, &p.indicated, &lengths,
                         &variables, &p.operands, &p.slots})
    *field = indices_of(args[position++]);
  p.stack = args.integer(9);
  p.n_columns = args.integer(10);
  p.lanes = args.flag(12) ? row_lanes : 1;
  const int64_t* next = variables.data();
  for (int64_t length : lengths) p.scopes.emplace_back(next, next + length), next += length;
  for (int64_t g = 0; g < length_of(args[11]); g++) {
    Array group = contiguous<int64_t>(PyList_GET_ITEM(args[11], g));
    p.add_group(group.data<int64_t>(), group.shape(0), group.shape(1));
  }
  p.lower_forward();
  auto destroy = [](PyObject* capsule) { delete &program_in(capsule); };
  return PyCapsule_New(new Program(static_cast<Program&&>(p)), "network", destroy);
}

// The arguments that every query starts with: a program, its tables, its evidence, and the bytes
// that it may use.
struct Query : Inputs {
  Program& program;
  double memory;
  std::vector<Array> owners;

  explicit Query(Arguments args) : program(program_in(args[0])), memory(args.real(3)) {
    int64_t n_groups = program.group_counts.size();
    require(length_of(args[1]) == n_groups, "a network needs one array for each group");
    rows = 1;
    owners.reserve(n_groups + 1);
    tables.reserve(n_groups);
    for (int64_t g = 0; g < n_groups; g++) {
      const Array& array = with_rows(contiguous<double>(PyList_GET_ITEM(args[1], g)));
      tables.push_back(view_of(array, g));
    }
    const Array& states = with_rows(contiguous<int64_t>(args[2]));
    require(states.ndim() == 2 && states.shape(1) == program.n_columns,
            "the evidence has the wrong number of columns");
    evidence = states.data<int64_t>();
    evidence_stride = states.shape(0) == 1 ? 0 : states.shape(1);
    for (int64_t row = 0; row < states.shape(0); row++) check_states(this->states(row));
  }

  TableView view_of(const Array& array, int64_t group) const {
    int64_t count = array.shape(1), cells = program.group_cells[group];
    bool fits = (count == 1 || count == program.group_counts[group]) &&
                array.size() == array.shape(0) * count * cells;
    require(fits || !program.group_counts[group], "a table has the wrong shape for its variables");
    return {array.data<double>(), array.shape(0) == 1 ? 0 : count * cells, count == 1 ? 0 : cells};
  }

  // Small problems go to the threads whole, and large ones share out each product.
  int64_t count_tasks(int64_t jobs) const {
    double bytes = 24.0 * program.places.back() * program.lanes;
    if (bytes > 3e7 || bytes * max_workers() > memory) return at_most(jobs, 1);
    return at_most(at_most(jobs, 2 * max_workers()), 1 + int64_t(nanoseconds(jobs) / 30000));
  }

  // Calls body(task, first job, end of its jobs), without the GIL.
  template <class Body> void share_out(int64_t jobs, const Body& body) const {
    int64_t n = count_tasks(jobs);
    auto run = [&](int64_t task, int) { body(task, jobs * task / n, jobs * (task + 1) / n); };
    without_gil([&] { parallel_for(n, n > 1 ? nanoseconds(jobs) : 0, run); });
  }

  int64_t blocks() const { return (rows + program.lanes - 1) / program.lanes; }

  // Sums out every block of rows into `totals`, and calls then(pass, task) after each.
  template <class Then> void sum_rows(Keeping keeping, double* totals, const Then& then) const {
    if (program.lanes == 1) sum_blocks<1>(keeping, totals, then);
    else sum_blocks<row_lanes>(keeping, totals, then);
  }

 private:
  double nanoseconds(int64_t jobs) const { return program.cycles * jobs; }

  const Array& with_rows(Array array) {
    require(array.ndim() >= 2, "tables and evidence need a leading axis of rows");
    if (rows == 1) rows = array.shape(0);
    require(array.shape(0) == 1 || array.shape(0) == rows,
            "the tables of a network have different numbers of rows");
    owners.push_back(static_cast<Array&&>(array));
    return owners.back();
  }

  void check_states(const int64_t* states) const {
    for (int64_t v = 0; v < program.n_variables(); v++) {
      if (program.columns[v] < 0) continue;
      int64_t state = states[program.columns[v]];
      require(state >= -int(program.optional[v]) && state < program.sizes[v],
              "the evidence holds a state that its variable lacks");
    }
  }

  template <int L, class Then>
  void sum_blocks(Keeping keeping, double* totals, const Then& then) const {
    share_out(blocks(), [&](int64_t task, int64_t begin, int64_t end) {
      Pass<L> pass(program, *this, keeping);
      for (int64_t block = begin; block < end; block++) {
        if (block > begin) check_interrupt();
        pass.sum(block * L);
        for (int lane = 0; lane < pass.live_lanes(); lane++)
          totals[block * L + lane] = pass.log_totals[lane];
        then(pass, task);
      }
    });
  }
};

static PyObject* log_partition(Arguments args) {
  Query query(args);
  Array totals = empty<double>({query.rows});
  query.sum_rows(nothing, totals.data<double>(), [](auto&, int64_t) {});
  return totals.release();
}

static PyObject* marginals(Arguments args) {
  Query query(args);
  query.program.lower_marginals();
  Array totals = empty<double>({query.rows});
  Array probs = empty<double>({query.rows, query.program.state_offsets.back()});
  double* out = probs.data<double>();
  query.sum_rows(derivatives, totals.data<double>(),
                 [&](auto& pass, int64_t) { pass.write_marginals(out); });
  return tuple_of(totals, probs);
}

// gradient(..., weights, requests) -> a list of (rows, count, cells). A request is four numbers: a
// group, its rows, its count, and whether to differentiate in probabilities. Where it asks for one
// row, the result has a row for each task, which the caller adds up.
static PyObject* gradient(Arguments args) {
  Query query(args);
  Program& p = query.program;
  Array weights = contiguous<double>(args[4]);
  require(weights.size() == 1 || weights.size() == query.rows, "expected a weight for each row");
  Indices requests = indices_of(args[5]);
  int64_t tasks = query.count_tasks(query.blocks()), n_groups = p.group_counts.size();
  std::vector<Array> results;
  std::vector<std::vector<TableView>> outs(tasks + 1, std::vector<TableView>(n_groups));
  std::vector<bool> in_probabilities(n_groups);
  for (size_t i = 0; i < requests.size(); i += 4) {
    int64_t g = requests[i], count = requests[i + 2], cells = p.group_cells[g];
    bool shared = requests[i + 1] == 1;
    results.push_back(zeros<double>({shared ? tasks : query.rows, count, cells}));
    in_probabilities[g] = requests[i + 3];
    for (int64_t task = 0; task < tasks; task++) {
      TableView& view = outs[task][g] = query.view_of(results.back(), g);
      if (shared) view.data += task * view.row_stride, view.row_stride = 0;
    }
  }
  p.lower_backward(
      [&](size_t leaf) { return leaf < p.sources.size() && outs[0][p.sources[leaf].group].data; });
  Buffer<double> totals(query.rows);
  query.sum_rows(derivatives, totals.data(), [&](auto& pass, int64_t task) {
    pass.add_gradient(outs[task], in_probabilities, weights.data<double>(), weights.size() > 1);
  });
  PyObject* list = PyList_New(results.size());
  for (size_t i = 0; list && i < results.size(); i++)
    PyList_SET_ITEM(list, i, results[i].release());
  return list;
}

// This and `draw` take a program of one lane.
static PyObject* mode(Arguments args) {
  Query query(args);
  Program& p = query.program;
  p.lower_choices();
  Array totals = empty<double>({query.rows});
  Array states = empty<int64_t>({query.rows, p.n_variables()});
  query.share_out(query.rows, [&](int64_t, int64_t begin, int64_t end) {
    Pass<1> pass(p, query, values);
    Tracer tracer(p, pass);
    for (int64_t row = begin; row < end; row++) {
      check_interrupt();
      pass.maximise(row);
      totals.data<double>()[row] = pass.log_totals[0];
      tracer.trace(&row, 1, nullptr, states.data<int64_t>());
    }
  });
  return tuple_of(totals, states);
}

// draw(..., rows, order, uniforms), where `order` sorts `rows`.
static PyObject* draw(Arguments args) {
  Query query(args);
  Program& p = query.program;
  p.lower_choices();
  Indices rows = indices_of(args[4]), order = indices_of(args[5]), starts;
  Array uniforms = contiguous<double>(args[6]);
  int64_t n = order.size();
  require(uniforms.size() == n * p.n_variables(), "expected a uniform for each draw and variable");
  for (int64_t i = 0; i < n; i++) {
    require(rows[i] >= 0 && rows[i] < query.rows, "a draw asks for a row that does not exist");
    if (i == 0 || rows[order[i]] != rows[order[i - 1]]) starts.push_back(i);
  }
  starts.push_back(n);
  Array states = empty<int64_t>({n, p.n_variables()});
  query.share_out(starts.size() - 1, [&](int64_t, int64_t begin, int64_t end) {
    Pass<1> pass(p, query, values);
    for (int64_t run = begin; run < end; run++) {
      check_interrupt();
      pass.sum(rows[order[starts[run]]]);
      int64_t count = starts[run + 1] - starts[run], most = Tracer::most_draws;
      parallel_for((count + most - 1) / most, 10.0 * count * p.n_steps, [&](int64_t task, int) {
        Tracer(p, pass).trace(&order[starts[run] + task * most], at_most(count - task * most, most),
                              uniforms.data<double>(), states.data<int64_t>());
      });
    }
  });
  return states.release();
}

SIGMA_MODULE(SIGMA_FUNCTION(lower), SIGMA_FUNCTION(log_partition), SIGMA_FUNCTION(marginals),
             SIGMA_FUNCTION(gradient), SIGMA_FUNCTION(mode), SIGMA_FUNCTION(draw))
