// Draws each graph of the page. layout.js stands above this, in the same module.
{
  const COLUMNS = 44, WIDTH = 280, LINE = 14, MARGIN = 12;
  const MOST_NODES = 4000;

  const add = (parent, tag, attributes = {}, text = "") => {
    const space = tag === "svg" ? "http://www.w3.org/2000/svg" : parent.namespaceURI;
    const element = parent.appendChild(document.createElementNS(space, tag));
    for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
    element.textContent = text;
    return element;
  };
  const clipped = (text, columns) => (text.length > columns ? text.slice(0, Math.max(columns - 1, 0)) + "…" : text);
  const linesOf = (node) => [[node.kind, node.note ?? ""], [node.name, ""], [node.ops, node.shape]].filter((line) => line.join(""));

  // One box stands for all that a fold hides.
  const visible = (drawing, folds) => {
    const homes = drawing.nodes.map((node) => ({ node }));
    for (const fold of folds) homes.fill({ node: fold }, fold.start, fold.end);
    const boxes = [...new Set(homes)];
    for (const box of boxes) Object.assign(box, { width: WIDTH, height: linesOf(box.node).length * LINE + 8, sources: new Set() });
    drawing.nodes.forEach((node, at) => {
      for (const source of node.sources) if (homes[source] !== homes[at]) homes[at].sources.add(homes[source]);
    });
    return boxes;
  };

  const drawEdge = (svg, points) => {
    const [before, tip] = points.slice(-2);
    const angle = Math.atan2(tip.y - before.y, tip.x - before.x);
    const [left, right] = [0.45, -0.45].map((turn) => `${tip.x - 6 * Math.cos(angle + turn)} ${tip.y - 6 * Math.sin(angle + turn)}`);
    add(svg, "path", { d: `M${points.map(({ x, y }) => `${x} ${y}`).join("L")}M${left}L${tip.x} ${tip.y}L${right}` });
  };

  const drawBox = (svg, { node, x, y, height }) => {
    const group = add(svg, "g", { class: "node", transform: `translate(${x - WIDTH / 2} ${y - height / 2})` });
    if ("series" in node) group.classList.add(`series-${node.series}`);
    if ("heat" in node) {
      group.classList.add("hot");
      group.style.setProperty("--shade", `${Math.round(node.heat * 65)}%`);
    }
    add(group, "title", {}, node.details);
    add(group, "rect", { width: WIDTH, height, rx: node.ops ? 4 : 16 });
    linesOf(node).forEach(([left, whole], row) => {
      const right = clipped(whole, COLUMNS / 2 + 4), y = (row + 1) * LINE + 1;
      add(group, "text", { class: row ? "" : "kind", x: 8, y }, clipped(left, COLUMNS - right.length - Boolean(right)));
      add(group, "text", { class: "right", x: WIDTH - 8, y }, right);
    });
    return group;
  };

  const draw = (canvas, drawing, folds, isSought) => {
    const boxes = visible(drawing, folds);
    if (boxes.length > MOST_NODES) {
      canvas.textContent = `${boxes.length} layers are too many to draw. Cut out a part with tosakit extract.`;
      return;
    }
    const edges = layout(boxes);
    const corners = boxes.map(({ x, y, height }) => ({ x: x + WIDTH / 2, y: y + height / 2 })).concat(edges.flat());
    const [width, height] = ["x", "y"].map((axis) => corners.reduce((most, corner) => Math.max(most, corner[axis]), 0) + 2 * MARGIN);
    const { scrollLeft, scrollTop } = canvas, isNew = !canvas.firstChild;
    canvas.replaceChildren();
    const svg = add(canvas, "svg", { viewBox: `${-MARGIN} ${-MARGIN} ${width} ${height}`, role: "img" });
    if (isNew) canvas.style.setProperty("--fit", Math.max(0.6, Math.min(1, (canvas.clientWidth - 20) / width)));
    svg.style.width = `calc(${width}px * var(--fit) * var(--zoom, 1))`;
    for (const edge of edges) drawEdge(svg, edge);
    for (const box of boxes) {
      const group = drawBox(svg, box);
      if (folds.includes(box.node)) {
        group.classList.add("fold");
        group.onclick = () => draw(canvas, drawing, folds.filter((fold) => fold !== box.node), isSought);
      } else if (isSought(box.node)) group.classList.add("found");
    }
    const first = boxes.find(({ node }) => "series" in node) ?? boxes[0];
    const left = (first.x / width) * canvas.scrollWidth - canvas.clientWidth / 2;
    const top = (first.y / height) * canvas.scrollHeight - canvas.clientHeight / 3;
    canvas.scrollTo(...(isNew ? [left, top] : [scrollLeft, scrollTop]));
  };

  for (const section of document.querySelectorAll(".tosakit .graphs")) {
    const [choice, folding, search, tally, panes] = ["select", "[type=checkbox]", "[type=search]", "output", ".panes"].map(
      (selector) => section.querySelector(selector));
    if (choice.onchange) continue; // a notebook may hold several pages
    const views = JSON.parse(section.querySelector('script[type="application/json"]').textContent);
    let current = 0;
    const step = (by) => {
      const found = [...panes.querySelectorAll(".found")];
      panes.querySelector(".current")?.classList.remove("current");
      current = (current + by + found.length) % found.length || 0;
      found[current]?.classList.add("current");
      found[current]?.scrollIntoView({ block: "nearest", inline: "nearest" });
      tally.value = found.length ? `${current + 1} of ${found.length}` : search.value.trim() && "not found";
    };
    const show = () => {
      const words = search.value.toLowerCase().split(/\s+/).filter(Boolean);
      const isSought = ({ kind, details }) => words.length && words.every((word) => `${kind} ${details}`.toLowerCase().includes(word));
      panes.replaceChildren();
      const canvases = views[choice.selectedIndex].map((drawing) => {
        const pane = add(panes, "div"), legend = add(pane, "p", { class: "legend" });
        if (drawing.title) add(legend, "b", {}, drawing.title);
        for (const [name, series] of drawing.legend) {
          const entry = add(legend, "span", { class: `series-${series}` });
          add(entry, "i").after(name);
        }
        return [add(pane, "div", { class: "canvas" }), drawing];
      });
      for (const [canvas, drawing] of canvases) {
        const folds = drawing.folds.filter(({ start, end }) => folding.checked && !drawing.nodes.slice(start, end).some(isSought));
        draw(canvas, drawing, folds, isSought);
      }
      step(-current);
    };
    let zoom = 1;
    for (const button of section.querySelectorAll("[data-zoom]")) {
      button.onclick = () => section.style.setProperty("--zoom", (zoom *= button.dataset.zoom));
    }
    choice.onchange = folding.onchange = search.oninput = show;
    search.onkeydown = ({ key, shiftKey }) => void (key === "Enter" && step(shiftKey ? -1 : 1));
    show();
  }
}
