// A `data-conversation` element is kept in the tab's storage, with the message that is being typed
// and the one that awaits its reply. A message that got no reply goes back into the box.

import { post } from "./gateway.js";
import { refresh } from "./live.js";
import { morph } from "./morph.js";
import { hideNotice, showNotice } from "./notices.js";
import { askForSignIn, viewer } from "./session.js";
import { forget, load, save } from "./storage.js";

const VOTE_SECONDS = 30;

const joined = (...texts) => texts.filter(Boolean).join(" ");

export function keepConversation(part) {
  const key = `conversation ${viewer} ${part.dataset.conversation}`;
  const box = () => part.querySelector("[name=message]");
  let html = null;
  let awaited = "";
  const keep = () => save(key, { html, unsent: joined(awaited, box().value) });

  function restore() {
    const kept = load(key);
    if (kept?.html) {
      const page = new DOMParser().parseFromString((html = kept.html), "text/html");
      morph(part, page.getElementById(part.id));
    }
    if (kept) box().value = kept.unsent;
  }

  /** Moves the message from the box to the conversation, so that the next can be typed. */
  function showSending(form, stop) {
    [awaited, box().value] = [box().value, ""];
    const turns = Object.assign(document.createElement("ol"), { className: "turns sending" });
    const turn = Object.assign(document.createElement("li"), { className: "user sending" });
    turn.textContent = awaited;
    turns.append(turn);
    // A reply may rightly take minutes, so only the user can tell when to give up on it.
    const button = document.createElement("button");
    Object.assign(button, { type: "button", className: "stop", textContent: "Stop waiting" });
    button.onclick = (event) => event.detail < 2 && stop();
    const sending = document.createElement("div");
    sending.append(turns, button);
    form.before(sending);
    box().focus();
    return sending;
  }

  /** Shows the gateway's version of the conversation. Returns the message that it handed back. */
  function show(fresh) {
    const stored = fresh.cloneNode(true);
    stored.querySelector("[role=alert]")?.remove();
    html = stored.outerHTML;
    const typed = box().value;
    morph(part, fresh);
    box().value = typed;
    return box().defaultValue;
  }

  async function send(form, button) {
    hideNotice();
    part.ariaBusy = "true";
    const [says, waiting] = [form.contains(box()), new AbortController()];
    const limit = says ? { signal: waiting.signal } : { seconds: VOTE_SECONDS };
    const answering = post(form.action, form, button, limit);
    const sending = says ? showSending(form, () => waiting.abort()) : null;
    const answer = await answering;
    sending?.remove();
    part.ariaBusy = null;
    const unsent = answer.page ? show(answer.page.getElementById(part.id)) : awaited;
    if (unsent) box().value = joined(unsent, box().value);
    awaited = "";
    keep();
    if (answer.signedOut) return askForSignIn();
    if (waiting.signal.aborted) return box().focus();
    if (answer.problem) {
      showNotice(`${answer.problem} The conversation is kept, so you can send that again.`);
      return refresh();
    }
    const ballot = part.querySelector("#ballot");
    if (!ballot && !sending) box().focus();
    // An on-screen keyboard would cover the replies.
    if (ballot && !box().value && matchMedia("(hover: none)").matches) box().blur();
    ballot?.scrollIntoView({ block: "start" });
  }

  part.addEventListener("input", keep);
  part.addEventListener("submit", (event) => {
    event.preventDefault();
    if (!part.ariaBusy) send(event.target, event.submitter);
  });
  part.addEventListener("click", ({ target }) => {
    if (target.closest("[data-forget]")) forget(key);
  });
  restore();
}
