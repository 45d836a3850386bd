// Draws each graph of the page. dagre's `layout` is defined above this, in the same module.
{
  const COLUMNS = 44, WIDTH = 280, LINE = 14, MARGIN = 12;
  const MOST_NODES = 4000, MOST_FOR_BEST_RANKS = 1000;

  const add = (parent, tag, attributes = {}, text = "") => {
    const space = tag === "svg" ? "http://www.w3.org/2000/svg" : parent.namespaceURI;
    const element = parent.appendChild(document.createElementNS(space, tag));
    for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
    element.textContent = text;
    return element;
  };
  const clipped = (text, columns) => (text.length > columns ? text.slice(0, Math.max(columns - 1, 0)) + "…" : text);
  const linesOf = (node) => [[node.kind, node.note ?? ""], [node.name, ""], [node.ops, node.shape]].filter((line) => line.join(""));

  // The boxes and the edges between them, where one box stands for all that a fold hides.
  const visible = (drawing, folds) => {
    const homes = drawing.nodes.map((node, at) => ({ v: `${at}`, node }));
    for (const fold of folds) homes.fill({ v: `${fold.start}`, node: fold }, fold.start, fold.end);
    const edges = new Map();
    drawing.nodes.forEach((node, at) => {
      for (const source of node.sources) {
        const [v, w] = [homes[source].v, homes[at].v];
        if (v !== w) edges.set(`${v} ${w}`, { v, w, minlen: 1, weight: 1, width: 0, height: 0, labeloffset: 0, labelpos: "r" });
      }
    });
    const boxes = [...new Set(homes)].map((box) => ({ ...box, width: WIDTH, height: linesOf(box.node).length * LINE + 8 }));
    return [boxes, [...edges.values()]];
  };

  const drawEdge = (svg, { points }) => {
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

  const draw = (canvas, drawing, folds) => {
    const [boxes, edges] = visible(drawing, folds);
    if (boxes.length > MOST_NODES) {
      canvas.textContent = `${boxes.length} layers are too many to draw. Cut out a part with tosakit extract.`;
      return;
    }
    layout(boxes, edges, { nodesep: 20, ranksep: 20, ...(boxes.length > MOST_FOR_BEST_RANKS && { ranker: "longest-path" }) }, {});
    const corners = boxes.map(({ x, y, height }) => ({ x: x + WIDTH / 2, y: y + height / 2 })).concat(edges.flatMap((edge) => edge.points));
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
        group.onclick = () => draw(canvas, drawing, folds.filter((fold) => fold !== box.node));
      }
    }
    const first = boxes.find(({ node }) => "series" in node) ?? boxes[0];
    const left = (first.x / width) * canvas.scrollWidth - canvas.clientWidth / 2;
    const top = (first.y / height) * canvas.scrollHeight - canvas.clientHeight / 3;
    canvas.scrollTo(...(isNew ? [left, top] : [scrollLeft, scrollTop]));
  };

  for (const section of document.querySelectorAll(".tosakit .graphs")) {
    const [choice, folding, panes] = ["select", "input", ".panes"].map((selector) => section.querySelector(selector));
    if (choice.onchange) continue; // a notebook may hold several pages
    const views = JSON.parse(section.querySelector('script[type="application/json"]').textContent);
    const show = () => {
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
      for (const [canvas, drawing] of canvases) draw(canvas, drawing, folding.checked ? drawing.folds : []);
    };
    let zoom = 1;
    for (const button of section.querySelectorAll("[data-zoom]")) {
      button.onclick = () => section.style.setProperty("--zoom", (zoom *= button.dataset.zoom));
    }
    choice.onchange = folding.onchange = show;
    show();
  }
}
