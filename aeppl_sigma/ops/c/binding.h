// What makes a kernel a Python module. Include it first. A whole module:
//
//   static PyObject* twice(sigma::Arguments args) {
//     sigma::Array x = sigma::contiguous<double>(args[0]);
//     sigma::Array y = sigma::empty<double>({x.size()});
//     sigma::without_gil([&] { ... x.data<double>() ... y.data<double>() ... });
//     return y.release();
//   }
//   SIGMA_MODULE(SIGMA_FUNCTION(twice))
//
// Errors are C++ exceptions, which become Python's on the way out.
#pragma once

#define PY_SSIZE_T_CLEAN
#define NPY_NO_DEPRECATED_API NPY_1_7_API_VERSION
#define NPY_TARGET_VERSION NPY_1_22_API_VERSION
#include <Python.h>
#include <numpy/arrayobject.h>

#include <initializer_list>
#include <new>

#include "buffer.h"
#include "recycling.h"
#include "threads.h"

namespace sigma {

struct PythonError {};  // Python's error is already set
struct Invalid {        // becomes a ValueError
  const char* message;
};

inline void require(bool condition, const char* message) {
  if (!condition) throw Invalid{message};
}

template <class T> constexpr int type_number = NPY_NOTYPE;
template <> inline constexpr int type_number<double> = NPY_FLOAT64;
template <> inline constexpr int type_number<float> = NPY_FLOAT32;
template <> inline constexpr int type_number<int64_t> = NPY_INT64;
template <> inline constexpr int type_number<int32_t> = NPY_INT32;
template <> inline constexpr int type_number<uint8_t> = NPY_UINT8;
template <> inline constexpr int type_number<bool> = NPY_BOOL;

// An owned reference to an array. Create and destroy it only while holding the GIL.
class Array {
 public:
  Array() = default;
  explicit Array(PyObject* owned) : array_((PyArrayObject*)owned) {
    if (!owned) throw PythonError{};
  }
  Array(Array&& other) noexcept : array_(other.array_) { other.array_ = nullptr; }
  Array& operator=(Array&& other) noexcept {
    PyArrayObject* mine = array_;
    array_ = other.array_;
    other.array_ = mine;
    return *this;
  }
  ~Array() { Py_XDECREF(array_); }

  explicit operator bool() const { return array_; }
  template <class T> T* data() const { return (T*)PyArray_DATA(array_); }
  int ndim() const { return PyArray_NDIM(array_); }
  int64_t shape(int axis) const { return PyArray_DIM(array_, axis); }
  int64_t size() const { return PyArray_SIZE(array_); }
  // In elements, and 0 along an axis of length 1, so that it broadcasts.
  int64_t stride(int axis) const {
    return shape(axis) == 1 ? 0 : PyArray_STRIDE(array_, axis) / PyArray_ITEMSIZE(array_);
  }
  // Hands the reference to the caller; None for an Array that holds nothing.
  PyObject* release() {
    PyObject* object = array_ ? (PyObject*)array_ : Py_NewRef(Py_None);
    array_ = nullptr;
    return object;
  }

 private:
  PyArrayObject* array_ = nullptr;
};

inline Array convert(PyObject* object, int type, int flags) {
  PyArrayObject* array = (PyArrayObject*)object;
  if (PyArray_CheckExact(object) && PyArray_TYPE(array) == type && PyArray_ISNOTSWAPPED(array) &&
      PyArray_CHKFLAGS(array, flags))
    return Array(Py_NewRef(object));
  flags |= NPY_ARRAY_FORCECAST | NPY_ARRAY_ENSUREARRAY;
  return Array(PyArray_FromAny(object, PyArray_DescrFromType(type), 0, 0, flags, nullptr));
}

// `object` as an array of T, copied only if need be: in C order, or with whatever strides it has.
template <class T> Array contiguous(PyObject* object) {
  return convert(object, type_number<T>, NPY_ARRAY_ALIGNED | NPY_ARRAY_C_CONTIGUOUS);
}
template <class T> Array strided(PyObject* object) {
  return convert(object, type_number<T>, NPY_ARRAY_ALIGNED);
}

inline bool is_float32(PyObject* object) {
  return PyArray_Check(object) ? PyArray_TYPE((PyArrayObject*)object) == NPY_FLOAT32
                               : PyArray_IsScalar(object, Float32);
}

inline Array allocate(int type, int ndim, const int64_t* shape, bool zeroed) {
  require(ndim <= NPY_MAXDIMS, "too many axes");
  npy_intp dims[NPY_MAXDIMS];
  double items = 1;
  for (int axis = 0; axis < ndim; axis++) items *= dims[axis] = shape[axis];
  auto make = [&] {
    return zeroed ? PyArray_ZEROS(ndim, dims, type, 0) : PyArray_SimpleNew(ndim, dims, type);
  };
  return Array(items * 8 < Recycler::smallest ? make() : Recycler::with(make));
}

template <class T> Array empty(int ndim, const int64_t* shape) {
  return allocate(type_number<T>, ndim, shape, false);
}
template <class T> Array zeros(int ndim, const int64_t* shape) {
  return allocate(type_number<T>, ndim, shape, true);
}
template <class T> Array empty(std::initializer_list<int64_t> shape) {
  return empty<T>(int(shape.size()), shape.begin());
}
template <class T> Array zeros(std::initializer_list<int64_t> shape) {
  return zeros<T>(int(shape.size()), shape.begin());
}

// A tuple that takes over these arrays.
template <class... Arrays> PyObject* tuple_of(Arrays&&... arrays) {
  PyObject* tuple = PyTuple_New(sizeof...(arrays));
  if (!tuple) throw PythonError{};
  Py_ssize_t position = 0;
  (PyTuple_SetItem(tuple, position++, arrays.release()), ...);
  return tuple;
}

struct Arguments {
  PyObject* const* items;
  Py_ssize_t count;

  PyObject* operator[](Py_ssize_t i) const {
    require(i < count, "too few arguments");
    return items[i];
  }
  int64_t integer(Py_ssize_t i) const { return checked(PyLong_AsLongLong((*this)[i])); }
  double real(Py_ssize_t i) const { return checked(PyFloat_AsDouble((*this)[i])); }
  bool flag(Py_ssize_t i) const { return checked(PyObject_IsTrue((*this)[i])); }

 private:
  template <class T> static T checked(T value) {
    if (value == -1 && PyErr_Occurred()) throw PythonError{};
    return value;
  }
};

// While this lives, other Python threads run, and check_interrupt notices Ctrl-C.
class ReleasedGil : Call {
 public:
  ReleasedGil() : state_(PyEval_SaveThread()), before_(current_call) {
    should_stop = [](Call* call) {
      ReleasedGil* self = static_cast<ReleasedGil*>(call);
      PyEval_RestoreThread(self->state_);
      bool raised = PyErr_CheckSignals() < 0;
      self->state_ = PyEval_SaveThread();
      return raised;
    };
    current_call = this;
  }
  ~ReleasedGil() {
    current_call = before_;
    PyEval_RestoreThread(state_);
  }

 private:
  PyThreadState* state_;
  Call* before_;
};

// Runs `work`, which must touch no Python object, without the GIL.
template <class Work> void without_gil(const Work& work) {
  ReleasedGil released;
  work();
}

inline PyObject* call_guarded(PyObject* (*function)(Arguments), Arguments arguments) {
  try {
    return function(arguments);
  } catch (const Invalid& error) {
    PyErr_SetString(PyExc_ValueError, error.message);
  } catch (...) {
    // PythonError and Cancelled have set theirs. All else that kernels throw is a failed allocation.
    if (!PyErr_Occurred()) PyErr_NoMemory();
  }
  return nullptr;
}

template <PyObject* (*function)(Arguments)>
PyObject* entry_point(PyObject*, PyObject* const* items, Py_ssize_t count) {
  return call_guarded(function, {items, count});
}

// Adopts the pool in a capsule, or sets up its own from a size and the address of a limit.
// Returns the pool's capsule.
inline PyObject* share_threads(Arguments args) {
  if (PyCapsule_CheckExact(args[0])) pool = (Pool*)PyCapsule_GetPointer(args[0], nullptr);
  else *pool = Pool{int(PyLong_AsLong(args[0])), (int (*)())PyLong_AsVoidPtr(args[1])};
  return PyCapsule_New(pool, nullptr, nullptr);
}

}  // namespace sigma

#define SIGMA_JOIN_(a, b) a##b
#define SIGMA_JOIN(a, b) SIGMA_JOIN_(a, b)
#define SIGMA_TEXT_(a) #a
#define SIGMA_TEXT(a) SIGMA_TEXT_(a)

#define SIGMA_FUNCTION(name) \
  { #name, (PyCFunction)(void (*)())sigma::entry_point<name>, METH_FASTCALL, nullptr }

// The build defines SIGMA_NAME.
#define SIGMA_MODULE(...)                                                                        \
  PyMODINIT_FUNC SIGMA_JOIN(PyInit_, SIGMA_NAME)() {                                             \
    using sigma::share_threads;                                                                  \
    static PyMethodDef methods[] = {__VA_ARGS__, SIGMA_FUNCTION(share_threads), {}};             \
    static PyModuleDef module = {PyModuleDef_HEAD_INIT, SIGMA_TEXT(SIGMA_NAME), nullptr, -1,     \
                                 methods};                                                       \
    import_array();                                                                              \
    pthread_atfork(nullptr, nullptr, sigma::reset_pool_after_fork);                              \
    return PyModule_Create(&module);                                                             \
  }
