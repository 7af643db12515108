// Sends forms with fetch, so that a refused one keeps its chosen files and none is sent twice. Forms also work without
// this script. It handles the Copy and example buttons too, and uses `parse` from updates.js.
"use strict";

function showError(place, message) {
  place.replaceChildren(Object.assign(document.createElement("p"), { className: "notice bad", textContent: message }));
  place.focus();
}

function uploadLimitError(form) {
  const input = form.querySelector("[data-max-bytes]");
  if (!input) return null;
  const { maxBytes, maxFiles } = input.dataset;
  if (input.files.length > maxFiles) return `At most ${maxFiles} files go at once. Use farm build for more.`;
  const isTooLarge = new Blob([form.elements.source.value, ...input.files]).size > maxBytes;
  return isTooLarge && `That is more than the limit of ${maxBytes / 2 ** 20} MiB for an upload.`;
}

// Posts the form, and goes to the page that results. Returns the reason if the server refused it.
async function send(form) {
  const post = () => fetch(form.action, { method: "POST", body: new FormData(form) });
  let response = await post();
  if (response.status === 403 && form.elements.form_token) {
    // The visitor may have signed in again, in another tab, since this page was loaded.
    const fresh = parse(await (await fetch(location.href)).text()).querySelector("[name=form_token]");
    form.elements.form_token.value = fresh?.value ?? "";
    response = await post();
  }
  if (response.ok) return location.assign(response.url);
  const page = parse(await response.text());
  page.querySelector("noscript")?.remove();
  return page.querySelector("[data-error], #reason")?.textContent || `The farm refused it (HTTP ${response.status}).`;
}

document.addEventListener("submit", async (event) => {
  const form = event.target;
  // Only a form with a place for errors is sent with fetch. The browser sends any other, unless it has done so already.
  const place = form.querySelector("[data-error]");
  const isBusy = form.hasAttribute("aria-busy");
  if (form.method !== "post") return;
  if (isBusy || place) event.preventDefault();
  form.setAttribute("aria-busy", "true");
  if (isBusy || !place) return;
  const error = uploadLimitError(form) || (await send(form).catch(() => "It could not be sent. Check the connection, choose any changed file anew, and try again."));
  if (error) {
    form.removeAttribute("aria-busy");
    showError(place, error);
  }
});

// The Back button may restore a page as it was left, with its form still marked as busy.
addEventListener("pageshow", () => document.querySelectorAll("form").forEach((form) => form.removeAttribute("aria-busy")));

document.addEventListener("click", async ({ target }) => {
  if (target.dataset.example) {
    // The example is inserted as if it were typed, so that it can be undone.
    document.getElementById("source").focus();
    document.getElementById("source").select();
    document.execCommand("insertText", false, target.dataset.example);
  } else if ("copy" in target.dataset) {
    // navigator.clipboard is missing from pages that come by plain HTTP.
    getSelection().selectAllChildren(target.previousElementSibling);
    target.textContent = document.execCommand("copy") ? "Copied" : "Selected";
    setTimeout(() => (target.textContent = "Copy"), 2000);
  }
});
