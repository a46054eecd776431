// The interpreter's instructions. Each runs over a whole tile, so dispatch costs little.
#pragma once

#include "simd.h"
#include "special.h"

namespace sigma {

// The values of a tile: rows of vectors. A step of 0 repeats a row, or a vector along the row.
struct Operand {
  const char* start;
  int64_t row_step, vector_step;  // in bytes
};

// Their meanings are in fusion/arrays.py, but for the compound ones of fusion/assembler.py.
#define SIGMA_INSTRUCTIONS(X)                                                                    \
  X(add) X(subtract) X(multiply) X(divide) X(negative) X(abs) X(sign) X(floor) X(sqrt)           \
  X(maximum) X(minimum) X(equal) X(not_equal) X(less) X(less_equal) X(switch) X(logadd)          \
  X(scale) X(shrink) X(share) X(exp) X(log) X(log1p) X(multiply_add) X(multiply_subtract)        \
  X(subtract_product) X(squared_score) X(squared_product) X(keep_below) X(between) X(expit)      \
  X(softplus) X(power) X(expm1) X(tanh) X(log1mexp) X(gammaln) X(digamma) X(erf) X(erfc)         \
  X(erfcx) X(sin) X(cos) X(arctan)

#define SIGMA_OPCODE(name) op_##name,
enum Opcode : int64_t { SIGMA_INSTRUCTIONS(SIGMA_OPCODE) };

typedef VecD (*Special)(VecD);

// By opcode, from op_log1mexp on.
static const Special specials[] = {
    special::log1mexp, special::gammaln, special::digamma, special::erf, special::erfc,
    special::erfcx, special::each_lane<::sin>, special::each_lane<::cos>, special::each_lane<::atan>};

// Floats pass through the functions for doubles, half a vector at a time.
template <class Function> SIGMA_INLINE VecD in_doubles(VecD a, VecD b, Function f) {
  return f(a, b);
}
template <class Function> SIGMA_INLINE VecF in_doubles(VecF a, VecF b, Function f) {
  typedef float Half __attribute__((vector_size(SIGMA_VECTOR_BYTES / 2)));
  union Halves {
    VecF whole;
    Half half[2];
  } x{a}, y{b};
  for (int i = 0; i < 2; i++) {
    VecD wide = f(__builtin_convertvector(x.half[i], VecD),
                  __builtin_convertvector(y.half[i], VecD));
    x.half[i] = __builtin_convertvector(wide, Half);
  }
  return x.whole;
}

// The sum of logs, in which -inf absorbs +inf.
template <class V, class T = Scalar<V>> SIGMA_INLINE V logadd(V a, V b) {
  V sum = a + b;
  return a == -b ? vmax(sum, splat(-infinity<T>)) : sum;
}

template <class V> SIGMA_INLINE V maximum(V a, V b) { return a != a ? a : vmax(a, b); }

// One row of an instruction. Unused operands repeat the first.
template <class T> struct Row {
  typedef Vec<T> V;
  T* out;
  int64_t n;
  Operand a, b, c;

  template <class Function> SIGMA_INLINE void each(Function f) const {
    const char *x = a.start, *y = b.start, *z = c.start;
    for (T *to = out, *end = out + n; to != end; to += lanes<T>) {
      store(to, f(load((const T*)x), load((const T*)y), load((const T*)z)));
      x += a.vector_step, y += b.vector_step, z += c.vector_step;
    }
  }

  SIGMA_INLINE void advance() {
    out += n, a.start += a.row_step, b.start += b.row_step, c.start += c.row_step;
  }

  // 1 / divisor, if that is the same all along the row and can stand in for it; else 0.
  SIGMA_INLINE T reciprocal(const Operand& divisor) const {
    if (divisor.vector_step || n == lanes<T>) return 0;
    T value = *(const T*)divisor.start, size = value < 0 ? -value : value;
    return size > Simd<T>::tiny && size < 1 / Simd<T>::tiny ? 1 / value : 0;
  }
};

// Runs an instruction into `out`, skipping the rows and vectors along which nothing varies.
// `exps` is room for one row.
template <class T>
Operand execute(int64_t opcode, const Operand& first, const Operand& second, const Operand& third,
                T* out, T* exps, int64_t rows, int64_t padded_columns) {
  typedef Vec<T> V;
  if (!(first.row_step | second.row_step | third.row_step)) rows = 1;
  bool varies = first.vector_step | second.vector_step | third.vector_step;
  Row<T> row{out, varies ? padded_columns : lanes<T>, first, second, third};
  Operand result{(const char*)out, rows > 1 ? row.n * int64_t(sizeof(T)) : 0,
                 varies ? SIGMA_VECTOR_BYTES : 0};
  const V zero = {}, one = splat(T(1));

#define SIGMA_ROWS for (; rows--; row.advance())
#define SIGMA_EACH(value) \
  row.each([&](V a, V b, V c) __attribute__((always_inline)) -> V { return value; })
#define SIGMA_CASE(name, value) \
  case op_##name:               \
    SIGMA_ROWS SIGMA_EACH(value); \
    break;

  switch (opcode) {
    SIGMA_CASE(add, a + b)
    SIGMA_CASE(subtract, a - b)
    SIGMA_CASE(multiply, a * b)
    SIGMA_CASE(divide, a / b)
    SIGMA_CASE(negative, -a)
    SIGMA_CASE(abs, vabs(a))
    SIGMA_CASE(sign, a > zero ? one : a < zero ? -one : a)
    SIGMA_CASE(floor, special::floor(a))
    SIGMA_CASE(sqrt, vsqrt(a))
    SIGMA_CASE(maximum, maximum(a, b))
    SIGMA_CASE(minimum, a != a ? a : vmin(a, b))
    SIGMA_CASE(equal, a == b ? one : zero)
    SIGMA_CASE(not_equal, a != b ? one : zero)
    SIGMA_CASE(less, a < b ? one : zero)
    SIGMA_CASE(less_equal, a <= b ? one : zero)
    SIGMA_CASE(switch, a != zero ? b : c)
    SIGMA_CASE(logadd, logadd(a, b))
    SIGMA_CASE(scale, a == zero ? zero : b == zero ? zero : a * b)
    SIGMA_CASE(share, b == -infinity<T> ? zero : vexp(vmin(c, a - b)))
    SIGMA_CASE(exp, vexp(a))
    SIGMA_CASE(log, vlog(a))
    SIGMA_CASE(log1p, vlog1p(a))
    SIGMA_CASE(multiply_add, a * b + c)
    SIGMA_CASE(multiply_subtract, a * b - c)
    SIGMA_CASE(subtract_product, c - a * b)
    SIGMA_CASE(squared_product, ((a - b) * c) * ((a - b) * c))
    SIGMA_CASE(keep_below, a < b ? a : c)
    SIGMA_CASE(between, a <= b ? b <= c ? one : zero : zero)
    SIGMA_CASE(power, in_doubles(a, b, special::power))
    SIGMA_CASE(expit, special::expit(a))
    SIGMA_CASE(expm1, special::expm1(a))
    SIGMA_CASE(tanh, special::tanh(a))
    case op_softplus:
      // In two passes: one long chain of dependent steps would keep the core waiting.
      SIGMA_ROWS {
        for (int64_t i = 0; i < row.n; i += lanes<T>)
          store(exps + i, vexp(-vabs(load((const T*)row.a.start + (row.a.vector_step ? i : 0)))));
        row.b = {(const char*)exps, 0, SIGMA_VECTOR_BYTES};
        SIGMA_EACH(special::softplus(a, b));
      }
      break;
    case op_shrink:
      SIGMA_ROWS {
        if (T r = row.reciprocal(row.b)) SIGMA_EACH(a * r);
        else SIGMA_EACH(a == zero ? zero : a / b);
      }
      break;
    case op_squared_score:
      SIGMA_ROWS {
        if (T r = row.reciprocal(row.c)) SIGMA_EACH(((a - b) * r) * ((a - b) * r));
        else SIGMA_EACH(((a - b) / c) * ((a - b) / c));
      }
      break;
    default:
      auto function = [f = specials[opcode - op_log1mexp]](VecD x, VecD) { return f(x); };
      SIGMA_ROWS SIGMA_EACH(in_doubles(a, a, function));
  }
  return result;

#undef SIGMA_CASE
#undef SIGMA_EACH
#undef SIGMA_ROWS
}

}  // namespace sigma
