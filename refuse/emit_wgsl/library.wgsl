// What WGSL lacks. A shader gets only the functions that it calls.

// A float that the compiler cannot see, since only the launch knows that this is zero.
fn hidden(bits: u32) -> f32 {
  return bitcast<f32>(bits + launch.zero);
}

// a * 1 + b takes one instruction, as a + b does, but nothing in a can be cancelled or moved out.
fn add(a: f32, b: f32) -> f32 {
  return fma(a, hidden(0x3f800000u), b);
}

fn subtract_from(a: f32, b: f32) -> f32 {
  return fma(a, hidden(0xbf800000u), b);
}

// a * b + -0
fn multiply(a: f32, b: f32) -> f32 {
  return fma(a, b, hidden(0x80000000u));
}

// The same number. A compiler that splits an fma might otherwise mix its terms with others.
fn whole(x: f32) -> f32 {
  return x * hidden(0x3f800000u);
}

fn is_nan(x: f32) -> bool {
  return (bitcast<u32>(x) << 1u) > 0xff000000u;
}

fn maximum(a: f32, b: f32) -> f32 {
  let both = add(abs(a), abs(b));
  return select(max(a, b), both, bitcast<u32>(both) > 0x7f800000u);
}

fn minimum(a: f32, b: f32) -> f32 {
  let both = add(abs(a), abs(b));
  return select(min(a, b), both, bitcast<u32>(both) > 0x7f800000u);
}

fn maxnum(a: f32, b: f32) -> f32 {
  return select(select(max(a, b), a, is_nan(b)), b, is_nan(a));
}

fn minnum(a: f32, b: f32) -> f32 {
  return select(select(min(a, b), a, is_nan(b)), b, is_nan(a));
}

fn copysign(size: f32, sign: f32) -> f32 {
  return bitcast<f32>((bitcast<u32>(size) & 0x7fffffffu) | (bitcast<u32>(sign) & 0x80000000u));
}

fn reciprocal(x: f32) -> f32 {
  return 1.0 / x;
}

// The first 12 bits, whose products with 12 more are exact.
fn leading_half(x: f32) -> f32 {
  return bitcast<f32>(bitcast<u32>(x) & 0xfffff000u);
}

// WGSL's own may be 2.5 ulp off: on an H100, k / k is not always 1. This divides the exact
// remainder of a short guess again. With the divisor scaled to near 1, no step leaves the range.
fn divide(x: f32, y: f32) -> f32 {
  let scale = bitcast<f32>((253u - min(extractBits(bitcast<u32>(y), 23u, 8u), 252u)) << 23u);
  let a = multiply(x, scale);
  let b = multiply(y, scale);
  let inverse = 1.0 / b;
  let rough = multiply(a, inverse);
  let guess = leading_half(rough);
  let rest = fma(-guess, add(b, -leading_half(b)), whole(fma(-guess, leading_half(b), a)));
  let quotient = fma(rest, inverse, guess);
  return select(quotient, rough, is_nan(quotient)); // as it is for a zero or an infinity
}

// Likewise. The number is scaled towards 1, so that no remainder is flushed to zero.
fn square_root(x: f32) -> f32 {
  let square = multiply(x, select(0x1p-48f, 0x1p48f, x < 1.0));
  let rough = multiply(square, inverseSqrt(square));
  let guess = leading_half(rough);
  let better = add(fma(-guess, guess, square) / add(rough, guess), guess);
  let root = multiply(better, select(0x1p24f, 0x1p-24f, x < 1.0));
  let bits = bitcast<u32>(x);
  let is_own_root = ((bits << 1u) < 0x1000000u) | (bits == 0x7f800000u);
  return select(select(root, hidden(0x7fc00000u), bits > 0x7f800000u), x, is_own_root);
}

// The upper word of a followed by b, shifted left.
fn fshl(a: u32, b: u32, count: u32) -> u32 {
  return (a << (count & 31u)) | ((b >> 1u) >> (~count & 31u));
}

fn high_product(a: u32, b: u32) -> u32 {
  let first = (a >> 16u) * (b & 0xffffu) + (((a & 0xffffu) * (b & 0xffffu)) >> 16u);
  let second = (a & 0xffffu) * (b >> 16u) + (first & 0xffffu);
  return (a >> 16u) * (b >> 16u) + (first >> 16u) + (second >> 16u);
}

// Others may be storing the rest of the word.
fn part_of_word(bits: u32, at: u32, size: u32) -> vec2u {
  let mask = ((1u << (8u * size)) - 1u) << (8u * (at & 3u));
  return vec2u(~mask, (bits << (8u * (at & 3u))) & mask);
}

// Integers of 64 bits: x is the lower word, and y the upper.

fn add_64(a: vec2u, b: vec2u) -> vec2u {
  return vec2u(a.x + b.x, a.y + b.y + u32(a.x + b.x < a.x));
}

fn subtract_64(a: vec2u, b: vec2u) -> vec2u {
  return vec2u(a.x - b.x, a.y - b.y - u32(a.x < b.x));
}

fn multiply_64(a: vec2u, b: vec2u) -> vec2u {
  return vec2u(a.x * b.x, high_product(a.x, b.x) + a.x * b.y + a.y * b.x);
}

fn high_product_64(a: vec2u, b: vec2u) -> vec2u {
  let first = add_64(multiply_64(vec2u(a.y, 0u), vec2u(b.x, 0u)), vec2u(high_product(a.x, b.x), 0u));
  let second = add_64(multiply_64(vec2u(a.x, 0u), vec2u(b.y, 0u)), vec2u(first.x, 0u));
  let carried = add_64(vec2u(first.y, 0u), vec2u(second.y, 0u));
  return add_64(multiply_64(vec2u(a.y, 0u), vec2u(b.y, 0u)), carried);
}

fn less_u64(a: vec2u, b: vec2u) -> bool {
  return (a.y < b.y) | ((a.y == b.y) & (a.x < b.x));
}

fn less_i64(a: vec2u, b: vec2u) -> bool {
  return (i32(a.y) < i32(b.y)) | ((a.y == b.y) & (a.x < b.x));
}

fn negated_if(a: vec2u, condition: bool) -> vec2u {
  return select(a, subtract_64(vec2u(), a), condition);
}

fn shift_left_64(a: vec2u, count: u32) -> vec2u {
  let low = a.x << (count & 31u);
  return select(vec2u(low, fshl(a.y, a.x, count)), vec2u(0u, low), (count & 32u) != 0u);
}

fn shift_right_u64(a: vec2u, count: u32) -> vec2u {
  let high = a.y >> (count & 31u);
  let low = (a.x >> (count & 31u)) | ((a.y << 1u) << (~count & 31u));
  return select(vec2u(low, high), vec2u(high, 0u), (count & 32u) != 0u);
}

fn shift_right_i64(a: vec2u, count: u32) -> vec2u {
  let sign = vec2u(u32(i32(a.y) >> 31u));
  return shift_right_u64(a ^ sign, count) ^ sign;
}

fn leading_zeros_64(a: vec2u) -> u32 {
  return select(countLeadingZeros(a.y), 32u + countLeadingZeros(a.x), a.y == 0u);
}

// Long division, unless both fit in a word.
fn divide_u64(a: vec2u, b: vec2u) -> vec2u {
  if (a.y | b.y) == 0u {
    return vec2u(a.x / b.x, 0u);
  }
  var quotient = vec2u();
  var rest = a;
  for (var place = i32(leading_zeros_64(b)) - i32(leading_zeros_64(a)); place >= 0; place--) {
    let part = shift_left_64(b, u32(place));
    let fits = !less_u64(rest, part);
    rest = select(rest, subtract_64(rest, part), fits);
    quotient = shift_left_64(quotient, 1u) | vec2u(u32(fits), 0u);
  }
  return quotient;
}

fn divide_i64(a: vec2u, b: vec2u) -> vec2u {
  let size = divide_u64(negated_if(a, i32(a.y) < 0), negated_if(b, i32(b.y) < 0));
  return negated_if(size, i32(a.y ^ b.y) < 0);
}

// The leading word, with its last bit set if any after it is, rounds as the whole would.
fn f32_of_u64(a: vec2u) -> f32 {
  let zeros = min(leading_zeros_64(a), 63u);
  let top = shift_left_64(a, zeros);
  return f32(top.y | u32(top.x != 0u)) * bitcast<f32>((127u + 32u - zeros) << 23u);
}

fn f32_of_i64(a: vec2u) -> f32 {
  let size = f32_of_u64(negated_if(a, i32(a.y) < 0));
  return select(size, -size, i32(a.y) < 0);
}

fn i64_of_f32(x: f32) -> vec2u {
  let bits = bitcast<u32>(x);
  let exponent = extractBits(bits, 23u, 8u);
  let size = shift_right_u64(vec2u(0u, (bits << 8u) | 0x80000000u), 127u + 63u - exponent);
  return negated_if(select(size, vec2u(), exponent < 127u), i32(bits) < 0);
}

// A float64 is only ever moved or converted. What would be a subnormal f32 is zero.

fn f64_of_f32(x: f32) -> vec2u {
  let bits = bitcast<u32>(x);
  let size = bits & 0x7fffffffu;
  let rebias = select(1023u - 127u, 2047u - 255u, size >= 0x7f800000u) << 20u;
  let wide = select(vec2u(size << 29u, (size >> 3u) + rebias), vec2u(), size < 0x800000u);
  return vec2u(wide.x, wide.y | (bits & 0x80000000u));
}

fn f32_of_f64(a: vec2u) -> f32 {
  let size = a.y & 0x7fffffffu;
  let truncated = fshl(size - ((1023u - 127u) << 20u), a.x, 3u);
  let carry = ((a.x & 0x1fffffffu) + 0xfffffffu + (truncated & 1u)) >> 29u;
  var bits = select(truncated + carry, 0u, size < ((1023u - 126u) << 20u));
  bits = select(bits, 0x7f800000u, size >= ((1023u + 128u) << 20u));
  bits = select(bits, 0x7fc00000u, (size | u32(a.x != 0u)) > 0x7ff00000u);
  return bitcast<f32>(bits | (a.y & 0x80000000u));
}
