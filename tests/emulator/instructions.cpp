// The meanings of PTX's instructions, as its manual gives them.
#include <cmath>
#include <cstring>

#include "machine.h"

namespace {
template <class T> T read(const void *place) {
  T found;
  memcpy(&found, place, sizeof found);
  return found;
}

template <class T> void write(void *place, T value) { memcpy(place, &value, sizeof value); }

double element(Element type, unsigned word, int i) {
  if (type == Element::tf32) return __builtin_bit_cast(float, word & ~0x1FFFu);
  if (type == Element::s8) return (signed char)(word >> 8 * i);
  unsigned bits = word >> 16 * i & 0xFFFF;
  return type == Element::f16 ? emulated_widen_half(bits) : __builtin_bit_cast(float, bits << 16);
}

// The layouts are those of "Matrix Fragments for mma.m16n8k8", "m16n8k16", "m16n8k32" and "m8n8k16".
// Each has groups of four threads on a row or column, and neighbouring terms in a word.
void multiply(const Fragments *const *warp) {
  double a[16][32], b[32][8];
  auto [_, type, rows, depth, d_, a_, b_] = *warp[0];
  int in_word = type == Element::tf32 ? 1 : type == Element::s8 ? 4 : 2, halves = rows / 8;
  for (int lane = 0; lane < WARP; lane++)
    for (int part = 0; part < depth / (4 * in_word); part++)
      for (int i = 0; i < in_word; i++) {
        int group = lane >> 2, term = (4 * part + lane % 4) * in_word + i;
        for (int half = 0; half < halves; half++)
          a[group + 8 * half][term] = element(type, read<unsigned>(warp[lane]->a[part * halves + half]), i);
        b[term][group] = element(type, read<unsigned>(warp[lane]->b[part]), i);
      }
  for (int lane = 0; lane < WARP; lane++)
    for (int i = 0; i < 2 * halves; i++) {
      int row = (lane >> 2) + 8 * (i / 2), column = 2 * (lane % 4) + i % 2;
      double sum = 0;
      for (int k = 0; k < depth; k++) sum += a[row][k] * b[k][column];
      void *total = warp[lane]->d[i];
      if (type == Element::s8) write(total, read<unsigned>(total) + unsigned(int(sum)));
      else write(total, float(read<float>(total) + sum));
    }
}

// Threads 8i to 8i + 7 name the rows of matrix i, of eight 16-bit elements each.
void load_matrices(const Fragments *const *warp, bool transposed) {
  for (int lane = 0; lane < WARP; lane++)
    if (size_t(warp[lane]->a[0]) % 16) return report("a row of an ldmatrix is not aligned");
  for (int lane = 0; lane < WARP; lane++)
    for (int matrix = 0; matrix < 4; matrix++)
      for (int i = 0; i < 2; i++) {
        int row = lane / 4, column = lane % 4 * 2 + i;
        if (transposed) std::swap(row, column);
        auto line = (const unsigned short *)warp[8 * matrix + row]->a[0];
        write((unsigned short *)warp[lane]->d[matrix] + i, line[column]);
      }
}
}  // namespace

void execute(const Fragments *const *warp) {
  if (warp[0]->kind == Collective::mma) return multiply(warp);
  if (warp[0]->kind != Collective::shuffle)
    return load_matrices(warp, warp[0]->kind == Collective::transposed_ldmatrix);
  for (int lane = 0; lane < WARP; lane++)
    write(warp[lane]->d[0], read<unsigned>(warp[(lane ^ read<int>(warp[lane]->b[0])) % WARP]->a[0]));
}

float emulated_widen_half(unsigned short bits) {
  int exponent = bits >> 10 & 31, fraction = bits & 1023;
  float size = exponent == 31 ? (fraction ? NAN : INFINITY)
               : exponent     ? (1024 + fraction) * 0x1p-25f * (1 << exponent)
                              : fraction * 0x1p-24f;
  return bits >> 15 ? -size : size;
}

unsigned short emulated_round_half(float x) {
  if (x != x) return 0x7FFF;
  int sign = std::signbit(x) << 15;
  if (std::fabs(x) >= 65520) return sign | 0x7C00;
  int exponent = std::ilogb(std::fmax(std::fabs(x), 0x1p-14f));
  return sign | (((exponent + 14) << 10) + (int)std::rint(std::ldexp(std::fabs(x), 10 - exponent)));
}

// Ties go away from zero.
unsigned emulated_round_tf32(float x) {
  return x != x ? 0x7FFFE000 : (__builtin_bit_cast(unsigned, x) + 0x1000) & ~0x1FFFu;
}

unsigned emulated_round_tf32_to_even(float x) {
  unsigned bits = __builtin_bit_cast(unsigned, x);
  return x != x ? 0x7FFFE000 : (bits + 0xFFF + (bits >> 13 & 1)) & ~0x1FFFu;
}

unsigned emulated_pack_f16(float upper, float lower) {
  return unsigned(emulated_round_half(upper)) << 16 | emulated_round_half(lower);
}

unsigned emulated_pack_bf16(float upper, float lower) {
  auto rounded = [](float x) {
    unsigned bits = __builtin_bit_cast(unsigned, x);
    return x != x ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  };
  return rounded(upper) << 16 | rounded(lower);
}

float emulated_ex2(float x) { return std::exp2(x); }
