// out = a b + bias in float32 with AVX-512, for operands of any strides.
//
// A block of b is copied into panels that stay in a core's second-level cache, and strips of a
// pass over them. That copy costs about as much as twenty rows, so none is kept between calls.
// Each entry is summed in one fixed order, whichever thread takes it.

#include <immintrin.h>
#include <omp.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <memory>
#include <vector>

namespace {

using Size = int64_t;

constexpr Size LANES = 16;
constexpr Size STRIP = 6;           // rows, and
constexpr Size PANEL = 4 * LANES;   // columns, whose sums fill 24 of the 32 registers
constexpr Size BAND = 48;           // rows in one job
constexpr Size DEEPEST = 1024;      // terms of each sum in one pass
constexpr Size BLOCK = 1 << 17;     // entries of b in the panels
constexpr Size AHEAD = 16;          // rows that a copy asks for before it needs them
constexpr Size SERIAL = 1 << 19;    // multiplications that are not worth a second thread

struct Matrix {
  float* data;
  Size down, across;

  float* at(Size row, Size column) const { return data + row * down + column * across; }
  Matrix from(Size row, Size column) const { return {at(row, column), down, across}; }
};

struct alignas(64) Scratch {
  float panels[BLOCK], band[BAND * DEEPEST];
};

struct alignas(64) Counter {
  std::atomic<Size> taken{0};
};

Size pieces(Size total, Size piece) { return (total + piece - 1) / piece; }

__mmask16 first(Size count) { return (1u << std::clamp<Size>(count, 0, LANES)) - 1; }

// Four perfect shuffles of a square's rows transpose it.
inline void transpose(__m512 (&square)[LANES]) {
  const __m512i low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
  const __m512i high = _mm512_add_epi32(low, _mm512_set1_epi32(LANES / 2));
#pragma GCC unroll 4
  for (int round = 0; round < 4; round++) {
    __m512 mixed[LANES];
#pragma GCC unroll 8
    for (int i = 0; i < LANES / 2; i++) {
      mixed[2 * i] = _mm512_permutex2var_ps(square[i], low, square[i + LANES / 2]);
      mixed[2 * i + 1] = _mm512_permutex2var_ps(square[i], high, square[i + LANES / 2]);
    }
#pragma GCC unroll 16
    for (int i = 0; i < LANES; i++) square[i] = mixed[i];
  }
}

// Copies x into rows that lie `pitch` apart, and fills the last vector of each.
void pack(Matrix x, Size rows, Size columns, float* to, Size pitch) {
  if (x.across == 1) {
    for (Size i = 0; i < rows; i++)
      for (Size j = 0; j < columns; j += LANES) {
        __builtin_prefetch(x.at(i + AHEAD, j));
        _mm512_store_ps(to + i * pitch + j, _mm512_maskz_loadu_ps(first(columns - j), x.at(i, j)));
      }
  } else if (x.down == 1) {
    for (Size j = 0; j < columns; j += LANES)
      for (Size i = 0; i < rows; i += LANES) {
        __m512 square[LANES];
#pragma GCC unroll 16
        for (Size c = 0; c < LANES; c++)
          square[c] = _mm512_maskz_loadu_ps(first(rows - i), x.at(i, std::min(j + c, columns - 1)));
        transpose(square);
#pragma GCC unroll 16
        for (Size r = 0; r < LANES; r++)
          if (i + r < rows) _mm512_store_ps(to + (i + r) * pitch + j, square[r]);
      }
  } else {
    for (Size i = 0; i < rows; i++)
      for (Size j = 0; j < pieces(columns, LANES) * LANES; j++)
        to[i * pitch + j] = j < columns ? *x.at(i, j) : 0;
  }
}

// One strip times one panel, added to `start` unless that has no data.
template <int VECTORS>
void multiply(Matrix a, const float* panel, Matrix start, Matrix out, Size rows, Size depth,
              Size columns) {
  __m512 sums[STRIP][VECTORS];
  const float* row[STRIP];
#pragma GCC unroll 6
  for (Size r = 0; r < STRIP; r++) {
    row[r] = a.at(std::min(r, rows - 1), 0);  // a short strip repeats its last row
#pragma GCC unroll 4
    for (int v = 0; v < VECTORS; v++) {
      sums[r][v] = _mm512_setzero_ps();
      __builtin_prefetch(out.at(std::min(r, rows - 1), v * LANES), 1);
    }
  }
#pragma GCC unroll 2
  for (Size k = 0; k < depth; k++) {
    __builtin_prefetch(a.at(STRIP, 0) + k * STRIP, 0, 2);  // the next strip, if rows adjoin
    __m512 b[VECTORS];
#pragma GCC unroll 4
    for (int v = 0; v < VECTORS; v++) b[v] = _mm512_load_ps(panel + k * PANEL + v * LANES);
#pragma GCC unroll 6
    for (Size r = 0; r < STRIP; r++) {
      const __m512 x = _mm512_set1_ps(row[r][k * a.across]);
#pragma GCC unroll 4
      for (int v = 0; v < VECTORS; v++) sums[r][v] = _mm512_fmadd_ps(x, b[v], sums[r][v]);
    }
  }
#pragma GCC unroll 6
  for (Size r = 0; r < STRIP; r++)
#pragma GCC unroll 4
    for (int v = 0; v < VECTORS; v++) {
      if (r >= rows) continue;
      const __mmask16 mask = first(columns - v * LANES);
      __m512 sum = sums[r][v];
      if (start.data) sum = _mm512_add_ps(sum, _mm512_maskz_loadu_ps(mask, start.at(r, v * LANES)));
      _mm512_mask_storeu_ps(out.at(r, v * LANES), mask, sum);
    }
}

void multiply_band(Matrix a, Scratch& scratch, Matrix start, Matrix out, Size rows, Size depth,
                   Size columns) {
  constexpr decltype(&multiply<1>) widths[] = {multiply<1>, multiply<2>, multiply<3>, multiply<4>};
  if (a.down == 1 && a.across > BAND) {  // each term would come from another page
    pack({a.data, a.across, 1}, depth, rows, scratch.band, BAND);
    a = {scratch.band, 1, BAND};
  }
  for (Size i = 0; i < rows; i += STRIP)
    for (Size j = 0; j < columns; j += PANEL) {
      const Size width = std::min(PANEL, columns - j);
      widths[(width - 1) / LANES](a.from(i, 0), scratch.panels + j * depth,
                                  start.data ? start.from(i, j) : start, out.from(i, j),
                                  std::min(STRIP, rows - i), depth, width);
    }
}

// One thread's part in a pass. It does its own run of jobs, and then helps the slower threads.
void work(Matrix a, Matrix b, Matrix start, Matrix out, Size m, Size depth, Size n,
          Counter* counters, Size threads) {
  thread_local const std::unique_ptr<Scratch> scratch(new Scratch);
  const Size panels = pieces(n, PANEL), bands = pieces(m, BAND);
  const Size blocks = std::max(pieces(panels, BLOCK / depth / PANEL), pieces(threads, bands));
  const Size wide = PANEL * pieces(panels, blocks);
  const Size jobs = pieces(n, wide) * bands;
  Size packed = -1;
  for (Size turn = 0; turn < threads; turn++) {
    const Size owner = (omp_get_thread_num() + turn) % threads;
    const Size begin = jobs * owner / threads, end = jobs * (owner + 1) / threads;
    for (Size job; (job = begin + counters[owner].taken++) < end;) {
      const Size i = job % bands * BAND, j = job / bands * wide, columns = std::min(wide, n - j);
      for (Size c = 0; packed != j && c < columns; c += PANEL)
        pack(b.from(0, j + c), depth, std::min(PANEL, columns - c), scratch->panels + c * depth,
             PANEL);
      packed = j;
      multiply_band(a.from(i, 0), *scratch, start.data ? start.from(i, j) : start, out.from(i, j),
                    std::min(BAND, m - i), depth, columns);
    }
  }
}

void product(Matrix a, Matrix b, float* bias, float* out, Size m, Size k, Size n, Size threads) {
  const Matrix result{out, n, 1};
  // A strip of a transposed operand takes a cache line for each term.
  const Size deepest = a.across == 1 ? DEEPEST : DEEPEST / 2;
  const Size depth = pieces(k, pieces(k, deepest)), passes = pieces(k, depth);
  std::vector<Counter> counters(passes * threads);
#pragma omp parallel num_threads(threads)
  for (Size pass = 0; pass < passes; pass++) {
    const Size done = pass * depth;
    work(a.from(0, done), b.from(done, 0), pass ? result : Matrix{bias, 0, 1}, result, m,
         std::min(depth, k - done), n, &counters[pass * threads], threads);
#pragma omp barrier
  }
}

// The threads divide the terms of a long sum. In a weight's gradient those are the points, so each
// thread reads the rows that it wrote, and not those in another core's cache.
void product_in_parts(Matrix a, Matrix b, float* bias, float* out, Size m, Size k, Size n,
                      Size threads, Size parts) {
  const std::unique_ptr<float[]> sums(new float[parts * m * n]);
#pragma omp parallel num_threads(threads)
  {
#pragma omp for schedule(static)
    for (Size part = 0; part < parts; part++) {
      const Size begin = k * part / parts, end = k * (part + 1) / parts;
      product(a.from(0, begin), b.from(begin, 0), part ? nullptr : bias, &sums[part * m * n], m,
              end - begin, n, 1);
    }
#pragma omp for schedule(static) nowait
    for (Size i = 0; i < m * n; i += LANES) {
      const __mmask16 mask = first(m * n - i);
      __m512 total = _mm512_setzero_ps();
      for (Size part = 0; part < parts; part++)
        total = _mm512_add_ps(total, _mm512_maskz_loadu_ps(mask, &sums[part * m * n + i]));
      _mm512_mask_storeu_ps(out + i, mask, total);
    }
  }
}

}  // namespace

// No size is zero, and `parts` is at most k. `bias` is null or contiguous, and `out` is contiguous.
extern "C" void gemm(float* a, Size a_down, Size a_across, float* b, Size b_down, Size b_across,
                     float* bias, float* out, Size m, Size k, Size n, Size threads, Size parts) {
  const Matrix left{a, a_down, a_across}, right{b, b_down, b_across};
  if (m * k * n < SERIAL) threads = 1;
  if (parts > 1)
    product_in_parts(left, right, bias, out, m, k, n, threads, parts);
  else
    product(left, right, bias, out, m, k, n, threads);
}
