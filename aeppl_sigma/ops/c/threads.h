// parallel_for on one small pool of threads, and cancellation. Knows nothing of Python.
#pragma once

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdint.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

namespace sigma {

struct OutOfMemory {};
struct Cancelled {};

template <class T> inline T atomic_get(const T& x) { return __atomic_load_n(&x, __ATOMIC_SEQ_CST); }
template <class T> inline void atomic_set(T& x, T v) { __atomic_store_n(&x, v, __ATOMIC_SEQ_CST); }
template <class T> inline T atomic_add(T& x, int v) {
  return __atomic_fetch_add(&x, v, __ATOMIC_SEQ_CST);
}

inline int64_t now_ns() {
  timespec t;
  clock_gettime(CLOCK_MONOTONIC, &t);
  return int64_t(t.tv_sec) * 1000000000 + t.tv_nsec;
}

inline void spin_pause() {
#if defined(__x86_64__) || defined(__i386__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  __asm__ volatile("yield");
#endif
}

// One call into a kernel, shared by the threads that work on it.
struct Call {
  enum { running, cancelled, out_of_memory };
  int status = running;
  bool (*should_stop)(Call*) = nullptr;  // asked on the calling thread alone
  pthread_t caller = pthread_self();
  int64_t next_poll = 0;

  void poll() {
    if (!should_stop || !pthread_equal(caller, pthread_self()) || atomic_get(status)) return;
    int64_t now = now_ns();
    if (now < next_poll) return;
    if (next_poll && should_stop(this)) atomic_set<int>(status, cancelled);
    next_poll = now + 100000000;
  }
};

static thread_local Call* current_call = nullptr;

// Throws if the user pressed Ctrl-C or another task failed. It costs about 30 ns, and any thread
// may call it. parallel_for does so between tasks, so only long tasks and serial loops need to.
inline void check_interrupt() {
  Call* call = current_call;
  if (!call) return;
  call->poll();
  int status = atomic_get(call->status);
  if (status == Call::cancelled) throw Cancelled{};
  if (status == Call::out_of_memory) throw OutOfMemory{};
}

struct Job {
  void (*work)(Job*, int worker);  // in the module that made the job: it sets that module's state
  void (*task)(const void* body, int64_t index, int worker);
  const void* body;
  Call* call;
  int64_t n_tasks;
  int n_workers = 1;
  alignas(64) int64_t next = 0;
};

struct Pool {
  // Workers spin this long after a job, because the next one usually follows at once.
  static constexpr int64_t spin_ns = 200000;

  int size = 1;
  int (*limit)() = nullptr;  // what threadpoolctl allows just now
  int started = 0, next_id = 1, sleepers = 0;
  bool busy = false;
  pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
  pthread_cond_t wake = PTHREAD_COND_INITIALIZER;
  alignas(64) Job* job = nullptr;
  uint64_t generation = 0;
  alignas(64) int active = 0;

  int allowed() const {
    int count = limit ? limit() : size;
    return count > 0 && count < size ? count : size;
  }

  void await_job(uint64_t seen, bool spin) {
    for (int64_t until = now_ns() + spin_ns; spin && now_ns() < until;) {
      for (int i = 0; i < 16; i++, spin_pause())
        if (atomic_get(generation) != seen) return;
    }
    pthread_mutex_lock(&mutex);
    atomic_add(sleepers, 1);
    while (atomic_get(generation) == seen) pthread_cond_wait(&wake, &mutex);
    atomic_add(sleepers, -1);
    pthread_mutex_unlock(&mutex);
  }

  static void* serve(void* argument) {
    Pool& pool = *static_cast<Pool*>(argument);
    int worker = atomic_add(pool.next_id, 1);
    for (bool wanted = true;;) {
      uint64_t seen = atomic_get(pool.generation);
      atomic_add(pool.active, 1);
      Job* job = atomic_get(pool.job);
      if (job && (wanted = worker < job->n_workers)) job->work(job, worker);
      atomic_add(pool.active, -1);
      pool.await_job(seen, wanted);
    }
  }

  void start(int count) {
    sigset_t all, before;  // signals are for Python's threads
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, 2 << 20);
    pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
    pthread_t thread;
    // If the system refuses a thread, the others do its share.
    for (; started < count; started++) pthread_create(&thread, &attributes, serve, this);
    pthread_attr_destroy(&attributes);
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
  }

  // The caller works too, and never waits for a worker that has not yet woken.
  void run(Job& next) {
    if (__atomic_test_and_set(&busy, __ATOMIC_ACQUIRE)) return next.work(&next, 0);
    if (started < next.n_workers - 1) start(next.n_workers - 1);
    atomic_set(job, &next);
    atomic_add(generation, 1);
    if (atomic_get(sleepers)) {
      pthread_mutex_lock(&mutex);
      pthread_cond_broadcast(&wake);
      pthread_mutex_unlock(&mutex);
    }
    next.work(&next, 0);
    atomic_set<Job*>(job, nullptr);
    for (int spins = 0; atomic_get(active); spins += spins < 4096) {
      if (spins < 4096) spin_pause();
      else next.call->poll(), sched_yield();
    }
    __atomic_clear(&busy, __ATOMIC_RELEASE);
  }
};

// Every module points at the pool of the first one loaded, so that no two pools compete.
static Pool own_pool;
static Pool* pool = &own_pool;

// A forked child has none of its parent's threads.
inline void reset_pool_after_fork() { own_pool = Pool{own_pool.size, own_pool.limit}; }

// `worker` in parallel_for is below this: the number of scratch areas to allocate.
inline int max_workers() { return pool->size; }

// Work shorter than this is not worth waking a thread for.
constexpr double parallel_threshold_ns = 15000;

inline void work_on(Job* job, int worker) {
  Call* before = current_call;
  current_call = job->call;
  try {
    for (int64_t index; (index = atomic_add(job->next, 1)) < job->n_tasks;) {
      check_interrupt();
      job->task(job->body, index, worker);
    }
  } catch (const Cancelled&) {
  } catch (...) {
    int expected = Call::running;
    __atomic_compare_exchange_n(&job->call->status, &expected, int(Call::out_of_memory), false,
                                __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST);
  }
  current_call = before;
}

// Calls body(task, worker) for each task in [0, n_tasks), in threads if `total_ns`, a guess at the
// time on one thread, is large. A task should take 5 us to 10 ms, and may throw only for lack of
// memory. Which worker gets which task depends on timing: index scratch by worker, and results
// (partial sums too) by task. A nested or concurrent call runs serially, as worker 0.
template <class Body> void parallel_for(int64_t n_tasks, double total_ns, const Body& body) {
  auto task = [](const void* b, int64_t i, int worker) { (*(const Body*)b)(i, worker); };
  if (total_ns < parallel_threshold_ns) {
    for (int64_t i = 0; i < n_tasks; i++) task(&body, i, 0);
    return;
  }
  Call alone;
  Job job{work_on, task, &body, current_call ? current_call : &alone, n_tasks, pool->allowed()};
  if (n_tasks > 1 && job.n_workers > 1) pool->run(job);
  else work_on(&job, 0);
  if (alone.status) throw OutOfMemory{};
  check_interrupt();
}

}  // namespace sigma
