"use strict";
// Maps as SVG with axes and a colour bar, black on white as for a paper, and their saving.

function ramp(stops) {
  return Array.from({ length: 256 }, (_, level) => {
    const place = Math.min(level / 255, 0.9999) * (stops.length - 1);
    const [low, high] = stops.slice(Math.floor(place));
    return [...low.map((value, channel) => value + (high[channel] - value) * (place % 1)), 255];
  });
}

// Dark blue to yellow. Its lightness rises evenly, so it reads the same without colour vision.
const RAMP = ramp([[16, 24, 60], [46, 78, 132], [112, 130, 142], [196, 178, 108], [255, 238, 120]]);
const SIGNED_RAMP = ramp([[24, 80, 160], [130, 175, 215], [247, 247, 247], [240, 165, 120], [170, 45, 25]]);
const MOST_TICKS = 48;
const MOST_VECTOR_CELLS = 4096;

function draw(parent, tag, attributes = {}, text = "") {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  // XML has no way to hold these characters.
  element.textContent = text.replace(/[\0-\x08\v\f\x0e-\x1f\ufffe\uffff]|\p{Cs}/gu, "\ufffd");
  return parent ? parent.appendChild(element) : element;
}

// `colourAt(index)` gives a pixel's red, green, blue and alpha.
function imageAddress(width, height, colourAt) {
  const canvas = Object.assign(document.createElement("canvas"), { width, height });
  const image = new ImageData(width, height);
  for (let at = 0; at < width * height; ++at) image.data.set(colourAt(at), 4 * at);
  canvas.getContext("2d").putImageData(image, 0, 0);
  return canvas.toDataURL();
}

const shortened = (text, most) => ([...text].length > most ? `${[...text].slice(0, most - 1).join("")}…` : text);
const shownTicks = (axis) => [...Array(axis.count).keys()].filter((at) => at % Math.ceil(axis.count / MOST_TICKS) === 0);
const tickText = (axis, at) => shortened(axis.tick(at), 16);
const tickRoom = (axis) => 10 + 6.5 * Math.max(...shownTicks(axis).map((at) => [...tickText(axis, at)].length));

function drawCells(svg, box, { rows, columns, scale, values, picture, onCell }) {
  const stretched = { ...box, preserveAspectRatio: "none" };
  if (picture) draw(svg, "image", { ...stretched, href: picture });
  const cells = draw(svg, "g", { opacity: picture ? 0.6 : 1, "shape-rendering": "crispEdges" });
  const colourAt = (at) => (values[at] === null ? [200, 200, 200, 255] : scale.colours[Math.round(255 * scale.place(values[at]))]);
  if (values.length > MOST_VECTOR_CELLS) {
    const href = imageAddress(columns.count, rows.count, colourAt);
    draw(cells, "image", { ...stretched, href, style: "image-rendering: pixelated" });
    return;
  }
  const [width, height] = [box.width / columns.count, box.height / rows.count];
  values.forEach((value, at) => {
    const [row, column] = [Math.floor(at / columns.count), at % columns.count];
    const fill = `rgb(${colourAt(at).slice(0, 3).map(Math.round)})`;
    const cell = draw(cells, "rect", { x: box.x + column * width, y: box.y + row * height, width, height, fill });
    draw(cell, "title", {}, `${rows.tick(row)}, ${columns.tick(column)}: ${value === null ? "none" : scale.text(value)}`);
    if (onCell) cell.onclick = () => onCell(row, column);
  });
}

function drawBar(svg, box, scale) {
  const x = box.x + box.width + 14;
  const href = imageAddress(1, 256, (at) => scale.colours[255 - at]);
  draw(svg, "image", { x, y: box.y, width: 12, height: box.height, preserveAspectRatio: "none", href });
  for (const value of scale.ticks) {
    draw(svg, "text", { x: x + 16, y: box.y + box.height * (1 - scale.place(value)) + 4 }, scale.text(value));
  }
  const turned = `translate(${x + 84} ${box.y + box.height / 2}) rotate(-90)`;
  draw(svg, "text", { transform: turned, "text-anchor": "middle", "font-size": 12 }, scale.name);
}

// `rows` and `columns` each have a name, a count and `tick(index)`. `scale` has a name, colours,
// ticks, `text(value)` and `place(value)` from 0 to 1.
function figure(spec) {
  const { title, rows, columns, scale, picture } = spec;
  const side = (axis) => Math.max(280, Math.min(22 * axis.count, 640));
  const upright = tickRoom(columns) <= side(columns) / shownTicks(columns).length + 6;
  const box = { x: tickRoom(rows) + 24, y: 36, width: side(columns) };
  box.height = picture ? (box.width * rows.count) / columns.count : side(rows);
  const bottom = box.y + box.height + (upright ? 20 : tickRoom(columns));
  const [width, height] = [Math.ceil(box.x + box.width + 108), Math.ceil(bottom + 26)];
  const svg = draw(null, "svg", { viewBox: `0 0 ${width} ${height}`, width, height, role: "img", "font-family": "sans-serif", "font-size": 11 });
  draw(svg, "title", {}, title);
  draw(svg, "rect", { width, height, fill: "white" });
  draw(svg, "text", { x: 8, y: 20, "font-size": 13, "font-weight": "bold" }, shortened(title, Math.floor(width / 8)));
  drawCells(svg, box, spec);
  for (const at of shownTicks(rows)) {
    const y = box.y + ((at + 0.5) * box.height) / rows.count + 4;
    draw(svg, "text", { x: box.x - 5, y, "text-anchor": "end" }, tickText(rows, at));
  }
  for (const at of shownTicks(columns)) {
    const [x, y] = [box.x + ((at + 0.5) * box.width) / columns.count, box.y + box.height];
    const transform = upright ? `translate(${x} ${y + 14})` : `translate(${x + 4} ${y + 5}) rotate(-90)`;
    draw(svg, "text", { transform, "text-anchor": upright ? "middle" : "end" }, tickText(columns, at));
  }
  const label = { "text-anchor": "middle", "font-size": 12 };
  draw(svg, "text", { ...label, transform: `translate(16 ${box.y + box.height / 2}) rotate(-90)` }, rows.name);
  draw(svg, "text", { ...label, x: box.x + box.width / 2, y: bottom + 16 }, columns.name);
  drawBar(svg, box, scale);
  return svg;
}

async function save(svg, format) {
  let href = `data:image/svg+xml;charset=utf-8,${encodeURIComponent(new XMLSerializer().serializeToString(svg))}`;
  if (format === "png") {
    const image = Object.assign(new Image(), { src: href });
    await image.decode();
    const canvas = Object.assign(document.createElement("canvas"), { width: 3 * image.width, height: 3 * image.height });
    canvas.getContext("2d").drawImage(image, 0, 0, canvas.width, canvas.height);
    href = canvas.toDataURL();
  }
  const name = svg.firstChild.textContent.toLowerCase().match(/[\p{L}\p{N}]+/gu)?.join("-").slice(0, 60) ?? "map";
  Object.assign(document.createElement("a"), { href, download: `${name}.${format}` }).click();
}

function addSaveButtons(parent, current) {
  for (const format of ["svg", "png"]) {
    const button = parent.appendChild(document.createElement("button"));
    Object.assign(button, { type: "button", textContent: `Save ${format.toUpperCase()}` });
    button.onclick = () => save(current(), format);
  }
}
