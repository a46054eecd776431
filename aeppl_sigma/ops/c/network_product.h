// Runs one pairwise product, in one of three semirings.
#pragma once

#include <fenv.h>
#include <math.h>

#include "buffer.h"
#include "network_loops.h"

namespace sigma::network {

enum Semiring { linear, logarithmic, tropical };

// The processor notes every result that lost digits to the range of a double, which makes linear
// space safe at no cost. This returns those notes for the current thread, and clears them.
inline int take_range_flags() {
  int flags = fetestexcept(FE_UNDERFLOW | FE_OVERFLOW);
  if (flags) feclearexcept(flags);
  return flags;
}

// Terms are summed this many at a time: few enough streams for the caches to follow.
constexpr int64_t block_terms = 16;

SIGMA_INLINE double exp_of(double x) { return exp(x); }
SIGMA_INLINE double log_of(double x) { return log(x); }
SIGMA_INLINE VecD exp_of(VecD x) { return vexp(x); }
SIGMA_INLINE VecD log_of(VecD x) { return vlog(x); }

// In each, `total` sums term(0), ..., term(n - 1), for n from 1 to block_terms.
struct Linear {
  template <class V> static SIGMA_INLINE V times(V a, V b) { return a * b; }
  template <class V, class Term> static SIGMA_INLINE V total(int64_t n, const Term& term) {
    V sum = term(0);
    for (int64_t i = 1; i < n; i++) sum += term(i);
    return sum;
  }
};

struct Tropical {
  template <class V> static SIGMA_INLINE V times(V a, V b) { return a + b; }
  template <class V, class Term> static SIGMA_INLINE V total(int64_t n, const Term& term) {
    V best = term(0);
    for (int64_t i = 1; i < n; i++) {
      V next = term(i);
      best = next > best ? next : best;
    }
    return best;
  }
};

struct Logarithmic {
  template <class V> static SIGMA_INLINE V times(V a, V b) { return a + b; }
  template <class V> static __attribute__((noinline)) V log_sum(int64_t n, const V* terms) {
    V peak = Tropical::total<V>(n, [&](int64_t i) { return terms[i]; });
    peak = peak > -infinity<double> ? peak : V{};
    return peak + log_of(Linear::total<V>(n, [&](int64_t i) { return exp_of(terms[i] - peak); }));
  }
  template <class V, class Term> static SIGMA_INLINE V total(int64_t n, const Term& term) {
    V terms[block_terms];
    for (int64_t i = 0; i < n; i++) terms[i] = term(i);
    return n == 1 ? terms[0] : log_sum(n, terms);
  }
};

template <class S, class V> SIGMA_INLINE V plus(V a, V b) {
  return S::template total<V>(2, [&](int64_t i) { return i ? b : a; });
}

SIGMA_INLINE int64_t at_most(int64_t n, int64_t limit) { return n < limit ? n : limit; }

// The sum of any number of terms.
template <class S, class V, class Term> SIGMA_INLINE V long_total(int64_t n, const Term& term) {
  V sum = {};
  for (int64_t done = 0; done < n; done += block_terms) {
    auto shifted = [&](int64_t i) { return term(done + i); };
    V part = S::template total<V>(at_most(n - done, block_terms), shifted);
    sum = done ? plus<S>(sum, part) : part;
  }
  return sum;
}

// A share of a product: ranges of its kept and summed cells.
struct Share {
  const Loops& loops;
  const double *a, *b;
  double* out;
  int64_t kept_begin, kept_end, summed_begin, summed_end;
};

template <class S> void run_scalar(const Share& share) {
  const Loops& loops = share.loops;
  const int64_t* in_a = &loops.summed[0][share.summed_begin];
  const int64_t* in_b = &loops.summed[1][share.summed_begin];
  int64_t n = share.summed_end - share.summed_begin;
  for (int64_t k = share.kept_begin; k < share.kept_end; k++) {
    const double *a = share.a + loops.kept[0][k], *b = share.b + loops.kept[1][k];
    auto term = [&](int64_t i) { return S::times(a[in_a[i]], b[in_b[i]]); };
    share.out[k] = long_total<S, double>(n, term);
  }
}

// Reads one chunk of a tile. With a negative `kind`, it looks the kind up at run time.
template <int kind> struct Reader {
  Reading::Kind actual;
  int64_t start;
  const Reading::Chunk* chunk;

  SIGMA_INLINE Reader(const Reading& reading, int64_t c, int64_t start)
      : actual(kind < 0 ? reading.kind : Reading::Kind(kind)),
        start(start),
        chunk(actual == Reading::mixed ? &reading.chunks[c] : nullptr) {}

  SIGMA_INLINE VecD operator()(const double* tile) const {
    if (actual == Reading::contiguous) return load(tile + start);
    if (actual == Reading::constant) return splat(*tile);
#if SIGMA_AVX512
    if (__builtin_expect(chunk->first >= 0, 1)) {
      MaskD lanes = MaskD(load((const double*)chunk->lane));
      return __builtin_shuffle(load(tile + chunk->first), load(tile + chunk->second), lanes);
    }
#endif
    VecD values = {};
#pragma GCC unroll 8
    for (int i = 0; i < width; i++) values[i] = tile[chunk->lane[i]];
    return values;
  }
};

// Sums a tile over its own summed axes.
template <class S> void fold(const Loops& loops, const double* tile, double* out) {
  if (loops.tile_out > 1) {
    const int64_t* folds = loops.folds.data();
    for (int64_t j = 0; j < loops.tile_out; j++) {
      const double* cells = tile + loops.places[j];
      auto term = [&](int64_t i) { return cells[folds[i]]; };
      out[j] = long_total<S, double>(loops.folds.size(), term);
    }
    return;
  }
  int64_t whole = loops.tile / width;
  VecD sums = long_total<S, VecD>(whole, [&](int64_t c) { return load(tile + c * width); });
  auto rest = [&](int64_t i) { return i < width ? sums[i] : tile[(whole - 1) * width + i]; };
  *out = S::template total<double>(width + loops.tile % width, rest);
}

template <class S, int kind_a, int kind_b> void run_tiles(const Share& share, double* scratch) {
  const Loops& loops = share.loops;
  const int64_t tile = loops.tile, chunks = (tile + width - 1) / width;
  for (int64_t k = share.kept_begin; k < share.kept_end; k++) {
    const double *a = share.a + loops.kept[0][k], *b = share.b + loops.kept[1][k];
    double* sums = loops.tile_out == tile ? share.out + k * tile : scratch;
    for (int64_t done = share.summed_begin; done < share.summed_end; done += block_terms) {
      const int64_t *in_a = &loops.summed[0][done], *in_b = &loops.summed[1][done];
      const int64_t n = at_most(share.summed_end - done, block_terms);
      const bool adding = done > share.summed_begin;
      VecD last = adding ? load(sums + tile - width) : VecD{};  // before its neighbour overlaps it
      for (int64_t c = 0; c < chunks; c++) {
        int64_t start = chunk_start(c, tile);
        Reader<kind_a> read_a(loops.reading[0], c, start);
        Reader<kind_b> read_b(loops.reading[1], c, start);
        auto term = [&](int64_t i) __attribute__((always_inline)) {
          return S::times(read_a(a + in_a[i]), read_b(b + in_b[i]));
        };
        VecD sum = S::template total<VecD>(n, term);
        if (adding) sum = plus<S>(sum, c + 1 < chunks ? load(sums + start) : last);
        store(sums + start, sum);
      }
    }
    if (sums == scratch) fold<S>(loops, scratch, share.out + k * loops.tile_out);
  }
}

template <int kind_a> void run_linear_tiles(const Share& share, double* scratch) {
  switch (share.loops.reading[1].kind) {
    case Reading::contiguous: return run_tiles<Linear, kind_a, Reading::contiguous>(share, scratch);
    case Reading::constant: return run_tiles<Linear, kind_a, Reading::constant>(share, scratch);
    case Reading::mixed: return run_tiles<Linear, kind_a, Reading::mixed>(share, scratch);
  }
}

inline void run_tiles(Semiring semiring, const Share& share, double* scratch) {
  if (semiring == logarithmic) return run_tiles<Logarithmic, -1, -1>(share, scratch);
  if (semiring == tropical) return run_tiles<Tropical, -1, -1>(share, scratch);
  switch (share.loops.reading[0].kind) {
    case Reading::contiguous: return run_linear_tiles<Reading::contiguous>(share, scratch);
    case Reading::constant: return run_linear_tiles<Reading::constant>(share, scratch);
    case Reading::mixed: return run_linear_tiles<Reading::mixed>(share, scratch);
  }
}

inline void run_share(Semiring semiring, const Share& share) {
  const Loops& loops = share.loops;
  if (loops.tile == 1) {
    if (semiring == linear) return run_scalar<Linear>(share);
    return semiring == tropical ? run_scalar<Tropical>(share) : run_scalar<Logarithmic>(share);
  }
  alignas(64) double scratch[1024];
  if (loops.tile <= 1024 || loops.tile_out == loops.tile)
    return run_tiles(semiring, share, scratch);
  run_tiles(semiring, share, Buffer<double>(loops.tile).data());
}

inline double add_in(Semiring semiring, double a, double b) {
  if (semiring == linear) return a + b;
  return semiring == tropical ? plus<Tropical>(a, b) : plus<Logarithmic>(a, b);
}

// A large product, in tasks. Where the result is too small to share out, the sum is shared out.
inline int run_in_tasks(Semiring semiring, const Share& whole) {
  double cycles = whole.loops.cycles * (semiring == logarithmic ? 6 : 1);
  int64_t kept = whole.kept_end, summed = whole.summed_end, volume = kept * whole.loops.tile_out;
  int64_t wanted = at_most(int64_t(cycles / 30000) + 1, 256 + int64_t(cycles / 1e7));
  int64_t ranges = at_most(kept, wanted);
  int64_t parts = at_most(wanted / ranges, at_most(summed / 64, (1 << 16) / volume));
  if (parts < 1) parts = 1;
  Buffer<double> partial((parts - 1) * volume);
  int flags = take_range_flags();
  parallel_for(ranges * parts, cycles / 3, [&](int64_t task, int) {
    int64_t range = task % ranges, part = task / ranges;
    double* out = part ? &partial[(part - 1) * volume] : whole.out;
    take_range_flags();
    run_share(semiring, {whole.loops, whole.a, whole.b, out, kept * range / ranges,
                         kept * (range + 1) / ranges, summed * part / parts,
                         summed * (part + 1) / parts});
    if (int raised = take_range_flags()) __atomic_fetch_or(&flags, raised, __ATOMIC_SEQ_CST);
  });
  for (int64_t i = 0; i < (parts - 1) * volume; i += volume)
    for (int64_t j = 0; j < volume; j++)
      whole.out[j] = add_in(semiring, whole.out[j], partial[i + j]);
  return flags;
}

// Returns the range flags that it took; others may be left on this thread.
inline int run_product(Semiring semiring, const Loops& loops, const double* a, const double* b,
                       double* out) {
  int64_t kept = loops.kept[0].size(), summed = loops.summed[0].size();
  Share whole{loops, a, b, out, 0, kept, 0, summed};
  if (loops.cycles > 60000) return run_in_tasks(semiring, whole);
  run_share(semiring, whole);
  return 0;
}

}  // namespace sigma::network
