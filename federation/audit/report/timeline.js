// Draws on a canvas, which stays quick where an element for each transfer would not.
// Names come from peers, so they reach the page only through fillText and textContent.
"use strict";

const BARS = {
  wait: ["waiting", "waited for"], send: ["sending", "sent to"], offer: ["sending", "had ready for"],
  receive: ["receiving", "received from"], sum: ["in a sum", "contributed to"],
};
const RIGHT = 8, AXIS = 22, INCIDENTS = 12, LANE = 14, NARROW = 600;
const SHORTEST_VIEW = 0.002, LISTED = 50, DRAWN = 8;

const byId = (id) => document.getElementById(id);
const facts = JSON.parse(byId("marks").textContent);
const colours = new Map(facts.colours);
const canvas = document.querySelector("canvas"), pen = canvas.getContext("2d"), tip = byId("tip");
const total = Math.max(facts.seconds, SHORTEST_VIEW);

// Longest first, so that short bars lie on top and a straggler's tail sticks out.
const marks = facts.marks.map(readMark).sort((a, b) => b.seconds - a.seconds);
const lanes = ["waiting", "sending", "receiving", ...(marks.some((mark) => mark.lane === "sum") ? ["in a sum"] : [])];
let from = 0, to = total, width = 0, found = marks, drag = null;
// The parties that the search has left, the first of them that is drawn, and where each drawn one's rows begin.
let parties = facts.parties, first = 0, tops = new Map();
// A narrow page has each party's name above its lanes, and not beside them.
let gutter = 0, heading = 0;

function readMark(fields) {
  const [party, lane, peer, name, tag, note] = fields.slice(0, 6).map((index) => facts.texts[index]);
  const [start, seconds] = fields.slice(6);
  return { party, lane, peer, name, tag, note, start, seconds, end: start + seconds, isBar: lane in BARS };
}

function partyTop(index) { return AXIS + heading + index * (heading + laneTop(lanes.length) + 2); }
function topOf(mark) { return tops.get(mark.party) + (mark.isBar ? laneTop(lanes.indexOf(BARS[mark.lane][0])) : 0); }
function isDrawn(mark) { return tops.has(mark.party) && isInView(mark); }
function laneTop(index) { return INCIDENTS + index * LANE; }
function xOf(time) { return gutter + (time - from) / (to - from) * (width - gutter - RIGHT); }
function timeAt(x) { return from + (x - gutter) / (width - gutter - RIGHT) * (to - from); }
function isInView(mark) { return mark.end >= from && mark.start <= to; }

function duration(seconds) {
  return seconds < 1 ? `${(seconds * 1000).toFixed(1)} ms` : `${seconds.toFixed(2)} s`;
}

function clock(time, step) {
  const digits = Math.max(0, Math.ceil(-Math.log10(step)));
  if (total < 120) return `${time.toFixed(digits)} s`;
  const text = new Date(Math.round(time * 1000)).toISOString();
  return Math.floor(time / 3600) + text.slice(13, digits ? 20 + Math.min(digits, 3) : 19);
}

function tickStep() {
  const least = (to - from) * 90 / Math.max(90, width - gutter - RIGHT);
  const steps = least < 10 ? [1, 2, 5, 10].map((n) => n * 10 ** Math.floor(Math.log10(least)))
    : [15, 30, 60, 120, 300, 600, 1800, 3600 * Math.ceil(least / 3600)];
  return steps.find((step) => step >= least);
}

function draw() {
  const style = getComputedStyle(document.body), theme = (name) => style.getPropertyValue(`--${name}`);
  width = canvas.clientWidth;
  [gutter, heading] = width < NARROW ? [66, 14] : [190, 0];
  tops = new Map(parties.slice(first, first + DRAWN).map((party, index) => [party, partyTop(index)]));
  const height = partyTop(tops.size) - heading;
  canvas.style.height = `${height}px`;
  drawPaging();
  canvas.width = width * devicePixelRatio;
  canvas.height = height * devicePixelRatio;
  pen.scale(devicePixelRatio, devicePixelRatio);
  pen.textBaseline = "middle";
  drawLanes(theme, style.fontFamily);
  drawAxis(theme, height);
  pen.beginPath();
  pen.rect(gutter - 5, 0, width, height);
  pen.clip();
  if (found !== marks) drawMarks(marks, theme, 0.12);
  drawMarks(found, theme, 1);
  if (drag && !drag.isMoving) {
    pen.globalAlpha = 0.15;
    pen.fillStyle = theme("ink");
    pen.fillRect(drag.x, AXIS, drag.lastX - drag.x, height);
  }
}

function drawPaging() {
  byId("paging").hidden = parties.length <= DRAWN;
  byId("previous").disabled = !first;
  byId("next").disabled = first + DRAWN >= parties.length;
  byId("drawn").textContent = `${first + 1} to ${first + tops.size} of ${parties.length}, those that stand out first`;
}

function turnPage(pages) {
  first += pages * DRAWN;
  draw();
}

function drawLanes(theme, font) {
  tops.forEach((top, party) => {
    pen.font = `600 13px ${font}`;
    pen.textAlign = "left";
    pen.fillStyle = theme("ink");
    if (heading) pen.fillText(party, 0, top - 5, width);
    else pen.fillText(party, 10, top + laneTop(lanes.length / 2) - 1, gutter - 76);
    pen.fillStyle = colours.get(party);
    pen.fillRect(0, top + INCIDENTS, 3, lanes.length * LANE - 2);
    pen.font = `11px ${font}`;
    pen.textAlign = "right";
    lanes.forEach((label, lane) => {
      pen.fillStyle = theme("soft");
      pen.fillText(label, gutter - 8, top + laneTop(lane + 0.45));
      pen.fillStyle = theme("lane");
      pen.fillRect(gutter, top + laneTop(lane), width - gutter - RIGHT, LANE - 2);
    });
  });
}

function drawAxis(theme, height) {
  const step = tickStep();
  for (let tick = Math.ceil(from / step); tick * step <= to; tick++) {
    const x = Math.round(xOf(tick * step));
    pen.fillStyle = theme("line");
    pen.fillRect(x, AXIS - 4, 1, height);
    pen.fillStyle = theme("soft");
    pen.textAlign = x > width - 30 ? "right" : "center";
    pen.fillText(clock(tick * step, step), x, 9);
  }
}

function drawMarks(some, theme, opacity) {
  const moods = { problem: theme("problem"), recovery: theme("recovery") };
  const slivers = new Set(); // Of the many that may share a pixel, only the longest is drawn.
  for (const mark of some.filter(isDrawn)) {
    const top = topOf(mark);
    const left = Math.max(gutter, xOf(mark.start)), right = Math.min(width - RIGHT, xOf(mark.end));
    if (mark.isBar && right - left < 1) {
      const pixel = top * width + Math.floor(left);
      if (slivers.has(pixel)) continue;
      slivers.add(pixel);
    }
    pen.globalAlpha = opacity * (mark.lane === "offer" ? 0.3 : 1);
    pen.fillStyle = moods[mark.lane] ?? colours.get(mark.peer);
    if (mark.isBar) {
      pen.fillRect(left, top, Math.max(1.5, right - left - (mark.lane === "sum" ? 2 : 0.5)), LANE - 2);
    } else {
      pen.beginPath();
      for (const [x, y] of [[0, 1], [5, 6], [0, 11], [-5, 6]]) pen.lineTo(left + x, top + y);
      pen.fill();
    }
  }
}

function show(start, end) {
  const length = Math.min(total, Math.max(SHORTEST_VIEW, end - start));
  from = Math.max(0, Math.min(total - length, (start + end - length) / 2));
  to = from + length;
  draw();
  listInView();
}

function showAround(start, end) {
  const margin = end > start ? (end - start) / 4 : Math.min(1, total / 20);
  show(start - margin, end + margin);
}

function zoom(factor) {
  const extra = (to - from) * (factor - 1) / 2;
  show(from - extra, to + extra);
}

function describe(mark) {
  let what = [mark.party, mark.peer].filter(Boolean).join(mark.isBar ? ` ${BARS[mark.lane][1]} ` : ", about ");
  if (mark.lane === "sum" && mark.peer === mark.party) what = `${mark.party} summed`;
  return [`at ${clock(Math.max(0, mark.start), 0.001)}`, what, `${mark.name} ${mark.tag}`.trim(),
    mark.isBar ? duration(mark.seconds) : "", mark.note];
}

function make(tag, className, ...children) {
  const node = Object.assign(document.createElement(tag), { className });
  node.append(...children);
  return node;
}

function listInView() {
  if (found === marks && to - from >= total) return byId("in-view").replaceChildren();
  const inView = found.filter(isInView);
  const rows = inView.slice(0, LISTED).map((mark) => {
    const row = make("tr", "", ...describe(mark).map((text, index) => make("td", index === 2 ? "text" : "", text)));
    Object.assign(row.dataset, { start: mark.start, seconds: mark.seconds, party: mark.party });
    row.tabIndex = 0;
    return row;
  });
  const listed = inView.length > LISTED ? `, of which these are the ${LISTED} longest` : "";
  const note = inView.length ? `${inView.length.toLocaleString("en")} in view${listed}.` : "Nothing in view matches.";
  byId("in-view").replaceChildren(make("p", "note", note), make("div", "scroll", make("table", "", ...rows)));
}

function find(query) {
  const words = query.toLowerCase().split(/\s+/).filter(Boolean);
  const matching = (test) => marks.filter((mark) =>
    words.every((word) => [mark.name, mark.tag, mark.party, mark.peer].some((text) => test(text.toLowerCase(), word))));
  // Whole names first, so that round-4 does not bring round-40 with it.
  found = words.length ? matching((text, word) => text === word) : marks;
  if (!found.length) found = matching((text, word) => text.includes(word));
  const owners = new Set(found.map((mark) => mark.party));
  const concerned = facts.parties.filter((party) => owners.has(party));
  [parties, first] = [found !== marks && concerned.length ? concerned : facts.parties, 0];
  if (found === marks || !found.length) return show(0, total);
  const start = found.reduce((least, mark) => Math.min(least, mark.start), Infinity);
  showAround(start, found.reduce((most, mark) => Math.max(most, mark.end), start));
}

function pointAt(event) {
  const { offsetX: x, offsetY: y } = event;
  const isWithin = (slack) => (mark) => isDrawn(mark)
    && y >= topOf(mark) && y < topOf(mark) + (mark.isBar ? LANE : INCIDENTS)
    && x >= Math.max(gutter, xOf(mark.start)) - slack && x <= xOf(mark.end) + slack;
  const mark = found.findLast(isWithin(1)) ?? found.findLast(isWithin(5));
  tip.hidden = !mark;
  if (!mark) return;
  tip.textContent = describe(mark).filter(Boolean).join("\n");
  tip.style.left = `${Math.max(0, Math.min(event.clientX + 12, innerWidth - tip.offsetWidth - 20))}px`;
  tip.style.top = `${event.clientY + 14}px`;
}

function showRow(event) {
  const row = event.target.closest("tr[data-start]");
  if (!row || event.target.closest("details") || (event.type === "keydown" && event.key !== "Enter")) return;
  if (!byId("in-view").contains(row)) [byId("find").value, found, parties] = ["", marks, facts.parties];
  const owner = parties.indexOf(row.dataset.party);
  first = Math.max(0, owner - owner % DRAWN);
  showAround(+row.dataset.start, +row.dataset.start + +row.dataset.seconds);
  byId("timeline").scrollIntoView();
}

canvas.onpointerdown = (event) => {
  drag = { x: event.offsetX, lastX: event.offsetX, isMoving: event.shiftKey };
  canvas.setPointerCapture(event.pointerId);
  tip.hidden = true;
};
canvas.onpointermove = (event) => {
  if (!drag) return pointAt(event);
  const shift = timeAt(drag.lastX) - timeAt(event.offsetX);
  drag.lastX = event.offsetX;
  if (drag.isMoving) show(from + shift, to + shift);
  else draw();
};
canvas.onpointerup = canvas.onpointercancel = () => {
  const ended = drag;
  drag = null;
  if (!ended || ended.isMoving || Math.abs(ended.lastX - ended.x) < 4) return draw();
  show(timeAt(Math.min(ended.x, ended.lastX)), timeAt(Math.max(ended.x, ended.lastX)));
};
canvas.onpointerleave = () => { tip.hidden = true; };
byId("find").oninput = (event) => find(event.target.value);
byId("zoom-in").onclick = () => zoom(0.5);
byId("zoom-out").onclick = () => zoom(2);
byId("previous").onclick = () => turnPage(-1);
byId("next").onclick = () => turnPage(1);
byId("show-all").onclick = () => find(byId("find").value = "");
document.body.onclick = document.body.onkeydown = showRow;
window.onresize = matchMedia("(prefers-color-scheme: dark)").onchange = draw;
draw();
