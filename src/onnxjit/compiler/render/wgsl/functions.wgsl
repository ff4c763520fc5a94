// The functions that kernels call. A kernel gets only those that it needs.
// `zero` is 0 and `unsigned_bits` is 0x7fffffff, but the shader compiler cannot know that.

fn float_of(bits: u32) -> f32 { return bitcast<f32>(bits | zero); }

fn opaque(x: f32) -> f32 { return float_of(bitcast<u32>(x)); }

// The compiler cannot see that x - x or x / x has equal operands, nor that a divisor is a constant.
fn float_sub(a: f32, b: f32) -> f32 { return a - bitcast<f32>(bitcast<u32>(b) ^ zero); }

fn float_div(a: f32, b: f32) -> f32 { return a / bitcast<f32>(bitcast<u32>(b) ^ zero); }

fn magnitude(x: f32) -> u32 { return bitcast<u32>(x) & unsigned_bits; }

fn is_nan(x: f32) -> bool { return magnitude(x) > 0x7f800000u; }

fn ordered(a: f32, b: f32) -> bool { return max(magnitude(a), magnitude(b)) <= 0x7f800000u; }

fn float_eq(a: f32, b: f32) -> bool { return (a == b) & ordered(a, b); }

fn float_ne(a: f32, b: f32) -> bool { return !float_eq(a, b); }

fn float_lt(a: f32, b: f32) -> bool { return (a < b) & ordered(a, b); }

fn float_le(a: f32, b: f32) -> bool { return (a <= b) & ordered(a, b); }

fn float_min(a: f32, b: f32) -> f32 { return select(a, b, float_lt(b, a)); }

fn float_max(a: f32, b: f32) -> f32 { return select(a, b, float_lt(a, b)); }

fn float_abs(x: f32) -> f32 { return bitcast<f32>(magnitude(x)); }

fn float_neg(x: f32) -> f32 { return bitcast<f32>(bitcast<u32>(x) ^ ~unsigned_bits); }

fn float_copysign(x: f32, like: f32) -> f32 {
  return bitcast<f32>(magnitude(x) | (bitcast<u32>(like) & 0x80000000u));
}

fn float_sqrt(x: f32) -> f32 {
  let root = select(sqrt(x), x, (magnitude(x) >= 0x7f800000u) | (magnitude(x) == 0u));
  return select(root, float_of(0x7fc00000u), bitcast<u32>(x) > 0x80000000u);
}

fn float_power_of_two(x: f32) -> f32 {
  let inside = select(exp2(x), 0.0, x < -150.0);
  return select(inside, x, is_nan(x) | (bitcast<u32>(x) == (0x7f800000u | zero)));
}

// Conversions saturate, and NaN gives 0.

fn float_to_int32(x: f32) -> i32 {
  let limit = select(0x7fffffff, i32(-0x80000000), bitcast<i32>(x) < 0);
  return select(select(i32(x), limit, magnitude(x) >= 0x4f000000u), 0, is_nan(x));
}

fn float_to_uint32(x: f32) -> u32 {
  let bits = bitcast<u32>(x) | zero;
  return select(select(u32(x), 0xffffffffu, bits >= 0x4f800000u), 0u, bits > 0x7f800000u);
}

fn float_to_uint64(x: f32) -> vec2<u32> {
  let bits = bitcast<u32>(x) | zero;
  let large = ulong_shl(vec2((bits & 0x7fffffu) | 0x800000u, 0u), ((bits >> 23u) - 150u) & 63u);
  let inside = select(large, vec2(u32(x), 0u), bits < 0x4b000000u);
  return select(select(inside, vec2(0xffffffffu), bits >= 0x5f800000u), vec2(0u), bits > 0x7f800000u);
}

fn float_to_int64(x: f32) -> vec2<u32> {
  let size = float_to_uint64(float_abs(x));
  let is_negative = bitcast<i32>(x) < 0;
  let limit = select(vec2(0xffffffffu, 0x7fffffffu), vec2(0u, 0x80000000u), is_negative);
  return select(select(size, ulong_sub(vec2(0u), size), is_negative), limit, size.y >= 0x80000000u);
}

// The bits that are shifted out leave a trace, so that the number is rounded only once.
fn uint64_to_float(x: vec2<u32>) -> f32 {
  let shift = firstLeadingBit(x.y) + 1u;
  let top = ulong_shr(x, shift);
  let trace = u32(any(ulong_shl(top, shift) != x));
  return f32(top.x | trace) * bitcast<f32>((127u + shift) << 23u);
}

fn int64_to_float(x: vec2<u32>) -> f32 {
  return float_copysign(uint64_to_float(long_abs(x)), bitcast<f32>(x.y & 0x80000000u));
}

// Integers of 64 bits.

fn ulong_add(a: vec2<u32>, b: vec2<u32>) -> vec2<u32> {
  let low = a.x + b.x;
  return vec2(low, a.y + b.y + u32(low < a.x));
}

fn ulong_sub(a: vec2<u32>, b: vec2<u32>) -> vec2<u32> {
  return vec2(a.x - b.x, a.y - b.y - u32(a.x < b.x));
}

fn wide_product(a: u32, b: u32) -> vec2<u32> {
  let first = (a >> 16u) * (b & 0xffffu) + (((a & 0xffffu) * (b & 0xffffu)) >> 16u);
  let second = (a & 0xffffu) * (b >> 16u) + (first & 0xffffu);
  return vec2(a * b, (a >> 16u) * (b >> 16u) + (first >> 16u) + (second >> 16u));
}

fn ulong_mul(a: vec2<u32>, b: vec2<u32>) -> vec2<u32> {
  return wide_product(a.x, b.x) + vec2(0u, a.x * b.y + a.y * b.x);
}

fn ulong_lt(a: vec2<u32>, b: vec2<u32>) -> bool { return (a.y < b.y) | ((a.y == b.y) & (a.x < b.x)); }

fn long_lt(a: vec2<u32>, b: vec2<u32>) -> bool {
  return ulong_lt(a ^ vec2(0u, 0x80000000u), b ^ vec2(0u, 0x80000000u));
}

fn long_abs(x: vec2<u32>) -> vec2<u32> { return select(x, ulong_sub(vec2(0u), x), x.y >= 0x80000000u); }

fn ulong_shl(x: vec2<u32>, count: u32) -> vec2<u32> {
  let n = count & 31u;
  return select(vec2(x.x << n, (x.y << n) | ((x.x >> 1u) >> (31u - n))), vec2(0u, x.x << n), count >= 32u);
}

fn ulong_shr(x: vec2<u32>, count: u32) -> vec2<u32> {
  let n = count & 31u;
  return select(vec2((x.x >> n) | ((x.y << 1u) << (31u - n)), x.y >> n), vec2(x.y >> n, 0u), count >= 32u);
}

fn long_shr(x: vec2<u32>, count: u32) -> vec2<u32> {
  let signs = vec2(0u - (x.y >> 31u));
  return ulong_shr(x ^ signs, count) ^ signs;
}

fn ulong_div(a: vec2<u32>, b: vec2<u32>) -> vec2<u32> {
  var quotient = vec2(0u);
  if (a.y | b.y) == 0u {
    quotient.x = a.x / b.x;
  } else {
    var rest = a;
    for (var bit = 63; bit >= 0; bit--) {
      let fits = !ulong_lt(ulong_shr(rest, u32(bit)), b);
      rest = select(rest, ulong_sub(rest, ulong_shl(b, u32(bit))), fits);
      quotient |= ulong_shl(vec2(u32(fits), 0u), u32(bit));
    }
  }
  return quotient;
}

fn long_div(a: vec2<u32>, b: vec2<u32>) -> vec2<u32> {
  let size = ulong_div(long_abs(a), long_abs(b));
  return select(size, ulong_sub(vec2(0u), size), (a.y ^ b.y) >= 0x80000000u);
}

// WGSL promises its own sine only 11 bits, and only near 0.

// The 32 bits of 2 / pi from that position on, where the first bit after the point has position 32.
fn turn_bits(position: u32) -> u32 {
  var words = array(0u, 0xa2f9836eu, 0x4e441529u, 0xfc2757d1u, 0xf534ddc0u, 0xdb629599u, 0x3c439041u, 0xfe5163abu);
  return ulong_shl(vec2(words[(position >> 5u) + 1u], words[position >> 5u]), position & 31u).y;
}

// The sine of |x| plus so many quarter turns. The mantissa times 96 bits of 2 / pi counts the
// quarter turns in |x| modulo 4, with 62 bits after the point (Payne and Hanek's reduction).
fn turned_sine(x: f32, quarters: u32) -> f32 {
  let bits = magnitude(x);
  let mantissa = (bits & 0x7fffffu) | 0x800000u;
  let position = clamp(bits >> 23u, 126u, 254u) - 120u;
  let outer = vec2(wide_product(mantissa, turn_bits(position + 64u)).y, mantissa * turn_bits(position));
  let turns = ulong_add(outer, wide_product(mantissa, turn_bits(position + 32u)));
  let whole = (turns.y + 0x20000000u) >> 30u;
  let left = int64_to_float(turns - vec2(0u, whole << 30u)) * 3.4061215800865545e-19f;
  let is_near = bits < 0x3f490fdbu;
  let angle = select(left, bitcast<f32>(bits), is_near);
  let quadrant = select(whole, 0u, is_near) + quarters;
  let s = angle * angle;
  let sine = fma(angle * s, fma(s, fma(s, fma(s, 1.0 / 362880.0, -1.0 / 5040.0), 1.0 / 120.0), -1.0 / 6.0), angle);
  let tail = fma(s, fma(s, fma(s, -1.0 / 3628800.0, 1.0 / 40320.0), -1.0 / 720.0), 1.0 / 24.0);
  let size = select(sine, fma(s, fma(s, tail, -0.5), 1.0), (quadrant & 1u) != 0u);
  return float_of(select(bitcast<u32>(size) ^ ((quadrant & 2u) << 30u), 0x7fc00000u, bits >= 0x7f800000u));
}

fn float_sin(x: f32) -> f32 {
  return bitcast<f32>(bitcast<u32>(turned_sine(x, 0u)) ^ (bitcast<u32>(x) & 0x80000000u));
}

fn float_cos(x: f32) -> f32 { return turned_sine(x, 1u); }

// A positive number to a finite power. With x = m * 2**n, the two halves of y times n are exact.
fn finite_power(x: f32, y: f32) -> f32 {
  let is_subnormal = bitcast<i32>(x) < 0x800000;
  let bits = bitcast<i32>(select(x, f32(bitcast<i32>(x)), is_subnormal));
  let exponent = (bits - 0x3f3504f3) >> 23u;
  let m = bitcast<f32>(bits - (exponent << 23u));
  let n = exponent - 149 * i32(is_subnormal);
  let s = (m - 1.0) / (m + 1.0);
  let q = s * s;
  let series = fma(q, fma(q, fma(q, 0.3205988980, 0.4121985831), 0.5770780164), 0.9617966939);
  let logarithm = fma(s, 2.8853900818, s * q * series);
  let upper = bitcast<f32>(bitcast<u32>(y) & 0xfffff000u);
  let whole = round(clamp(y * (f32(n) + logarithm), -250.0, 250.0));
  let rest = opaque(opaque(upper * f32(n) - whole) + opaque(y - upper) * f32(n));
  let r = select(fma(y, logarithm, rest) * 0.6931471806, 0.0, abs(whole) > 200.0);
  let tail = fma(r, fma(r, fma(r, fma(r, 1.0 / 5040.0, 1.0 / 720.0), 1.0 / 120.0), 1.0 / 24.0), 1.0 / 6.0);
  let first = i32(whole) >> 1u;
  let grown = fma(r, fma(r, fma(r, tail, 0.5), 1.0), 1.0) * bitcast<f32>((first + 127) << 23u);
  return opaque(grown) * bitcast<f32>((i32(whole) - first + 127) << 23u);
}

fn float_pow(x: f32, y: f32) -> f32 {
  let size = float_abs(x);
  let is_whole = float_eq(floor(y), y);
  var result = finite_power(size, y);
  if is_whole & (y > 0.0) & (y < 32.0) {  // Products keep small whole powers exact.
    result = 1.0;
    var square = size;
    for (var rest = u32(y); rest != 0u; rest >>= 1u) {
      result = select(result, result * square, (rest & 1u) != 0u);
      square *= square;
    }
  }
  let is_extreme = (magnitude(x) == 0u) | (max(magnitude(x), magnitude(y)) == 0x7f800000u);
  let grows = (magnitude(x) > 0x3f800000u) == (bitcast<i32>(y) >= 0);
  result = select(result, float_of(select(0u, 0x7f800000u, grows)), is_extreme);
  result = select(result, 1.0, magnitude(x) == 0x3f800000u);
  result = select(result, float_copysign(result, x), is_whole & float_ne(floor(y * 0.5), y * 0.5));
  let has_no_root = !is_whole & (bitcast<u32>(x) > 0x80000000u) & (magnitude(x) < 0x7f800000u);
  result = select(result, float_of(0x7fc00000u), has_no_root | !ordered(x, y));
  return select(result, 1.0, (magnitude(y) == 0u) | (bitcast<u32>(x) == 0x3f800000u));
}
