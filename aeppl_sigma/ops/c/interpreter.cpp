// The kernel of every contraction and fused expression.
#include "binding.h"
#include "interpreter.h"
#include "recurrence.h"
#include "segments.h"
#include "tape.h"
#include "triangular.h"

using namespace sigma;

// In the plan this is followed by the constants; each input's type, ndim, shape and strides; each
// output's ndim and shape; and the stages.
struct Header {
  int64_t single, n_inputs, n_outputs, n_constants, n_stages, scratch_bytes, total_ns;
};

// The data of an input, or null unless it is laid out as `words` expects. Moves `words` on.
// A NumPy scalar is copied to `spare`.
static char* matching_data(PyObject* object, const int64_t*& words, int64_t* spare) {
  if (!PyArray_Check(object)) {
    if (!PyArray_IsScalar(object, Generic)) return nullptr;
    PyArray_Descr* dtype = PyArray_DescrFromScalar(object);
    bool matches = dtype && dtype->type_num == *words++ && *words++ == 0;
    Py_XDECREF(dtype);
    if (matches) PyArray_ScalarAsCtype(object, spare);
    return matches ? (char*)spare : nullptr;
  }
  PyArrayObject* array = (PyArrayObject*)object;
  int ndim = PyArray_NDIM(array);
  if (PyArray_TYPE(array) != *words++ || ndim != *words++ || !PyArray_ISBEHAVED_RO(array))
    return nullptr;
  for (int axis = 0; axis < ndim; axis++)
    if (PyArray_DIM(array, axis) != words[axis] ||
        (words[axis] > 1 && PyArray_STRIDE(array, axis) != words[ndim + axis]))
      return nullptr;
  words += 2 * ndim;
  return PyArray_BYTES(array);
}

// The output, a tuple of several, or null if the plan is for other inputs.
static PyObject* run_plan(const Header& plan, PyObject* inputs) {
  if (PyTuple_GET_SIZE(inputs) != plan.n_inputs) return nullptr;
  const int64_t* words = (const int64_t*)(&plan + 1);

  Buffer<char*> arrays(2 + plan.n_inputs + plan.n_outputs);
  Buffer<int64_t> scalars(plan.n_inputs);
  char** next = arrays.data() + 1;
  *next++ = (char*)words;
  words += plan.n_constants;
  for (int64_t i = 0; i < plan.n_inputs; i++)
    if (!(*next++ = matching_data(PyTuple_GET_ITEM(inputs, i), words, &scalars[i]))) return nullptr;

  struct Owned {
    PyObject* object;
    ~Owned() { Py_XDECREF(object); }
  } results{PyTuple_New(plan.n_outputs)};
  if (!results.object) throw PythonError{};
  for (int64_t i = 0; i < plan.n_outputs; i++, words += 1 + words[0]) {
    Array result = allocate(plan.single ? NPY_FLOAT32 : NPY_FLOAT64, words[0], words + 1, false);
    *next++ = result.data<char>();
    PyTuple_SET_ITEM(results.object, i, result.release());
  }
  Buffer<char> scratch(plan.scratch_bytes);
  arrays[0] = scratch.data();

  auto stages = plan.single ? run_stages<float> : run_stages<double>;
  auto work = [&] { stages((const Stage*)words, plan.n_stages, arrays.data()); };
  if (plan.total_ns < parallel_threshold_ns) work();
  else without_gil(work);
  return Py_NewRef(plan.n_outputs == 1 ? PyTuple_GET_ITEM(results.object, 0) : results.object);
}

// run(plans, inputs) runs the first plan that is for such inputs, and gives None if there is none.
static PyObject* run(Arguments args) {
  require(PyTuple_Check(args[0]) && PyTuple_Check(args[1]), "expected tuples of plans and inputs");
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(args[0]); i++) {
    const char* plan = PyBytes_AsString(PyTuple_GET_ITEM(args[0], i));
    if (!plan) throw PythonError{};
    if (PyObject* result = run_plan(*(const Header*)plan, args[1])) return result;
  }
  Py_RETURN_NONE;
}

// The names of the instructions in the order of their opcodes, and the bytes in a vector.
static PyObject* describe(Arguments) {
#define SIGMA_WORD(name) #name " "
  return Py_BuildValue("si", SIGMA_INSTRUCTIONS(SIGMA_WORD), SIGMA_VECTOR_BYTES);
}

// In this module because its users need both, and another would be another compiler run.
static PyObject* segment_sum(Arguments args) {
  return is_float32(args[0]) ? segment_sum_as<float>(args) : segment_sum_as<double>(args);
}

SIGMA_MODULE(SIGMA_FUNCTION(run), SIGMA_FUNCTION(describe), SIGMA_FUNCTION(segment_sum),
             SIGMA_FUNCTION(recur), SIGMA_FUNCTION(cholesky), SIGMA_FUNCTION(solve_triangular),
             SIGMA_FUNCTION(replay))
