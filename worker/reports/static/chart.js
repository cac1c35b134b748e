// Interactive charts on uPlot. chart_data.py defines the JSON that they draw.
"use strict";

globalThis.plantwatchCharts = (() => {
  const MIN_LOGARITHMIC_VALUE = 0.1;
  const ZOOM_FACTOR = 2;
  const PAN_FRACTION = 0.25;
  const FETCH_DELAY_MS = 200;
  const FONT = "11px system-ui, sans-serif";
  const PRINT_WIDTHS = { wide: 660, small: 320 };
  const STRIP_HEIGHT = 6;
  const DAY_MS = 86_400_000;
  const KEYBOARD_HELP = "Arrow keys move the cursor, Shift and arrow keys pan, plus and minus zoom, 0 resets.";
  const LINE_DASHES = { actual: [], expected: [], threshold: [2, 4] };

  const views = new Set();

  function createElement(tagName, className, text = "") {
    return Object.assign(document.createElement(tagName), { className, textContent: text });
  }

  function formatNumber(value, digits = 10) {
    if (value == null) return "–";
    const magnitude = Math.abs(value);
    const notation = magnitude >= 1e10 || (magnitude > 0 && magnitude < 1e-5) ? "scientific" : "standard";
    return value.toLocaleString("en-US", { maximumSignificantDigits: digits, notation });
  }

  function formatTime(milliseconds, timeZone) {
    const wholeMilliseconds = Math.floor(milliseconds / 1000) * 1000;
    const fraction = ((milliseconds - wholeMilliseconds) / 1000)
      .toFixed(6)
      .replace(/\.?0+$/, "")
      .slice(1);
    // The Swedish locale writes ISO 8601 dates.
    return new Date(wholeMilliseconds).toLocaleString("sv-SE", { timeZone }) + fraction;
  }

  // Each row: the least tick interval, the default label, then the labels where the year, month or day changes.
  const TIME_TICK_FORMATS = [
    [365 * DAY_MS, "{YYYY}", null, null, null, null, null, null, 1],
    [28 * DAY_MS, "{MMM}", "\n{YYYY}", null, null, null, null, null, 1],
    [DAY_MS, "{D} {MMM}", "\n{YYYY}", null, null, null, null, null, 1],
    [60_000, "{HH}:{mm}", "\n{D} {MMM} {YYYY}", null, "\n{D} {MMM}", null, null, null, 1],
    [1000, "{HH}:{mm}:{ss}", "\n{D} {MMM} {YYYY}", null, "\n{D} {MMM}", null, null, null, 1],
    [0, ":{ss}.{fff}", "\n{D} {MMM} {HH}:{mm}", null, "\n{D} {MMM} {HH}:{mm}", null, "\n{HH}:{mm}", null, 1],
  ];

  // Returns uPlot's columns: x, each line, then the upper and lower edge of each band. A null row breaks each gap.
  function buildColumns(chart) {
    const floor = chart.is_logarithmic ? MIN_LOGARITHMIC_VALUE : -Infinity;
    const columns = chart.lines.map((line) =>
      line.values.map((value) => (value == null ? null : Math.max(value, floor))),
    );
    for (const line of chart.lines.filter((line) => line.band != null)) {
      for (const sign of [1, -1]) {
        columns.push(
          line.values.map((value, row) => {
            const halfWidth = Array.isArray(line.band) ? line.band[row] : line.band;
            return value == null || halfWidth == null ? null : value + sign * halfWidth;
          }),
        );
      }
    }
    const steps = chart.x
      .slice(1)
      .map((x, row) => x - chart.x[row])
      .sort((left, right) => left - right);
    const maxStep = Math.max(10 * steps[steps.length >> 1], (chart.x.at(-1) - chart.x[0]) / 60);
    const sourceRows = [];
    const xs = [];
    chart.x.forEach((x, row) => {
      if (x - chart.x[row - 1] > maxStep) {
        sourceRows.push(null);
        xs.push((x + chart.x[row - 1]) / 2);
      }
      sourceRows.push(row);
      xs.push(x);
    });
    return { sourceRows, columns: [xs, ...columns.map((column) => sourceRows.map((row) => column[row] ?? null))] };
  }

  // A point with no neighbour has no line segment, so it is drawn as a dot.
  function findIsolatedPoints(plot, seriesIndex) {
    const values = plot.data[seriesIndex];
    return [...values.keys()].filter(
      (row) => values[row] != null && values[row - 1] == null && values[row + 1] == null,
    );
  }

  async function fetchChart(url, start, end, signal) {
    const requestUrl = new URL(url, document.baseURI);
    requestUrl.searchParams.set("start", new Date(Math.floor(start)).toISOString());
    requestUrl.searchParams.set("end", new Date(Math.ceil(end)).toISOString());
    const response = await fetch(requestUrl, { signal });
    if (!response.ok) throw new Error(`HTTP ${response.status}`);
    return response.json();
  }

  class ChartView {
    #figure;
    #container = createElement("div", "chart-plot");
    #legend = createElement("span", "chart-legend");
    #readout = createElement("div", "chart-readout");
    #resizeObserver = new ResizeObserver(() => this.resize());
    #fetchRange;
    #fetchTimer;
    #fetchController;
    #sourceRows;
    #styles = new Map();
    #isPrinting = false;

    constructor(figure, chart, { fetchRange } = {}) {
      this.#figure = figure;
      this.chart = chart;
      this.group = chart.group;
      this.#fetchRange = fetchRange ?? (chart.url ? fetchChart.bind(null, chart.url) : null);
      const [start = 0, end = 0] = chart.x_range ?? [chart.x[0], chart.x.at(-1)];
      const padding = start < end ? 0 : chart.x_label ? 1 : 1000;
      this.initialRange = [start - padding, end + padding];
      this.range = this.initialRange;

      const caption = createElement("figcaption", "");
      caption.append(createElement("b", "", chart.title), this.#legend);
      const footer = createElement("div", "chart-footer");
      footer.append(this.#readout, this.#createToolbar());
      figure.replaceChildren(caption, this.#container, footer);
      Object.assign(this.#container, {
        tabIndex: 0,
        role: "img",
        ariaLabel: chart.title,
        ariaDescription: KEYBOARD_HELP,
      });
      this.#createPlot();
      this.#listenToKeyboard();
      this.#resizeObserver.observe(this.#container);
      views.add(this);
    }

    get isConnected() {
      return this.#figure.isConnected;
    }

    get isZoomed() {
      return this.range[0] !== this.initialRange[0] || this.range[1] !== this.initialRange[1];
    }

    // Replaces the data and marks, and keeps the view.
    setData(chart) {
      this.chart = { ...this.chart, x: chart.x, lines: chart.lines, marks: chart.marks };
      this.plot.destroy();
      this.#createPlot();
    }

    // Shows a range of x in every chart of the group.
    setRange(start, end) {
      const minWidth = this.chart.x_label ? 1e-3 : 10;
      if (!(end - start >= minWidth)) return;
      if (!this.#fetchRange) {
        const [minStart, maxEnd] = this.initialRange;
        const width = Math.min(end - start, maxEnd - minStart);
        start = Math.max(minStart, Math.min(start, maxEnd - width));
        end = start + width;
      }
      for (const view of views) {
        if (view === this || (this.group != null && view.group === this.group)) view.#applyRange(start, end);
      }
      this.#figure.dispatchEvent(new CustomEvent("chartrange", { bubbles: true, detail: { start, end } }));
    }

    resize() {
      const size = this.#getSize();
      if (size.width !== this.plot.width || size.height !== this.plot.height) this.plot.setSize(size);
    }

    // A canvas follows neither the colour scheme nor the page width of a printout, so both are applied here.
    restyle(isPrinting) {
      this.#isPrinting = isPrinting;
      this.#styles.clear();
      this.plot.batch(() => {
        this.resize();
        this.plot.redraw(false, true);
      });
    }

    destroy() {
      clearTimeout(this.#fetchTimer);
      this.#fetchController?.abort();
      this.#resizeObserver.disconnect();
      this.plot.destroy();
      views.delete(this);
    }

    #getSize() {
      const printWidth = PRINT_WIDTHS[this.#figure.classList.contains("small") ? "small" : "wide"];
      return {
        width: this.#isPrinting ? printWidth : this.#container.clientWidth || printWidth,
        height: parseFloat(getComputedStyle(this.#figure).getPropertyValue("--chart-height")),
      };
    }

    // Resolves a CSS class to its line colour, its fill colour, and the strip in which it is drawn, if any.
    #getStyle(className) {
      if (!this.#styles.has(className)) {
        const probe = this.#figure.appendChild(createElement("span", `chart-probe ${className}`));
        const style = getComputedStyle(probe);
        const strip = parseInt(style.getPropertyValue("--strip"));
        this.#styles.set(className, { stroke: style.color, fill: style.backgroundColor, strip });
        probe.remove();
      }
      return this.#styles.get(className);
    }

    #createPlot() {
      const { chart } = this;
      const { sourceRows, columns } = buildColumns(chart);
      this.#sourceRows = sourceRows;
      const series = chart.lines.map(({ style = "actual" }) => ({
        stroke: () => this.#getStyle(style).stroke,
        width: style === "expected" ? 1.4 : 1,
        dash: LINE_DASHES[style],
        points: { show: false, filter: findIsolatedPoints, size: 3, fill: () => this.#getStyle(style).stroke },
      }));
      const bands = chart.lines
        .filter((line) => line.band != null)
        .map(() => {
          series.push({ points: { show: false }, width: 0 }, { points: { show: false }, width: 0 });
          return { series: [series.length - 1, series.length], fill: () => this.#getStyle("chart-band").fill };
        });
      const options = {
        ...this.#getSize(),
        ms: 1,
        padding: [8, 22, 0, 0],
        tzDate: (milliseconds) =>
          chart.timezone ? uPlot.tzDate(new Date(milliseconds), chart.timezone) : new Date(milliseconds),
        legend: { show: false },
        series: [{}, ...series],
        bands,
        scales: {
          x: { time: !chart.x_label, range: () => this.range },
          y: chart.is_logarithmic
            ? { distr: 3, range: (_, min, max) => [MIN_LOGARITHMIC_VALUE, 1.5 * Math.max(max ?? 0, 2)] }
            : { range: (_, min, max) => this.#computeLinearRange(min, max) },
        },
        axes: this.#createAxes(),
        cursor: {
          y: false,
          points: { show: false },
          drag: { setScale: false, dist: 4 },
          bind: { dblclick: () => () => this.setRange(...this.initialRange) },
          sync:
            this.group == null
              ? undefined
              : { key: this.group, filters: { pub: (type) => type === "mousemove" || type === "mouseleave" } },
        },
        hooks: {
          drawClear: [(plot) => this.#drawMarks(plot, { areStrips: false })],
          draw: [(plot) => this.#drawMarks(plot, { areStrips: true })],
          setCursor: [(plot) => this.#updateReadout(plot)],
          setSelect: [(plot) => this.#zoomToSelection(plot)],
        },
      };
      this.plot = new uPlot(options, columns, this.#container);
      this.#listenToPointer();
      this.#updateLegend();
      this.#updateReadout(this.plot);
    }

    #computeLinearRange(min, max) {
      if (min == null) return [0, 1];
      const padding = Math.max(0.08 * (max - min), 1e-9 * Math.abs(max)) * (min === max ? 1e7 : 1) || 1;
      return [min - padding, max + padding];
    }

    #createAxes() {
      const { chart } = this;
      const common = {
        font: FONT,
        labelFont: FONT,
        stroke: () => this.#getStyle("chart-axis").stroke,
        grid: { stroke: () => this.#getStyle("chart-axis").fill, width: 1 },
        ticks: { show: false },
      };
      const formatTicks = (_, ticks) => ticks.map((tick) => (tick == null ? "" : formatNumber(tick)));
      const numberAxis = { label: chart.x_label, labelSize: 16, size: 22, values: formatTicks };
      if (chart.x.every(Number.isInteger))
        numberAxis.filter = (_, ticks) => ticks.map((tick) => (Number.isInteger(tick) ? tick : null));
      const xAxis = chart.x_label ? numberAxis : { values: TIME_TICK_FORMATS, size: 38 };
      const yAxis = {
        space: 28,
        values: formatTicks,
        size: (_, labels) => Math.max(52, 14 + 6.5 * Math.max(0, ...(labels ?? []).map((label) => label.length))),
      };
      if (chart.is_logarithmic) {
        yAxis.filter = (_, ticks) => ticks;
        yAxis.splits = (_, axisIndex, min, max) => {
          const maxPower = Math.floor(Math.log10(max));
          if (maxPower < 2) return [0.1, 0.3, 1, 3, 10, 30].filter((tick) => tick <= max);
          const powerStep = Math.floor(maxPower / 5) + 1;
          return Array.from({ length: Math.floor(maxPower / powerStep) + 1 }, (_, index) => 10 ** (index * powerStep));
        };
      }
      return [
        { ...common, ...xAxis, space: 64 },
        { ...common, ...yAxis },
      ];
    }

    #drawMarks(plot, { areStrips }) {
      const { ctx: context, bbox: box } = plot;
      context.save();
      for (const mark of this.chart.marks ?? []) {
        const { fill, strip } = this.#getStyle(mark.style);
        if (mark.end < this.range[0] || mark.start > this.range[1] || areStrips === Number.isNaN(strip)) continue;
        const left = plot.valToPos(Math.max(mark.start, this.range[0]), "x", true);
        const right = plot.valToPos(Math.min(mark.end, this.range[1]), "x", true);
        const width = Math.max(right - left, 2 * uPlot.pxRatio);
        context.fillStyle = fill;
        if (!areStrips) {
          context.globalAlpha = width < 4 * uPlot.pxRatio ? 0.55 : 0.2;
          context.fillRect(left, box.top, width, box.height);
        } else {
          // Strips count down from the top edge, or up from the bottom edge if negative.
          const height = STRIP_HEIGHT * uPlot.pxRatio;
          context.globalAlpha = 0.85;
          context.fillRect(left, box.top + (strip < 0 ? box.height : 0) + strip * height, width, height);
        }
      }
      context.restore();
    }

    #updateLegend() {
      const { lines, marks = [] } = this.chart;
      this.#legend.replaceChildren(
        ...lines.map(({ label, style = "actual" }) => createElement("span", `chart-key chart-line ${style}`, label)),
        ...(lines.some((line) => line.band != null)
          ? [createElement("span", "chart-key chart-band", "normal band")]
          : []),
        ...[...new Set(marks.map((mark) => mark.style))].map((style) =>
          createElement("span", `chart-key ${style}`, style),
        ),
      );
    }

    #findMarksAtCursor(plot) {
      const [start, end] = [-2, 2].map((offset) => plot.posToVal(plot.cursor.left + offset, "x"));
      return (this.chart.marks ?? []).filter((mark) => mark.start <= end && mark.end >= start);
    }

    #updateReadout(plot) {
      const { chart } = this;
      if (!(plot.cursor.left >= 0)) {
        const timezone = chart.timezone_name ?? chart.timezone ?? Intl.DateTimeFormat().resolvedOptions().timeZone;
        this.#readout.textContent = !chart.x.length ? "No readings in this range" : chart.x_label ? "" : timezone;
        return;
      }
      const row = this.#sourceRows[plot.cursor.idx];
      const x = chart.x[row] ?? Math.round(plot.posToVal(plot.cursor.left, "x"));
      const marks = this.#findMarksAtCursor(plot);
      this.#readout.textContent = [
        chart.x_label ? `${chart.x_label} ${formatNumber(x)}` : formatTime(x, chart.timezone),
        ...chart.lines
          .filter((line) => line.style !== "threshold")
          .map((line) => `${line.label} ${formatNumber(line.values[row])}`),
        ...new Set(marks.map((mark) => mark.label ?? mark.style)),
      ].join(" · ");
      plot.over.style.cursor = marks.some((mark) => mark.href) ? "pointer" : "";
    }

    #applyRange(start, end) {
      this.range = [start, end];
      this.plot.setScale("x", { min: start, max: end });
      if (!this.#fetchRange) return;
      clearTimeout(this.#fetchTimer);
      this.#fetchController?.abort();
      const { signal } = (this.#fetchController = new AbortController());
      this.#fetchTimer = setTimeout(async () => {
        try {
          const chart = await this.#fetchRange(start, end, signal);
          if (!signal.aborted) this.setData(chart);
        } catch (error) {
          if (!signal.aborted) this.#readout.textContent = `This range could not be loaded: ${error.message}`;
        }
      }, FETCH_DELAY_MS);
    }

    #zoom(factor, centre = (this.range[0] + this.range[1]) / 2) {
      this.setRange(...this.range.map((x) => centre + (x - centre) / factor));
    }

    #pan(fraction) {
      const offset = fraction * (this.range[1] - this.range[0]);
      this.setRange(this.range[0] + offset, this.range[1] + offset);
    }

    #zoomToSelection(plot) {
      const { left, width } = plot.select;
      plot.setSelect({ left: 0, width: 0 }, false);
      if (width > 0) this.setRange(plot.posToVal(left, "x"), plot.posToVal(left + width, "x"));
    }

    #moveCursor(rowOffset) {
      const { plot } = this;
      const [firstRow, lastRow] = plot.series[0].idxs;
      const currentRow = plot.cursor.left >= 0 ? plot.cursor.idx : firstRow - rowOffset;
      const row = Math.max(firstRow, Math.min(currentRow + rowOffset, lastRow));
      const left = Math.max(0, Math.min(plot.valToPos(plot.data[0][row], "x"), plot.over.clientWidth));
      plot.setCursor({ left, top: 1 }, true, true);
    }

    #followMarkLink() {
      const href = this.#findMarksAtCursor(this.plot).findLast((mark) => mark.href)?.href;
      if (href) location.assign(href);
    }

    #createToolbar() {
      const toolbar = createElement("span", "chart-toolbar");
      for (const [symbol, label, onclick] of [
        ["‹", "Pan left", () => this.#pan(-PAN_FRACTION)],
        ["›", "Pan right", () => this.#pan(PAN_FRACTION)],
        ["+", "Zoom in, or drag across the chart", () => this.#zoom(ZOOM_FACTOR)],
        ["−", "Zoom out", () => this.#zoom(1 / ZOOM_FACTOR)],
        ["↺", "Reset the view", () => this.setRange(...this.initialRange)],
      ]) {
        // The plot has keys for all of these, so they are not tab stops.
        toolbar.append(
          Object.assign(createElement("button", "", symbol), {
            type: "button",
            tabIndex: -1,
            title: label,
            ariaLabel: label,
            onclick,
          }),
        );
      }
      return toolbar;
    }

    #listenToKeyboard() {
      this.#container.addEventListener("keydown", (event) => {
        const move = (direction) =>
          event.shiftKey ? this.#pan(direction * PAN_FRACTION) : this.#moveCursor(direction);
        const zoomIn = () =>
          this.#zoom(
            ZOOM_FACTOR,
            this.plot.cursor.left >= 0 ? this.plot.posToVal(this.plot.cursor.left, "x") : undefined,
          );
        const action = {
          ArrowLeft: () => move(-1),
          ArrowRight: () => move(1),
          "+": zoomIn,
          "=": zoomIn,
          "-": () => this.#zoom(1 / ZOOM_FACTOR),
          0: () => this.setRange(...this.initialRange),
          Enter: () => this.#followMarkLink(),
        }[event.key];
        if (!action || event.ctrlKey || event.metaKey || event.altKey) return;
        event.preventDefault();
        action();
      });
      this.#container.addEventListener("focus", () => (this.#readout.ariaLive = "polite"));
      this.#container.addEventListener("blur", () => (this.#readout.ariaLive = null));
    }

    #listenToPointer() {
      const { over } = this.plot;
      // uPlot suppresses the click that ends a drag.
      over.addEventListener("click", (event) => event.shiftKey || this.#followMarkLink());
      // A plain vertical wheel scrolls the page.
      over.addEventListener(
        "wheel",
        (event) => {
          if (event.ctrlKey || event.metaKey) {
            this.#zoom(ZOOM_FACTOR ** (-event.deltaY / 200), this.plot.posToVal(event.offsetX, "x"));
          } else if (Math.abs(event.deltaX) > Math.abs(event.deltaY)) {
            this.#pan(event.deltaX / over.clientWidth);
          } else {
            return;
          }
          event.preventDefault();
        },
        { passive: false },
      );
      over.addEventListener(
        "mousedown",
        (event) => {
          if (!event.shiftKey) return;
          event.stopImmediatePropagation();
          event.preventDefault();
          const width = over.clientWidth;
          const drag = new AbortController();
          addEventListener("mousemove", ({ movementX }) => this.#pan(-movementX / width), { signal: drag.signal });
          addEventListener("mouseup", () => drag.abort(), { once: true });
        },
        { capture: true },
      );
    }
  }

  // Draws each chart under `root` that still holds its JSON, and releases the charts that have left the document.
  function mountCharts(root = document) {
    for (const view of views) {
      if (!view.isConnected) view.destroy();
    }
    return [...root.querySelectorAll("figure.plot > script[type='application/json']")].map(
      (script) => new ChartView(script.parentElement, JSON.parse(script.textContent)),
    );
  }

  function restyleCharts(isPrinting) {
    document.documentElement.style.colorScheme = isPrinting ? "light" : "";
    for (const view of views) view.restyle(isPrinting);
  }

  let isPrinting = false;
  addEventListener("beforeprint", () => restyleCharts((isPrinting = true)));
  addEventListener("afterprint", () => restyleCharts((isPrinting = false)));
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => restyleCharts(isPrinting));
  addEventListener("DOMContentLoaded", () => mountCharts());

  return { ChartView, mountCharts, views };
})();
