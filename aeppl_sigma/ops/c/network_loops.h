// The loops of one pairwise product, out = sum(a * b), as tables of offsets.
//
// The axes are split three ways. The tile is a few inner axes, which vectors run along. Of the
// rest, the kept axes belong to the result and the summed ones do not. Each group is flattened, so
// twenty binary axes cost no more to loop over than one long one.
#pragma once

#include <vector>

#include "simd.h"

namespace sigma::network {

typedef std::vector<int64_t> Indices;
constexpr int width = lanes<double>;

struct Axis {
  int64_t size;
  int64_t stride[2];  // in each operand; 0 where it lacks the axis
  bool kept;
};
typedef std::vector<Axis> Axes;

inline int64_t volume_of(const Axes& axes) {
  int64_t volume = 1;
  for (const Axis& axis : axes) volume *= axis.size;
  return volume;
}

// The offsets in one operand of all the cells of `axes`, in C order.
inline Indices offsets_of(const Axes& axes, int operand) {
  Indices offsets(volume_of(axes));
  int64_t done = 1;
  for (size_t i = axes.size(); i--; done *= axes[i].size)
    for (int64_t j = done; j < done * axes[i].size; j++)
      offsets[j] = offsets[j - done] + axes[i].stride[operand];
  return offsets;
}

// A tile is read in whole vectors, so its last chunk may overlap the one before.
SIGMA_INLINE int64_t chunk_start(int64_t chunk, int64_t tile) {
  return chunk * width + width > tile ? tile - width : chunk * width;
}

// How the vectors of a tile are read from one operand.
struct Reading {
  enum Kind { contiguous, constant, mixed };
  // Two loads and a permutation. Where they do not reach, first is -1 and lane holds offsets.
  struct Chunk {
    int64_t lane[width], first, second;
  };

  Kind kind = contiguous;
  std::vector<Chunk> chunks;
  double cycles = 0.6;  // for each vector

  Reading() = default;
  Reading(const Axes& tile, int operand) {
    bool dense = true, absent = true;
    int64_t volume = 1;
    for (size_t i = tile.size(); i--; volume *= tile[i].size) {
      dense &= tile[i].stride[operand] == volume;
      absent &= tile[i].stride[operand] == 0;
    }
    kind = dense ? contiguous : absent ? constant : mixed;
    if (kind != mixed) return;
    Indices offsets = offsets_of(tile, operand);
    chunks.resize((volume + width - 1) / width);
    cycles = 0;
    for (size_t c = 0; c < chunks.size(); c++) {
      chunks[c] = chunk_for(&offsets[chunk_start(c, volume)]);
      cycles += (chunks[c].first < 0 ? width : 1.7) / chunks.size();
    }
  }

  static Chunk chunk_for(const int64_t* offsets) {
    int64_t first = INT64_MAX, second = INT64_MAX, last = 0;
    for (int i = 0; i < width; i++) {
      if (offsets[i] < first) first = offsets[i];
      if (offsets[i] > last) last = offsets[i];
    }
    for (int i = 0; i < width; i++)
      if (offsets[i] >= first + width && offsets[i] < second) second = offsets[i];
    if (second == INT64_MAX) second = first;
    // Only AVX-512 has a cheap permutation of two vectors.
    bool reached = SIGMA_AVX512 && last < second + width;
    Chunk chunk{{}, reached ? first : -1, second};
    for (int i = 0; i < width; i++) {
      int64_t lane = offsets[i] < first + width ? offsets[i] - first : offsets[i] - second + width;
      chunk.lane[i] = reached ? lane : offsets[i];
    }
    return chunk;
  }
};

struct Split {
  Axes kept, summed, tile;
};

struct Loops {
  int64_t tile = 0;      // its cells; 1 for scalar loops, and 0 until lowered
  int64_t tile_out = 1;  // the cells of the result that one tile gives
  double cycles = 0;
  Indices kept[2], summed[2];
  Reading reading[2];
  Indices places, folds;  // in a tile with summed axes: the offsets of its kept and summed cells

  // `axes` are outermost first, as they are in all three tensors.
  void lower(const Axes& axes) {
    Split best = split(axes, any_axis, 0);
    cycles = price(best);
    for (Family family : {any_axis, kept_axis, summed_axis}) {
      int64_t before = 0;
      for (size_t count = 1; count <= axes.size() && cycles > 2 * width; count++) {
        Split candidate = split(axes, family, count);
        int64_t cells = volume_of(candidate.tile);
        if (candidate.tile.size() < count || (cells > 256 && before >= 4 * width)) break;
        before = cells;
        if (cells < width) continue;
        double cost = price(candidate);
        if (cost < cycles) best = candidate, cycles = cost;
      }
    }
    adopt(best);
  }

 private:
  enum Family { any_axis, kept_axis, summed_axis };

  // The tile takes the innermost `count` axes of one family.
  static Split split(const Axes& axes, Family family, size_t count) {
    Split result;
    for (size_t i = axes.size(); i--;) {
      const Axis& axis = axes[i];
      bool eligible = family == any_axis || axis.kept == (family == kept_axis);
      Axes& home = eligible && result.tile.size() < count ? result.tile
                   : axis.kept                            ? result.kept
                                                          : result.summed;
      home.insert(home.begin(), axis);
    }
    return result;
  }

  static double price(const Split& split) {
    double kept = volume_of(split.kept), summed = volume_of(split.summed);
    // Long tables of offsets cost memory as well as time.
    double tables = kept + summed > 4096 ? 8 * (kept + summed) : 0;
    if (split.tile.empty()) return kept * (3 + 1.5 * summed) + tables;
    int64_t tile = volume_of(split.tile), out = 1;
    for (const Axis& axis : split.tile) out *= axis.kept ? axis.size : 1;
    double chunks = (tile + width - 1) / width;
    double reads = Reading(split.tile, 0).cycles + Reading(split.tile, 1).cycles;
    double fold = out == tile ? 0 : out == 1 ? 20 + 2 * chunks : 10 + 3 * out + 1.2 * tile;
    return kept * (12 + chunks * (3 + summed * (0.5 + reads)) + fold) + tables;
  }

  void adopt(const Split& split) {
    for (int operand : {0, 1}) {
      kept[operand] = offsets_of(split.kept, operand);
      summed[operand] = offsets_of(split.summed, operand);
      reading[operand] = Reading(split.tile, operand);
    }
    Axes parts[2];
    int64_t volume = 1;
    for (size_t i = split.tile.size(); i--; volume *= split.tile[i].size) {
      Axes& part = parts[split.tile[i].kept];
      part.insert(part.begin(), {split.tile[i].size, {volume, 0}, false});
    }
    tile_out = volume_of(parts[1]);
    if (tile_out > 1 && tile_out < volume) {
      places = offsets_of(parts[1], 0);
      folds = offsets_of(parts[0], 0);
    }
    tile = volume;
  }
};

}  // namespace sigma::network
