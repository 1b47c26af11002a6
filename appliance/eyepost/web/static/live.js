// Long polling: request this page again with `since`, and replace each [data-live] region whose HTML changed.
// If a request fails or times out, the page is hidden, so that a stale result is never read.
"use strict";

const POLL_TIMEOUT_MS = 3000;
const RETRY_DELAY_MS = 500;
const renderedHtml = new Map([...document.querySelectorAll("[data-live]")].map((region) => [region.id, region.innerHTML]));

function setConnectionLost(isLost) {
  document.getElementById("connection-lost").hidden = !isLost;
  document.getElementById("page").hidden = isLost;
}

// Preserves the focus and the values of edited inputs.
function replaceRegion(region, html) {
  const isEdited = (input) => input.checked !== input.defaultChecked || input.value !== input.defaultValue;
  const editedInputs = [...region.querySelectorAll("input[id]")].filter(isEdited);
  const focusedId = region.contains(document.activeElement) && document.activeElement.id;
  region.innerHTML = html;
  for (const { id, value, checked } of editedInputs) {
    Object.assign(document.getElementById(id) ?? {}, { value, checked });
  }
  document.getElementById(focusedId)?.focus();
}

// Returns the state version of `pageHtml`.
function updateRegions(pageHtml) {
  const newDocument = new DOMParser().parseFromString(pageHtml, "text/html");
  for (const [id, previousHtml] of renderedHtml) {
    const html = newDocument.getElementById(id).innerHTML;
    if (html !== previousHtml) {
      replaceRegion(document.getElementById(id), html);
      renderedHtml.set(id, html);
    }
  }
  return newDocument.body.dataset.stateVersion;
}

async function pollForChanges(stateVersion) {
  for (;;) {
    if (document.hidden) {
      // Browsers limit the connections per host across all tabs, so a hidden tab stops polling.
      document.getElementById("page").hidden = true;
      await new Promise((resolve) => document.addEventListener("visibilitychange", resolve, { once: true }));
      stateVersion = "";
    }
    const url = new URL(location);
    url.searchParams.set("since", stateVersion);
    try {
      const response = await fetch(url, { signal: AbortSignal.timeout(POLL_TIMEOUT_MS) });
      if (response.status === 401) return location.reload();
      if (!response.ok) throw new Error(response.statusText);
      if (response.status !== 204) stateVersion = updateRegions(await response.text());
      setConnectionLost(false);
    } catch {
      setConnectionLost(true);
      stateVersion = "";
      await new Promise((resolve) => setTimeout(resolve, RETRY_DELAY_MS));
    }
  }
}

document.addEventListener("click", (event) => {
  if (event.target.matches("[data-print]")) print();
  if (event.target.dataset.confirm && !confirm(event.target.dataset.confirm)) event.preventDefault();
});

// A keyboard-wedge barcode scanner sends keys to the focused element, so direct them to the patient ID input.
document.addEventListener("keydown", (event) => {
  const isPrintable = event.key?.length === 1 && event.key !== " " && !event.ctrlKey && !event.metaKey;
  if (isPrintable && !event.target.matches("input, select")) document.querySelector("[data-scan]")?.focus();
});

if (document.body.dataset.stateVersion) pollForChanges(document.body.dataset.stateVersion);
