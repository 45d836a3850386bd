// The model takes 8×8 pixels, each the share of a square that ink covers. Its digits fill the height, in a thick pen.
const SIDE = 8,
  DETAIL = 8,
  PEN = 1.8,
  WIDEST = 6.4;

const [canvas, answer, button, list] = ["canvas", "output", "button", "ol"].map((tag) => document.querySelector(tag));
const meters = Array.from({ length: 10 }, () =>
  list.appendChild(document.createElement("li")).appendChild(document.createElement("meter")),
);
let strokes = [];

function trace(context, lines, width) {
  Object.assign(context, { lineWidth: width, lineCap: "round", lineJoin: "round" });
  for (const line of lines) {
    context.beginPath();
    for (const [x, y] of [line[0], ...line]) context.lineTo(x, y);
    context.stroke();
  }
}

/** The strokes are drawn again, centred and to the model's scale, so their size and place do not matter. */
function pixels() {
  const [[left, right], [top, bottom]] = [0, 1].map((axis) => {
    const values = strokes.flat().map((point) => point[axis]);
    return [Math.min(...values), Math.max(...values)];
  });
  const size = SIDE * DETAIL,
    context = new OffscreenCanvas(size, size).getContext("2d");
  const down = ((SIDE - PEN) * DETAIL) / Math.max(bottom - top, right - left, 1);
  const across = Math.min(down, ((WIDEST - PEN) * DETAIL) / Math.max(right - left, 1));
  const fitted = ([x, y]) => [size / 2 + (x - (left + right) / 2) * across, size / 2 + (y - (top + bottom) / 2) * down];
  trace(
    context,
    strokes.map((stroke) => stroke.map(fitted)),
    PEN * DETAIL,
  );
  const { data } = context.getImageData(0, 0, size, size),
    shares = new Float32Array(SIDE * SIDE);
  for (let i = 0; i < size * size; i++) {
    const [row, column] = [i / size, i % size].map((place) => Math.floor(place / DETAIL));
    shares[row * SIDE + column] += data[4 * i + 3] / 255 / DETAIL ** 2;
  }
  return shares;
}

function show(model) {
  const context = canvas.getContext("2d");
  context.clearRect(0, 0, canvas.width, canvas.height);
  trace(context, strokes, 14);
  const [scores] = strokes.length ? model.run(pixels()) : [new Float32Array(10)];
  meters.forEach((meter, digit) => (meter.value = scores[digit]));
  answer.value = strokes.length ? `That looks like ${scores.indexOf(Math.max(...scores))}.` : "Draw in the square.";
}

try {
  const { load } = await import("./digits.js");
  const model = await load();
  const point = (event) => [event.offsetX, event.offsetY].map((offset) => (offset * canvas.width) / canvas.clientWidth);
  canvas.onpointerdown = (event) => {
    strokes.push([point(event)]);
    show(model);
  };
  canvas.onpointermove = (event) => {
    if (!event.buttons || !strokes.length) return;
    strokes.at(-1).push(point(event));
    show(model);
  };
  button.onclick = () => {
    strokes = [];
    show(model);
  };
  show(model);
} catch (error) {
  answer.value = `The model did not load. Compile it as index.html says. ${error.message}`;
}
