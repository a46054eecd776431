// Large results reuse the memory of earlier ones. The C library hands such blocks back to the
// system, and faulting them in again costs as much as a cheap kernel. Include it after NumPy.
#pragma once

#include <string.h>

namespace sigma {

// A NumPy memory handler that keeps the last few blocks that were freed. The GIL guards it.
class Recycler {
 public:
  static constexpr size_t smallest = 1 << 17, most_bytes = 1 << 25;
  static constexpr int most_blocks = 8;

  // Calls make(), in which new arrays take their memory from here.
  template <class Make> static PyObject* with(const Make& make) {
    static PyDataMem_Handler handler = {
        "aeppl_sigma", 1, {nullptr, take, take_zeros, resize, give}};
    static PyObject* capsule = PyCapsule_New(&handler, "mem_handler", nullptr);
    PyObject* before = capsule ? PyDataMem_SetHandler(capsule) : nullptr;
    if (!before) return nullptr;
    PyObject *result = make(), *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    Py_XDECREF(PyDataMem_SetHandler(before));
    Py_DECREF(before);
    PyErr_Restore(type, value, traceback);
    return result;
  }

 private:
  struct Block {
    void* data;
    size_t size;
  };
  struct Shelf {
    Block blocks[most_blocks];  // the oldest first
    int count;
    size_t bytes;

    void* remove(int position) {
      Block block = blocks[position];
      for (count--; position < count; position++) blocks[position] = blocks[position + 1];
      bytes -= block.size;
      return block.data;
    }
    void drop_oldest() {
      size_t size = blocks[0].size;
      stock().free(stock().ctx, remove(0), size);
    }
  };

  // Each module has a shelf of its own.
  __attribute__((visibility("hidden"))) static inline Shelf shelf = {};

  static PyDataMemAllocator& stock() {
    return ((PyDataMem_Handler*)PyCapsule_GetPointer(PyDataMem_DefaultHandler, "mem_handler"))
        ->allocator;
  }

  // A block of this very size. If there is none, as much is freed as will now be allocated.
  static void* reuse(size_t size) {
    for (int i = shelf.count - 1; i >= 0; i--)
      if (shelf.blocks[i].size == size) return shelf.remove(i);
    for (size_t before = shelf.bytes; shelf.count && before - shelf.bytes < size;)
      shelf.drop_oldest();
    return nullptr;
  }

  static void* take(void*, size_t size) {
    void* data = reuse(size);
    return data ? data : stock().malloc(stock().ctx, size);
  }
  static void* take_zeros(void*, size_t count, size_t item) {
    void* data = reuse(count * item);
    return data ? memset(data, 0, count * item) : stock().calloc(stock().ctx, count, item);
  }
  static void* resize(void*, void* data, size_t size) {
    return stock().realloc(stock().ctx, data, size);
  }

  static void give(void*, void* data, size_t size) {
    if (!data || size < smallest || size > most_bytes) return stock().free(stock().ctx, data, size);
    while (shelf.count == most_blocks || shelf.bytes + size > most_bytes) shelf.drop_oldest();
    shelf.blocks[shelf.count++] = {data, size};
    shelf.bytes += size;
  }
};

}  // namespace sigma
