// The charts and the deviation map of one asset, over any range and any sensors. chart_set.py defines their JSON.
"use strict";

(() => {
  const MAX_SENSOR_COUNT = 16;
  const NORMAL_DEVIATION = 3;
  const SATURATED_DEVIATION = 10;
  const REFRESHES_PER_RANGE = 200; // a month is reloaded far less often than an hour
  const { formatInputTime, formatTime, resolveUrl, setUrlParameters } = plantwatchConsole;

  const root = document.getElementById("explorer");
  if (!root) return;
  const form = root.querySelector(".range");
  const statusLine = root.querySelector(".explorer-status");
  const [scoreContainer, sensorContainer] = root.querySelectorAll(".explorer-charts");
  const map = root.querySelector(".map");

  // The URL holds the selection, so that it can be shared.
  const parameters = new URLSearchParams(location.search);
  let sensors = parameters.has("sensor") ? parameters.getAll("sensor").filter(Boolean) : JSON.parse(root.dataset.sensors);
  let lastSeconds = parameters.get("last") ?? "";
  let fixedRange = parameters.has("start") ? [parameters.get("start"), parameters.get("end")].map(Date.parse) : null;
  if (fixedRange?.some(Number.isNaN)) fixedRange = null;
  let views = [];
  let request = null;
  let loadTime = 0;

  function createElement(tagName, properties, ...children) {
    const element = Object.assign(document.createElement(tagName), properties);
    element.append(...children);
    return element;
  }

  function getRangeParameters() {
    const [start, end] = fixedRange?.map((time) => [new Date(time).toISOString()]) ?? [[], []];
    return { start, end, last: lastSeconds && !fixedRange ? [lastSeconds] : [] };
  }

  // Each chart asks for a new range, and all share one request.
  function fetchChartSet() {
    const url = resolveUrl(root.dataset.url);
    for (const [name, values] of Object.entries({ ...getRangeParameters(), sensor: sensors })) {
      for (const value of values) url.searchParams.append(name, value);
    }
    if (request?.href !== url.href) {
      request?.controller.abort();
      const controller = new AbortController();
      const promise = fetch(url, { signal: controller.signal })
        .then(async (response) => {
          if (response.ok) return response.json();
          throw new Error((await response.json().catch(() => null))?.error ?? `HTTP ${response.status}`);
        })
        .then((chartSet) => (drawSummary(chartSet), chartSet))
        .finally(() => request?.controller === controller && (request = null));
      request = { href: url.href, controller, promise };
    }
    return request.promise;
  }

  async function loadCharts({ isRefresh = false } = {}) {
    root.ariaBusy = !isRefresh;
    try {
      drawCharts(await fetchChartSet());
    } catch (error) {
      if (error.name !== "AbortError") statusLine.textContent = `The charts could not be loaded: ${error.message}`;
    }
    root.ariaBusy = false;
  }

  function drawCharts({ charts, range }) {
    for (const view of views.splice(charts.length)) view.destroy();
    while (sensorContainer.children.length >= charts.length) sensorContainer.lastChild.remove();
    views = charts.map((chart, index) => {
      const view = views[index];
      if (view?.chart.title === chart.title) {
        view.initialRange = view.range = range;
        view.setData(chart);
        return view;
      }
      view?.destroy();
      const container = index ? sensorContainer : scoreContainer;
      const figure = container.children[Math.max(index - 1, 0)] ?? container.appendChild(createElement("figure", { className: "plot wide" }));
      const fetchRange = async () => (await fetchChartSet()).charts[index];
      return new plantwatchCharts.ChartView(figure, { ...chart, group: "explorer", x_range: range }, { fetchRange });
    });
  }

  function drawSummary({ range, reading_count: readingCount, deviations, has_all_marks: hasAllMarks }) {
    loadTime = Date.now();
    const rangeText = `from ${formatTime(range[0])} to ${formatTime(range[1])}`;
    statusLine.textContent = readingCount ? `${readingCount.toLocaleString("en")} readings ${rangeText}.` : `No readings are stored ${rangeText}.`;
    if (!hasAllMarks) statusLine.append(" Only the newest episodes and findings are marked.");
    if (!form.contains(document.activeElement) || document.activeElement.type !== "datetime-local") {
      [form.elements.start.value, form.elements.end.value] = range.map(formatInputTime);
    }
    for (const button of form.querySelectorAll("[data-last]")) {
      const isSelected = button.dataset.last === lastSeconds || Math.round((range[1] - range[0]) / 1000) === Number(button.dataset.last);
      button.ariaCurrent = isSelected && !fixedRange ? "true" : null;
    }
    drawMap(deviations, range);
  }

  // Rows are kept while the sensors stay the same, which keeps keyboard focus.
  function drawMap(deviations, range) {
    const names = [...new Set([...Object.keys(deviations), ...sensors])];
    const container = map.querySelector(".map-rows");
    const drawnNames = [...container.querySelectorAll("input")].map((input) => input.value);
    if (JSON.stringify(names) !== JSON.stringify(drawnNames)) container.replaceChildren(...names.map(createMapRow));
    names.forEach((name, index) => drawMapRow(container.children[index], Object.hasOwn(deviations, name) ? deviations[name] : [], range));
    map.querySelector(".map-axis").replaceChildren(...range.map((time) => createElement("span", {}, formatTime(time))));
    map.hidden = !names.length;
  }

  function createMapRow(name) {
    const checkbox = createElement("input", { type: "checkbox", value: name, checked: sensors.includes(name) });
    checkbox.addEventListener("change", () => {
      if (checkbox.checked && sensors.length >= MAX_SENSOR_COUNT) {
        checkbox.checked = false;
        return alert(`At most ${MAX_SENSOR_COUNT} sensors can be charted at once.`);
      }
      sensors = checkbox.checked ? [...sensors, name] : sensors.filter((sensor) => sensor !== name);
      setUrlParameters({ sensor: sensors.length ? sensors : [""] });
      loadCharts();
    });
    const canvas = createElement("canvas", { height: 1, ariaHidden: "true", onclick: () => checkbox.click() });
    return createElement("div", { className: "map-row" }, createElement("label", { title: name }, checkbox, name), canvas, createElement("span", {}));
  }

  function drawMapRow(row, deviations, [start, end]) {
    const [, canvas, extremeLabel] = row.children;
    canvas.width = deviations.length;
    const context = canvas.getContext("2d");
    let extreme = null;
    deviations.forEach((deviation, bucket) => {
      if (deviation === null) return;
      if (Math.abs(deviation) >= Math.abs(extreme)) extreme = deviation;
      const excess = (Math.abs(deviation) - NORMAL_DEVIATION) / (SATURATED_DEVIATION - NORMAL_DEVIATION);
      const colour = excess <= 0 ? "141 150 160" : deviation > 0 ? "224 36 46" : "47 134 208";
      context.fillStyle = `rgb(${colour} / ${0.15 + 0.85 * Math.max(0, Math.min(excess, 1))})`;
      context.fillRect(bucket, 0, 1, 1);
    });
    extremeLabel.textContent = formatDeviation(extreme);
    canvas.onmousemove = ({ offsetX }) => {
      const fraction = offsetX / canvas.clientWidth;
      const deviation = deviations[Math.floor(fraction * deviations.length)];
      canvas.title = `${formatTime(start + fraction * (end - start))}: ${formatDeviation(deviation)}`;
    };
  }

  function formatDeviation(deviation) {
    if (deviation == null) return "–";
    const notation = Math.abs(deviation) < 1e3 ? "standard" : "compact";
    return `${deviation.toLocaleString("en", { signDisplay: "exceptZero", maximumSignificantDigits: 2, notation })} σ`;
  }

  function selectRange(range, seconds = lastSeconds) {
    fixedRange = range && [Math.floor(range[0]), Math.ceil(range[1])];
    lastSeconds = seconds;
    setUrlParameters(getRangeParameters());
  }

  // A chart that is reset to the default range follows new readings again.
  let defaultRange = null;
  root.addEventListener("chartrange", ({ detail: { start, end } }) => {
    if (!fixedRange) defaultRange = views[0].initialRange;
    selectRange(start === defaultRange?.[0] && end === defaultRange?.[1] ? null : [start, end]);
  });
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    selectRange([form.elements.start.value, form.elements.end.value].map(Date.parse));
    loadCharts();
  });
  for (const button of form.querySelectorAll("[data-last]")) {
    button.addEventListener("click", () => {
      selectRange(null, button.dataset.last);
      loadCharts();
    });
  }
  addEventListener("pagerefresh", () => {
    const [start, end] = views[0]?.range ?? [0, 0];
    const isInUse = root.querySelector(".chart-plot:is(:hover, :focus-visible)");
    const isDue = Date.now() - loadTime > Math.min((end - start) / REFRESHES_PER_RANGE, 300_000);
    if (!request && (!views.length || (!fixedRange && isDue && !isInUse))) loadCharts({ isRefresh: true });
  });
  loadCharts();
})();
