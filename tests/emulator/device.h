// What CUDA C takes for granted, for a host compiler. It includes nothing, so that it compiles fast.
#pragma once

struct uint3 { unsigned x, y, z; };
struct int3 { int x, y, z; };
struct alignas(16) float4 { float x, y, z, w; };

enum class Element { f16, bf16, tf32, s8 };
enum class Collective { mma, ldmatrix, transposed_ldmatrix, shuffle };
enum class Products { none, begun, committed };

// A thread's part of an instruction that a warp executes together. Operands are given by address.
struct Fragments {
  Collective kind;
  Element element;
  int rows, depth;
  void *d[4];
  const void *a[4], *b[2];
};

struct Kernel {
  void (*call)(void *const *arguments);
  int parameters, sizes[32];
  int most_threads, shared_bytes;
  const char *name;
};

extern "C" {
extern uint3 threadIdx, blockIdx, blockDim, gridDim;
void emulated_barrier(int line);
void emulated_collective(int line, const Fragments &mine);
// The block's array of that number, which starts as NaN and ends at a forbidden page.
void *emulated_shared(int number, unsigned long bytes, int alignment);
void *emulated_dynamic_shared(int alignment);
// A copy spoils its target at once, and lands only when a wait covers its group.
void emulated_copy(void *target, const void *source, bool zeros);
void emulated_commit();
void emulated_wait(int pending);
// The address that a descriptor takes, in an array that is aligned no further than it was declared.
unsigned emulated_matrix_address(const void *place);
// A thread's words of the right operand of a wgmma, where an mma for those eight columns has them.
void emulated_read_matrix(unsigned *words, unsigned long descriptor, int fragment, bool transposed);
void emulated_products(Products from, Products to);
void emulated_proxy_fence();
void emulated_main_loop(int change);
float emulated_widen_half(unsigned short bits);
unsigned short emulated_round_half(float x);
unsigned emulated_round_tf32(float x);
unsigned emulated_round_tf32_to_even(float x);
unsigned emulated_pack_f16(float upper, float lower);
unsigned emulated_pack_bf16(float upper, float lower);
float emulated_ex2(float x);
}

#ifdef EMULATED_KERNEL
#define __global__
#define __device__
#define __launch_bounds__(...)
#define __syncthreads() emulated_barrier(__LINE__)

#define UNARY(name) extern "C" float name##f(float); extern "C" double name(double);
UNARY(sin) UNARY(cos) UNARY(sqrt) UNARY(fabs) UNARY(rint) UNARY(floor) UNARY(ceil) UNARY(trunc)
#define BINARY(name) extern "C" float name##f(float, float); extern "C" double name(double, double);
BINARY(pow) BINARY(fmod) BINARY(copysign)
extern "C" float fmaf(float, float, float);
extern "C" double fma(double, double, double);

#define __int_as_float(x) __builtin_bit_cast(float, (int)(x))
#define __float_as_int(x) __builtin_bit_cast(int, (float)(x))
#define __longlong_as_double(x) __builtin_bit_cast(double, (long long)(x))
#define __double_as_longlong(x) __builtin_bit_cast(long long, (double)(x))

struct MainLoop {
  MainLoop() { emulated_main_loop(1); }
  ~MainLoop() { emulated_main_loop(-1); }
};

template <auto function> struct Described;
template <class... A, void (*function)(A...)> struct Described<function> {
  __attribute__((no_sanitize("kernel-address"))) static void call(void *const *arguments) {
    struct Ordered { Ordered(A... a) { function(a...); } };  // braces evaluate from left to right
    Ordered{*(A *)*arguments++...};
  }
  static constexpr Kernel with(int threads, int shared, const char *name) {
    return {call, sizeof...(A), {sizeof(A)...}, threads, shared, name};
  }
};
#endif
