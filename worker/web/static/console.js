// Shows times in the viewer's zone, and keeps the page up to date.
"use strict";

globalThis.plantwatchConsole = (() => {
  const REFRESH_INTERVAL_MS = 5000;
  const PENDING_REFRESH_INTERVAL_MS = 1000;
  const REQUEST_TIMEOUT_MS = 15_000;
  // The Swedish locale writes ISO 8601 dates.
  const timeFormat = new Intl.DateTimeFormat("sv-SE", { dateStyle: "short", timeStyle: "medium" });
  const zoneFormat = new Intl.DateTimeFormat("en-GB", { timeZoneName: "short" });

  function formatTime(time) {
    const zoneName = zoneFormat.formatToParts(time).find((part) => part.type === "timeZoneName").value;
    return `${timeFormat.format(time)} ${zoneName}`;
  }

  function formatInputTime(time) {
    return timeFormat.format(time).replace(" ", "T");
  }

  // fetch() refuses a URL with credentials, which the page's own URL may contain.
  function resolveUrl(relativeUrl) {
    return new URL(relativeUrl, location.origin + location.pathname);
  }

  function localizeTimes(root) {
    for (const element of root.querySelectorAll("time")) element.textContent = formatTime(new Date(element.dateTime));
  }

  // A visible field holds local time, and its hidden counterpart the instant that is submitted.
  function connectTimeFields() {
    for (const input of document.querySelectorAll("input[data-field]")) {
      const hiddenInput = input.form.elements[input.dataset.field];
      if (hiddenInput.value) input.value = formatInputTime(new Date(hiddenInput.value));
      input.addEventListener("change", () => (hiddenInput.value = input.value && new Date(input.value).toISOString()));
    }
  }

  function findEquivalentElements(root, element) {
    const getKey = (candidate) => candidate.id || candidate.getAttribute("href") || candidate.value;
    return [...root.querySelectorAll(element.tagName)].filter((candidate) => getKey(candidate) === getKey(element));
  }

  // Keyboard focus moves to the same link or button in `newSection`, or to the section if that has gone.
  function replaceSection(section, newSection) {
    const focused = section.contains(document.activeElement) ? document.activeElement : null;
    const index = focused && findEquivalentElements(section, focused).indexOf(focused);
    section.replaceChildren(...newSection.childNodes);
    if (!focused || focused === section) return;
    const equivalents = findEquivalentElements(section, focused);
    section.tabIndex = -1;
    (equivalents[index] ?? equivalents[0] ?? section).focus({ preventScroll: true });
  }

  async function refreshPage() {
    const url = resolveUrl(location.search);
    const html = await fetch(url, { signal: AbortSignal.timeout(REQUEST_TIMEOUT_MS) })
      .then((response) => (response.ok || [400, 404].includes(response.status) ? response.text() : ""))
      .catch(() => "");
    const page = new DOMParser().parseFromString(html, "text/html");
    const newSections = page.querySelectorAll(".live");
    const sections = document.querySelectorAll(".live");
    if (html && newSections.length !== sections.length) return location.reload();
    localizeTimes(page);
    newSections.forEach((newSection, index) => {
      if (newSection.innerHTML !== sections[index].innerHTML) replaceSection(sections[index], newSection);
    });
    document.title = page.title || "Out of date · plantwatch";
    document.getElementById("stale").hidden = Boolean(html);
    if (html) dispatchEvent(new Event("pagerefresh"));
    scheduleRefresh();
  }

  function scheduleRefresh() {
    const isPending = document.getElementById("pending");
    if (!isPending && new URLSearchParams(location.search).has("sent")) setUrlParameters({ sent: [] });
    setTimeout(refreshPage, isPending ? PENDING_REFRESH_INTERVAL_MS : REFRESH_INTERVAL_MS);
  }

  // `changes` has a list of values for each name. The form returns to the same URL after an action.
  function setUrlParameters(changes) {
    const parameters = new URLSearchParams(location.search);
    for (const [name, values] of Object.entries(changes)) {
      parameters.delete(name);
      for (const value of values) parameters.append(name, value);
    }
    history.replaceState(null, "", `?${parameters}`);
  }

  document.getElementById("timezone").textContent = timeFormat.resolvedOptions().timeZone;
  localizeTimes(document);
  connectTimeFields();
  if (!document.querySelector("[data-static]")) scheduleRefresh();

  return { formatInputTime, formatTime, resolveUrl, setUrlParameters };
})();
