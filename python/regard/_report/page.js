const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const { heads, tokens, resolution } = data;

const SCORES = Object.entries({
  pair: "Weight on the pair",
  ablation: data.ablation === "loss" ? "Rise in loss without it" : "Embedding's shift without it",
  induction: "Induction",
  duplicate_token: "Duplicate token",
  previous_token: "Previous token",
  next_token: "Next token",
  local: "Local",
  first_or_separator: "First or separator",
  entropy: "Entropy",
  mean_distance: "Mean distance",
  spread: "Spread",
  reach: "Reach",
}).filter(([key]) => heads[0][key] !== null);
const SHORT_ROLES = { "first token or separator": "first/sep", "long range": "far" };

function decode(text) {
  const raw = atob(text);
  const bytes = new Uint8Array(raw.length);
  for (let at = 0; at < raw.length; ++at) bytes[at] = raw.charCodeAt(at);
  return bytes;
}

function add(parent, tag, text = "") {
  const element = parent.appendChild(document.createElement(tag));
  element.textContent = text;
  return element;
}

const maps = decode(data.maps);
const mapOf = (index) => maps.subarray(index * resolution ** 2, (index + 1) * resolution ** 2);
const weightOf = (level) => (level / 255) ** 2;
const percent = (weight) => `${(100 * weight).toFixed(weight < 0.1 ? 1 : 0)}%`;
const number = (head, key) => head[key].toFixed(key === "ablation" ? 4 : head[key] >= 100 ? 0 : 2);
const quoted = (at) => `“${tokens[at].trim() || JSON.stringify(tokens[at]).slice(1, -1)}”`;
const firstOf = (bin) => Math.ceil((bin * tokens.length) / resolution);

// Returns the level that has the lightest colour.
function paint(canvas, levels, width) {
  const most = levels.reduce((a, b) => Math.max(a, b), 1);
  const image = new ImageData(width, levels.length / width);
  levels.forEach((level, at) => {
    const colour = RAMP[Math.round((255 * level) / most)];
    for (let channel = 0; channel < 4; ++channel) image.data[4 * at + channel] = colour[channel];
  });
  [canvas.width, canvas.height] = [image.width, image.height];
  canvas.getContext("2d").putImageData(image, 0, 0);
  return most;
}

// Each cell takes the largest of those that it covers, so that thin lines stay visible.
const SMALL = Math.min(resolution, 32);
const smallBins = Uint8Array.from({ length: resolution }, (_, bin) => (bin * SMALL) / resolution);
function thumbnail(levels) {
  const small = new Uint8Array(SMALL ** 2);
  for (let at = 0; at < levels.length; ++at) {
    const cell = smallBins[Math.floor(at / resolution)] * SMALL + smallBins[at % resolution];
    small[cell] = Math.max(small[cell], levels[at]);
  }
  return small;
}

const state = { head: data.first, token: data.pair?.[0][0] ?? null, order: [], lit: [], detail: null };
const columns = Math.min(Math.max(...heads.map((head) => head.head)) + 1, 32);
const spans = tokens.map((token, at) => Object.assign(add(byId("text"), "span", token), { at }));
const tiles = heads.map((head, index) => {
  const tile = add(byId("grid"), "div");
  tile.className = "tile";
  tile.setAttribute("role", "option");
  tile.title = `Layer ${head.layer}, head ${head.head}: ${head.role}`;
  tile.setAttribute("aria-label", tile.title);
  const canvas = add(tile, "canvas");
  paint(canvas, thumbnail(mapOf(index)), SMALL);
  add(tile, "b", `${head.layer}.${head.head}`);
  add(tile, "span");
  tile.onclick = () => showHead(index);
  return tile;
});

function arrange() {
  const [score, role] = [byId("order").value, byId("role").value];
  state.order = heads.map((_, index) => index);
  if (score) state.order.sort((a, b) => heads[b][score] - heads[a][score]);
  for (const index of state.order) {
    const head = heads[index];
    const label = SHORT_ROLES[head.role] ?? head.role.split(" ")[0];
    tiles[index].lastChild.textContent = score ? number(head, score) : label;
    tiles[index].classList.toggle("dim", role !== "" && head.role !== role);
    byId("grid").append(tiles[index]);
  }
}

function evidence(head) {
  const key = data.roles[head.role];
  const probed = key === "induction" || key === "duplicate_token";
  const score = `${Object.fromEntries(SCORES)[key]} score ${number(head, key)}`;
  return `${score} on ${probed ? "repeated random tokens" : "this input"}. A role says where a head looked there, and not what it does.`;
}

function showHead(index) {
  const head = heads[(state.head = index)];
  tiles.forEach((tile, at) => {
    tile.setAttribute("aria-selected", at === index);
    tile.tabIndex = at === index ? 0 : -1;
  });
  byId("name").textContent = `Layer ${head.layer}, head ${head.head}`;
  byId("badge").textContent = head.role;
  byId("evidence").textContent = evidence(head);
  state.onHead?.();
  byId("map").setAttribute("aria-label", `Heat map of head ${head.layer}.${head.head}`);
  byId("most").textContent = percent(weightOf(paint(byId("map"), mapOf(index), resolution)));
  byId("scores").replaceChildren();
  for (const [key, label] of SCORES) {
    add(byId("scores"), "dt", label);
    add(byId("scores"), "dd", number(head, key));
  }
  state.detail = index in data.details ? decode(data.details[index]) : null;
  showToken(state.token);
}

// The [key, weight] pairs that a token reads most.
function readBy(token) {
  const count = tokens.length * data.top;
  const keys = new (data.keyBytes === 2 ? Uint16Array : Uint32Array)(state.detail.buffer, 0, count);
  const levels = state.detail.subarray(count * data.keyBytes);
  const entries = Array.from({ length: data.top }, (_, place) => token * data.top + place);
  return entries.map((at) => [keys[at], weightOf(levels[at])]).filter(([, weight]) => weight > 0);
}

function showToken(token) {
  for (const span of state.lit) ["style", "class"].forEach((name) => span.removeAttribute(name));
  [state.lit, state.token] = [[], token];
  byId("row").hidden = token === null;
  if (token === null) {
    byId("reads").textContent = "Point at a token, or go to the text with Tab and use the arrow keys.";
    return;
  }
  const row = Math.floor((token * resolution) / tokens.length);
  Object.assign(byId("row").style, { top: `${(100 * row) / resolution}%`, height: `${100 / resolution}%` });
  spans[token].className = "reader";
  state.lit.push(spans[token]);
  if (!state.detail) {
    const { layer, head } = heads[state.head];
    byId("reads").textContent = `For so long a text, only the leading heads have their tokens. Add this one with --detail ${layer}.${head}`;
    return;
  }
  const read = readBy(token);
  for (const [key, weight] of read) {
    spans[key].style.setProperty("--weight", `${100 * Math.sqrt(weight)}%`);
    state.lit.push(spans[key]);
  }
  const list = read.slice(0, 4).map(([key, weight]) => `${quoted(key)} (${key}) ${percent(weight)}`);
  byId("reads").textContent = `${quoted(token)} (${token}) reads ${list.join(", ") || "nothing"}`;
}

function revealToken(token) {
  showToken(token);
  const [box, own] = [byId("text"), spans[token]].map((each) => each.getBoundingClientRect());
  if (own.top < box.top || own.bottom > box.bottom) byId("text").scrollTop += own.top - box.top - box.height / 2;
}

function cellAt(event) {
  const box = byId("map").getBoundingClientRect();
  const bin = (share) => Math.max(0, Math.min(Math.floor(share * resolution), resolution - 1));
  return [bin((event.clientY - box.top) / box.height), bin((event.clientX - box.left) / box.width)];
}

// The place that a key moves to in a list, or undefined.
function moved(event, place, count, line) {
  const step = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -line, ArrowDown: line, Home: -count, End: count }[event.key];
  if (step === undefined || event.altKey || event.ctrlKey || event.metaKey) return undefined;
  event.preventDefault();
  return Math.max(0, Math.min(place + step, count - 1));
}

const AXES = "Colour is the weight, on a square-root scale.";
byId("map").onpointermove = (event) => {
  const [row, column] = cellAt(event);
  const name = (bin) => (resolution === tokens.length ? quoted(bin) : `tokens ${firstOf(bin)}–${firstOf(bin + 1) - 1}`);
  const weight = weightOf(mapOf(state.head)[row * resolution + column]);
  byId("cell").textContent = `${name(row)} → ${name(column)}: ${percent(weight)}`;
  revealToken(firstOf(row));
};
byId("map").onpointerleave = () => (byId("cell").textContent = AXES);
byId("text").onpointermove = byId("text").onpointerdown = ({ target }) => {
  if (target.at !== undefined && target.at !== state.token) showToken(target.at);
};
byId("text").onkeydown = (event) => {
  const token = moved(event, state.token ?? -1, tokens.length, 16);
  if (token !== undefined) revealToken(token);
};
byId("grid").onkeydown = (event) => {
  const place = moved(event, state.order.indexOf(state.head), heads.length, columns);
  if (place === undefined) return;
  showHead(state.order[place]);
  tiles[state.head].focus();
};
byId("order").onchange = byId("role").onchange = () => {
  arrange();
  const role = byId("role").value;
  showHead(state.order.find((index) => role === "" || heads[index].role === role));
};
byId("theme").onclick = () => {
  const { style } = document.documentElement;
  const dark = style.colorScheme ? style.colorScheme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  style.colorScheme = dark ? "light" : "dark";
};

document.title = `Attention heads of ${data.model}`;
byId("model").textContent = data.model;
byId("sizes").textContent = `${new Set(heads.map((head) => head.layer)).size} layers, ${heads.length} heads, ${tokens.length.toLocaleString("en")} tokens`;
byId("cell").textContent = AXES;
byId("grid").style.setProperty("--columns", columns);
for (const [key, label] of [["", "By layer and head"], ...SCORES]) add(byId("order"), "option", label).value = key;
byId("order").value = data.pair ? "pair" : data.ablation ? "ablation" : "";
add(byId("role"), "option", "All").value = "";
for (const role of Object.keys(data.roles)) {
  const count = heads.filter((head) => head.role === role).length;
  if (count > 0) add(byId("role"), "option", `${role} (${count})`).value = role;
}
paint(byId("ramp"), Uint8Array.from(RAMP.keys()), 256);
arrange();
showHead(state.head);
