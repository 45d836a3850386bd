/** `sizes` are the functions that were compiled for it, the smallest first. */
function signature(sizes) {
  const [first, last] = [sizes[0], sizes.at(-1)];
  const isFixed = first === last && !first.lengths.length;
  const isWhole = ({ data, shape }, i) => !shape && data.length === first.inputs[i].view.length;

  function run(...inputs) {
    if (inputs.length !== first.inputs.length) {
      const wanted = last.inputs.map(shown).join("; ") || "none";
      throw new TypeError(`${inputs.length} inputs were given; the model takes ${wanted}`);
    }
    const given = inputs.map((input, i) => checked(input, last.inputs[i]));
    const { size, shapes, lengths = [] } = isFixed && given.every(isWhole) ? { size: first } : fit(sizes, given);
    size.inputs.forEach((tensor, i) => write(tensor, given[i].data, shapes?.[i]));
    size.invoke(lengths);
    return size.outputs.map((tensor, position) => {
      const shape = [...tensor.shape];
      for (const cut of size.cuts) if (cut.position === position) shape[cut.axis] = cut.view[0];
      return read(tensor, shape);
    });
  }

  const described = ({ offset, view, ...tensor }) => ({ ...tensor, shape: [...tensor.shape] });
  return { run, inputs: last.inputs.map(described), outputs: last.outputs.map(described) };
}

const count = (shape) => shape.reduce((product, size) => product * size, 1);
const bracketed = (shape) => `[${shape.join(", ")}]`;
const shown = ({ name, dtype, shape }) => `${name}: ${dtype}${bracketed(shape)}`;
const classOf = (value) => Object.prototype.toString.call(value).slice("[object ".length, -1); // in any realm

/** Other types are refused, since converting would wrap or round their values without a word. */
function checked(input, { name, dtype, shape: largest, scale, zeroPoint }) {
  const { data, shape } = input?.data === undefined ? { data: input } : input;
  const wanted = ARRAYS[dtype].name;
  if (data?.[Symbol.toStringTag] !== wanted && !(dtype === "uint8" && classOf(data) === "Uint8ClampedArray")) {
    const expected = `the input "${name}" is ${dtype}${bracketed(largest)}, so it takes ${wanted}`;
    const remedy = scale ? `; a real x becomes round(x / ${scale}) + ${zeroPoint}` : "";
    throw new TypeError(`${expected}, not ${classOf(data)}${remedy}`);
  }
  if (shape !== undefined && !(Array.isArray(shape) && shape.every(Number.isInteger) && count(shape) === data.length)) {
    throw new RangeError(`the input "${name}" has ${data.length} elements, so its shape cannot be [${shape}]`);
  }
  return { data, shape };
}

/** The smallest size that takes the inputs. An input without a shape has the only one that its length allows. */
function fit(sizes, given) {
  const fits = sizes.flatMap((size) => fitsOf(size, given));
  if (!fits.length) {
    const found = given.map(({ data, shape }) => (shape ? bracketed(shape) : `${data.length} elements`));
    throw new RangeError(`the model takes ${sizes.map(accepted).join(" or ")}, not ${found.join("; ")}`);
  }
  const [one, another] = new Set(fits.map(({ shapes }) => shapes.map(bracketed).join(", ")));
  if (another) throw new RangeError(`the inputs could be ${one} or ${another}; pass each as {data, shape}`);
  return fits[0];
}

function accepted({ inputs, lengths }) {
  const tensors = inputs.map((tensor) => `${shown(tensor)} (${tensor.view.length} elements)`);
  const steps = (step) => (step > 1 ? ` in steps of ${step}` : "");
  const ranges = lengths.map(({ name, least, most, step }) => `with ${name} from ${least} to ${most}${steps(step)}`);
  return [tensors.join("; "), ...ranges].join(", ");
}

/** Every way in which `size` takes the inputs, once its first `lengths` are chosen and have made these `shapes`. */
function fitsOf(size, given, shapes = size.inputs.map((tensor) => tensor.shape), lengths = []) {
  if (lengths.length === size.lengths.length) {
    const agrees = ({ data, shape }, i) => (shape ? `${shape}` === `${shapes[i]}` : data.length === count(shapes[i]));
    return given.every(agrees) ? [{ size, shapes, lengths }] : [];
  }
  const { places, least, most, step } = size.lengths[lengths.length];
  const isAccepted = (length) => length >= least && length <= most && (length - least) % step === 0;
  return divisors(given[places[0][0]].data.length).flatMap((length) => {
    const shorter = shapes.map((shape) => [...shape]);
    for (const [position, axis] of places) shorter[position][axis] = length;
    return isAccepted(length) ? fitsOf(size, given, shorter, [...lengths, length]) : [];
  });
}

function divisors(number) {
  const found = new Set();
  for (let i = 1; i * i <= number; i++) if (number % i === 0) found.add(i).add(number / i);
  return [...found];
}

/** A tensor that is shorter than its compiled shape lies in the leading corner of that. */
function write({ view, shape: whole }, data, shape) {
  if (data.length === view.length) view.set(data);
  else eachRun(shape, whole, (dense, corner, length) => view.set(data.subarray(dense, dense + length), corner));
}

function read({ view, shape: whole, dtype }, shape) {
  const data = new ARRAYS[dtype](count(shape));
  if (data.length === view.length) data.set(view);
  else eachRun(shape, whole, (dense, corner, length) => data.set(view.subarray(corner, corner + length), dense));
  return Object.defineProperty(data, "shape", { value: shape });
}

/** Gives `copy` each stretch of elements that lie side by side in both layouts: its two offsets and its length. */
function eachRun(shape, whole, copy) {
  const last = shape.findLastIndex((size, axis) => size !== whole[axis]);
  const [length, strides] = [count(shape.slice(last)), whole.map((_, axis) => count(whole.slice(axis + 1)))];
  let runs = 0;
  (function visit(axis, corner) {
    if (axis === last) copy(length * runs++, corner, length);
    else for (let i = 0; i < shape[axis]; i++) visit(axis + 1, corner + i * strides[axis]);
  })(0, 0);
}
