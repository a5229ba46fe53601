// Every page works without this file. It adds what would otherwise take a reload.

const parse = (html) => new DOMParser().parseFromString(html, "text/html");
const post = (url, form, button) =>
  fetch(url, { method: "POST", body: new URLSearchParams(new FormData(form, button)) });

// Parts marked data-live follow the server, unless somebody is using them.
const shown = new Map([...document.querySelectorAll("[data-live]")].map((e) => [e.id, e.innerHTML]));
const source = document.querySelector("[data-refresh]")?.dataset.refresh;

async function refresh() {
  const response = document.hidden ? null : await fetch(source).catch(() => null);
  if (response?.ok) {
    for (const fresh of parse(await response.text()).querySelectorAll("[data-live]")) {
      const part = document.getElementById(fresh.id);
      if (part && shown.get(fresh.id) !== fresh.innerHTML && !part.contains(document.activeElement)) {
        shown.set(fresh.id, fresh.innerHTML);
        part.replaceChildren(...fresh.childNodes);
      }
    }
  }
  setTimeout(refresh, 2000);
}
if (source) setTimeout(refresh, 1000);

// A form marked data-swap replaces only the part that it names.
document.addEventListener("submit", async (event) => {
  const form = event.target;
  const part = document.getElementById(form.dataset.swap);
  if (!part) return;
  event.preventDefault();
  if (part.ariaBusy) return;
  part.ariaBusy = "true";
  const response = await post(form.action, form, event.submitter).catch(() => null);
  const fresh = response && parse(await response.text()).getElementById(part.id);
  part.ariaBusy = null;
  if (fresh) {
    part.replaceChildren(...fresh.childNodes);
    part.querySelector("[data-focus]")?.focus();
  } else {
    delete form.dataset.swap;
    form.requestSubmit(event.submitter);
  }
});

document.addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey || event.target.matches("input, textarea")) return;
  [...document.querySelectorAll("[aria-keyshortcuts]")]
    .find((button) => button.ariaKeyShortcuts === event.key.toLowerCase())
    ?.click();
});

const preview = document.getElementById("preview");
let latest = 0;
preview?.closest("form").addEventListener("input", async (event) => {
  const turn = ++latest;
  const response = await post(preview.dataset.from, event.currentTarget).catch(() => null);
  const text = response?.ok && !response.redirected ? await response.text() : null;
  if (text !== null && turn === latest) preview.textContent = text;
});

const log = document.getElementById("log");
if (log) {
  log.scrollTop = log.scrollHeight;
  const progress = document.getElementById("progress");
  const lines = new EventSource(log.dataset.from);
  lines.addEventListener("end", () => lines.close());
  addEventListener("pagehide", () => lines.close());
  lines.onmessage = ({ data }) => {
    const line = JSON.parse(data);
    progress.hidden = line.done === null || !line.total || line.done >= line.total;
    if (line.done !== null) {
      progress.querySelector("span").textContent = line.message;
      Object.assign(progress.querySelector("progress"), { max: line.total || 1, value: line.done });
      return;
    }
    const atEnd = log.scrollTop + log.clientHeight >= log.scrollHeight - 8;
    const row = Object.assign(document.createElement("div"), { className: line.level });
    row.textContent = `${line.time.slice(11, 19)} ${line.message}`;
    log.append(row);
    if (atEnd) log.scrollTop = log.scrollHeight;
  };
}
