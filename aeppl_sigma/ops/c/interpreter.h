// Runs a stage of a plan: a nest of loops over tiles, each fetched, computed and reduced.
// The words of a plan are written by fusion/assembler.py.
#pragma once

#include "buffer.h"
#include "threads.h"
#include "tiles.h"

namespace sigma {

constexpr int max_loops = 40;
constexpr int64_t streamed_bytes = 1 << 20;  // a larger input is taken to be out of cache

// In the plan this is followed by its loops, loads, instructions and stores.
struct Stage {
  int64_t condition;  // unless negative, where in scratch a value is that must not be 0
  int64_t total_ns, n_loops, row_loop, column_loop, split_loop, n_tasks;
  int64_t n_loads, n_instructions, n_stores, n_registers;

  struct Loop {
    int64_t extent, block;
  };
  struct Instruction {
    int64_t opcode, result, a, b, c;
  };
  // A load or a store, followed by its stride in bytes along each loop.
  struct Access {
    int64_t array, offset, slot;
    int64_t kind;   // an Element for a load, a Reduction for a store
    int64_t reach;  // for a load, where the array ends; for a store, the step from task to task
    const int64_t* strides() const { return (const int64_t*)(this + 1); }
  };

  const Loop* loops() const { return (const Loop*)(this + 1); }
  const Access* after(const Access* access, int64_t count = 1) const {
    return (const Access*)((const char*)access + count * (sizeof(Access) + 8 * n_loops));
  }
  const Access* loads() const { return (const Access*)(loops() + n_loops); }
  const Instruction* instructions() const { return (const Instruction*)after(loads(), n_loads); }
  const Access* stores() const { return (const Access*)(instructions() + n_instructions); }
  const Stage* next() const { return (const Stage*)after(stores(), n_stores); }
};

// One task's walk over its tiles.
template <class T> class Walk {
 public:
  Walk(const Stage& stage, char* const* arrays, int64_t task)
      : stage_(stage),
        arrays_(arrays),
        task_(task),
        size_(register_size(stage)),
        memory_((stage.n_registers + LogSumExp<T>::registers) * size_ +
                stage.n_registers * sizeof(Slot) / sizeof(T)),
        slots_((Slot*)&memory_[(stage.n_registers + LogSumExp<T>::registers) * size_]) {
    for (int l = 0; l < stage.n_loops; l++) at_[l] = from_[l] = 0, to_[l] = stage.loops()[l].extent;
    if (stage.n_tasks > 1) {
      int64_t l = stage.split_loop;
      auto [extent, block] = stage.loops()[l];
      int64_t blocks = (extent + block - 1) / block;
      at_[l] = from_[l] = blocks * task / stage.n_tasks * block;
      if (task + 1 < stage.n_tasks) to_[l] = blocks * (task + 1) / stage.n_tasks * block;
    }
    for (int64_t i = 0; i < stage.n_loads; i++) slots_[i].source = nullptr;
  }

  void run() {
    int64_t count = 0;
    do {
      if (++count % 256 == 0) check_interrupt();
      rows_ = length(stage_.row_loop), columns_ = length(stage_.column_loop);
      load_tile();
      compute_tile();
      store_tile();
    } while (advance());
  }

 private:
  struct Slot {
    Operand operand;
    const char* source;  // with the next two, what a load fetched last
    int64_t rows, columns;
  };

  // With some to spare, so that registers do not all begin in the same set of the cache.
  static int64_t register_size(const Stage& stage) {
    int64_t columns = round_up_to_lanes<T>(stage.loops()[stage.column_loop].block);
    return stage.loops()[stage.row_loop].block * columns + 192 / sizeof(T);
  }

  int64_t length(int64_t l) const {
    int64_t block = stage_.loops()[l].block;
    return to_[l] - at_[l] < block ? to_[l] - at_[l] : block;
  }

  bool advance() {
    for (int64_t l = stage_.n_loops; l--; at_[l] = from_[l])
      if ((at_[l] += stage_.loops()[l].block) < to_[l]) return true;
    return false;
  }

  Window window(const Stage::Access& access) const {
    const int64_t* strides = access.strides();
    char* start = arrays_[access.array] + access.offset;
    for (int64_t l = 0; l < stage_.n_loops; l++) start += at_[l] * strides[l];
    return {start, strides[stage_.row_loop], strides[stage_.column_loop], rows_, columns_};
  }

  void load_tile() {
    const Stage::Access* load = stage_.loads();
    for (int64_t i = 0; i < stage_.n_loads; i++, load = stage_.after(load)) {
      Window w = window(*load);
      Slot& slot = slots_[i];
      if (slot.source == w.start && slot.rows == rows_ && slot.columns == columns_) continue;
      const char* end = arrays_[load->array] + load->reach;
      if (load->reach > streamed_bytes) {
        ahead_ = w.start + (rows_ > 1 ? rows_ * w.row_step : columns_ * w.column_step);
      }
      slot = {fetch(w, load->kind, end, &memory_[i * size_]), w.start, rows_, columns_};
    }
  }

  void compute_tile() {
    // The last register of a logsumexp holds nothing from one tile to the next.
    T* spare = &memory_[(stage_.n_registers + LogSumExp<T>::registers - 1) * size_];
    const Stage::Instruction* step = stage_.instructions();
    for (int64_t i = 0; i < stage_.n_instructions; i++, step++)
      slots_[step->result].operand = execute(
          step->opcode, slots_[step->a].operand, slots_[step->b].operand, slots_[step->c].operand,
          &memory_[step->result * size_], spare, rows_, round_up_to_lanes<T>(columns_));
  }

  void store_tile() {
    typedef Vec<T> V;
    const Stage::Access* store = stage_.stores();
    for (int64_t i = 0; i < stage_.n_stores; i++, store = stage_.after(store)) {
      Window to = window(*store);
      to.start += task_ * store->reach;
      bool first = true, last = true;  // of the tiles that add to these results
      for (int64_t l = 0; l < stage_.n_loops; l++)
        if (!store->strides()[l]) first &= at_[l] == from_[l], last &= at_[l] + length(l) == to_[l];
      const Operand& x = slots_[store->slot].operand;
      if (store->kind == reduce_sum) {
        add_to<T>(x, to, first);
      } else if (store->kind == reduce_logadd) {
        accumulate(x, to, first, T(0), [](V a, V b) { return logadd(a, b); });
      } else if (store->kind == reduce_max) {
        accumulate(x, to, first, -infinity<T>, [](V a, V b) { return maximum(a, b); });
      } else {
        // Such a store is alone in its stage, and its reduced loops are the innermost.
        LogSumExp<T> running(&memory_[stage_.n_registers * size_], size_, ahead_);
        if (to.column_step) running.add_columns(x, to, first);
        else running.add_rows(x, to, first);
        if (last) running.finish(to);
      }
    }
  }

  const Stage& stage_;
  char* const* arrays_;
  int64_t task_, size_, rows_, columns_;
  Buffer<T> memory_;
  Slot* slots_;
  const char* ahead_ = (const char*)memory_.data();  // a guess at the next tile of a large input
  int64_t at_[max_loops], from_[max_loops], to_[max_loops];
};

// The first of `arrays` is the scratch area.
template <class T> void run_stages(const Stage* stage, int64_t count, char* const* arrays) {
  for (; count--; stage = stage->next()) {
    if (stage->condition >= 0 && *(const T*)(arrays[0] + stage->condition) == 0) continue;
    auto walk = [&](int64_t task, int) { Walk<T>(*stage, arrays, task).run(); };
    parallel_for(stage->n_tasks, stage->total_ns, walk);
  }
}

}  // namespace sigma
