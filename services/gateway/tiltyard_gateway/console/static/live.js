// A page follows the server by asking for the address in its `data-refresh`, and morphing each
// `data-live` element that has an id. With `data-live="append"`, new children are only added.
// Any other page asks just to learn that the gateway answers, and who is signed in.

import { request } from "./gateway.js";
import { morph } from "./morph.js";
import { showConnection } from "./notices.js";
import { leaveIfViewerChanged, SESSION, viewer } from "./session.js";

const LIVE_SECONDS = 2;
const IDLE_SECONDS = 10;
const TIMEOUT_SECONDS = 10;

let timer;
let latest = 0;
let updated = new Date();

/** Refreshes now. An answer that is still on its way is older, and will be ignored. */
export async function refresh() {
  clearTimeout(timer);
  const turn = ++latest;
  // A hidden tab asks for nothing until it is shown.
  if (document.hidden || viewer === undefined) return;
  const answer = await request(source() ?? SESSION, { seconds: TIMEOUT_SECONDS });
  if (turn !== latest || leaveIfViewerChanged(answer)) return;
  schedule(answer.problem);
  if (answer.problem) {
    const since = `This page was last updated at ${updated.toISOString().slice(11, 19)} UTC.`;
    showConnection(`${answer.problem} ${source() ? since : ""} It keeps trying.`);
    return;
  }
  try {
    show(answer.page);
  } catch (error) {
    showConnection("This page cannot update itself in this browser. Load it again to see changes.");
    throw error;
  }
  updated = new Date();
  showConnection();
}

function show(page) {
  for (const fresh of page.querySelectorAll("[data-live]")) {
    const part = document.getElementById(fresh.id);
    // A part inside another may have moved into this page with it.
    if (part && part !== fresh) morph(part, fresh);
  }
}

function source() {
  return document.querySelector("[data-refresh]")?.dataset.refresh;
}

function schedule(soon) {
  timer = setTimeout(refresh, 1000 * (soon || source() ? LIVE_SECONDS : IDLE_SECONDS));
}

export function followServer() {
  for (const list of document.querySelectorAll("[data-live=append]")) {
    list.scrollTop = list.scrollHeight;
  }
  document.addEventListener("visibilitychange", refresh);
  addEventListener("online", refresh);
  addEventListener("offline", refresh);
  schedule();
}
