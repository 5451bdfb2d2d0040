// The page's figures: the chosen head's map for saving, and those that the report has data for.

// For levels, which are 255 times the square root of a weight.
function weightScale(levels) {
  const most = levels.reduce((a, b) => Math.max(a, b), 1);
  return {
    name: "Weight, on a square-root scale",
    colours: RAMP,
    ticks: [0, most / 2, most],
    place: (level) => level / most,
    text: (level) => percent(weightOf(level)),
  };
}

// Most heads change nothing, so white is their median.
function scoreScale(values) {
  const sorted = values.filter((value) => value !== null).sort((a, b) => a - b);
  const middle = sorted[sorted.length >> 1] ?? 0;
  const reach = Math.max(middle - sorted[0], sorted.at(-1) - middle) || 1;
  const digits = Math.max(0, Math.min(2 - Math.floor(Math.log10(reach)), 8));
  return {
    name: "Value, linear around the median",
    colours: SIGNED_RAMP,
    ticks: [middle - reach, middle, middle + reach],
    place: (value) => Math.max(0, Math.min(0.5 + (value - middle) / (2 * reach), 1)),
    text: (value) => Number(value.toFixed(digits)).toFixed(digits), // Never -0.00.
  };
}

const numbered = (name, count) => ({ name, count, tick: String });

// Where tokens are pooled, a cell is named by the position of its first.
function tokenAxis(name, labels, count) {
  if (count < labels.length) return { name: `${name}, by position`, count, tick: (at) => String(Math.ceil((at * labels.length) / count)) };
  return { name, count, tick: (at) => labels[at].trim() || JSON.stringify(labels[at]).slice(1, -1).replaceAll(" ", "␣") };
}

function headFigure() {
  const { layer, head } = heads[state.head];
  const values = mapOf(state.head);
  const [rows, columns] = ["Token that reads", "Token that is read"].map((name) => tokenAxis(name, tokens, resolution));
  return figure({ title: `Layer ${layer}, head ${head}`, rows, columns, values, scale: weightScale(values) });
}

// Returns its row of controls, and a function that draws it again.
function addFigure(make) {
  const card = add(byId("figures"), "figure");
  const [frame, controls] = [add(card, "div"), add(card, "div")];
  controls.className = "controls";
  addSaveButtons(controls, () => frame.firstChild);
  return [controls, () => frame.replaceChildren(make())];
}

for (const { title, columns, values } of data.headMaps) {
  const onCell = (layer, head) => {
    const index = heads.findIndex((each) => each.layer === layer && each.head === head);
    if (index < 0) return;
    showHead(index);
    byId("head").scrollIntoView({ block: "nearest" });
  };
  const axes = { rows: numbered("Layer", values.length / columns), columns: numbered("Head", columns) };
  addFigure(() => figure({ title, ...axes, values, scale: scoreScale(values), onCell }))[1]();
}

if (data.alignment) {
  const { targets, sources, columns, views } = data.alignment;
  const labels = sources === tokens.length ? tokens : Array.from({ length: sources }, (_, at) => String(at));
  const [controls, redraw] = addFigure(() => {
    const values = decode(views[choice.value]);
    return figure({
      title: `Cross-attention: ${choice.value.toLowerCase()}`,
      rows: tokenAxis("Target token that is predicted", targets, values.length / columns),
      columns: tokenAxis("Source token that is read", labels, columns),
      values,
      scale: weightScale(values),
    });
  });
  const choice = add(add(controls, "label", "Decoder's head "), "select");
  for (const name of Object.keys(views)) add(choice, "option", name);
  (choice.onchange = redraw)();
}

if (data.overlay) {
  const { width, grid, reader } = data.overlay;
  const [pixels, levels, patches] = [decode(data.overlay.pixels), decode(data.overlay.maps), grid[0] * grid[1]];
  const picture = imageAddress(width, pixels.length / width, (at) => [pixels[at], pixels[at], pixels[at], 255]);
  const [, redraw] = addFigure(() => {
    const { layer, head } = heads[state.head];
    const values = levels.subarray(state.head * patches, (state.head + 1) * patches);
    const axes = { rows: numbered("Row of patches", grid[0]), columns: numbered("Column of patches", grid[1]) };
    return figure({ title: `What ${reader} reads in head ${layer}.${head}`, ...axes, values, scale: weightScale(values), picture });
  });
  (state.onHead = redraw)();
  byId("text").before(byId("figures").lastChild);
}

addSaveButtons(byId("save"), headFigure);
