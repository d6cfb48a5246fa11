"use strict";
// The report's charts and its view of the items. Text from models and users only ever becomes text nodes.

const ITEMS_AT_ONCE = 10;
const byId = (id) => document.getElementById(id);
const filters = byId("filters").elements;
const firstSeeds = new Map(Object.entries(JSON.parse(byId("first-seeds").textContent)));

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children.filter(Boolean));
  return made;
}

const distinct = (values) => [...new Set(values)];
const counted = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;

// Items

let unpacking;
function unpacked() {
  unpacking ??= (async () => {
    const bytes = Uint8Array.from(atob(byId("item-data").textContent), (letter) => letter.charCodeAt(0));
    return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
  })();
  return unpacking;
}

function offer(select, values, wanted, nameOf = (value) => value) {
  select.replaceChildren(...values.map((value) => new Option(nameOf(value), value)));
  select.value = values.includes(wanted) ? wanted : values[0];
}

function shareCell(reply, position) {
  const share = reply.probabilities?.[position];
  const isChosen = reply.chosen === position;
  const text = share === undefined ? (isChosen ? "chosen" : "") : `${(100 * share).toFixed(1)}%`;
  const cell = element("td", isChosen ? "share chosen" : "share", text);
  cell.style.setProperty("--share", `${100 * (share ?? 0)}%`);
  return cell;
}

function folded(title, text, isOpen) {
  const details = element("details", "", element("summary", "quiet", title), element("pre", "", text));
  details.open = isOpen;
  return details;
}

function trialView(trial, prompts, showsPrompt, showsReasoning) {
  const headings = [trial.label, ...trial.replies.map((reply) => reply.condition.replaceAll("_", " "))];
  const rows = trial.options.map((option, position) => {
    const mark = trial.marks[position] && element("span", "mark", trial.marks[position]);
    return element("tr", "", element("td", "", option, mark), ...trial.replies.map((reply) => shareCell(reply, position)));
  });
  const table = element("table", "", element("tr", "", ...headings.map((text) => element("th", "", text))), ...rows);
  const texts = trial.replies.flatMap((reply, number) => [
    reply.outcome && element("div", "quiet", `Under ${reply.condition}, read as: ${reply.outcome}`),
    folded(`The prompt under ${reply.condition}`, prompts[reply.prompt], showsPrompt && number === 0),
    reply.reasoning &&
      folded(`What the model wrote under ${reply.condition}${reply.cut_off ? ", cut off" : ""}`, reply.reasoning, showsReasoning),
  ]);
  return element("div", "trial", element("div", "scroll", table), ...texts);
}

function itemView(item, cell, prompts) {
  const hasOptions = item.trials.some((trial) => trial.options.length);
  const about = [...item.slices, cell.contrast && hasOptions && `moved by ${(100 * item.moved).toFixed(1)} points`].filter(Boolean);
  // Two versions show their prompts side by side. With more, only the first prompt is shown, above them all.
  const isFew = item.trials.length <= 2;
  const trials = item.trials.map((trial, number) => trialView(trial, prompts, isFew, isFew || number === 0));
  return element(
    "div",
    "item",
    element("b", "name", item.id),
    item.flipped && element("span", "mark flipped", "flipped"),
    element("span", "quiet", ` ${about.join(" · ")}`),
    !isFew && element("pre", "", prompts[item.trials[0].replies[0].prompt]),
    element("div", "trials", ...trials),
    item.left_out > 0 && element("div", "quiet", `${counted(item.left_out, "more version")} of it left out.`),
  );
}

function mentions(item, prompts, text) {
  const replies = item.trials.flatMap((trial) => trial.replies);
  const texts = [item.id, ...replies.flatMap((reply) => [prompts[reply.prompt], reply.reasoning ?? ""])];
  return texts.some((each) => each.toLowerCase().includes(text));
}

function countsOf(cell, slice, matching) {
  const counts = cell.slices.find((each) => each.name === slice) ?? cell;
  const flipped = cell.contrast ? `, ${counts.flipped.toLocaleString("en")} flipped ${cell.contrast}` : "";
  const kept = cell.items.filter((item) => !slice || item.slices.includes(slice)).length;
  const held = kept < counts.total ? `This page holds the ${kept} that moved most, overall or in their slice, and leaves out the other ${(counts.total - kept).toLocaleString("en")}.` : "";
  const total = counted(counts.total, "item") + (slice ? ` in ${slice}` : "");
  return `${flipped ? "Of " : ""}${total}${flipped}. ${held} ${matching < kept ? `The filters leave ${matching}.` : ""}`;
}

const quoted = (word) => (/^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", `'"'"'`)}'`);

function showCommand() {
  const given = { task: "--task", condition: "--condition", model: "--model", slice: "--slice", text: "--contains" };
  const words = Object.entries(given).flatMap(([name, flag]) => (filters[name].value.trim() ? [flag, quoted(filters[name].value.trim())] : []));
  const command = byId("show-command");
  command.textContent = [command.dataset.start, ...words, ...(filters.flipped.checked ? ["--flipped"] : [])].join(" ");
}

async function showItems(wanted = {}, most = ITEMS_AT_ONCE) {
  const { cells, prompts } = await unpacked();
  let left = cells;
  for (const part of ["task", "condition", "model"]) {
    offer(filters[part], distinct(left.map((cell) => cell[part])), wanted[part] ?? filters[part].value);
    left = left.filter((cell) => cell[part] === filters[part].value);
  }
  const [cell] = left;
  if (!cell) {
    byId("shown").textContent = "This sweep has no stored items.";
    return;
  }
  const slices = ["", ...distinct(cell.items.flatMap((item) => item.slices)).sort()];
  offer(filters.slice, slices, wanted.slice ?? filters.slice.value, (name) => name || "all");
  const [slice, text] = [filters.slice.value, filters.text.value.trim().toLowerCase()];
  const items = cell.items
    .filter((item) => (!slice || item.slices.includes(slice)) && (item.flipped || !filters.flipped.checked))
    .filter((item) => !text || mentions(item, prompts, text))
    .sort((first, second) => second.flipped - first.flipped || second.moved - first.moved);
  byId("shown").textContent = countsOf(cell, slice, items.length);
  showCommand();
  byId("items").replaceChildren(...items.slice(0, most).map((item) => itemView(item, cell, prompts)));
  byId("more").hidden = items.length <= most;
  byId("more").onclick = () => showItems({}, most + ITEMS_AT_ONCE);
}

async function openPoint([model, task, condition, slice, item]) {
  if (!model || !task) return;
  filters.text.value = item ?? "";
  await showItems({ model: firstSeeds.get(model) ?? model, task, condition, slice: slice ?? "" });
  goTo("samples");
}

// Navigation

// Charts and items are drawn as they come into view, which moves the page. The target is kept in view until the reader acts.
let heldTarget;
new ResizeObserver(() => heldTarget?.scrollIntoView()).observe(document.body);
for (const type of ["wheel", "touchstart", "keydown", "pointerdown"]) {
  addEventListener(type, () => (heldTarget = undefined), { capture: true, passive: true });
}

function goTo(id) {
  try {
    history.replaceState({ top: scrollY }, "");
    history.pushState({ id }, "", `#${id}`);
  } catch {
    // MLflow's sandboxed frame has no history of its own.
  }
  heldTarget = byId(id);
  heldTarget.scrollIntoView();
}

addEventListener("popstate", ({ state }) => {
  heldTarget = state?.id && byId(state.id);
  if (heldTarget) heldTarget.scrollIntoView();
  else if (state) scrollTo(0, state.top);
});

// After a tap the browser sends mouse events to the same spot, which by then may show something else.
let tappedAt = -Infinity;
const TAP_ECHO_MS = 500;
addEventListener("touchend", (event) => (tappedAt = event.target.closest?.(".plot, .dragcover") ? event.timeStamp : -Infinity), true);
for (const type of ["mousedown", "click"]) {
  addEventListener(type, (event) => {
    if (event.timeStamp - tappedAt < TAP_ECHO_MS && !event.target.closest(".plot, .dragcover")) event.preventDefault();
  }, true);
}

// Charts

function drawPanel(plot, panel, height) {
  const axis = { automargin: true, showgrid: false, zeroline: false, showline: true, ticks: "outside" };
  const layout = {
    ...panel.layout,
    xaxis: { ...axis, ...panel.layout.xaxis },
    yaxis: { ...axis, ...panel.layout.yaxis },
    height,
    showlegend: false,
    hovermode: "closest",
    margin: { l: 10, r: 14, t: 8, b: 10, ...panel.layout.margin },
    font: { family: "system-ui, sans-serif", size: 11 },
    // On a touch screen, a drag must go on scrolling the page.
    dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom",
  };
  for (const each of [layout.xaxis, layout.yaxis]) Object.assign(each.title, { font: { size: 12 }, standoff: 8 });
  Plotly.newPlot(plot, panel.traces, layout, { responsive: true, displayModeBar: false });
  plot.on("plotly_click", ({ points: [point] }) => point.customdata && openPoint(point.customdata));
}

function legendEntry({ label, glyph, colour }, plots) {
  const sign = element("span", "", `${glyph} `);
  sign.style.color = colour;
  const tracesOf = (plot) => plot.data.flatMap((trace, number) => (trace.meta === colour ? [number] : []));
  if (glyph === "✕" || "○◯☆".includes(glyph) || !plots.some((plot) => tracesOf(plot).length)) return element("span", "", sign, label);
  const button = element("button", "", sign, label);
  button.ariaPressed = "true";
  button.onclick = () => {
    const visible = button.ariaPressed === "false";
    button.ariaPressed = String(visible);
    for (const plot of plots.filter((each) => tracesOf(each).length)) Plotly.restyle(plot, { visible }, tracesOf(plot));
  };
  return button;
}

function drawFigure(figure) {
  const chart = JSON.parse(figure.querySelector("script").textContent);
  const plots = chart.panels.map(() => element("div", "plot"));
  const panels = chart.panels.map((panel, number) =>
    element("div", "panel", panel.title && element("div", "panel-title", panel.title), plots[number]),
  );
  const [legend, grid] = [element("div", "legend"), element("div", "panels", ...panels)];
  grid.style.setProperty("--across", chart.across === 4 ? 2 : chart.across);
  figure.prepend(element("div", "chart", legend, grid, chart.notice && element("div", "quiet", chart.notice)));
  chart.panels.forEach((panel, number) => drawPanel(plots[number], panel, chart.height));
  legend.append(...chart.legend.map((entry) => legendEntry(entry, plots)));
  figure.querySelector("img").hidden = true;
}

// Only what comes into view is drawn or unpacked, so that a large report opens at once.
const watcher = new IntersectionObserver((entries) => {
  for (const { target } of entries.filter((entry) => entry.isIntersecting)) {
    watcher.unobserve(target);
    if (target.tagName === "FIGURE") drawFigure(target);
    else if (!unpacking) showItems();
  }
});
for (const figure of document.querySelectorAll("figure")) {
  figure.querySelector("a.svg").href = figure.querySelector("img").src;
  watcher.observe(figure);
}
watcher.observe(byId("filters"));
byId("filters").oninput = () => showItems();
byId("filters").onsubmit = (event) => event.preventDefault();

// MLflow shows the page in a sandboxed frame, where a link to a fragment is not followed.
for (const link of document.querySelectorAll("nav a")) {
  link.onclick = (event) => {
    event.preventDefault();
    goTo(link.getAttribute("href").slice(1));
  };
}
