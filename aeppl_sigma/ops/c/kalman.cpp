// A batch of Gaussian chains: likelihoods, moments, gradients and draws.
#include "binding.h"
#include "kalman.h"

using namespace sigma;

namespace {

// As in kalman/reference.py.
enum Goal { likelihood, filtered, smoothed, gradient, draws, last };

// The model's arrays, the mask, and what the goal needs.
constexpr int n_model = 10, n_inputs = n_model + 2, data_position = 6;

// An array whose first `depth` axes broadcast to those of the batch. The next is that of time.
template <class T>
Series<T> item(const Array& array, int depth, const int64_t* batch, int64_t index) {
  T* data = array.data<T>();
  for (int axis = depth - 1; axis >= 0; index /= batch[axis--])
    data += index % batch[axis] * array.stride(axis);
  return {data, array.ndim() > depth ? array.stride(depth) : 0};
}

StateSpace model_item(const Array* arrays, int depth, const int64_t* batch, int64_t index) {
  auto at = [&](int i) { return item<double>(arrays[i], depth, batch, index); };
  return {at(0), at(1), at(2), at(3), at(4), at(5), at(6), at(7), at(8), at(9)};
}

// Zeros of the batch's shape, followed by `count` more axes.
Array batch_zeros(int depth, const int64_t* batch, int count, const int64_t* own) {
  int64_t shape[NPY_MAXDIMS + 3];
  for (int axis = 0; axis < depth + count; axis++)
    shape[axis] = axis < depth ? batch[axis] : own[axis - depth];
  return zeros<double>(depth + count, shape);
}

// run(goal, *model, mask, given) -> a tuple of arrays, each with the axes of the whole batch.
// `given` holds probes, weights or noise. The caller has checked the shapes.
PyObject* run(Arguments args) {
  Goal goal = Goal(args.integer(0));
  Array in[n_inputs], out[n_model];
  for (int i = 0; i < n_inputs; i++)
    in[i] = i == n_model ? contiguous<bool>(args[1 + i]) : contiguous<double>(args[1 + i]);
  const Array& given = in[n_model + 1];
  int depth = in[0].ndim() - 1;
  int64_t d = in[0].shape(depth), steps = in[data_position].shape(depth);
  int64_t k = in[data_position].shape(depth + 1), batch[NPY_MAXDIMS], count = 1;
  for (int axis = 0; axis < depth; count *= batch[axis++]) {
    batch[axis] = 1;
    for (const Array& array : in)
      batch[axis] = array.shape(axis) != 1 ? array.shape(axis) : batch[axis];
  }

  bool measures = goal == filtered || goal == smoothed;
  int64_t width = measures ? given.shape(depth + 1) : d;
  int n_out = goal == gradient ? n_model : goal == last ? 3 : 1 + measures;
  for (int i = 0; i < n_out; i++) {
    int64_t own[3] = {goal == last ? d : steps, width};
    int n_own = goal == gradient ? in[i].ndim() - depth : goal == likelihood || goal == last ? i : 2;
    for (int axis = 0; goal == gradient && axis < n_own; axis++)
      own[axis] = in[i].shape(depth + axis);
    out[i] = batch_zeros(depth, batch, n_own, own);
  }

  int64_t n_tasks = count < 4 * max_workers() ? count : 4 * max_workers();
  double total_ns = double(count) * steps * (60 + (d + k) * (d + k));
  Traced traced = goal == smoothed || goal == draws ? last_step : no_source;
  auto work = [&](int64_t task, int) {
    Kalman kalman(steps, d, k, goal == gradient ? all_sources : traced);
    for (int64_t i = count * task / n_tasks; i < count * (task + 1) / n_tasks; i++) {
      Series<double> own = item<double>(given, depth, batch, i);
      if (goal == gradient && *own.data == 0) continue;
      double* result = item<double>(out[0], depth, batch, i).data;
      double value = kalman.filter(model_item(in, depth, batch, i),
                                   item<const bool>(in[n_model], depth, batch, i));
      if (goal == likelihood || goal == last) *result = value;
      if (goal == likelihood || value == -infinity<double>) continue;
      if (goal == last)
        kalman.last_state(item<double>(out[1], depth, batch, i).data,
                          item<double>(out[2], depth, batch, i).data);
      else if (measures)
        kalman.moments(own, width, result, item<double>(out[1], depth, batch, i).data);
      else if (goal == draws) kalman.draw(own.data, result);
      else kalman.differentiate(*own.data, model_item(out, depth, batch, i));
    }
  };
  without_gil([&] { parallel_for(n_tasks, total_ns, work); });
  if (goal == gradient)
    return tuple_of(out[0], out[1], out[2], out[3], out[4], out[5], out[6], out[7], out[8], out[9]);
  if (goal == last) return tuple_of(out[0], out[1], out[2]);
  return measures ? tuple_of(out[0], out[1]) : tuple_of(out[0]);
}

}  // namespace

SIGMA_MODULE(SIGMA_FUNCTION(run))
