// Runs a function that refuse has exported with arch="webgpu". It depends on nothing.
//
//   const fn = await load("softmax.refuse");
//   const y = await fn({ data: new Float32Array(6), shape: [2, 3] });
//
// docs/webgpu.md describes the interface, and docs/format.md the file.

const VERSION = 1;
const MAX_UNPACKED_BYTES = 512 * 2 ** 20;
const MAX_GROUPS = 65535; // of workgroups, along one axis of a dispatch

// A bool is a byte, and a 16-bit float is its bits.
const ARRAYS = {
  bool: Uint8Array, int8: Int8Array, uint8: Uint8Array, int16: Int16Array, uint16: Uint16Array,
  int32: Int32Array, uint32: Uint32Array, int64: BigInt64Array, uint64: BigUint64Array,
  float16: Uint16Array, bfloat16: Uint16Array, float32: Float32Array, float64: Float64Array,
};

function check(condition, message) {
  if (!condition) throw new Error(`refuse: ${message}`);
}

const product = (numbers) => numbers.reduce((a, b) => a * b, 1);
const denseStrides = (shape) => shape.map((_, axis) => product(shape.slice(axis + 1)));
const bytesOf = (data) => new Uint8Array(data.buffer, data.byteOffset, data.byteLength);

// Arrays

/** An array in C order, in a GPUBuffer of its own. It lives until it is destroyed or collected. */
export class DeviceArray {
  constructor(device, dtype, shape) {
    const size = product(shape) * ARRAYS[dtype].BYTES_PER_ELEMENT;
    const most = Math.min(device.limits.maxStorageBufferBindingSize, device.limits.maxBufferSize, 2 ** 31);
    check(size <= most, `an array takes ${size} B, and this device binds at most ${most} B`);
    const usage = GPUBufferUsage.STORAGE | GPUBufferUsage.COPY_SRC | GPUBufferUsage.COPY_DST;
    const buffer = device.createBuffer({ size: Math.ceil((size || 1) / 16) * 16, usage });
    Object.assign(this, { device, dtype, shape: [...shape], buffer });
  }

  /** A copy on the host, as a typed array. It waits for the work that makes the array. */
  async read() {
    const usage = GPUBufferUsage.MAP_READ | GPUBufferUsage.COPY_DST;
    const copy = await reporting(this.device, () => {
      const copy = this.device.createBuffer({ size: this.buffer.size, usage });
      const encoder = this.device.createCommandEncoder();
      encoder.copyBufferToBuffer(this.buffer, 0, copy, 0, copy.size);
      this.device.queue.submit([encoder.finish()]);
      return copy;
    });
    await copy.mapAsync(GPUMapMode.READ);
    const data = new ARRAYS[this.dtype](copy.getMappedRange(), 0, product(this.shape)).slice();
    copy.destroy();
    return data;
  }

  destroy() {
    this.buffer.destroy();
  }
}

function overlap(a, b) {
  if (!a.data || !b.data) return a === b;
  const [start, end] = [Math.max(a.data.byteOffset, b.data.byteOffset), (x) => x.data.byteOffset + x.data.byteLength];
  return a.data.buffer === b.data.buffer && start < Math.min(end(a), end(b));
}

function upload(device, { data, shape, dtype }, name = "the array") {
  dtype ??= Object.keys(ARRAYS).find((x) => x !== "bool" && data instanceof ARRAYS[x]);
  const kind = ARRAYS[dtype];
  check(kind || !dtype, `${dtype} is none of the dtypes ${Object.keys(ARRAYS).join(", ")}`);
  const fits = kind && (data instanceof kind || (dtype === "float16" && data?.constructor.name === "Float16Array"));
  check(fits, `the data of ${name} must be a ${kind?.name ?? "typed array"}`);
  check(shape?.every?.((n) => Number.isInteger(n) && n >= 0), `${name} needs a shape of whole numbers`);
  check(data.length === product(shape), `${name} has ${data.length} elements, and shape [${shape}]`);
  const array = new DeviceArray(device, dtype, shape);
  const whole = data.byteLength & ~3; // WebGPU copies whole words
  device.queue.writeBuffer(array.buffer, 0, bytesOf(data), 0, whole);
  if (whole < data.byteLength) {
    const last = new Uint8Array(4);
    last.set(bytesOf(data).subarray(whole));
    device.queue.writeBuffer(array.buffer, whole, last);
  }
  return array;
}

/** WebGPU only logs its errors, and goes on with wrong results. This throws them. */
async function reporting(device, work) {
  const kinds = ["validation", "out-of-memory"];
  kinds.forEach((kind) => device.pushErrorScope(kind));
  let result, scopes;
  try {
    result = work();
  } finally {
    scopes = Promise.all(kinds.map(() => device.popErrorScope()));
  }
  for (const error of await scopes) check(!error, error?.message);
  return result;
}

// The file

const CRC = Uint32Array.from({ length: 256 }, (_, n) => {
  for (let k = 0; k < 8; k++) n = (n >>> 1) ^ (n & 1 ? 0xedb88320 : 0);
  return n;
});

async function unzip(bytes) {
  const view = new DataView(bytes.buffer, bytes.byteOffset, bytes.byteLength);
  const [short, long] = [(at) => view.getUint16(at, true), (at) => view.getUint32(at, true)];
  const end = bytes.length - 22, members = new Map();
  check(end >= 0 && long(end) === 0x06054b50, "this is no exported function, or it is truncated");
  let room = MAX_UNPACKED_BYTES;
  for (let k = 0, at = long(end + 16); k < short(end + 10); k++) {
    const name = new TextDecoder().decode(bytes.subarray(at + 46, at + 46 + short(at + 28)));
    const header = long(at + 42), start = header + 30 + short(header + 26) + short(header + 28);
    let data = bytes.subarray(start, start + long(at + 20));
    if (short(at + 10)) {
      check((room -= long(at + 24)) >= 0, `the file unpacks to more than ${MAX_UNPACKED_BYTES} B`);
      const reader = new Blob([data]).stream().pipeThrough(new DecompressionStream("deflate-raw")).getReader();
      data = new Uint8Array(long(at + 24));
      for (let filled = 0, part; (part = (await reader.read()).value); filled += part.length) data.set(part, filled);
    }
    let crc = -1;
    for (const byte of data) crc = CRC[(crc ^ byte) & 255] ^ (crc >>> 8);
    check(~crc >>> 0 === long(at + 16), `the file is damaged in ${name}`);
    members.set(name, data);
    at += 46 + short(at + 28) + short(at + 30) + short(at + 32);
  }
  return members;
}

/** Sizes may need more than the 53 bits of a number. */
function parse(bytes) {
  const exact = (_, x, context) => (Number.isInteger(x) && !Number.isSafeInteger(x) ? BigInt(context.source) : x);
  return JSON.parse(new TextDecoder().decode(bytes), exact);
}

// Sizes and scalars

const shift = (a) => BigInt(a > 1n ? (a - 1n).toString(2).length : 0);
const STEPS = {
  add: (a, b) => a + b,
  multiply: (a, b) => a * b,
  floor_divide: (a, b) => a / b - (a % b < 0n ? 1n : 0n),
  shift,
  multiplier: (a, b) => ((1n << (b - 1n + shift(a))) + a - 1n) / a - (1n << b),
};

const mod = (a, b) => (a % b && a % b < 0 !== b < 0 ? (a % b) + b : a % b);
const FUNCTIONS = new Map(Object.entries({
  add: (a, b) => a + b, sub: (a, b) => a - b, mul: (a, b) => a * b, truediv: (a, b) => a / b,
  floordiv: (a, b) => (b ? Math.round((a - mod(a, b)) / b) : a / b), mod, neg: (a) => -a, square: (a) => a * a,
  pow: (a, b) => (a === 1 || (a === -1 && Math.abs(b) === Infinity) ? 1 : a ** b),
  reciprocal: (a) => 1 / a, exp2: (a) => 2 ** a, rint: (a) => (Math.abs(a % 1) === 0.5 ? 2 * Math.round(a / 2) : Math.round(a)),
  deg2rad: (a) => a * (Math.PI / 180), rad2deg: (a) => a * (180 / Math.PI),
  clip: (a, low, high) => Math.min(Math.max(a, low ?? -Infinity), high ?? Infinity),
}));
const OTHER_NAMES = {
  subtract: "sub", multiply: "mul", divide: "truediv", floor_divide: "floordiv", remainder: "mod",
  negative: "neg", power: "pow", float_power: "pow", radians: "deg2rad", degrees: "rad2deg",
  absolute: "abs", fabs: "abs", maximum: "max", minimum: "min",
};

function hostFunction(name) {
  const bare = name.replace("numpy.", ""), own = OTHER_NAMES[bare] ?? bare.replace(/^arc/, "a");
  const found = FUNCTIONS.get(own) ?? Math[own];
  check(found, `the function computes ${name} of a float argument, which this module cannot`);
  return found;
}

function literal(x, values) {
  if (x === null || typeof x !== "object") return x;
  if ("value" in x) return values[x.value];
  if ("float" in x) return Number(x.float.replace("inf", "Infinity"));
  if ("tuple" in x) return x.tuple.map((item) => literal(item, values));
  return "scalar" in x ? literal(x.scalar[1], values) : (x.dtype ?? x.type);
}

function compute(program, floats, values) {
  const number = (x) => (typeof x === "bigint" ? Number(x) : x);
  const slots = [...floats, ...program.slots.map((x) => number(literal(x, values)))];
  for (const [result, name, operands] of program.steps) {
    slots[result] = hostFunction(name)(...operands.map((k) => slots[k]));
  }
  return program.wanted.map((k) => slots[k]);
}

/** A scalar for a 16-bit array is rounded to its type, although kernels take it as a float32. */
function rounded(x, dtype) {
  const [digits, least, limit] = { float16: [10, -14, 2 ** 16], bfloat16: [7, -126, 2 ** 128] }[dtype] ?? [];
  if (!digits || !Number.isFinite(x)) return x;
  const large = 1.5 * 2 ** (52 - digits + Math.max(least, Math.floor(Math.log2(Math.abs(x)))));
  const nearest = x + large - large;
  return Math.abs(nearest) < limit ? nearest : x * Infinity;
}

// Calls

/** Sorts a call's arguments into arrays and floats, and checks the rest against the file. */
function bind(wanted, given, path, found) {
  const items = wanted.list ?? wanted.tuple;
  if (items) {
    check(given?.length === items.length, `${path} must be an Array of length ${items.length}`);
    items.forEach((item, k) => bind(item, given[k], `${path}[${k}]`, found));
  } else if (wanted.dict) {
    for (const [key, item] of wanted.dict) bind(item, given?.[literal(key)], `${path}.${literal(key)}`, found);
  } else if ("array" in wanted) {
    check(Array.isArray(given?.shape), `${path} must be a DeviceArray, or { data, shape }`);
    found.arrays.push(given);
  } else if ("float" in wanted) {
    check(typeof given === "number", `${path} must be a number`);
    found.floats.push(given);
  } else {
    const fixed = literal(wanted.constant);
    check(given === undefined || String(given) === String(fixed), `${path} must be ${fixed}, as at export`);
  }
}

/** The Dims of a call, each from the first size that has it alone. */
function readDims(manifest, arrays) {
  manifest.arrays.forEach(({ name, shape }, k) => {
    check(arrays[k].shape.length === shape.length, `${name} must have rank ${shape.length}`);
  });
  const sizes = manifest.arrays.flatMap((x, k) => x.shape.map((term, axis) => [term, arrays[k].shape[axis]]));
  const dims = manifest.dims.map(({ name, min, max, multiple_of }, k) => {
    const [[times], size] = sizes.find(([term]) => term.length === 2 && term[1] === k) ?? [[]];
    const n = size / times, range = `from ${min} to ${max}, and a multiple of ${multiple_of}`;
    check(min <= n && n <= max && n % multiple_of === 0, `${name} is ${n}, and must be ${range}`);
    return n;
  });
  const number = ([times, ...factors]) => times * product(factors.map((k) => dims[k]));
  manifest.arrays.forEach(({ name, dtype, shape, strides, misalignment }, k) => {
    const given = arrays[k], sizes = shape.map(number);
    check((given.dtype ?? dtype) === dtype, `${name} has dtype ${given.dtype}, and must have ${dtype}`);
    check(`${given.shape}` === `${sizes}`, `${name} has shape [${given.shape}], and must have [${sizes}]`);
    const isDense = denseStrides(sizes).every((n, axis) => sizes[axis] === 1 || n === number(strides[axis]));
    check((isDense && !misalignment) || !product(sizes), `${name} was not aligned and in C order at export`);
  });
  return dims;
}

/** Walks the decision tree, appending to the values on the way. */
function findLeaf(tree, values) {
  for (let node = tree[0]; ; ) {
    for (const step of node.steps) {
      values.push(Array.isArray(step) ? STEPS[step[0]](values[step[1]], values[step[2]]) : BigInt(step));
    }
    if (!("test" in node)) return node;
    node = tree[(node.equality ? values[node.test] === 0n : values[node.test] >= 0n) ? node.yes : node.no];
  }
}

function rebuild(nest, leaves) {
  if (nest === null) return leaves.shift();
  if (nest.dict) return Object.fromEntries(nest.dict.map(([key, item]) => [literal(key), rebuild(item, leaves)]));
  return (nest.list ?? nest.tuple).map((item) => rebuild(item, leaves));
}

/** Makes what `make` gives for a key only once. */
function cached(make) {
  const known = new Map();
  return (key) => known.get(key) ?? known.set(key, make(key)).get(key);
}

class Program {
  constructor(device, manifest, members) {
    Object.assign(this, { device, manifest });
    this.variant = cached((file) => parse(members.get(file)));
    this.constant = cached((k) => {
      const { file, dtype, shape } = manifest.constants[k], npy = members.get(file);
      const data = new ARRAYS[dtype](npy.slice(10 + npy[8] + 256 * npy[9]).buffer);
      return upload(device, { data, shape, dtype });
    });
    this.pipeline = cached((k) => {
      const { file, buffers, written } = manifest.kernels[k];
      const types = ["uniform", ...buffers.map((_, n) => (written.includes(n) ? "storage" : "read-only-storage"))];
      const entries = types.map((type, binding) => ({ binding, visibility: GPUShaderStage.COMPUTE, buffer: { type } }));
      return device.createComputePipeline({
        layout: device.createPipelineLayout({ bindGroupLayouts: [device.createBindGroupLayout({ entries })] }),
        compute: { module: device.createShaderModule({ code: new TextDecoder().decode(members.get(file)) }) },
      });
    });
  }

  async call(args) {
    const { device, manifest } = this, found = { arrays: [], floats: [] };
    const parameters = Object.entries(manifest.arguments), { arrays, floats } = found;
    check(args.length <= parameters.length, `${manifest.name} takes ${parameters.length} arguments`);
    parameters.forEach(([name, wanted], k) => bind(wanted, args[k], name, found));
    const values = readDims(manifest, arrays).map(BigInt), leaf = findLeaf(manifest.tree, values);
    check(leaf.variant, `${manifest.name} fails at these sizes: ${leaf.error}`);
    const variant = this.variant(leaf.variant);
    for (const [k, value] of variant.floats) {
      check(Object.is(floats[k], literal(value)), `${manifest.floats[k]} must be ${literal(value)}, as at export`);
    }
    const scalars = compute(variant.host, floats, values).map((x, k) => rounded(x, variant.scalars[k]));
    arrays.forEach((array, k) => {
      const other = variant.buffers[k].kind === "updated" ? arrays.findIndex((x, n) => n !== k && overlap(x, array)) : -1;
      check(other < 0, `${manifest.arrays[k].name} and ${manifest.arrays[other]?.name} overlap, and the function writes into one`);
    });

    // All is submitted before the first await, so calls run in order, on their data as it is now.
    const temporary = new Set(), own = (thing) => (temporary.add(thing), thing);
    try {
      const memory = await reporting(device, () => {
        const inputs = manifest.arrays.map(({ name, dtype }, k) => {
          return arrays[k] instanceof DeviceArray ? arrays[k] : own(upload(device, { ...arrays[k], dtype }, name));
        });
        inputs.push(...variant.constants.map(this.constant));
        const memory = variant.buffers.map(({ dtype, shape }, k) => {
          return inputs[k] ?? own(new DeviceArray(device, dtype, shape.map((n) => Number(literal(n, values)))));
        });
        const encoder = device.createCommandEncoder(), pass = encoder.beginComputePass();
        for (const launch of variant.launches) own(this.dispatch(pass, launch, memory, scalars, values));
        pass.end();
        device.queue.submit([encoder.finish()]);
        return memory;
      });
      const staysOnDevice = arrays.some((x) => x instanceof DeviceArray), outputs = [];
      for (const [k, { kind }] of variant.buffers.entries()) {
        const array = memory[k], { shape, dtype } = array;
        if (kind === "error") check(!(await array.read())[0], "an index array is out of bounds");
        if (kind === "updated" && array !== arrays[k]) bytesOf(arrays[k].data).set(bytesOf(await array.read()));
        if (kind === "output") outputs.push(staysOnDevice ? array : { data: await array.read(), shape, dtype });
      }
      outputs.forEach((array) => temporary.delete(array));
      return rebuild(variant.structure, variant.results.map((x) => {
        if ("host" in x) return compute(x.host, floats, values)[0];
        if ("fixed" in x) return literal(x.fixed, values);
        if ("output" in x) return outputs[x.output];
        const given = arrays[x.argument];
        return given instanceof DeviceArray ? given : { ...given, dtype: manifest.arrays[x.argument].dtype };
      }));
    } finally {
      temporary.forEach((thing) => thing.destroy());
    }
  }

  /** Returns the buffer of the launch's arguments. Each has 8 bytes, and every origin is 0. */
  dispatch(pass, launch, memory, scalars, values) {
    const { device } = this, kernel = this.manifest.kernels[launch.kernel], pipeline = this.pipeline(launch.kernel);
    const grid = Number(literal(launch.grid, values)), first = 1 + launch.buffers.length;
    const numbers = [...launch.scalars.map((k) => scalars[k]), ...launch.sizes.map((n) => literal(n, values))];
    const slots = new DataView(new ArrayBuffer(Math.ceil((first + numbers.length) / 2) * 16));
    slots.setUint32(0, grid, true);
    kernel.scalars.forEach((dtype, k) => {
      const setter = { float32: "setFloat32", float64: "setFloat64" }[dtype];
      slots[setter ?? "setBigInt64"](8 * (first + k), setter ? Number(numbers[k]) : BigInt(numbers[k]), true);
    });
    const uniforms = device.createBuffer({ size: slots.byteLength, usage: GPUBufferUsage.UNIFORM | GPUBufferUsage.COPY_DST });
    device.queue.writeBuffer(uniforms, 0, slots.buffer);
    const buffers = [uniforms, ...launch.buffers.map((x) => memory[x.buffer].buffer)];
    const entries = buffers.map((buffer, binding) => ({ binding, resource: { buffer } }));
    const rows = Math.ceil(grid / MAX_GROUPS) || 1;
    pass.setPipeline(pipeline);
    pass.setBindGroup(0, device.createBindGroup({ layout: pipeline.getBindGroupLayout(0), entries }));
    pass.dispatchWorkgroups(Math.ceil(grid / rows), rows);
    return uniforms;
  }
}

async function openDevice() {
  const adapter = await globalThis.navigator?.gpu?.requestAdapter({ powerPreference: "high-performance" });
  check(adapter, "there is no WebGPU here. It needs a recent browser, and a page from https or localhost");
  const { maxStorageBufferBindingSize, maxBufferSize } = adapter.limits;
  return adapter.requestDevice({ requiredLimits: { maxStorageBufferBindingSize, maxBufferSize } });
}

let sharedDevice; // so that one function can take the arrays of another

/** The function in an exported file, given its URL, its bytes, a Blob or a Response. */
export async function load(source, device) {
  if (typeof source === "string" || source instanceof URL) {
    source = await fetch(source);
    check(source.ok, `cannot fetch ${source.url}: ${source.status}`);
  }
  source = (await source?.arrayBuffer?.()) ?? source; // of a Response or a Blob
  const members = await unzip(ArrayBuffer.isView(source) ? bytesOf(source) : new Uint8Array(source)).catch((error) => {
    check(error.message.startsWith("refuse:"), `the file is damaged: ${error.message}`);
    throw error;
  });
  const manifest = members.has("manifest.json") && parse(members.get("manifest.json"));
  check(manifest.format === "refuse", "this is a zip, but no exported function");
  check(manifest.version <= VERSION, `the file has format version ${manifest.version}: update refuse.js`);
  check(manifest.arch === "webgpu", `the file is for ${manifest.arch}: export it with arch="webgpu"`);
  device ??= await (sharedDevice ??= openDevice());
  const program = new Program(device, manifest, members);
  const toDevice = (array) => upload(device, array);
  return Object.assign((...args) => program.call(args), { device, dims: manifest.dims, toDevice });
}
