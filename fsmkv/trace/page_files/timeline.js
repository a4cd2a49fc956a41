// The list of requests. Only the rows in view exist, so its length costs nothing.

const LANE_PIXELS = 14;
const ROW_PADDING_PIXELS = 10;
const MAX_BARS_A_LANE = 200; // a key can be used for ever
const TICK_PIXELS = 90;

class Timeline {
  constructor(requests, stalls, onChoose) {
    this.whole = spanOf(requests);
    this.stalls = stalls.filter((stall) => stall.kind !== "silent");
    this.onChoose = onChoose;
    this.requests = [];
    this.shown = null; // the request whose story is told
    this.chosen = null; // that one, unless it is merely the first
    this.heights = new Map(); // of the rows that have been drawn, as a long key or name takes more lines
    this.box = byId("timeline");
    this.box.addEventListener("scroll", () => this.draw());
    this.box.addEventListener("keydown", (event) => this.onKey(event));
    window.addEventListener("resize", () => this.draw());
    const longest = (texts) => texts.reduce((most, text) => Math.max(most, printable(text).length), 7);
    const style = byId("requests").style;
    style.setProperty("--key-length", longest(requests.map((request) => request.key)));
    style.setProperty("--name-length", longest(requests.flatMap((request) => [...request.lanes.keys()])));
  }

  // With a `status`, that is the one which each row shows.
  show(requests, status, chosen) {
    Object.assign(this, { requests, status });
    this.layOut();
    this.box.scrollTop = 0;
    this.chosen = requests.includes(chosen) ? chosen : null;
    this.goTo(this.chosen ?? requests[0] ?? null);
  }

  layOut() {
    this.tops = [0];
    for (const request of this.requests) {
      const guess = Math.max(2, request.lanes.size) * LANE_PIXELS + ROW_PADDING_PIXELS;
      this.tops.push(this.tops.at(-1) + (this.heights.get(request) ?? guess));
    }
    byId("rows").style.height = `${this.tops.at(-1)}px`;
  }

  indexAt(pixel) {
    const next = this.tops.findIndex((top) => top > pixel);
    return next < 0 ? this.requests.length : Math.max(0, next - 1);
  }

  choose(request) {
    this.chosen = request;
    this.goTo(request);
  }

  goTo(request) {
    const index = Math.max(0, this.requests.indexOf(request));
    this.shown = request;
    // Drawing measures the rows, which may move this one.
    for (let height; height !== this.tops.at(-1); this.draw()) {
      height = this.tops.at(-1);
      const least = (this.tops[index + 1] ?? 0) - this.box.clientHeight;
      this.box.scrollTop = Math.min(this.tops[index], Math.max(least, this.box.scrollTop));
    }
    this.onChoose(request);
  }

  onKey(event) {
    const all = this.requests.length;
    const page = Math.max(1, byId("rows").children.length - 2);
    const step = { ArrowDown: 1, ArrowUp: -1, PageDown: page, PageUp: -page, End: all, Home: -all }[
      event.key
    ];
    if (!step) return;
    event.preventDefault();
    const index = this.requests.indexOf(this.shown) + step;
    this.choose(this.requests[Math.max(0, Math.min(all - 1, index))]);
  }

  draw() {
    const first = this.indexAt(this.box.scrollTop);
    const inView = this.requests.slice(first, this.indexAt(this.box.scrollTop + this.box.clientHeight) + 1);
    const scale = byId("scale").value;
    const longest = Math.max(0, ...inView.map((request) => request.seconds));
    const span = { view: spanOf(inView), all: this.whole, own: { start: 0, end: longest } }[scale];
    const seconds = Math.max(span.end - span.start, 1e-6);
    this.box.removeAttribute("aria-activedescendant");
    const rows = inView.map((request, index) => {
      return this.row(request, first + index, scale === "own" ? request.start : span.start, seconds);
    });
    fill(byId("rows"), rows).style.paddingTop = `${this.tops[first]}px`;
    fill(byId("ticks"), rows.length ? ticks(span.start, seconds, byId("ticks").clientWidth) : []);
    const misjudged = inView.filter((request, index) => {
      this.heights.set(request, rows[index].offsetHeight);
      return this.heights.get(request) !== this.tops[first + index + 1] - this.tops[first + index];
    });
    // Other rows may now be in view. A hidden page measures nothing.
    if (misjudged.length && this.box.clientHeight) {
      this.layOut();
      this.draw();
    }
  }

  row(request, index, start, seconds) {
    const lanes = [...request.lanes].map(([process, operations]) => {
      const bars = operations.slice(-MAX_BARS_A_LANE).map((each) => bar(each, start, seconds));
      const stalls = this.stalls.filter((stall) => stall.process === process && overlaps(stall, request));
      return element("div.lane", bars, stalls.map((stall) => stallMark(stall, start, seconds)));
    });
    const names = [...request.lanes.keys()].map((process) => element("span", process));
    const row = element(
      "div.row.columns",
      element("span.key", request.key),
      element("span.badges", (this.status ? [this.status] : request.statuses).map(badge)),
      element("span.number", request.took),
      element("div.sides", element("div.names", names), lanes),
    );
    Object.assign(row, { id: `row-${index}`, role: "option", ariaSelected: request === this.shown });
    Object.assign(row, { ariaPosInSet: index + 1, ariaSetSize: this.requests.length });
    row.addEventListener("click", () => this.choose(request));
    if (request === this.shown) this.box.setAttribute("aria-activedescendant", row.id);
    return row;
  }
}

const overlaps = (a, b) => a.start < b.start + b.seconds && b.start < a.start + a.seconds;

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

function stallMark(stall, start, seconds) {
  const [from, to] = [stall.start, stall.start + stall.seconds].map((time) => {
    return Math.max(0, Math.min(1, (time - start) / seconds));
  });
  const mark = element("div.stalled");
  Object.assign(mark.style, { left: percent(from), width: percent(to - from) });
  mark.title = printable(stall.sentence);
  return mark;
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
