// The list of requests. Only the rows in view exist, so its length costs nothing.

const LANE_PIXELS = 14;
const ROW_PADDING_PIXELS = 10;
const MAX_LANES = 8; // the story has every process
const MAX_BARS_A_LANE = 200; // a key can be used for ever
const TICK_PIXELS = 90;

class Timeline {
  constructor(requests, onChoose) {
    const most = requests.reduce((lanes, request) => Math.max(lanes, request.lanes.size), 2);
    this.rowPixels = Math.min(most, MAX_LANES) * LANE_PIXELS + ROW_PADDING_PIXELS;
    this.whole = spanOf(requests);
    this.onChoose = onChoose;
    this.requests = [];
    this.chosen = null;
    this.box = byId("timeline");
    this.box.addEventListener("scroll", () => this.draw());
    this.box.addEventListener("keydown", (event) => this.onKey(event));
    byId("scale").addEventListener("change", () => this.draw());
    window.addEventListener("resize", () => this.draw());
  }

  show(requests) {
    this.requests = requests;
    byId("rows").style.height = `${requests.length * this.rowPixels}px`;
    this.box.scrollTop = 0;
    this.choose(requests[0] ?? null);
  }

  choose(request) {
    const top = Math.max(0, this.requests.indexOf(request)) * this.rowPixels;
    const least = top + this.rowPixels - this.box.clientHeight;
    this.box.scrollTop = Math.min(top, Math.max(least, this.box.scrollTop));
    this.chosen = request;
    this.draw();
    this.onChoose(request);
  }

  onKey(event) {
    const all = this.requests.length;
    const page = Math.floor(this.box.clientHeight / this.rowPixels);
    const step = { ArrowDown: 1, ArrowUp: -1, PageDown: page, PageUp: -page, End: all, Home: -all }[
      event.key
    ];
    if (!step) return;
    event.preventDefault();
    const index = this.requests.indexOf(this.chosen) + step;
    this.choose(this.requests[Math.max(0, Math.min(all - 1, index))]);
  }

  draw() {
    const first = Math.floor(this.box.scrollTop / this.rowPixels);
    const last = Math.ceil((this.box.scrollTop + this.box.clientHeight) / this.rowPixels);
    const inView = this.requests.slice(first, last);
    const scale = byId("scale").value;
    const longest = Math.max(0, ...inView.map((request) => request.seconds));
    const span = { view: spanOf(inView), all: this.whole, own: { start: 0, end: longest } }[scale];
    const seconds = Math.max(span.end - span.start, 1e-6);
    this.box.removeAttribute("aria-activedescendant");
    const rows = inView.map((request, index) => {
      return this.row(request, first + index, scale === "own" ? request.start : span.start, seconds);
    });
    fill(byId("rows"), rows);
    fill(byId("ticks"), rows.length ? ticks(span.start, seconds, byId("ticks").clientWidth) : []);
  }

  row(request, index, start, seconds) {
    const lanes = [...request.lanes].slice(0, MAX_LANES);
    const bars = (operations) => operations.slice(-MAX_BARS_A_LANE).map((each) => bar(each, start, seconds));
    const row = element(
      "div.row.columns",
      element("span.key", request.key),
      badge(request.status),
      element("span.number", duration(request.seconds)),
      element(
        "div.names",
        lanes.map(([process]) => element("span", process)),
      ),
      element(
        "div",
        lanes.map(([, operations]) => element("div.lane", bars(operations))),
      ),
    );
    Object.assign(row.style, { top: `${index * this.rowPixels}px`, height: `${this.rowPixels}px` });
    Object.assign(row, { id: `row-${index}`, role: "option", ariaSelected: request === this.chosen });
    Object.assign(row, { ariaPosInSet: index + 1, ariaSetSize: this.requests.length });
    row.firstChild.title = printable(request.key);
    row.addEventListener("click", () => this.choose(request));
    if (request === this.chosen) this.box.setAttribute("aria-activedescendant", row.id);
    return row;
  }
}

function spanOf(items) {
  return {
    start: items.reduce((start, item) => Math.min(start, item.start), Infinity),
    end: items.reduce((end, item) => Math.max(end, item.start + item.seconds), -Infinity),
  };
}

const percent = (share) => `${share * 100}%`;

function bar(operation, start, seconds) {
  const lasting = operation.stages.filter(([, , spent]) => spent > 0);
  const parts = lasting.map(([state, , spent]) => {
    const part = element(`span.${phaseOf(state)}`);
    part.style.width = percent(spent / operation.seconds);
    part.title = printable(`${state}, ${duration(spent)}`);
    return part;
  });
  const made = element(`div.bar.${toneOf(operation.status)}`, parts);
  made.style.left = percent((operation.start - start) / seconds);
  made.style.width = percent(operation.seconds / seconds);
  return made;
}

// Marks at round times, each with room for its label.
function ticks(start, seconds, pixels) {
  const room = Math.max(1, pixels / TICK_PIXELS);
  const power = 10 ** Math.floor(Math.log10(seconds / room));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power * 1.001 >= seconds / room);
  const [unit, size] = start + seconds < 1 ? ["ms", 1e-3] : ["s", 1];
  const digits = Math.max(0, -Math.floor(Math.log10(step / size) + 1e-9));
  const times = Array.from(
    { length: Math.ceil(room) },
    (_, index) => (Math.ceil(start / step) + index) * step,
  );
  return times
    .filter((time) => (time - start) / seconds <= 1 - 0.5 / room)
    .map((time) => {
      const tick = element("span", `${(time / size).toFixed(digits)} ${unit}`);
      tick.style.left = percent((time - start) / seconds);
      return tick;
    });
}
