// Sweeps of loopy belief propagation. ops/loopy.py describes the schedule and the arrays.
#include "binding.h"
#include "loopy_factors.h"

#include <vector>

using namespace sigma;
using namespace sigma::loopy;

namespace {

constexpr double task_ns = 4000;
constexpr int pair_tiles = 16;

// Some tiles of one group.
struct Task {
  int64_t group, begin, end;
  int32_t first_variable;
};

// parallel_for, where each worker starts on the same share of the tasks in every call and only
// then helps the others. Messages thus stay in one core's cache from sweep to sweep.
template <class Body> void parallel_by_shares(int64_t n, double total_ns, const Body& body) {
  const int shares = total_ns < parallel_threshold_ns ? 1 : max_workers();
  constexpr int line = 8;
  Buffer<int64_t> next(shares * line);
  for (int share = 0; share < shares; share++) next[share * line] = n * share / shares;
  parallel_for(shares, total_ns, [&](int64_t, int worker) {
    for (int turn = 0; turn < shares; turn++) {
      const int share = (worker + turn) % shares;
      const int64_t end = n * (share + 1) / shares;
      for (int64_t i; (i = atomic_add(next[share * line], 1)) < end; check_interrupt())
        body(i, worker);
    }
  });
}

// The schedule, laid out in tiles of `width` factors. A short last tile repeats its last factor.
struct Layout {
  const int32_t* starts;  // the first cell of each variable, and the end
  int64_t n_variables, n_edges = 0, widest = 0;
  int64_t tables = 0, memories = 0, tiled_tables = 0, tiled_memories = 0, tiled_slots = 0;
  double factor_ns = 0;
  std::vector<Group> groups;
  std::vector<Task> tasks;

  Layout(const Array& first_cells, const Array& header, const Array& variables, int width)
      : starts(first_cells.data<int32_t>()), n_variables(first_cells.size() - 1) {
    for (int64_t g = 0; g < header.size() / 3; g++) {
      const int64_t* row = header.data<int64_t>() + 3 * g;
      require(row[0] >= 2 && row[0] <= max_arity && row[1] > 0, "a group has an invalid shape");
      require(n_edges + row[0] * row[1] <= variables.size(), "the schedule is too short");
      add_group(int(row[0]), row[1], row[2], variables.data<int32_t>() + n_edges, width);
    }
    require(tiled_memories <= INT32_MAX, "too many links");
    // A worker's share of the factors should touch its share of the variables.
    if (tasks.empty()) return;
    qsort(tasks.data(), tasks.size(), sizeof(Task), [](const void* a, const void* b) {
      return ((const Task*)a)->first_variable - ((const Task*)b)->first_variable;
    });
  }

  int size_of(int64_t variable) const { return starts[variable + 1] - starts[variable]; }

  void add_group(int arity, int64_t count, bool shared, const int32_t* variables, int width) {
    Group group{arity,  {},     count,    1,            0,              shared,     variables,
                tables, memories, tiled_tables, tiled_memories, tiled_slots};
    for (int j = 0; j < arity; j++) {
      group.sizes[j] = size_of(variables[j]);
      group.cells *= group.sizes[j], group.width += group.sizes[j];
    }
    int64_t tiles = (count + width - 1) / width;
    n_edges += count * arity;
    tables += (shared ? 1 : count) * group.cells;
    memories += count * group.width;
    tiled_tables += shared ? (group.cells + 1 + width) / width * width
                           : tiles * width * (group.cells + 2);
    tiled_memories += tiles * width * group.width;
    tiled_slots += tiles * width * arity;
    widest = group.width > widest ? group.width : widest;
    double tile_ns = 0.5 * group.cells + 8.0 * group.width;
    int64_t step = int64_t(task_ns / tile_ns) + 1;
    for (int64_t begin = 0; begin < tiles; begin += step) {
      int64_t end = begin + step < tiles ? begin + step : tiles;
      tasks.push_back({int64_t(groups.size()), begin, end, variables[begin * width * arity]});
    }
    factor_ns += tiles * tile_ns;
    groups.push_back(group);
  }
};

template <class T> class Sweeps {
  typedef Vec<T> V;
  static constexpr int W = lanes<T>;

  const Layout& layout;
  const T *prior, *log_tables;
  T* totals;
  const bool maximise;
  Buffer<T> tables, memories;
  Buffer<int32_t> slots;              // for each tile, slot and lane: the variable's first cell
  Buffer<int32_t> first_link, links;  // for each variable: where its incoming messages start
  Buffer<V> scratch;
  Buffer<double> results;  // one for each task

 public:
  Sweeps(const Layout& layout, const T* prior, const T* log_tables, T* totals, bool maximise)
      : layout(layout), prior(prior), log_tables(log_tables), totals(totals), maximise(maximise),
        tables(layout.tiled_tables), memories(layout.tiled_memories), slots(layout.tiled_slots),
        first_link(layout.n_variables + 2, 0), links(layout.n_edges),
        scratch(5 * layout.widest * max_workers()), results(layout.tasks.size()) {
    for (const Group& group : layout.groups)
      if (group.shared) prepare_shared(group);
    for_each_tile([&](const Group& group, int64_t tile) { prepare_tile(group, tile); });
    index_links();
  }

  void read_memories(const T* source) {
    for_each_tile([&](const Group& group, int64_t tile) {
      int64_t starts[W];
      for (int i = 0; i < W; i++) starts[i] = factor_at(group, tile, i) * group.width;
      for (int64_t k = 0; k < group.width; k++)
        memory_of(group, tile)[k] = gather(source + group.memory + k, starts);
    });
    update_variables();
  }

  void write_memories(T* target) {
    for_each_tile([&](const Group& group, int64_t tile) {
      for (int i = 0; i < lanes_used(group, tile); i++)
        for (int64_t k = 0; k < group.width; k++)
          target[group.memory + (tile * W + i) * group.width + k] = memory_of(group, tile)[k][i];
    });
  }

  // Returns the largest change of a link.
  T sweep(T damping) {
    for_each_task([&](const Task& task, const Group& group, V* work) {
      return group.shared ? update_factors<SharedTable<T>>(task, group, damping, work)
                          : update_factors<TiledTable<T>>(task, group, damping, work);
    });
    update_variables();
    double residual = 0;
    for (size_t i = 0; i < layout.tasks.size(); i++)
      residual = results[i] > residual ? results[i] : residual;
    return T(residual);
  }

  // The Bethe estimate: the factors' normalisers, less what they count twice of the variables'.
  double log_partition() {
    for_each_task([&](const Task& task, const Group& group, V* work) {
      double sum = 0;
      for (int64_t tile = task.begin; tile < task.end; tile++) {
        V logs = group.shared ? send<SharedTable<T>>(group, tile, work)
                              : send<TiledTable<T>>(group, tile, work);
        for (int i = 0; i < lanes_used(group, tile); i++) sum += logs[i];
      }
      return sum;
    });
    double sum = 0;
    for (size_t i = 0; i < layout.tasks.size(); i++) sum += results[i];
    for (int64_t v = 0; v < layout.n_variables; v++) {
      double own = log_normaliser(totals + layout.starts[v], layout.size_of(v));
      if (own == -infinity<double>) return own;
      sum += (1 - (first_link[v + 1] - first_link[v])) * own;
    }
    return sum;
  }

 private:
  static int lanes_used(const Group& group, int64_t tile) {
    return group.count - tile * W < W ? int(group.count - tile * W) : W;
  }
  static int64_t factor_at(const Group& group, int64_t tile, int lane) {
    return tile * W + lane < group.count ? tile * W + lane : group.count - 1;
  }
  V* memory_of(const Group& group, int64_t tile) const {
    return (V*)&memories[group.tiled_memory] + tile * group.width;
  }
  int32_t* slots_of(const Group& group, int64_t tile) const {
    return &slots[group.tiled_slots + tile * W * group.arity];
  }
  T* table_of(const Group& group, int64_t tile) const {
    return &tables[group.tiled_table + (group.shared ? 0 : tile * W * (group.cells + 2))];
  }
  PlainTable<T> plain_table(const Group& group, int64_t tile, V top) const {
    PlainTable<T> table{log_tables + group.table, {}, group.shared, top};
    for (int i = 0; i < W; i++) table.starts[i] = factor_at(group, tile, i) * group.cells;
    return table;
  }

  template <class Body> void for_each_task(const Body& body) {
    parallel_by_shares(layout.tasks.size(), layout.factor_ns, [&](int64_t i, int worker) {
      const Task& task = layout.tasks[i];
      results[i] = body(task, layout.groups[task.group], &scratch[5 * layout.widest * worker]);
    });
  }

  template <class Body> void for_each_tile(const Body& body) {
    for_each_task([&](const Task& task, const Group& group, V*) {
      for (int64_t tile = task.begin; tile < task.end; tile++) body(group, tile);
      return 0.0;
    });
  }

  // ---- Preparation: tables become weights of at most 1, or for max-product logs of at most 0.

  void prepare_shared(const Group& group) {
    const T* logs = log_tables + group.table;
    T *table = table_of(group, 0), top = -infinity<T>, least = infinity<T>;
    for (int64_t c = 0; c < group.cells; c++) {
      top = logs[c] > top ? logs[c] : top;
      least = logs[c] > -infinity<T> && logs[c] < least ? logs[c] : least;
    }
    if (top == -infinity<T>) top = least = 0;
    for (int64_t c = 0; c < group.cells; c += W) {
      V shifted = load_first(logs + c, group.cells - c < W ? int(group.cells - c) : W, top) - top;
      store(table + c, maximise ? shifted : vexp(shifted));
    }
    table[group.cells] = top, table[group.cells + 1] = least - top;
  }

  void prepare_tile(const Group& group, int64_t tile) {
    for (int j = 0; j < group.arity; j++)
      for (int i = 0; i < W; i++)
        slots_of(group, tile)[j * W + i] =
            layout.starts[group.variables[factor_at(group, tile, i) * group.arity + j]];
    if (group.shared) return;
    PlainTable<T> logs = plain_table(group, tile, V{});
    V *table = (V*)table_of(group, tile), top = splat(-infinity<T>), least = {};
    for (int64_t c = 0; c < group.cells; c++) top = vmax(table[c] = logs[c], top);
    top = finite_or_zero(top);
    for (int64_t c = 0; c < group.cells; c++) {
      V shifted = table[c] - top;
      least = vmin(finite_or_zero(shifted), least);
      table[c] = maximise ? shifted : vexp(shifted);
    }
    table[group.cells] = top, table[group.cells + 1] = least;
  }

  // A counting sort of the links by variable, so that no two threads add to one total.
  void index_links() {
    for (const Group& group : layout.groups)
      for (int64_t e = 0; e < group.count * group.arity; e++) first_link[group.variables[e] + 2]++;
    for (int64_t v = 0; v < layout.n_variables; v++) first_link[v + 2] += first_link[v + 1];
    for (const Group& group : layout.groups) {
      for (int64_t f = 0; f < group.count; f++) {
        int64_t position = group.tiled_memory + f / W * W * group.width + f % W;
        for (int j = 0; j < group.arity; position += group.sizes[j++] * W)
          links[first_link[group.variables[f * group.arity + j] + 1]++] = int32_t(position);
      }
    }
  }

  // ---- Factors.

  // Leaves a tile's fresh log messages at the start of `work`, and returns its log normalisers.
  template <class Table> __attribute__((noinline)) V send(const Group& group, int64_t tile, V* work) {
    V *out = work, *logs = work + group.width, *weights = logs + group.width;
    const Table table{table_of(group, tile)};
    const V top = table[group.cells], shift = receive(group, tile, logs) + top;
    if (maximise) return shift + contract<MaxPlus<T>>(group, table, logs, out);

    for (int64_t k = 0; k < group.width; k++) weights[k] = vexp(logs[k]);
    V sum = contract<Linear<T>>(group, table, weights, out), least = out[0];
    for (int64_t k = 1; k < group.width; k++) least = vmin(out[k], least);
    Mask<T> small = least < Limits<T>::floor;
    if (any_lane(small)) {
      V smallest_term = table[group.cells + 1] + smallest_product(group, logs);
      if (any_lane(small & (smallest_term < Limits<T>::log_floor)))
        return shift + send_in_log_space(group, plain_table(group, tile, top), work);
    }
    for (int64_t k = 0; k < group.width; k++) out[k] = vlog(out[k]);
    return shift + vlog(sum);
  }

  __attribute__((noinline)) static V send_in_log_space(const Group& group,
                                                       const PlainTable<T>& table, V* work) {
    auto* sums = (typename Scaled<T>::Value*)(work + 3 * group.width);
    auto sum = contract<Scaled<T>>(group, table, work + group.width, sums);
    for (int64_t k = 0; k < group.width; k++) work[k] = Scaled<T>::log_of(sums[k]);
    return Scaled<T>::log_of(sum);
  }

  // What each variable says to the factor: its total less the factor's own message. Where that
  // is 0/0 it is taken as 0, which changes only the weights of states that are already ruled out.
  SIGMA_INLINE V receive(const Group& group, int64_t tile, V* logs) const {
    const V* memory = memory_of(group, tile);
    V shift = {};
    for (int j = 0; j < group.arity; j++) {
      const int32_t* index = slots_of(group, tile) + j * W;
      const int n = group.sizes[j];
      for (int s = 0; s < n; s++)
        logs[s] = vmax(gather(totals + s, index) - memory[s], splat(-infinity<T>));
      shift += shift_to_top(logs, n);
      logs += n, memory += n;
    }
    return shift;
  }

  // These three return the largest change of a link.

  template <class Table>
  double update_factors(const Task& task, const Group& group, T damping, V* work) {
    const bool pairs = !maximise && group.arity == 2 && group.sizes[0] == 2 && group.sizes[1] == 2;
    V residual = {};
    for (int64_t tile = task.begin; tile < task.end; tile += pairs ? pair_tiles : 1) {
      const int n = task.end - tile < pair_tiles ? int(task.end - tile) : pair_tiles;
      residual = vmax(pairs ? update_pairs<Table>(group, tile, n, damping, work)
                            : update_tile<Table>(group, tile, damping, work),
                      residual);
    }
    return max_lanes(residual);
  }

  template <class Table> V update_tile(const Group& group, int64_t tile, T damping, V* work) {
    send<Table>(group, tile, work);
    V *memory = memory_of(group, tile), *fresh = work, residual = {};
    for (int j = 0; j < group.arity; j++) {
      const int n = group.sizes[j];
      shift_to_top(fresh, n);
      for (int s = 0; s < n; s++) fresh[s] = saturate(fresh[s]);
      residual = vmax(write_link(memory, fresh, n, damping), residual);
      fresh += n, memory += n;
    }
    return residual;
  }

  // Each step runs over all n tiles, because one tile alone is a long chain of dependent steps.
  template <class Table> V update_pairs(const Group& group, int64_t tile, int n, T damping, V* work) {
    V *memory = memory_of(group, tile), odds[2 * pair_tiles], lesser[2 * pair_tiles], residual = {};
    const int32_t* index = slots_of(group, tile);
    bool plain[pair_tiles];
    for (int k = 0; k < 2 * n; k++) odds[k] = incoming_odds(totals, index + k * W, memory + 2 * k);
    for (int k = 0; k < 2 * n; k++) lesser[k] = vexp(-vabs(odds[k]));
    for (int t = 0; t < n; t++)
      plain[t] = outgoing_odds(Table{table_of(group, tile + t)}, odds + 2 * t, lesser + 2 * t);
    for (int k = 0; k < 2 * n; k++) odds[k] = vlog(odds[k]);
    for (int k = 0; k < 2 * n; k++)
      if (plain[k / 2]) residual = vmax(write_odds(memory + 2 * k, odds[k], damping), residual);
    for (int t = 0; t < n; t++)
      if (!plain[t]) residual = vmax(update_tile<Table>(group, tile + t, damping, work), residual);
    return residual;
  }

  // ---- Variables.

  void update_variables() {
    const int64_t n = layout.n_variables;
    const double total_ns = 0.4 * layout.memories + layout.starts[n];
    const int64_t tasks = int64_t(total_ns / task_ns) + 1;
    parallel_by_shares(tasks, total_ns,
                       [&](int64_t i, int) { add_messages(n * i / tasks, n * (i + 1) / tasks); });
  }

  void add_messages(int64_t begin, int64_t end) {
    const T *incoming = memories.data(), *base = prior;
    const int32_t *starts = layout.starts, *firsts = first_link.data(), *link = links.data();
    T* sums = totals;
    for (int64_t v = begin; v < end; v++) {
      const int32_t first = firsts[v], last = firsts[v + 1], stop = starts[v + 1];
      const T* state = incoming;
      int32_t cell = starts[v];
      for (; cell + 1 < stop; cell += 2, state += 2 * W) {
        T a = base[cell], b = base[cell + 1];
        for (int32_t e = first; e < last; e++) a += state[link[e]], b += state[link[e] + W];
        sums[cell] = a, sums[cell + 1] = b;
      }
      if (cell < stop) {
        T a = base[cell];
        for (int32_t e = first; e < last; e++) a += state[link[e]];
        sums[cell] = a;
      }
    }
  }

  double log_normaliser(const T* logs, int n) const {
    double top = -infinity<double>, sum = 0;
    for (int s = 0; s < n; s++) top = logs[s] > top ? logs[s] : top;
    if (maximise || top == -infinity<double>) return top;
    for (int s = 0; s < n; s++) sum += logs[s] == top ? 1 : __builtin_exp(logs[s] - top);
    return top + __builtin_log(sum);
  }
};

template <class T> PyObject* run_as(Arguments args) {
  Array starts = contiguous<int32_t>(args[0]), header = contiguous<int64_t>(args[1]);
  Array variables = contiguous<int32_t>(args[2]);
  const bool maximise = args.flag(3);
  const int64_t capacity = args.integer(4), limit = args.integer(10);
  Array prior = contiguous<T>(args[5]), tables = contiguous<T>(args[6]);
  Array before = contiguous<T>(args[7]);
  const T damping = T(args.real(8)), epsilon = T(args.real(9));

  const Layout layout(starts, header, variables, lanes<T>);
  require(prior.size() == layout.starts[layout.n_variables] && tables.size() == layout.tables &&
              before.size() == layout.memories,
          "the arrays do not fit the schedule");
  Array after = empty<T>({layout.memories}), totals = empty<T>({prior.size()});
  Array residuals = empty<T>({capacity}), log_partition = empty<T>(0, nullptr);
  without_gil([&] {
    Sweeps<T> sweeps(layout, prior.data<T>(), tables.data<T>(), totals.data<T>(), maximise);
    sweeps.read_memories(before.data<T>());
    T* history = residuals.data<T>();
    for (int64_t i = 0; i < capacity; i++) history[i] = not_a_number<T>;
    for (int64_t i = 0; i < limit && i < capacity; i++) {
      check_interrupt();
      if ((history[i] = sweeps.sweep(damping)) <= epsilon) break;
    }
    sweeps.write_memories(after.data<T>());
    *log_partition.data<T>() = T(sweeps.log_partition());
  });
  return tuple_of(after, totals, residuals, log_partition);
}

PyObject* run(Arguments args) {
  return is_float32(args[5]) ? run_as<float>(args) : run_as<double>(args);
}

}  // namespace

SIGMA_MODULE(SIGMA_FUNCTION(run))
