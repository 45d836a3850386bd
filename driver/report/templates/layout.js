// A layered layout, from top to bottom. Each box has a width, a height and a set of `sources`, and gets its centre as x
// and y. Returns each edge as a list of points.
function layout(boxes) {
  const GAP = 20, LANE = 8;
  const mean = (numbers) => numbers.reduce((sum, number) => sum + number, 0) / numbers.length;

  // The boxes come in the order of the program. A source that comes later closes a circle, and does not count.
  for (const box of boxes) {
    box.above = [...box.sources].filter((source) => "rank" in source);
    box.rank = box.above.reduce((rank, source) => Math.max(rank, source.rank + 1), 0);
    box.readers = [];
    for (const source of box.above) source.readers.push(box);
  }
  // What only feeds others, such as an input or a mask, sinks to just above its first reader.
  for (const box of [...boxes].reverse()) {
    if (box.readers.length && box.above.length <= box.readers.length) {
      box.rank = box.readers.reduce((rank, reader) => Math.min(rank, reader.rank - 1), Infinity);
    }
  }

  // A value passes each row on its way in one lane, however many read it further down.
  const rows = Array.from({ length: boxes.reduce((most, box) => Math.max(most, box.rank), 0) + 1 }, () => []);
  for (const box of boxes) {
    box.route = [box];
    box.parents = box.above.map((source) => {
      while (source.rank + source.route.length < box.rank) {
        const lane = { width: 0, height: 0, parents: [source.route.at(-1)] };
        rows[source.rank + source.route.length].push(lane);
        source.route.push(lane);
      }
      return source.route[box.rank - source.rank - 1];
    });
    rows[box.rank].push(box);
  }

  // Each item wants to stand under its parents. Neighbours that would overlap move as one group, to their mean wish.
  let top = 0;
  for (const row of rows) {
    const last = row.reduce((most, item) => item.parents.reduce((x, parent) => Math.max(x, parent.x), most), 0);
    for (const item of row) item.x = item.parents.length ? mean(item.parents.map(({ x }) => x)) : last + 1;
    row.sort((a, b) => a.x - b.x);
    const groups = [], height = row.reduce((most, item) => Math.max(most, item.height), 0);
    let offset = 0;
    for (const item of row) {
      const room = item.width + (item.width ? GAP : LANE), weight = item.width ? 1 : 0.01;
      item.offset = offset + room / 2;
      offset += room;
      let group = { items: [item], weight, shift: item.x - item.offset };
      while (groups.length && groups.at(-1).shift > group.shift) {
        const left = groups.pop(), both = left.weight + group.weight;
        const shift = (left.shift * left.weight + group.shift * group.weight) / both;
        group = { items: left.items.concat(group.items), weight: both, shift };
      }
      groups.push(group);
    }
    for (const { items, shift } of groups) {
      for (const item of items) Object.assign(item, { x: shift + item.offset, y: top + height / 2, top, bottom: top + height });
    }
    top += height + GAP + 6;
  }
  const items = rows.flat(), left = items.reduce((least, { x, width }) => Math.min(least, x - width / 2), Infinity);
  for (const item of items) item.x -= left;

  const port = (box, other, side) => {
    const reach = box.width / 2 - GAP;
    return { x: Math.max(box.x - reach, Math.min(box.x + reach, other.x)), y: box.y + (side * box.height) / 2 };
  };
  return boxes.flatMap((box) => [...box.sources].map((source) => {
    const lanes = source.route.slice(1, Math.max(box.rank - source.rank, 1));
    const between = lanes.flatMap(({ x, top, bottom }) => [{ x, y: top }, { x, y: bottom }]);
    return [port(source, lanes[0] ?? box, 1), ...between, port(box, lanes.at(-1) ?? source, -1)];
  }));
}
